"""Each row's gradient, against the inverse of a Gauss-Newton matrix or of its approximation."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.by_rows import RowPrograms, finite
from hvp_tf.curvature.kronecker import Kronecker, KroneckerPrograms
from hvp_tf.curvature.solving import Inverse
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.runner import Visit
from hvp_tf.waiting import progress

# Of the gradients that are formed at once.
_SLICE_BYTES = 2**27
# For a model in which each row takes a backward pass over its whole batch.
SLOW_BATCH = 16


class Inverted:
    """`operator` is over tensors. Call `damp` before the rest."""

    def __init__(self, operator: Any, feeds: Feeds, session: Any, *, exact: bool) -> None:
        self._programs = programs = operator.cached(KroneckerPrograms)
        self.rows = rows = programs.rows

        def add_norms() -> Any:
            scale = tf.placeholder(operator.dtype, operator.shape[:1])
            return scale, rows.program([programs.turned.norms(scale)], rows.seeds)

        self._norms = rows.late(add_norms)
        self.kronecker: Any = Kronecker(operator).bind(feeds, session)
        self.bound = operator.bind(feeds, session) if exact else None

    def damp(self, damping: float, tolerance: float) -> None:
        near = self.kronecker.at(damping)
        if self.bound is None:
            self.solve = functools.partial(near.power_rows, exponent=-1)
            self.common = self._programs.feed(near.blocks)
            self.common[self._norms()[0]] = near.powers(-1)
        else:  # The exact matrix may have an inverse where its approximation has none.
            near = near.at(max(damping, 1e-6 * near.eigenvalues.mean()) or 1.0)
            options = {"damping": damping, "tolerance": tolerance, "preconditioner": near}
            inverse = Inverse(self.bound, **options)
            self.solve, self.common = lambda rows: (inverse @ rows.T).T, {}

    def norms(self, run: Visit, seeds: Sequence[np.ndarray]) -> np.ndarray:
        """gᵀ·inverse·g, where g is the gradient of Σ seed·output in a row. `run` feeds `common`."""
        if self.bound is None:
            return finite(run(self._norms()[1], *seeds)[0])
        slices = gradients(self.rows, run, seeds)
        return np.hstack([np.sum(each * self.solve(each), 1) for each in slices])


def gradients(rows: RowPrograms, run: Visit, seeds: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Those of a few rows at a time."""
    count, step = len(seeds[0]), max(_SLICE_BYTES // (8 * rows.params.size), 1)
    with progress("solving", count, " rows") as bar:
        for start in range(0, count, step):
            (found,) = run(rows.matrix(), *seeds, np.int32([start, start + step]))
            yield finite(found)
            bar.update(len(found))
