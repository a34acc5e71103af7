"""Block conjugate gradient that keeps its directions for later solves. Vectors are rows here."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.linalg import norm

from hvp_tf.solvers.cg import ArrayFunction, one_blas_thread

# Of all the kept directions with their products, and of the vectors that advance together.
_KEPT_BYTES, _BLOCK_BYTES, WIDEST = 2**29, 2**25, 32


class Subspace:
    """Directions W, with W·A·Wᵀ = I, and W·A. Once there is no more room, the first ones stay."""

    def __init__(self, multiply: ArrayFunction, size: int, dtype: Any, precondition: Any = None):
        self._multiply, self._precondition = multiply, precondition
        self._epsilon, row_bytes = float(np.finfo(dtype).eps), size * np.dtype(dtype).itemsize
        self._width = min(max(_BLOCK_BYTES // row_bytes, 1), WIDEST)
        self.room, self.count = min(_KEPT_BYTES // (2 * row_bytes), size), 0
        self.pairs = np.empty((2, self.room, size), dtype)  # Only what is written takes memory.

    def solve(self, b: np.ndarray, most: int, aim: float, enough: float) -> tuple[Any, Any, Any]:
        """Each row's x, its true residual's norm over b's (NaN after a failure), and its steps."""
        with one_blas_thread(), np.errstate(all="ignore"):
            largest = np.abs(b).max(axis=1, keepdims=True)
            unit, x, spent = b / largest, np.zeros_like(b), np.zeros(len(b), int)
            r, sizes = unit.copy(), norms(unit)
            errors = np.where(largest[:, 0] == 0, 0, sizes / sizes)
            waiting = np.flatnonzero(errors > 0)
            while len(waiting):
                some, waiting = np.split(waiting, [self._width])
                more, steps = self.search(r[some], most - spent[some], aim * sizes[some])
                x[some], spent[some] = x[some] + more, spent[some] + steps
                r[some] = unit[some] - self._multiply(np.nan_to_num(x[some]))
                before, now = errors[some], norms(r[some]) / sizes[some]
                # A row restarts from its true residual for as long as that halves.
                again = (now > enough) & (2 * now < before) & (spent[some] < most)
                errors[some], waiting = now, np.r_[some[again], waiting]
            x *= largest
        return x, np.where(np.isfinite(x).all(axis=1), errors, np.nan), spent

    def search(self, r: np.ndarray, most: np.ndarray, aims: np.ndarray) -> tuple[Any, Any]:
        """x (NaN unless A is positive definite beyond rounding) and its steps. Overwrites r."""
        found, x, going = np.full_like(r, np.nan), np.zeros_like(r), np.arange(len(r))
        last, images, levels, steps, top = r[:0], r[:0], np.full(len(r), np.inf), 0 * going, 0.0
        while len(going):
            (kept, products), sizes = self.pairs[:, : self.count], norms(r)
            is_open = (sizes > aims[going]) & (steps < most)[going]
            if not is_open.all():
                found[going[~is_open]] = x[~is_open]
                x, r, going, levels = (each[is_open] for each in (x, r, going, levels))
            elif (10 * sizes < levels).any():
                # The best x in the span takes no product. Rounding leaves more to gain later on.
                shares, levels = r @ kept.T, sizes
                x += shares @ kept
                r -= shares @ products
            else:
                new = r / sizes[:, None]
                new = np.array([*map(self._precondition, new)]) if self._precondition else new
                new -= (new @ images.T).dot(last)
                new /= np.abs(new).max(axis=1, keepdims=True)
                for _ in range(min(len(new), 2)):  # What tells close rows apart may be rounding.
                    new = _whitening(new @ new.T, 16 * self._epsilon).dot(new)
                    new -= (new @ products.T).dot(kept)
                images = self._multiply(new) if len(new) else new
                mixes = _whitening(new @ images.T, 0)
                last, images = mixes.dot(new), mixes.dot(images)
                lengths, end = norms(last), self.count + len(last)
                top = np.max(norms(images) / lengths, initial=top)
                if not 0 < np.sum(self._epsilon * top * lengths**2 < 1) == len(new):
                    self.count = 0
                    break
                if end <= self.room:
                    self.pairs[:, self.count : end], self.count = (last, images), end
                shares, steps[going] = r @ last.T, steps[going] + 1
                x += shares.dot(last)
                r -= shares.dot(images)
        return found, steps


def norms(rows: np.ndarray) -> np.ndarray:
    """NumPy's would overflow."""
    return np.array([norm(row, check_finite=False) for row in rows], rows.dtype)


def _whitening(gram: np.ndarray, least: float) -> np.ndarray:
    """T with T·gram·Tᵀ = I, less the eigenvalues up to `least` times the largest. Empty for NaN."""
    values, vectors = np.linalg.eigh(np.where(np.isfinite(gram).all(), gram + gram.T, 0.0) / 2)
    is_kept = values > least * values.max(initial=0)
    return (vectors.T[is_kept] / np.sqrt(values[is_kept, None])).astype(gram.dtype)
