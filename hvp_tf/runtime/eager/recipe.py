"""A constructor's call, put off until the data show what to trace its functions on."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from typing import Any, Callable, Generic, Iterator, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout, is_eager
from hvp_tf.graph.likeness import alike
from hvp_tf.runtime import sessions
from hvp_tf.runtime.eager.data import Data, common_form, joined
from hvp_tf.runtime.eager.stage import Stage

_Made = TypeVar("_Made")


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """Stands for what `function` returns for a batch."""

    function: Callable[..., Any]


def is_function(value: Any, params: Layout) -> bool:
    """Whether `value` is eager code's way to give a tensor."""
    return callable(value) and is_eager(params)


def traced(function: Any, name: str) -> Traced | None:
    if not (function is None or callable(function)):
        raise InputTypeError(
            f"{name} must be a function of a batch, since the loss is one, but is {function!r}."
        )
    return None if function is None else Traced(compat.autographed(function))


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
        self._made: list[tuple[Stage, _Made]] = []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def on(self, session: Any, feeds: Any, *others: Any) -> Iterator[tuple[Any, ...]]:
        """What was built, its session, and each of the feeds for it. Callers take turns."""
        sessions.check_absent(session)
        if not tf.executing_eagerly():
            raise InputError(sessions.IN_FUNCTION)
        dtype = self._parts(Layout)[0].dtype
        data = [Data(feeds, dtype), *(None if e is None else Data(e, dtype) for e in others)]
        with self._lock:
            stage, made = self._made_for(common_form([each.form for each in data if each]))
            stage.load()
            yield (made, stage.session, *(each and each.feeds(stage.inputs) for each in data))

    def _made_for(self, form: Any) -> tuple[Stage, _Made]:
        """A size that has changed once is left open from then on."""
        for index, (stage, made) in enumerate(self._made):
            both = joined(stage.form, form)
            if both == stage.form:
                return stage, made
            if both is not None:
                form = both
                del self._made[index]
                break
        functions = dict.fromkeys(each.function for each in self._parts(Traced))
        stage = Stage(list(functions), form, self._parts(Layout))
        with stage.session.graph.as_default():
            self._made.append((stage, self._made_in(stage)))
        return self._made[-1]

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


def _deferred(value: Any) -> Any:
    if compat.is_eager(value) or compat.is_keras_variable(value):
        return Traced(lambda *batch: tf.convert_to_tensor(value))
    return value
