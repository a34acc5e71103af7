"""What a step did."""

from __future__ import annotations

import dataclasses
import enum

from hvp_tf.curvature.product import Route
from hvp_tf.solvers.solution import Status


class Reason(enum.Enum):
    """Why a step was taken or refused. After a line search, it speaks of the last candidate."""

    ACCEPTED = "the loss fell, and the constraint holds"
    ZERO_GRADIENT = "the gradient is zero"
    NEGATIVE_CURVATURE = "the curvature along the gradient is not positive: raise the damping"
    NOT_FINITE = "the loss, the constraint or a derivative is NaN or infinite"
    CONSTRAINT_VIOLATED = "the constraint is over its bound"
    NO_IMPROVEMENT = "the loss did not fall"


@dataclasses.dataclass(frozen=True)
class StepReport:
    """`loss_after` and `constraint` are those of the variables as the step left them."""

    accepted: bool
    reason: Reason
    loss_before: float
    loss_after: float
    # The fall in the loss that the gradient predicts: for the step taken, or else the full one.
    expected_improvement: float
    constraint: float
    # How many candidates were rejected.
    backtracks: int
    status: Status
    iterations: int
    route: Route

    def __str__(self) -> str:
        return (
            f"Step {'accepted' if self.accepted else 'refused'} after {self.backtracks} "
            f"backtracks: {self.reason.value}. Loss {self.loss_before:.6g} -> "
            f"{self.loss_after:.6g}, constraint {self.constraint:.4g}; solver "
            f"{self.status.name} in {self.iterations} iterations, by {self.route.name} products."
        )
