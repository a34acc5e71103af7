"""The step of Constrained Policy Optimization (Achiam et al., 2017).

It lies in the plane of A⁻¹g and A⁻¹b, where g and b are the loss's and the cost's gradients. A
solve that stops early gives another plane, but its residual still tells what A does there. So the
problem is solved exactly in that plane, and both linearised bounds hold in any case.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import CostCase, Reason
from hvp_tf.solvers.cg import dot


class FullStep(NamedTuple):
    """The solution of the linearised problem, which the line search starts from."""

    # The vector that it subtracts, or why there is none.
    move: np.ndarray | Reason
    case: CostCase | None = None
    multipliers: tuple[float, float] | None = None


def multiplier(slope: float, radius: float) -> float:
    """The λ for which a step of slope/λ reaches the radius."""
    return float(slope and (slope / radius if radius else math.inf))


def within_cost(loss: Direction, cost: Direction) -> FullStep:
    for each in (loss, cost):
        if each.obstacle not in (None, Reason.ZERO_GRADIENT):
            return FullStep(each.obstacle)
    axes = _axes([each for each in (loss, cost) if each.solution.x.any()])
    if axes is None:
        return FullStep(Reason.NEGATIVE_CURVATURE)
    g, b = (np.array([dot(each.gradient, axis) for axis in axes]) for each in (loss, cost))
    point, case, multipliers = _in_a_disc(g, b, cost.loss - cost.bound, math.sqrt(2 * loss.bound))
    if not point.any():
        reason = Reason.COST_VIOLATED if cost.loss > cost.bound else Reason.ZERO_GRADIENT
        return FullStep(reason, case, multipliers)
    move = np.asarray(point[0] * axes[0] + point[1] * axes[1], loss.parameters.dtype)
    return FullStep(move, case, multipliers)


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
        return radius * plain, CostCase.SLACK, (multiplier(plain @ g, radius), 0.0)
    if radius * normal @ b < excess:
        return radius * normal, CostCase.RECOVERY, None
    across, along = excess / (normal @ b), np.array([-normal[1], normal[0]])
    rest = math.sqrt(max(radius**2 - across**2, 0))
    of_region = multiplier(abs(g @ along), rest)
    of_cost = max(0.0, float((of_region * across - g @ normal) / (normal @ b)))
    point = across * normal + rest * np.sign(g @ along) * along
    return point, CostCase.TIGHT, (of_region, of_cost)
