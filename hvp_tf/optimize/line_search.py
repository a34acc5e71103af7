"""Backtracking under a constraint."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.solvers.host_cg import dot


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

        `evaluate` gives the loss at a parameter vector, and then each reading of the constraint.
        """
        report, expected = direction.refusal(Reason.NO_IMPROVEMENT), dot(direction.gradient, move)
        for attempt in range(self.tries):
            fraction = float(self.ratio) ** attempt
            parameters = direction.parameters - fraction * move
            loss, *readings = map(float, evaluate(parameters))
            constraint = float(np.max(readings))
            if not (np.isfinite([loss, constraint]).all() and np.isfinite(parameters).all()):
                reason = Reason.NOT_FINITE
            elif constraint > direction.bound:
                reason = Reason.CONSTRAINT_VIOLATED
            else:
                reason = Reason.ACCEPTED if loss < direction.loss else Reason.NO_IMPROVEMENT
            rejections = attempt + (reason is not Reason.ACCEPTED)
            report = dataclasses.replace(
                report, reason=reason, expected_improvement=expected, backtracks=rejections
            )
            is_tolerated = self.accepts_violation and rejections == self.tries
            if reason is Reason.ACCEPTED or (is_tolerated and reason is not Reason.NOT_FINITE):
                after: dict[str, Any] = {"loss_after": loss, "constraint": constraint}
                after.update(accepted=True, expected_improvement=expected * fraction)
                return dataclasses.replace(report, **after), parameters
        return report, direction.parameters
