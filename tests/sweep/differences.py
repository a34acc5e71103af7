"""What a function's values say of its derivatives at one point, for each of its results."""

import numpy as np

_STEPS = np.arange(5.0)
# From values at the steps to the slope and the curvature at 0, and to a rougher slope.
_FINE = np.linalg.inv(np.vander(_STEPS, increasing=True))[1:3] * [[1], [2]]
_ROUGH = np.array([-1.5, 2, -0.5, 0, 0])


class Differences:
    """One-sided differences along u, v, u + v and u − v.

    A result `is_smooth` if both sides of each line agree, and the lines agree with each other. It
    `is_kinked` if it is not, and still has a slope on each side.
    """

    def __init__(self, function, point, u, v, step, rounding):
        self.value = function(point)
        lines = [side * line for line in (u, v, u + v, u - v) for side in (1, -1)]
        samples = np.array(
            [[self.value, *(function(point + k * step * d) for k in _STEPS[1:])] for d in lines]
        )
        changes = (samples - self.value).reshape(4, 2, len(_STEPS), self.value.size)
        signs = np.array([1, -1])[:, None]
        slopes = np.einsum("k,lskn->lsn", _FINE[0], changes) * signs / step
        rough = np.einsum("k,lskn->lsn", _ROUGH, changes) * signs / step
        bends = np.einsum("k,lskn->lsn", _FINE[1], changes) / step**2
        slope, bend = slopes.mean(axis=1), bends.mean(axis=1)

        sizes = np.abs(samples[np.isfinite(samples)])
        noise = 16 * rounding * sizes.max(initial=0) / step
        share = 20 * rounding ** (1 / 2.5)
        self.slope_doubt = share * np.abs(slopes).max(axis=(0, 1)) + noise
        self.bend_doubt = share * np.abs(bends).max(axis=(0, 1)) + 4 * noise / step
        slope_gaps = [*(slopes[:, 0] - slopes[:, 1]), slope[2] - slope[0] - slope[1]]
        slope_gaps.append(slope[3] - slope[0] + slope[1])
        bend_gaps = [*(bends[:, 0] - bends[:, 1]), bend[2] + bend[3] - 2 * (bend[0] + bend[1])]
        wobble = np.abs(slopes - rough).max(axis=(0, 1))
        has_slopes = wobble <= 0.02 * np.abs(slopes).max(axis=(0, 1)) + noise + step**2
        self.is_smooth = (
            has_slopes
            & (np.abs(slope_gaps).max(axis=0) <= self.slope_doubt)
            & (np.abs(bend_gaps).max(axis=0) <= self.bend_doubt)
        )
        self.is_kinked = has_slopes & ~self.is_smooth
        self.slope_doubt += wobble / 20
        self.along_u, self.along_v = np.where(self.is_smooth, slope[:2], 0)
        self.bend = np.where(self.is_smooth, (bend[2] - bend[3]) / 4, 0)
        self.sides_along_u = slopes[0]
