"""Eigenpairs at the ends of the spectrum, by Lanczos's method with thick restarts.

ARPACK tests for convergence only at its restarts, which costs products, and can leave out a copy
of a repeated eigenvalue. This tests after every product, and then searches for such copies.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf.errors import HvpError, InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.spectrum.products import Products

_BASIS_BYTES = 3 * 2**29
# Eigenvalues below this share of the largest are resolved only as finely as one at that share.
_FLOOR = 1e-2
# The search for copies misses one with about this probability.
_RISK = 1e-3
_SEARCH_STEPS = 40


def eigenpairs(
    bound: Any,
    k: int = 1,
    *,
    which: str = "LA",
    tolerance: float = 1e-4,
    max_products: int = 3000,
    find_repeats: bool = True,
    seed: int | None = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """`k` eigenvalues in rising order, and their unit vectors as columns.

    `which` is "LA" for the largest, "SA" for the smallest, "LM" for the largest in size, or "BE"
    for both ends. Each pair has ‖A·v − λ·v‖ ≤ tolerance·max(|λ|, ‖A‖/100), or this raises.
    `find_repeats=False` saves about ten products, and may give a repeated eigenvalue only once.
    """
    products = Products(bound, seed)
    check_count(k, "k", least=1)
    check_count(max_products, "max_products", least=1)
    check_number(tolerance, "tolerance", positive=True)
    if k > products.size:
        raise InputError(f"k is {k}, but the operator has only {products.size} eigenvalues.")
    if which not in ("LA", "SA", "LM", "BE"):
        raise InputError(f'which must be "LA", "SA", "LM" or "BE", got {which!r}.')

    lanczos = _Lanczos(products, which, tolerance, max_products)
    with products.working("eigenpairs"):
        values, vectors = lanczos.converge(k, np.empty((0, products.size), products.dtype))
        while find_repeats and lanczos.may_hide(values):
            more, theirs = lanczos.converge(min(k, products.size - k), vectors)
            before, pooled = values, np.concatenate([values, more])
            chosen = _choose(pooled, k, which)
            values, vectors = pooled[chosen], np.concatenate([vectors, theirs])[chosen]
            if lanczos.are_alike(before, values):
                break
    return values.astype(products.dtype), vectors.T


def top_near(bound: Any, guess: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The top pair, from a unit `guess`. A looser tolerance would miss one that is 1% ahead."""
    products = Products(bound, seed)
    with products.working("sharpness"):
        known = np.empty((0, products.size), products.dtype)
        return _Lanczos(products, "LA", 3e-4, 3000).converge(1, known, guess)


