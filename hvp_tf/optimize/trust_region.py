"""The TRPO update."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, Iterable

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.fisher import Fisher
from hvp_tf.curvature.solving import check_preconditioner
from hvp_tf.eager.recipe import is_function, traced
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.layout import check_scalar, same_variables
from hvp_tf.graph.settings import check_count, check_setting
from hvp_tf.optimize.costs import FullStep, multiplier, within_cost
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.eager import EagerStep
from hvp_tf.optimize.line_search import LineSearch
from hvp_tf.optimize.programs import Problem
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.step import Step
from hvp_tf.rules.rule import epsilon
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import check_all_reduce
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

    With a `cost`, the step is that of Constrained Policy Optimization: it also keeps the cost at or
    below `max_cost`, which may be a tensor, and lowers a cost that is above it.

    In eager code, the loss, the constraint and the cost are functions of a batch.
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
        curvature: Curvature | None = None,
        preconditioner: Any = None,
        all_reduce: Callable[[np.ndarray], np.ndarray] | None = None,
        hold_stopped: bool = True,
        cost: tf.Tensor | None = None,
        max_cost: Any = None,
    ) -> None:
        self.params = params = as_params(params, loss)
        check_count(cg_iterations, "cg_iterations", least=1)
        check_preconditioner(preconditioner)
        check_all_reduce(all_reduce)
        if (cost is None) != (max_cost is None):
            raise InputError("Give both cost and max_cost, or neither.")
        # Below this relative residual, further iterations would fit only rounding.
        stopping = Stopping(cg_iterations, relative=8 * epsilon(params.dtype))
        search = LineSearch(backtrack_ratio, max_backtracks)

        def new_step(params: FlatParams, **given: Any) -> Step:
            problem = _checked(Problem(params, stopping=stopping, way_out=_WAY_OUT, **given))
            return Step("TrustRegion", problem, _to_the_edge, search, all_reduce=all_reduce)

        given = {"loss": loss, "constraint": constraint, "bound": max_constraint}
        given.update(curvature=curvature, damping=damping, preconditioner=preconditioner)
        given.update(hold_stopped=hold_stopped, cost=cost, max_cost=0 if cost is None else max_cost)
        self._step: Step | EagerStep
        if is_function(loss, params):
            given.update({k: traced(given[k], k) for k in ("loss", "constraint", "cost")})
            self._step = EagerStep(new_step, params, **given)
        else:
            self._step = new_step(params, **given)

    def build(self) -> TrustRegion:
        """Adds every op that `step` and `propose` need."""
        self._step.build()
        return self

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step, or leaves the variables exactly as they are and says why.

        `curvature_feeds`, such as a subsample, take the place of `feeds` in the products.
        """
        direction, report = self._step.take(feeds, session, curvature_feeds)
        full = _full_step(direction)
        return dataclasses.replace(report, cost_case=full.case, multipliers=full.multipliers)

    def propose(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> np.ndarray:
        """The scaled natural gradient, which a full step subtracts from θ. Writes nothing."""
        direction, _ = self._step.take(feeds, session, curvature_feeds, moves=False)
        move = _to_the_edge(direction)
        if move is Reason.ZERO_GRADIENT:
            return direction.scaled(0)
        if isinstance(move, Reason):
            raise HvpError(f"There is no step to propose: {move.value}.")
        return move


def _checked(problem: Problem) -> Problem:
    """The same problem, with the default curvature if it has none."""
    params, curvature = problem.params, problem.curvature
    check_scalar(problem.loss, "The loss", params.graph)
    check_scalar(problem.constraint, "The constraint", params.graph)
    check_setting(problem.bound, "max_constraint", params.graph)
    check_setting(problem.damping, "damping", params.graph)
    if problem.cost is not None:
        check_scalar(problem.cost, "The cost", params.graph)
    if compat.is_tensor(problem.max_cost):
        check_scalar(problem.max_cost, "max_cost", params.graph)
    elif np.ndim(problem.max_cost) or np.asarray(problem.max_cost).dtype.kind not in "iuf":
        raise InputTypeError(f"max_cost must be a number, got {problem.max_cost!r}.")
    if curvature is None:
        return dataclasses.replace(problem, curvature=Fisher(problem.constraint, params))
    if not isinstance(curvature, Curvature):
        raise InputTypeError(f"curvature must be an operator, such as Hessian, got {curvature!r}.")
    if not same_variables(params, curvature.params):
        raise InputError("curvature must be over the same variables as params, in the same order.")
    if compat.is_tensor(curvature.damping) or curvature.damping:
        raise InputError("curvature must be undamped. Give the damping to TrustRegion instead.")
    return problem


def _to_the_edge(direction: Direction) -> np.ndarray | Reason:
    return _full_step(direction).move


def _full_step(direction: Direction) -> FullStep:
    if direction.cost:
        return within_cost(direction, direction.cost)
    obstacle = direction.obstacle
    if obstacle:
        return FullStep(obstacle, None, (0.0, 0.0) if obstacle is Reason.ZERO_GRADIENT else None)
    curvature = direction.curvature
    if not curvature > 0:
        return FullStep(Reason.NEGATIVE_CURVATURE)
    move = direction.scaled(math.sqrt(2 * direction.bound / curvature))
    of_region = multiplier(math.sqrt(curvature), math.sqrt(2 * direction.bound))
    return FullStep(move, multipliers=(of_region, 0.0))
