"""Puts off a constructor's call until there are data, and a trace that matches the eager call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from typing import Any, Callable, Generic, Iterator, Sequence, TypeVar

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.eager.captures import Captures
from hvp_tf.eager.data import Data, Form, Sizes, common_form, eager_arguments, feed_of, joined
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import InputError, InputTypeError, cause
from hvp_tf.graph.layout import Layout, is_eager
from hvp_tf.graph.likeness import alike
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake, agrees, rounding_of

_Made = TypeVar("_Made")

_MOST_STAGES = 8
_WAYS_OUT = (
    " A trace runs your Python code once, with None in `x.shape` for the rows and for any size "
    "that differs between batches: write tf.shape(x) for those. Make draws and counters with "
    "TensorFlow, or pass them in the batch. Give float64 data that need all their digits as "
    "tensors, since NumPy's floats are cast to the variables' dtype."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """Stands for what `function` returns for a batch. The user's `own` must agree with that."""

    function: Callable[..., Any]
    own: Callable[..., Any] | None = None
    name: str = ""
    # Where `function` finds its Python values, if not through `own`.
    watched: Any = None


def is_function(value: Any, params: Layout) -> bool:
    """Whether `value` is eager code's way to give a tensor."""
    return callable(value) and is_eager(params)


def traced(function: Any, name: str) -> Traced | None:
    if function is None:
        return None
    if not callable(function):
        raise InputTypeError(
            f"{name} must be a function of a batch, since the loss is one, but is {function!r}."
        )
    own = getattr(function, "python_function", function)
    return Traced(compat.autographed(function), own, name)


def traced_outputs(function: Any, loss: Traced | None) -> Recipe[Any] | None:
    """Stands for the tensors that `loss` computes as `function` does."""
    return None if function is None else Recipe(alike, traced(function, "outputs"), loss)


class Recipe(Generic[_Made]):
    """`build(*arguments, **options)`, made once for each form of batch.

    There, a `Traced` becomes its tensors, eager variables their twins, an eager tensor one of the
    graph, and another recipe what that builds.
    """

    def __init__(self, build: Callable[..., _Made], *arguments: Any, **options: Any) -> None:
        self._build = build
        self._arguments = list(map(_deferred, arguments))
        self._options = {name: _deferred(value) for name, value in options.items()}
        self._traces = Traces(self._parts(Traced), self._parts(Layout))
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def on(
        self, session: Any, feeds: Any, *others: Any, step: int | None = None
    ) -> Iterator[tuple[Any, ...]]:
        """What was built, its session, and each of the feeds for it. Callers take turns.

        An optimizer counts its `step`: each has its own seeds, and trusts an earlier comparison.
        """
        sessions.check_absent(session)
        if not tf.executing_eagerly():
            raise InputError(sessions.IN_FUNCTION)
        with self._lock, compat.outside_strategy():
            stage, data = self._traces.stage_for(feeds, *others, compares=step is None)
            if stage.made is None:
                with stage.session.graph.as_default():
                    stage.made = self._made_in(stage)
            stage.load(draw=step or 0)
            yield (stage.made, stage.session, *(each and each.feeds(stage) for each in data))

    def _parts(self, kind: type) -> list[Any]:
        found = []
        for value in (*self._arguments, *self._options.values()):
            if isinstance(value, Recipe):
                found += value._parts(kind)
            elif isinstance(value, kind):
                found.append(value)
        return found

    def _made_in(self, stage: Stage) -> _Made:
        def resolved(value: Any) -> Any:
            if isinstance(value, Recipe):
                return value._made_in(stage)
            if isinstance(value, Layout):
                return stage.twins(value)
            return stage.results[value.function] if isinstance(value, Traced) else value

        options = {name: resolved(value) for name, value in self._options.items()}
        return self._build(*map(resolved, self._arguments), **options)


def is_eager_value(value: Any) -> bool:
    """Whether an option is a tensor or a variable, and so must be read in the trace."""
    return compat.is_eager(value) or compat.is_keras_variable(value)


def _deferred(value: Any) -> Any:
    return Traced(lambda *batch: tf.convert_to_tensor(value)) if is_eager_value(value) else value


class _Differs(InputError):
    """From the eager call."""


