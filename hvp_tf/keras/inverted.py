"""Each row's gradient, against the inverse of a Gauss-Newton matrix or of its approximation."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hvp_tf.curvature.by_rows import Arrays, BatchRows
from hvp_tf.curvature.solving import Inverse

# For a model in which each row takes a backward pass over its whole batch.
SLOW_BATCH = 16


class Inverted:
    """Of the `bound` matrix if there is one, or else of its approximation, plus damping·I."""

    def __init__(self, kronecker: Any, bound: Any, damping: float, tolerance: float) -> None:
        self._near, self._scales = kronecker.at(damping), None
        if bound is None:
            self._scales = self._near.scales()
            self.solve: Any = functools.partial(self._near.power_rows, exponent=-1)
        else:  # The exact matrix may have an inverse where its approximation has none.
            near = kronecker.at(1e-6 * kronecker.eigenvalues.mean() or 1.0)
            inverse = Inverse(bound, damping=damping, tolerance=tolerance, preconditioner=near)
            self.solve = lambda rows: (inverse @ rows.T).T

    def norms(self, rows: BatchRows, seeds: Arrays) -> np.ndarray:
        """gᵀ·inverse·g, for each row's gradient g."""
        if self._scales:
            return self._near.turn(rows).norms(seeds, self._scales)
        return np.hstack([np.sum(each * self.solve(each), 1) for each in rows.gradients(seeds)])
