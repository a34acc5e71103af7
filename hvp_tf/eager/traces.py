"""Chooses a stage on which some functions give what their eager calls give."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.eager.captures import Captures
from hvp_tf.eager.data import (
    Data,
    Form,
    Sizes,
    common_form,
    eager_arguments,
    feed_of,
    joined,
)
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import InputError, cause
from hvp_tf.graph.layout import Layout
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake, agrees, rounding_of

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


class _Differs(InputError):
    """From the eager call."""


class Traces:
    """A size that has changed is left open from then on, if the functions allow that."""

    def __init__(self, functions: Sequence[Traced], layouts: Sequence[Layout]) -> None:
        self._functions, self._layouts = list(dict.fromkeys(functions)), layouts
        self._captures: Captures | None = None
        # Each stage, the latest last, with the sizes at which it has been compared.
        self._stages: dict[Stage, Sizes] = {}
        self._may_open = True
        self._too_wide: list[Form] = []

    def stage_for(self, *feeds: Any, compares: bool) -> tuple[Stage, list[Data | None]]:
        """And the data. Only the first of the `feeds` counts if it is None.

        One that `compares` does so even if nothing seems to have changed.
        """
        self._captures = self._captures or Captures(f.watched or f.own for f in self._functions)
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

    def _stage_for(self, feeds: Sequence[Any]) -> tuple[Stage, list[Data | None]]:
        data, form = self._read(feeds, narrow=False)
        if any(each and each.is_wide for each in data):
            try:
                if not any(joined(form, each) is not None for each in self._too_wide):
                    return self._chosen(form, data), data
            except InputError:
                self._too_wide.append(form)
            data, form = self._read(feeds, narrow=True)
        return self._chosen(form, data), data

    def _read(self, feeds: Sequence[Any], *, narrow: bool) -> tuple[list[Data | None], Form]:
        dtype = self._layouts[0].dtype
        data = [
            None if index and each is None else Data(each, dtype, narrow=narrow)
            for index, each in enumerate(feeds)
        ]
        return data, common_form([each.form for each in data if each])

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
                stage = stage or Stage([f.function for f in self._functions], form, self._layouts)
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
    own = tf.nest.flatten(_call(stage, traced, given, batch))
    expected = _flat([own[index] for index in places])
    if np.array_equal(found, expected) or agrees(measure, expected, rounding_of(tensors)):
        return True
    shown = (np.array2string(np.squeeze(each), threshold=6) for each in (expected, found))
    raise _Differs(
        "The {} is {} in an eager call, but {} when it is traced.".format(traced.name, *shown)
        + _WAYS_OUT
    )


def _call(stage: Stage, traced: Traced, given: Any, batch: Any) -> Any:
    calls = [(traced.own, arguments) for arguments in eager_arguments(given, batch)]
    # Some code, such as `tf.gradients`, runs only in a graph. This one has every size.
    calls.append((tf.function(traced.function, autograph=False), calls[-1][1]))
    errors = []
    for function, arguments in calls:
        try:
            with stage.putting_back():
                return tf.nest.map_structure(_value, function(*arguments))  # type: ignore[misc]
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
    raise InputError(f"The {traced.name} fails in an eager call: {cause(errors[-2])}.") from errors[
        -2
    ]


def _value(result: Any) -> Any:
    return result.numpy() if hasattr(result, "numpy") else result


def _flat(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(each).astype(np.float64) for each in arrays])
