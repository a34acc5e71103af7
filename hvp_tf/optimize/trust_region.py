"""The TRPO update."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Iterable

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.fisher import Fisher
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.layout import check_scalar, same_variables
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.graph.settings import check_count, check_number, check_setting
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.update import Update
from hvp_tf.optimize.update_ops import SolveOps, UpdateOps
from hvp_tf.rules.rule import epsilon
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import Result, team_for
from hvp_tf.solvers.cg import check_preconditioner
from hvp_tf.solvers.solution import Stopping

_WAY_OUT = (
    "Pass curvature=hvp_tf.FiniteDifference(constraint, params), which needs only first "
    "derivatives, or write this part of the model with plain ops."
)


class TrustRegion:
    """Lowers `loss` while `constraint` stays at or below `max_constraint`.

    A step solves (A + damping·I)·x = g, scales x so that ½·xᵀ(A + damping·I)x = max_constraint,
    and tries θ − backtrack_ratioᵏ·x for k below `max_backtracks`. Candidates are evaluated on a
    copy of the graph, and the variables are written once, if one is accepted.

    In that copy, results of `stop_gradient` keep their values at θ, unless `hold_stopped` is False.
    The constraint must hold both so and as a run after the step would find it.

    `max_constraint` and `damping` may be tensors. `curvature` is A, an undamped operator, by
    default `Fisher(constraint, params)`. `preconditioner` is as for `cg`. `all_reduce` averages an
    array over processes that each hold a copy of the variables and their own rows. In a cluster's
    session, all the workers step shared variables together, each with its own feeds.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        constraint: tf.Tensor,
        params: Iterable[Any],
        *,
        max_constraint: Any = 0.01,
        damping: Any = 0.01,
        cg_iterations: int = 10,
        backtrack_ratio: float = 0.8,
        max_backtracks: int = 15,
        curvature: Operator | None = None,
        preconditioner: Any = None,
        all_reduce: Callable[[np.ndarray], np.ndarray] | None = None,
        hold_stopped: bool = True,
    ) -> None:
        self._params = params = as_params(params)
        check_scalar(loss, "The loss", params.graph)
        check_scalar(constraint, "The constraint", params.graph)
        check_setting(max_constraint, "max_constraint", params.graph)
        check_setting(damping, "damping", params.graph)
        check_search(cg_iterations, backtrack_ratio, max_backtracks)
        check_preconditioner(preconditioner)
        if all_reduce is not None and not callable(all_reduce):
            raise InputTypeError(f"all_reduce must be a function, got {all_reduce!r}.")
        operator = Fisher(constraint, params) if curvature is None else curvature
        _check_curvature(operator, params)
        self._ratio = float(backtrack_ratio)
        self._tries = max_backtracks
        self._all_reduce = all_reduce

        stopping = Stopping(cg_iterations, relative=_tolerance(params.dtype))

        def build() -> tuple[UpdateOps, SolveOps]:
            with hoisted(params.graph, "TrustRegion"):
                params.build()
                tensors = [tf.convert_to_tensor(each) for each in (loss, constraint)]
                point = operator._point(tensors, _WAY_OUT)
                ops = UpdateOps(point, params, tensors[0], tensors[1], max_constraint, hold_stopped)
                return ops, SolveOps(
                    point, ops.gradient, operator, damping, stopping, preconditioner
                )

        self._ops = Once(build)

    @property
    def params(self) -> FlatParams:
        return self._params

    def build(self) -> TrustRegion:
        """Adds every op that `step` and `propose` need."""
        self._ops()
        return self

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step, or leaves the variables exactly as they are and says why.

        `curvature_feeds`, such as a subsample, take the place of `feeds` in the products.
        """
        session = sessions.resolve(session, self._params.graph)

        def take(update: Update, direction: Direction) -> StepReport:
            obstacle = _obstacle(direction)
            if obstacle:
                return direction.refusal(obstacle)
            write = functools.partial(self._params.set, session=session)
            step = _to_the_edge(direction)
            return update.take(direction, step, write, ratio=self._ratio, tries=self._tries)

        return self._solve(feeds, session, curvature_feeds, take)

    def propose(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> np.ndarray:
        """The scaled natural gradient, which a full step subtracts from θ. Writes nothing."""
        session = sessions.resolve(session, self._params.graph)
        direction = self._solve(feeds, session, curvature_feeds, lambda _, direction: direction)
        obstacle = _obstacle(direction)
        if obstacle is Reason.ZERO_GRADIENT:
            return direction.scaled(0)
        if obstacle:
            raise HvpError(f"There is no step to propose: {obstacle.value}.")
        return _to_the_edge(direction)

    def _solve(
        self,
        feeds: Feeds,
        session: Any,
        curvature_feeds: Feeds,
        then: Callable[[Update, Direction], Result],
    ) -> Result:
        ops, solver = self._ops()
        team = team_for(session, self._params, self._all_reduce)

        def attempt() -> Result:
            update = Update(ops, solver, feeds, session, team)
            return then(update, update.direction(solver, curvature_feeds))

        return team.persevere(attempt)


def check_search(cg_iterations: Any, backtrack_ratio: Any, max_backtracks: Any) -> None:
    check_count(cg_iterations, "cg_iterations", least=1)
    check_count(max_backtracks, "max_backtracks")
    check_number(backtrack_ratio, "backtrack_ratio", positive=True)
    if backtrack_ratio >= 1:
        raise InputError(f"backtrack_ratio must be below 1, got {backtrack_ratio}.")


def _tolerance(dtype: tf.DType) -> float:
    """The relative residual below which further iterations would fit only rounding."""
    return 8 * epsilon(dtype)


def _check_curvature(curvature: Any, params: FlatParams) -> None:
    if not isinstance(curvature, Operator):
        raise InputTypeError(f"curvature must be an operator, such as Hessian, got {curvature!r}.")
    if not same_variables(params, curvature.params):
        raise InputError("curvature must be over the same variables as params, in the same order.")
    if compat.is_tensor(curvature._damping) or curvature._damping:
        raise InputError("curvature must be undamped. Give the damping to TrustRegion instead.")


def _obstacle(direction: Direction) -> Reason | None:
    return direction.obstacle or (None if direction.curvature > 0 else Reason.NEGATIVE_CURVATURE)


def _to_the_edge(direction: Direction) -> np.ndarray:
    return direction.scaled(math.sqrt(2 * direction.bound / direction.curvature))
