"""A solved direction, and what can be said of a step along it."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from hvp_tf.curvature.product import Route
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
