"""Backtracking under a constraint."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.optimize.report import Reason


@dataclasses.dataclass(frozen=True)
class Candidate:
    parameters: np.ndarray
    fraction: float
    loss: float
    constraint: float
    reason: Reason
    rejections: int


def backtrack(
    evaluate: Callable[[np.ndarray], Sequence[Any]],
    start: np.ndarray,
    step: np.ndarray,
    *,
    loss_before: float,
    bound: float,
    ratio: float,
    tries: int,
) -> Candidate | None:
    """The first acceptable one of start − ratioᵏ·step, or else the last; None if none is tried.

    `evaluate` gives the loss at a parameter vector, and then each reading of the constraint.
    """
    candidate = None
    for attempt in range(tries):
        fraction = ratio**attempt
        parameters = start - fraction * step
        loss, *readings = map(float, evaluate(parameters))
        constraint = float(np.max(readings))
        if not (np.isfinite([loss, constraint]).all() and np.isfinite(parameters).all()):
            reason = Reason.NOT_FINITE
        elif constraint > bound:
            reason = Reason.CONSTRAINT_VIOLATED
        elif loss >= loss_before:
            reason = Reason.NO_IMPROVEMENT
        else:
            return Candidate(parameters, fraction, loss, constraint, Reason.ACCEPTED, attempt)
        candidate = Candidate(parameters, fraction, loss, constraint, reason, attempt + 1)
    return candidate
