"""What a solve returns, and when it stops."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import numpy as np

from hvp_tf import compat


class Status(enum.IntEnum):
    """Why conjugate gradient stopped."""

    CONVERGED = 0
    MAX_ITERATIONS = 1
    NEGATIVE_CURVATURE = 2
    NOT_FINITE = 3


@compat.fetchable
@dataclasses.dataclass(frozen=True)
class Solution:
    """The result of a solve. `cg` returns one of tensors, which `session.run` can fetch whole.

    `x` is the last finite iterate, `status` is a `Status`, and `iterations` counts the updates of
    x. `residual_norm` is the solver's running estimate of ‖b − A·x‖, which rounding can make low.
    For many columns, these are the worst status, the most iterations, and each one's true norm.
    """

    x: Any
    status: Any
    iterations: Any
    residual_norm: Any

    def __post_init__(self) -> None:
        if isinstance(self.status, (int, np.integer)):
            object.__setattr__(self, "status", Status(int(self.status)))


@dataclasses.dataclass(frozen=True)
class Stopping:
    """A solve has converged when ‖r‖ ≤ max(relative·‖b‖, absolute)."""

    max_iterations: Any
    relative: Any = 0.0
    absolute: float = 0.0
    at_negative_curvature: bool = True
