"""Each row's gradient, against the inverse of a Gauss-Newton matrix or of its approximation."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from hvp_tf import spectrum
from hvp_tf.curvature.by_rows import Arrays, BatchRows
from hvp_tf.curvature.solving import Inverse

# The most of its residual that a round may leave, where rounding stops a single solve.
_COARSEST = 0.1


class Dense:
    """Of a matrix that is small enough to have all its eigenvectors found."""

    def __init__(self, bound: Any) -> None:
        values, vectors = np.linalg.eigh(spectrum.dense(bound).astype(float))
        if bound.dtype != float:  # Rounding drowns small values, but not along their own vectors.
            first = vectors.astype(bound.dtype)
            values, turn = np.linalg.eigh(first.T.astype(float) @ (bound @ first))
            vectors = first @ turn
        self.values, self._vectors, self.damping = np.maximum(values, 0), vectors, 0.0

    def norms(self, rows: BatchRows, seeds: Arrays) -> np.ndarray:
        scales = 1 / (self.values + self.damping)
        found = [(each @ self._vectors) ** 2 @ scales for each in rows.gradients(seeds)]
        return np.hstack(found).astype(seeds[0].dtype)


class Inverted:
    """Of the `bound` matrix if there is one, or else of its approximation, plus damping·I."""

    def __init__(self, kronecker: Any, bound: Any, damping: float, tolerance: float) -> None:
        self._near, self._scales = kronecker.at(damping), None
        if bound is None:
            self._scales = self._near.scales()
            self.solve: Any = functools.partial(self._near.power_rows, exponent=-1)
        else:  # The exact matrix may have an inverse where its approximation has none.
            near = kronecker.at(1e-6 * kronecker.eigenvalues.mean() or 1.0)
            inverse = functools.partial(Inverse, bound, damping=damping, preconditioner=near)
            reach = np.finfo(bound.dtype).eps * kronecker.eigenvalues.max() / 10
            step = max(float(min(reach / (damping or reach or 1), _COARSEST)), tolerance)
            self._rounds = math.ceil(math.log(tolerance, step)) if step > tolerance else 1
            fine, self._coarse = inverse(tolerance=tolerance), inverse(tolerance=step)
            self._multiply = lambda columns: bound @ columns + damping * columns
            self.solve = lambda rows: (fine @ rows.T).T

    def norms(self, rows: BatchRows, seeds: Arrays) -> np.ndarray:
        """gᵀ·inverse·g, for each row's gradient g."""
        if self._scales:
            return self._near.turn(rows).norms(seeds, self._scales)
        return np.hstack([self._exact_norms(each.T) for each in rows.gradients(seeds)])

    def _exact_norms(self, g: np.ndarray) -> np.ndarray:
        """Rounding may keep any one x from a small residual r, yet gᵀA⁻¹g = (g + r)ᵀx + rᵀA⁻¹r."""
        total = 0
        for _ in range(self._rounds - 1):
            x = self._coarse @ g
            r = g - self._multiply(x)
            total, g = total + np.sum((g + r) * x, 0), r
        return total + np.sum(g * (self._coarse @ g), 0)
