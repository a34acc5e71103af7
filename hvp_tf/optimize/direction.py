"""A solved direction, and the backtracking line search along it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.solvers.cg import dot
from hvp_tf.solvers.solution import Solution, Status


@dataclasses.dataclass(frozen=True)
class Direction:
    """The natural gradient `solution.x`, and what was measured on the way to it."""

    parameters: np.ndarray
    loss: float
    constraint: float
    bound: float
    gradient: np.ndarray
    solution: Solution
    residual: np.ndarray
    route: Route
    # The same for a second constraint, with that for its `loss`, and its own `bound`.
    cost: Direction | None = None

    @property
    def curvature(self) -> float:
        """xᵀ·A·x, which needs no further product: A·x = g − r."""
        return dot(self.solution.x, self.gradient - self.residual)

    @property
    def obstacle(self) -> Reason | None:
        """Why there is no direction to search along, if there is none."""
        if self.solution.status is Status.NOT_FINITE or not math.isfinite(self.loss):
            return Reason.NOT_FINITE
        if not self.gradient.any():
            return Reason.ZERO_GRADIENT
        return None if self.solution.x.any() else Reason.NEGATIVE_CURVATURE

    def scaled(self, scale: float) -> np.ndarray:
        x = self.solution.x
        return (scale * x.astype(np.float64)).astype(x.dtype)

    def refusal(self, reason: Reason) -> StepReport:
        """The report of a step for which no candidate was tried."""
        return StepReport(
            accepted=False,
            reason=reason,
            loss_before=self.loss,
            loss_after=self.loss,
            expected_improvement=0.0,
            constraint=self.constraint,
            backtracks=0,
            status=self.solution.status,
            iterations=int(self.solution.iterations),
            route=self.route,
            cost=self.cost.loss if self.cost else None,
        )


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
        report, expected = direction.refusal(Reason.NO_IMPROVEMENT), dot(direction.gradient, move)
        for attempt in range(self.tries):
            fraction = float(self.ratio) ** attempt
            parameters = direction.parameters - fraction * move
            loss, *readings = map(float, evaluate(parameters))
            cost, constraint = readings.pop(0) if direction.cost else None, float(np.max(readings))
            is_finite = (
                np.isfinite(loss + constraint + (cost or 0)) and np.isfinite(parameters).all()
            )
            reason = _verdict(direction, loss, constraint, cost) if is_finite else Reason.NOT_FINITE
            rejections = attempt + (reason is not Reason.ACCEPTED)
            report = dataclasses.replace(
                report, reason=reason, expected_improvement=expected, backtracks=rejections
            )
            is_tolerated = self.accepts_violation and rejections == self.tries
            if reason is Reason.ACCEPTED or (is_tolerated and reason is not Reason.NOT_FINITE):
                after: dict[str, Any] = {"loss_after": loss, "constraint": constraint, "cost": cost}
                after.update(accepted=True, expected_improvement=expected * fraction)
                return dataclasses.replace(report, **after), parameters
        return report, direction.parameters


def _verdict(before: Direction, loss: float, constraint: float, cost: Any) -> Reason:
    if constraint > before.bound:
        return Reason.CONSTRAINT_VIOLATED
    if before.cost and before.cost.loss > before.cost.bound:  # Then the loss may have to rise.
        return Reason.ACCEPTED if cost < before.cost.loss else Reason.COST_VIOLATED
    if before.cost and cost > before.cost.bound:
        return Reason.COST_VIOLATED
    return Reason.ACCEPTED if loss < before.loss else Reason.NO_IMPROVEMENT
