"""Backtracking under a constraint."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.solvers.cg import dot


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
