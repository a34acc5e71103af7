"""What a solve returns, and when it stops."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import numpy as np

from hvp_tf import compat


class Status(enum.IntEnum):
    """Why a solve ended."""

    CONVERGED = 0
    MAX_ITERATIONS = 1
    NEGATIVE_CURVATURE = 2
    NOT_FINITE = 3


@compat.fetchable
@dataclasses.dataclass(frozen=True)
class Solution:
    """The result of a solve: tensors, or their values once `session.run` has fetched it.

    `x` is the last finite iterate, reached after `iterations` updates, and `residual_norm` is
    ‖b − A·x‖ as the recurrence tracks it.
    """

    x: Any
    status: Any
    iterations: Any
    residual_norm: Any

    def __post_init__(self) -> None:
        if isinstance(self.status, np.integer):
            object.__setattr__(self, "status", Status(int(self.status)))


@dataclasses.dataclass(frozen=True)
class Stopping:
    """A solve has converged when ‖r‖ ≤ max(relative·‖b‖, absolute)."""

    max_iterations: Any
    relative: Any = 0.0
    absolute: float = 0.0
    at_negative_curvature: bool = True


def least_tolerance(dtype: Any) -> float:
    """Below this the squared residual underflows, and would pass for zero curvature."""
    return float(np.finfo(dtype).eps) ** 2
