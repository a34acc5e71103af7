"""The one step, of which each optimizer is a setting: solve, scale, search, and write."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
import weakref
from typing import Any, Callable, Sequence, TypeVar

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.recipe import Recipe, Traced
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.optimize.direction import Direction, Problem, StepPrograms, find_direction
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.team import Team, team_for
from hvp_tf.solvers.cg import ArrayFunction, dot

_Self = TypeVar("_Self", bound="Optimizer")


@dataclasses.dataclass(frozen=True)
class LineSearch:
    """With `accepts_violation`, the last candidate is taken as long as it is finite."""

    ratio: float
    tries: int
    accepts_violation: bool = False

    def __post_init__(self) -> None:
        check_count(self.tries, "max_backtracks")
        check_number(self.ratio, "backtrack_ratio", positive=True)
        if self.ratio >= 1:
            raise InputError(f"backtrack_ratio must be below 1, got {self.ratio}.")

    def along(
        self, direction: Direction, move: np.ndarray, evaluate: Callable[..., Sequence[Any]]
    ) -> tuple[StepReport, np.ndarray]:
        """The first acceptable one of θ − ratioᵏ·move, or else θ, with its report.

        `evaluate` gives the loss at a parameter vector, the cost if there is one, and then each
        reading of the constraint.
        """
        reason, expected = Reason.NO_IMPROVEMENT, dot(direction.gradient, move)
        for attempt in range(self.tries):
            fraction = float(self.ratio) ** attempt
            parameters = direction.parameters - fraction * move
            loss, *readings = map(float, evaluate(parameters))
            cost, constraint = readings.pop(0) if direction.cost else None, float(np.max(readings))
            is_sound = np.isfinite(loss + constraint + (cost or 0)) & np.isfinite(parameters).all()
            reason = _verdict(direction, loss, constraint, cost) if is_sound else Reason.NOT_FINITE
            is_tolerated = self.accepts_violation and attempt + 1 == self.tries and is_sound
            if reason is Reason.ACCEPTED or is_tolerated:
                rejections = attempt + (reason is not Reason.ACCEPTED)
                report = direction.refusal(reason, expected * fraction, rejections)
                after: Any = {"loss_after": loss, "constraint": constraint, "cost": cost}
                return dataclasses.replace(report, accepted=True, **after), parameters
        return direction.refusal(
            reason, expected if self.tries else 0.0, self.tries
        ), direction.parameters


def _verdict(before: Direction, loss: float, constraint: float, cost: Any) -> Reason:
    if constraint > before.bound:
        return Reason.CONSTRAINT_VIOLATED
    if before.cost and before.cost.loss > before.cost.bound:  # Then the loss may have to rise.
        return Reason.ACCEPTED if cost < before.cost.loss else Reason.COST_VIOLATED
    if before.cost and cost > before.cost.bound:
        return Reason.COST_VIOLATED
    return Reason.ACCEPTED if loss < before.loss else Reason.NO_IMPROVEMENT


@dataclasses.dataclass(eq=False)
class Step:
    """Calls from several threads take turns."""

    name: str
    problem: Problem
    # From a direction to the vector that a full step subtracts, or to why there is none.
    scale: Callable[[Direction], np.ndarray | Reason]
    search: LineSearch
    # In the place of `params.set`.
    write: Callable[[np.ndarray], Any] | None = None
    all_reduce: Any = None
    # For a problem without a damping: what gives one and a guess at x, and what sees the outcome.
    recall: Callable[[Team, Any], tuple[float, np.ndarray]] | None = None
    learn: Callable[[Direction, StepReport, Team, Any], None] | None = None

    def __post_init__(self) -> None:
        self._programs = Lazy(self.problem.params.graph, self.name, self._build_programs)
        self._locks: Any = weakref.WeakKeyDictionary()

    def build(self) -> None:
        self._programs().build()

    def take(
        self,
        feeds: Feeds,
        session: Any,
        curvature_feeds: Feeds = None,
        *,
        multiply: ArrayFunction | None = None,
        moves: bool = True,
    ) -> tuple[Direction, StepReport]:
        """`multiply` is the damped matrix, for a problem without a curvature."""
        params = self.problem.params
        session = sessions.resolve(session, params.graph)
        programs, team = self._programs(), team_for(session, params, self.all_reduce)
        write = self.write or functools.partial(params.set, session=session)

        def attempt() -> tuple[Direction, StepReport]:
            memory = self.recall(team, session) if self.recall else None
            direction, data = find_direction(
                programs, feeds, curvature_feeds, session, team, multiply, memory
            )
            move = self.scale(direction) if moves else Reason.NO_IMPROVEMENT
            if isinstance(move, Reason):
                return direction, direction.refusal(move)
            evaluate = functools.partial(data.total, programs.candidate, name="a candidate")
            report, parameters = self.search.along(direction, move, evaluate)
            if report.accepted:
                team.write(lambda: write(parameters))
            if self.learn:
                self.learn(direction, report, team, session)
            return direction, report

        # Threads that meet in `all_reduce`, each with its own session, must overlap.
        with self._locks.setdefault(session if self.all_reduce else self, threading.RLock()):
            return team.retry_after_faults(attempt)

    def _build_programs(self) -> StepPrograms:
        if not self.write:
            self.problem.params.build()
        return StepPrograms(self.problem)


class Optimizer:
    """Takes the step `build(params, **arguments)`. In eager code, it builds one for each trace."""

    def __init__(
        self, build: Callable[..., Step], params: FlatParams, is_eager: bool, **arguments: Any
    ) -> None:
        def on_twins(twins: FlatParams, **tensors: Any) -> Step:
            return dataclasses.replace(build(twins, **tensors), write=params.set)

        self.params, self._count = params, itertools.count()
        for name in ("curvature", "preconditioner") if is_eager else ():
            arguments[name] = _matrix(arguments[name], name, params)
        self._step = (
            Recipe(on_twins, params, **arguments) if is_eager else build(params, **arguments)
        )

    def build(self: _Self) -> _Self:
        """Adds all the ops of a step, so that the graph can be finalised. Returns `self`."""
        if isinstance(self._step, Step):
            self._step.build()
        return self

    def _take(
        self, feeds: Feeds, session: Any, sample: Feeds, *, moves: bool = True
    ) -> tuple[Direction, StepReport]:
        if isinstance(self._step, Step):
            return self._step.take(feeds, session, sample, moves=moves)
        staged = self._step.on(session, feeds, sample, step=next(self._count))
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