def krylov(products: Products, rank: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """`rank` orthonormal rows that grow from `width` random ones, and their products."""
    basis, images = np.empty((2, rank, products.size), products.dtype)
    for start in range(0, rank, width):
        for j in range(start, min(start + width, rank)):
            row = products.random.standard_normal(products.size, products.dtype)
            if start and images[j - width].any():  # A little noise carries on past a closed space.
                row = images[j - width] / _length(images[j - width]) + 1e-5 / len(row) ** 0.5 * row
            basis[j] = row / _orthogonalise(row, [basis[:j]])[1]
        images[start : start + width] = products(basis[start : start + width])
    return basis, images


def _choose(values: np.ndarray, k: int, which: str) -> np.ndarray:
    """The places of the wanted values, in rising order of those."""
    order = np.argsort(values, kind="stable")
    ranks, count = np.arange(len(values)), len(values)
    keen = {
        "LA": -ranks,
        "SA": ranks,
        "LM": -np.abs(values[order]),
        "BE": np.minimum(ranks + 0.5, count - 1 - ranks),
    }[which]
    return order[np.sort(np.argsort(keen, kind="stable")[:k])]


class _Lanczos:
    def __init__(self, products: Products, which: str, tolerance: float, most: int) -> None:
        self._products, self._which, self._tolerance, self._most = products, which, tolerance, most
        # The largest eigenvalue in size so far, and the directions that the last run resolved.
        self._norm = 0.0
        self._explored: Sequence[np.ndarray] = ()

    def converge(self, k: int, known: np.ndarray, guess: Any = ()) -> tuple[np.ndarray, np.ndarray]:
        """The wanted pairs among the directions orthogonal to the rows of `known`."""
        size, dtype = self._products.size, self._products.dtype
        room, affordable = size - len(known), _BASIS_BYTES // (size * dtype.itemsize)
        most = min(room, max(2 * k + 10, min(6 * k + 60, affordable)))
        self._explored = ()
        basis, projected = np.empty((most, size), dtype), np.zeros((most, most))
        vector, j = self._fresh([known]), 0
        if len(guess) == size:  # Its head start is small, since another may have overtaken it.
            vector += np.copysign(4 / size**0.5, vector @ guess) * guess
            vector /= _length(vector)
        while True:
            basis[j], j = vector, j + 1
            rest = self._multiply(vector)
            column = np.zeros(j)
            # Nearly all of the overlap is with the last two. One pass then clears the rest.
            column[-2:] = _remove(rest, basis[max(j - 2, 0) : j])
            overlaps, length = _orthogonalise(rest, [known, basis[:j]])
            projected[j - 1, :j] = projected[:j, j - 1] = column + overlaps
            values, mixes = np.linalg.eigh(projected[:j, :j])
            self._norm = max(self._norm, np.abs(values).max())
            chosen = _choose(values, k, self._which)
            residuals = length * np.abs(mixes[-1])
            # A start that lies in a wide cluster looks converged for its first steps.
            if j == room or (j >= min(k + 8, most) and self._is_done(values, residuals, chosen)):
                # A copy could lie partly along any of the rest, and be lost if they were taken out.
                distances = np.abs(values[:, None] - values[chosen]).min(axis=1)
                others = np.setdiff1d(np.flatnonzero(residuals <= distances / 10), chosen)
                _rotate(basis[:j], mixes[:, [*chosen, *others]].T.astype(dtype))
                self._explored = [known, basis[: k + len(others)]]
                return values[chosen], basis[:k].copy()
            vector = self._fresh([known, basis[:j]]) if self._is_zero(length) else rest / length
            if j == most:
                kept = np.union1d(_choose(values, (k + most) // 2, self._which), [0, j - 1])
                _rotate(basis, mixes[:, kept].T.astype(dtype))
                j, projected[:] = len(kept), 0
                projected[:j, :j] = np.diag(values[kept])

    def are_alike(self, first: np.ndarray, second: np.ndarray) -> bool:
        return bool((np.abs(first - second) <= self._allowed(first)).all())

    def may_hide(self, found: np.ndarray) -> bool:
        """Whether the unexplored directions may hold an eigenvalue that would change the answer.

        A random vector has about 1/size of its weight on any eigenvector. Its weight on one at x is
        at most 1 / Σ pⱼ(x)², over the polynomials of its own Lanczos recurrence.
        """

        def matters(value: float) -> bool:
            pooled = np.append(found, value)
            return not self.are_alike(found, pooled[_choose(pooled, len(found), self._which)])

        values = np.array(list(filter(matters, found)))
        if not len(values) or sum(map(len, self._explored)) == self._products.size:
            return False
        vector, previous = self._fresh(self._explored), 0.0
        now, before, squares = np.ones(len(values)), np.zeros(len(values)), np.ones(len(values))
        centres, couplings = [], [0.0]
        for _ in range(_SEARCH_STEPS):
            rest = self._multiply(vector) - couplings[-1] * previous
            centres.append(_remove(rest, vector[None])[0])
            _, length = _orthogonalise(rest, self._explored)
            # The bound fails, by rounding, once the recurrence has found a copy. So look for that.
            seen = np.linalg.eigvalsh(np.diag(centres) + np.diag(couplings[1:], -1))
            if matters(seen[0]) or matters(seen[-1]):
                return True
            if self._is_zero(length):
                return False
            now, before = ((values - centres[-1]) * now - couplings[-1] * before) / length, now
            squares += now**2
            is_open = squares < self._products.size / _RISK**2
            if not is_open.any():
                return False
            values, now, before, squares = (x[is_open] for x in (values, now, before, squares))
            vector, previous = rest / length, vector
            couplings.append(length)
        return True

    def _is_done(self, values: np.ndarray, residuals: np.ndarray, chosen: np.ndarray) -> bool:
        is_settled = residuals <= self._allowed(values)
        if self._which == "LM":  # The other end may yet overtake.
            is_out = np.abs(values) + residuals < np.abs(values[chosen]).min()
            if not (is_settled | is_out)[[0, -1]].all():
                return False
        return bool(is_settled[chosen].all())

    def _allowed(self, values: np.ndarray) -> np.ndarray:
        return self._tolerance * np.maximum(np.abs(values), _FLOOR * self._norm)

    def _is_zero(self, length: float) -> bool:
        return length <= 10 * self._products.epsilon * self._norm

    def _multiply(self, vector: np.ndarray) -> np.ndarray:
        if self._products.count >= self._most:
            raise HvpError(
                f"eigenpairs did not converge in {self._most} products. Raise max_products or the "
                "tolerance. Eigenvalues in a cluster, as near zero, are slow to part."
            )
        return self._products(vector[None])[0]

    def _fresh(self, bases: Sequence[np.ndarray]) -> np.ndarray:
        vector = self._products.random.standard_normal(self._products.size, self._products.dtype)
        return vector / _orthogonalise(vector, bases)[1]


def _remove(vector: np.ndarray, basis: np.ndarray) -> np.ndarray:
    overlaps = basis @ vector
    if len(basis):
        vector -= overlaps @ basis
    return overlaps


def _length(vector: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        square = float(vector @ vector)
    if not 1e-25 < square < 1e25 or len(vector) > 2**20:  # Too much for float32's own sum.
        square = float(np.einsum("i,i->", vector, vector, dtype=np.float64))
    return square**0.5


def _orthogonalise(vector: np.ndarray, bases: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """In place. Returns what was taken off along the last basis, and the length that is left."""
    total, length = np.zeros(len(bases[-1])), _length(vector)
    for _ in range(3):
        total += [_remove(vector, basis) for basis in bases][-1]
        before, length = length, _length(vector)
        if length >= 0.7 * before:  # Little cancelled, so little rounding is left.
            break
    return total, length


def _rotate(basis: np.ndarray, mixes: np.ndarray) -> None:
    """In place, and piece by piece, since the basis may fill much of the memory."""
    for start in range(0, basis.shape[1], 2**16):
        piece = basis[:, start : start + 2**16]
        piece[: len(mixes)] = mixes @ piece