class Traces:
    """Chooses a stage. A size that has changed is left open, if the functions allow that."""

    def __init__(self, functions: Sequence[Traced], layouts: Sequence[Layout]) -> None:
        self._functions, self._layouts = list(dict.fromkeys(functions)), layouts
        self._captures: Captures | None = None
        # Each stage, the latest last, with the sizes at which it has been compared.
        self._stages: dict[Stage, Sizes] = {}
        self._may_open = True
        self._too_wide: list[Form] = []
        self._is_stepping = False

    def stage_for(self, *feeds: Any, compares: bool) -> tuple[Stage, list[Data | None]]:
        """And the data. Only the first of the `feeds` counts if it is None.

        One that `compares` does so even if nothing seems to have changed.
        """
        self._captures = self._captures or Captures(f.watched or f.own for f in self._functions)
        self._is_stepping = not compares
        is_stale, is_doubtful = self._captures.changes()
        is_stale = is_stale or (compares and any(map(Stage.has_old_tables, self._stages)))
        if is_doubtful:
            self._captures.renew()
        if self._stages and not is_stale:
            if not (compares or is_doubtful):
                return self._stage_for(feeds)
            self._stages = {stage: Sizes() for stage in self._stages}
            with contextlib.suppress(_Differs):
                return self._stage_for(feeds)
        self._stages, self._may_open, self._too_wide = {}, True, []
        return self._stage_for(feeds)

    def _stage_for(self, feeds: Sequence[Any], narrow: bool = False) -> tuple[Stage, list[Any]]:
        """Floats that are wider than the variables' are narrowed if the functions fail on them."""
        read = functools.partial(Data, dtype=self._layouts[0].dtype, narrow=narrow)
        data = [None if index and each is None else read(each) for index, each in enumerate(feeds)]
        form = common_form([each.form for each in data if each])
        if not any(each and each.is_wide for each in data):
            return self._chosen(form, data), data
        if not any(joined(form, each) is not None for each in self._too_wide):
            try:
                return self._chosen(form, data), data
            except InputError:
                self._too_wide.append(form)
        return self._stage_for(feeds, narrow=True)

    def _chosen(self, form: Form, data: Sequence[Data | None]) -> Stage:
        samples = [pair for each in data if each for pair in each.extremes]
        for stage in self._stages if self._may_open else ():
            both = joined(stage.form, form)
            if both is not None and both != form:
                try:
                    return self._compared(both, samples)
                except InputError:  # The function may read that size from `shape`.
                    self._may_open = False
                    break
        return self._compared(form, samples)

    def _compared(self, form: Form, samples: Sequence[tuple[Any, Any]]) -> Stage:
        stage = next((each for each in self._stages if each.form == form), None)
        sizes = self._stages[stage] if stage else Sizes()
        samples = [(given, batch) for given, batch in samples if not sizes.cover(batch)]
        if samples or not stage:
            assert self._captures
            try:
                functions = [each.function for each in self._functions]
                stage = stage or Stage(functions, form, self._layouts, optimises=self._is_stepping)
                for given, batch in samples:
                    if all(_compare(stage, f, given, batch) for f in self._functions if f.own):
                        sizes.widen(batch)
            finally:
                self._captures.settle()
        others = [each for each in self._stages if each is not stage]
        if self._may_open:
            others = [each for each in others if joined(each.form, form) is None]
        self._stages = {each: self._stages[each] for each in others[1 - _MOST_STAGES :]}
        self._stages[stage] = sizes
        return stage


def _compare(stage: Stage, traced: Traced, given: Any, batch: Any) -> bool:
    """Raises if the two differ. False if the trace fails on this batch, which its use reports."""
    results = tf.nest.flatten(stage.results[traced.function])
    places = [i for i, t in enumerate(results) if isinstance(t, tf.Tensor) and t.dtype.is_floating]
    tensors, feed = [results[index] for index in places], feed_of(stage.inputs, batch)

    def measure(shake: Shake) -> np.ndarray:
        stage.load(shake=shake)
        return _flat(sessions.run(stage.session, tensors, shake(feed)))

    if not tensors:
        return True
    try:
        found = measure(lambda feed: feed)
    except tf.errors.OpError:
        return False
    own = _call(stage, traced, given, batch)
    expected = _flat([own[index] for index in places])
    if np.array_equal(found, expected) or agrees(measure, expected, rounding_of(tensors)):
        return True
    shown = (np.array2string(np.squeeze(each), threshold=6) for each in (expected, found))
    raise _Differs(
        "The {} is {} in an eager call, but {} when it is traced.".format(traced.name, *shown)
        + _WAYS_OUT
    )


def _call(stage: Stage, traced: Traced, given: Any, batch: Any) -> list[Any]:
    calls: Any = [(traced.own, arguments) for arguments in eager_arguments(given, batch)]
    # Some code, such as `tf.gradients`, runs only in a graph. This one has every size.
    calls.append((tf.function(traced.function, autograph=False), calls[-1][1]))
    errors = []
    for function, arguments in calls:
        try:
            with stage.putting_back():
                results = tf.nest.flatten(function(*arguments))
                return [each.numpy() if hasattr(each, "numpy") else each for each in results]
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
    own = errors[-2]
    raise InputError(f"The {traced.name} fails in an eager call: {cause(own)}.") from own


def _flat(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(each).astype(np.float64) for each in arrays])
