"""A step on eager variables, whose loss is a function of a batch."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable

from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.recipe import Recipe
from hvp_tf.eager.traces import Traced
from hvp_tf.errors import InputTypeError
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import StepReport
from hvp_tf.optimize.step import Step
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams


class EagerStep:
    """The step `build(params, **arguments)`, which reads the twins and writes `params`."""

    def __init__(self, build: Callable[..., Step], params: FlatParams, **arguments: Any) -> None:
        def graph_form(twins: FlatParams, **tensors: Any) -> Step:
            return dataclasses.replace(build(twins, **tensors), write=params.set)

        for name in arguments.keys() & {"curvature", "preconditioner"}:
            arguments[name] = _matrix(arguments[name], name, params)
        self._recipe, self._steps = Recipe(graph_form, params, **arguments), itertools.count()

    def build(self) -> None:
        """There is no graph that the user could finalise."""

    def take(
        self, feeds: Feeds, session: Any, curvature_feeds: Feeds = None, *, moves: bool = True
    ) -> tuple[Direction, StepReport]:
        staged = self._recipe.on(session, feeds, curvature_feeds, step=next(self._steps))
        with staged as (step, session, feeds, sample):
            return step.take(feeds, session, sample, moves=moves)


def _matrix(given: Any, name: str, params: FlatParams) -> Any:
    """An operator or a function of a vector may use eager tensors, so it is traced too."""
    if isinstance(given, Operator):
        if not given.recipe:
            raise InputTypeError(f"{name} must be made from a function, since the loss is one.")
        return given.recipe
    if not callable(given):
        return given

    def template(*batch: Any) -> list[tf.Tensor]:
        vector = tf.placeholder(params.dtype, [params.size], name="vector")
        return [vector, given(vector)]

    def as_function(ends: list[tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
        return lambda v: Replay(ends[1:], [(ends[0], v)], Copier()).results[0]

    return Recipe(as_function, Traced(template, watched=given))
