"""Judges a claimed slope and curvature by a function's values along one line.

Three steps each way give a fit of

    f(t) − f(0) = slope·t + curvature·t²/2 + a·|t| + b·t·|t| + c·t³ + d·t⁴,

in which a and b are zero unless there is a kink. The steps shrink until a fit confirms the claim. A
claim is refuted only by fits that agree with one another, and that show no kink.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

import numpy as np

_SHRINK = 3.0
_STEPS = 12
# Many kinks at once partly cancel in a and b.
_KINK_MARGIN = 10.0


class Claim(NamedTuple):
    value: float
    # What an error is measured against.
    scale: float


class _Fit(NamedTuple):
    # Each is of the slope, and then the curvature.
    estimates: tuple[float, float]
    doubts: tuple[float, float]
    is_flat: bool


@np.errstate(all="ignore")
def errors(
    function: Callable[[float], float],
    claims: Sequence[Claim],
    first_step: float,
    rounding: float,
    tolerance: float,
) -> list[float]:
    """The relative error of each claim, or NaN where the values neither confirm nor refute it."""
    centre, samples, fits = function(0.0), [], []
    for step in first_step / _SHRINK ** np.arange(_STEPS):
        samples.append((function(step) - centre, function(-step) - centre))
        if len(samples) >= 3:
            noise = 4 * rounding * (abs(centre) + np.abs(samples[-3:]).max())
            fits.append(_fit(np.array(samples[-3:]), step, noise))
            found = [_least_error(fits, order, claim) for order, claim in enumerate(claims)]
            if max(found) <= tolerance / 10:
                break
    return [
        error if error <= tolerance else _refutation(fits, order, claims[order], tolerance)
        for order, error in enumerate(found)
    ]


def _fit(changes: np.ndarray, step: float, noise: float) -> _Fit:
    t = _SHRINK ** np.array([[2], [1], [0]])
    odd, even = (changes[:, 0] - changes[:, 1]) / 2, changes.mean(axis=1)
    slope, b, _ = np.linalg.inv(t ** [1, 2, 3]) @ odd
    a, half_curvature, _ = np.linalg.inv(t ** [1, 2, 4]) @ even
    doubt = noise + _KINK_MARGIN * abs(a)
    return _Fit(
        (slope / step, 2 * half_curvature / step**2),
        (doubt / step, 2 * (doubt + _KINK_MARGIN * abs(b)) / step**2),
        is_flat=not changes[-1].any(),
    )


def _error(estimate: float, claim: Claim) -> float:
    error = abs(estimate - claim.value) / max(claim.scale, abs(estimate - claim.value), 1e-300)
    return error if math.isfinite(error) else math.inf


def _informative(fits: Sequence[_Fit]) -> Sequence[_Fit]:
    """A step that is lost in rounding makes any function look flat."""
    return [fit for fit in fits if not fit.is_flat] or fits


def _least_error(fits: Sequence[_Fit], order: int, claim: Claim) -> float:
    return min(_error(fit.estimates[order], claim) for fit in _informative(fits))


def _refutation(fits: Sequence[_Fit], order: int, claim: Claim, tolerance: float) -> float:
    fits, found = _informative(fits), []
    for fit, finer in zip(fits, fits[1:]):
        estimate = finer.estimates[order]
        doubt = 4 * abs(estimate - fit.estimates[order]) + max(
            fit.doubts[order], finer.doubts[order]
        )
        if math.isfinite(doubt):
            found.append((doubt, estimate))
    doubt, estimate = min(found, default=(math.inf, 0.0))
    is_refuted = abs(estimate - claim.value) > tolerance * claim.scale + doubt
    return _error(estimate, claim) if is_refuted else math.nan
