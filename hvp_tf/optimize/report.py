"""What a step did."""

from __future__ import annotations

import dataclasses
import enum

from hvp_tf.curvature.product import Route
from hvp_tf.solvers.solution import Status


class Reason(enum.Enum):
    """Why a step was accepted or rejected. After a line search, it is the last candidate's."""

    ACCEPTED = "the loss fell, and the constraint holds"
    ZERO_GRADIENT = "the gradient is zero"
    NEGATIVE_CURVATURE = "the curvature along the gradient is not positive: raise the damping"
    NOT_FINITE = "the loss, the constraint or a derivative is NaN or infinite"
    CONSTRAINT_VIOLATED = "the constraint is over its bound"
    NO_IMPROVEMENT = "the loss did not fall"
    COST_VIOLATED = "the cost is over its bound, and did not fall"


class CostCase(enum.Enum):
    """Which case of Constrained Policy Optimization gave the step, given the cost's bound."""

    SLACK = "the plain step meets it"
    TIGHT = "the step ends on it"
    RECOVERY = "no point of the region meets it, so the step only lowers the cost"


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What a step did. `loss_after` and `constraint` are measured where it left the variables."""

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
    # For a step with a cost: its value as the step left it, and the case, if there was a direction.
    cost: float | None = None
    cost_case: CostCase | None = None
    # A `TrustRegion`'s λ and ν: the full step x has λ·(A + damping·I)·x = ∇loss + ν·∇cost. With no
    # cost, ν is 0. None where the solve failed, and for a recovery, whose problem has no solution.
    multipliers: tuple[float, float] | None = None

    def __str__(self) -> str:
        why = self.reason.value
        if self.accepted and not self.loss_after < self.loss_before and self.cost_case:
            why = "the cost fell, and the constraint holds"
        case = f" ({self.cost_case.value})" if self.cost_case else ""
        cost = "" if self.cost is None else f", cost {self.cost:.6g}{case}"
        return (
            f"Step {'accepted' if self.accepted else 'refused'} after {self.backtracks} "
            f"backtracks: {why}. Loss {self.loss_before:.6g} -> "
            f"{self.loss_after:.6g}, constraint {self.constraint:.4g}{cost}; solver "
            f"{self.status.name} in {self.iterations} iterations, by {self.route.name} products."
        )
