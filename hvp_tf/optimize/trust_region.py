"""The updates of TRPO and CPO."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, Iterable, NamedTuple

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
from hvp_tf.optimize.direction import Direction, Problem
from hvp_tf.optimize.report import CostCase, Reason, StepReport
from hvp_tf.optimize.step import LineSearch, Optimizer, Step
from hvp_tf.rules.rule import epsilon
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import check_all_reduce
from hvp_tf.solvers.cg import dot
from hvp_tf.solvers.solution import Stopping

_WAY_OUT = (
    "Pass curvature=hvp_tf.FiniteDifference(constraint, params), which needs only first "
    "derivatives, or write this part of the model with plain ops."
)


class TrustRegion(Optimizer):
    """Lowers `loss` while `constraint` stays at or below `max_constraint`, as TRPO does.

    A step solves (A + damping·I)·x = ∇loss, scales x so that ½·xᵀ(A + damping·I)x = max_constraint,
    and tries θ − backtrack_ratioᵏ·x for k below `max_backtracks`. Candidates are evaluated on a
    copy of the graph, and the variables are written once, if one is accepted.

    For a candidate, results of `stop_gradient` keep their values at θ, unless `hold_stopped` is
    False. The bound is checked twice: with those values frozen, and with them computed again.

    `curvature` is A, an undamped operator, by default `Fisher(constraint, params)`.
    `preconditioner` is as for `cg`. `max_constraint`, `damping` and `max_cost` may be tensors.

    With a `cost`, the step is that of Constrained Policy Optimization: it also keeps the cost at or
    below `max_cost`, and lowers a cost that is above it.

    If several processes each have their own data and a copy of the variables, pass `all_reduce`, a
    function that averages an array over them. The workers of a cluster need none.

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
        params = as_params(params, loss)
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
            return Step(
                "TrustRegion", problem, lambda d: _full_step(d).move, search, all_reduce=all_reduce
            )

        given = {"loss": loss, "constraint": constraint, "bound": max_constraint}
        given.update(curvature=curvature, damping=damping, preconditioner=preconditioner)
        given.update(hold_stopped=hold_stopped, cost=cost, max_cost=0 if cost is None else max_cost)
        is_eager = is_function(loss, params)
        if is_eager:
            given.update({k: traced(given[k], k) for k in ("loss", "constraint", "cost")})
        super().__init__(new_step, params, is_eager, **given)

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step. If it is rejected, no variable changes, and the report says why.

        `curvature_feeds`, such as a subsample, take the place of `feeds` in the products.
        """
        direction, report = self._take(feeds, session, curvature_feeds)
        full = _full_step(direction)
        return dataclasses.replace(report, cost_case=full.case, multipliers=full.multipliers)

    def propose(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> np.ndarray:
        """Returns what a step would subtract from θ before backtracking. No variable changes."""
        direction, _ = self._take(feeds, session, curvature_feeds, moves=False)
        move = _full_step(direction).move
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


def _full_step(direction: Direction) -> _FullStep:
    if direction.cost:
        return _within_cost(direction, direction.cost)
    obstacle = direction.obstacle
    if obstacle:
        return _FullStep(obstacle, None, (0.0, 0.0) if obstacle is Reason.ZERO_GRADIENT else None)
    curvature = direction.curvature
    if not curvature > 0:
        return _FullStep(Reason.NEGATIVE_CURVATURE)
    move = direction.scaled(math.sqrt(2 * direction.bound / curvature))
    of_region = _multiplier(math.sqrt(curvature), math.sqrt(2 * direction.bound))
    return _FullStep(move, multipliers=(of_region, 0.0))


class _FullStep(NamedTuple):
    """The solution of the linearised problem, which the line search starts from."""

    # The vector that it subtracts, or why there is none.
    move: np.ndarray | Reason
    case: CostCase | None = None
    multipliers: tuple[float, float] | None = None


def _multiplier(slope: float, radius: float) -> float:
    """The λ for which a step of slope/λ reaches the radius."""
    return float(slope and (slope / radius if radius else math.inf))


def _within_cost(loss: Direction, cost: Direction) -> _FullStep:
    """The step of Constrained Policy Optimization (Achiam et al., 2017).

    It lies in the plane of A⁻¹g and A⁻¹b, for the loss's and the cost's gradients g and b. A solve
    that stops early gives another plane, but its residual still tells what A does there. So the
    problem is solved exactly in that plane, and both linearised bounds hold in any case.
    """
    for each in (loss, cost):
        if each.obstacle not in (None, Reason.ZERO_GRADIENT):
            return _FullStep(each.obstacle)
    axes = _axes([each for each in (loss, cost) if each.solution.x.any()])
    if axes is None:
        return _FullStep(Reason.NEGATIVE_CURVATURE)
    g, b = (np.array([dot(each.gradient, axis) for axis in axes]) for each in (loss, cost))
    point, case, multipliers = _in_a_disc(g, b, cost.loss - cost.bound, math.sqrt(2 * loss.bound))
    if not point.any():
        reason = Reason.COST_VIOLATED if cost.loss > cost.bound else Reason.ZERO_GRADIENT
        return _FullStep(reason, case, multipliers)
    move = np.asarray(point[0] * axes[0] + point[1] * axes[1], loss.parameters.dtype)
    return _FullStep(move, case, multipliers)


def _axes(directions: list[Direction]) -> list[np.ndarray] | None:
    """Two orthonormal ones under A, with zeros for any that is missing. None if A is indefinite."""
    if not all(each.curvature > 0 for each in directions):
        return None
    axes, images = [], []
    for each in directions:
        length = math.sqrt(each.curvature)
        axes.append(each.solution.x.astype(np.float64) / length)
        images.append((each.gradient.astype(np.float64) - each.residual) / length)
    if len(axes) == 2:
        cosine, rounding = dot(images[0], axes[1]), np.finfo(directions[0].parameters.dtype).eps
        across = axes[1] - cosine * axes[0]
        # The sine's square. As 1 − cosine², it would lose half of a small angle's digits.
        square = dot(images[1] - cosine * images[0], across)
        if square < -math.sqrt(1000 * rounding):
            return None
        # A is symmetric, so the two cosines differ by the solves' own errors.
        noise = 16 * (4 * rounding + abs(cosine - dot(images[1], axes[0])))
        axes[1:] = [across / math.sqrt(square)] if square > noise**2 else []
    return [*axes, np.zeros(1), np.zeros(1)][:2]


def _in_a_disc(
    g: np.ndarray, b: np.ndarray, excess: float, radius: float
) -> tuple[np.ndarray, CostCase, tuple[float, float] | None]:
    """The u with the largest g·u, where ‖u‖ ≤ radius and b·u ≥ excess. Then λ·u = g + ν·b."""
    plain, normal = (v / (np.hypot(*v) or 1) for v in (g, b))
    if radius * plain @ b >= excess:
        return radius * plain, CostCase.SLACK, (_multiplier(plain @ g, radius), 0.0)
    if radius * normal @ b < excess:
        return radius * normal, CostCase.RECOVERY, None
    across, along = excess / (normal @ b), np.array([-normal[1], normal[0]])
    rest = math.sqrt(max(radius**2 - across**2, 0))
    of_region = _multiplier(abs(g @ along), rest)
    of_cost = max(0.0, float((of_region * across - g @ normal) / (normal @ b)))
    point = across * normal + rest * np.sign(g @ along) * along
    return point, CostCase.TIGHT, (of_region, of_cost)
