"""A constructor's call, put off until the data show what to trace its functions on."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Generic, Iterator, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.eager.stage import Stage
from hvp_tf.eager.traces import Traced, Traces
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout, is_eager
from hvp_tf.graph.likeness import alike
from hvp_tf.runtime import sessions

_Made = TypeVar("_Made")


def is_function(value: Any, params: Layout) -> bool:
    """Whether `value` is eager code's way to give a tensor."""
    return callable(value) and is_eager(params)


def traced(function: Any, name: str) -> Traced | None:
    if not (function is None or callable(function)):
        raise InputTypeError(
            f"{name} must be a function of a batch, since the loss is one, but is {function!r}."
        )
    if function is None:
        return None
    return Traced(
        compat.autographed(function), getattr(function, "python_function", function), name
    )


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
            carried = stage.carried if stage.carries else None
            fed = (each and each.feeds(stage.inputs, carried) for each in data)
            yield (stage.made, stage.session, *fed)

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
    if is_eager_value(value):
        return Traced(lambda *batch: tf.convert_to_tensor(value))
    return value
