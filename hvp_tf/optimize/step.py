"""The one step, of which each optimizer is a setting: solve, scale, search, and write."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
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
from hvp_tf.runtime.team import Memo, Team, team_for
from hvp_tf.solvers.cg import ArrayFunction, dot

_Self = TypeVar("_Self", bound="Optimizer")
# The share of the last solution that the next solve starts from.
_WARMTH = 0.95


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
    # A `LineSearch`, or another object with its `along`.
    search: Any
    # In the place of `params.set`.
    write: Callable[[np.ndarray], Any] | None = None
    all_reduce: Any = None
    # For a problem without a damping: what gives one and a guess at x, and what sees the outcome.
    recall: Callable[[Team, Any], tuple[float, np.ndarray]] | None = None
    learn: Callable[[Direction, StepReport, Team, Any], None] | None = None
    new_programs: Callable[[Problem], Any] = StepPrograms
    # Gives the direction, and the function that the search calls for each candidate.
    find: Callable[..., tuple[Direction, Callable[..., Any]]] = find_direction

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
            direction, evaluate = self.find(
                programs, feeds, curvature_feeds, session, team, multiply, memory
            )
            move = self.scale(direction) if moves else Reason.NO_IMPROVEMENT
            if isinstance(move, Reason):
                return direction, direction.refusal(move)
            report, parameters = self.search.along(direction, move, evaluate)
            if report.accepted:
                team.write(lambda: write(parameters))
            if self.learn:
                self.learn(direction, report, team, session)
            return direction, report

        # Threads that meet in `all_reduce`, each with its own session, must overlap.
        with self._locks.setdefault(session if self.all_reduce else self, threading.RLock()):
            return team.retry_after_faults(attempt)

    def _build_programs(self) -> Any:
        if not self.write:
            self.problem.params.build()
        return self.new_programs(self.problem)


class Optimizer:
    """Takes the step `build(params, **arguments)`. In eager code, it builds one for each trace."""

    def __init__(
        self, build: Callable[..., Step], params: FlatParams, is_eager: bool, **arguments: Any
    ) -> None:
        def on_twins(twins: FlatParams, **tensors: Any) -> Step:
            return dataclasses.replace(build(twins, **tensors), write=params.set)

        self.params, self._count = params, itertools.count()
        for name in {"curvature", "preconditioner"} & set(arguments) if is_eager else ():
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


class Damped(Optimizer):
    """Its `damping` adapts. A subclass gives `_recall` and `_learn` to its step."""

    _next_damping: Callable[..., float]

    def __init__(self, name: str, build: Any, params: Any, is_eager: bool, **given: Any) -> None:
        damping = given.pop("damping")
        check_number(damping, "damping", positive=True)
        # A damping that the user has set goes before a saved one.
        self._damping, self._is_set_by_user, self._has_stepped = float(damping), False, False
        self._last_solution = np.zeros(params.size, params.dtype.as_numpy_dtype)
        self._memo: Any = None if is_eager else Memo(name, params, params.size + 1)
        super().__init__(build, params, is_eager, **given)

    @property
    def damping(self) -> float:
        return self._damping

    @damping.setter
    def damping(self, value: float) -> None:
        self._damping, self._is_set_by_user = value, True

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step. If it is rejected, no variable changes, and the report says why.

        `curvature_feeds`, such as a subsample, take the place of `feeds` in the products.
        """
        check_number(self.damping, "damping", positive=True)
        _, report = self._take(feeds, session, curvature_feeds)
        return dataclasses.replace(report, constraint=math.nan)

    def _recall(self, team: Team, session: Any) -> tuple[float, np.ndarray]:
        state = np.append(self._last_solution, np.float64(self._damping))
        saved = self._memo.values.get(session) if self._is_saved_by(team) else None
        if saved is not None and saved[-1]:
            state = np.append(saved[:-1], self._damping) if self._is_set_by_user else saved
        # The workers must agree. Where nothing is saved, one that was restarted takes the others'.
        state = team.combine(state, 1.0 if self._has_stepped else 1e-100, "share a damping")
        self._damping = float(state[-1])
        return self._damping, _WARMTH * state[:-1].astype(self._last_solution.dtype)

    def _learn(self, direction: Direction, report: StepReport, team: Team, session: Any) -> None:
        self._last_solution = direction.solution.x * (report.accepted and not report.backtracks)
        self._damping = self._next_damping(direction, report)
        self._has_stepped, self._is_set_by_user = True, False
        if self._is_saved_by(team):
            state = np.append(self._last_solution, np.float64(self._damping))
            team.write(lambda: self._memo.values.set(state, session))

    def _is_saved_by(self, team: Team) -> bool:
        return bool(team.is_cluster and self._memo and self._memo.variable is not None)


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
