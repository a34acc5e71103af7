"""Square roots of a loss's Hessian in its outputs, one for each row, from a few products."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, List, Sequence

import numpy as np

Arrays = List[np.ndarray]
_Multiply = Callable[[Arrays], Arrays]

# Of a row's outputs, if its Hessian must be factored.
MOST_FACTORED = 128


class Root:
    """H = Σ sign·S·Sᵀ, over one sign or both. `factor` multiplies by a sign's S in all the rows."""

    def __init__(self, outputs: Arrays, factor: Callable[..., Arrays], is_convex: bool) -> None:
        self._outputs, self._factor, self._signs = outputs, factor, [1] if is_convex else [1, -1]
        self.width = _joined(outputs).shape[1]

    def seeds(self, passes: int, random: Any) -> Iterator[tuple[float, Arrays]]:
        """Weights and vectors s for which H is Σ weight·s·sᵀ.

        That is exact if there are `passes` for all the columns, and else true on average.
        """
        shape, is_exact = (len(self._outputs[0]), self.width), passes >= self.width
        for column in range(min(passes, self.width)):
            units = np.zeros(shape, self._outputs[0].dtype)
            if is_exact:
                units[:, column] = 1
            else:
                units += 2 * random.integers(2, size=shape, dtype=np.int8) - 1
            for sign in self._signs:
                seed = self._factor(sign, split(units, self._outputs))
                if not column or any(each.any() for each in seed):
                    yield sign if is_exact else sign / passes, seed


def root_of(outputs: Arrays, multiply: _Multiply, rounding: float, widest: int) -> Root | None:
    """None if the rows interact, or if they are too wide and have a Hessian of no known form."""
    count, width = _joined(outputs).shape
    dtype, sums = outputs[0].dtype, multiply([np.ones_like(z) for z in outputs])
    diagonals: list[Any] = list(sums)
    for scales in _powers_of_two(count * width, dtype):
        probe = split(scales.reshape(count, width), outputs)
        each = zip(diagonals, probe, multiply(probe))
        diagonals = [
            d if d is not None and is_close(d * v, b, rounding) else None for d, v, b in each
        ]
        if all(d is None for d in diagonals):
            break
    roots: list[Any] = [None if d is None else functools.partial(_diagonal, d) for d in diagonals]
    if not all(roots):
        probe = [any_numbers(z.shape, dtype, seed) for seed, z in enumerate(outputs)]
        bent = multiply(probe)
        if all(z.ndim > 1 for z, root in zip(outputs, roots) if not root):
            tops = [np.arange(z.shape[-1]) == z.argmax(-1)[..., None] for z in outputs]
            others = multiply([(~top).astype(dtype) for top in tops])
            known = zip(outputs, tops, others, probe, bent)
            roots = [root or _softmax(*own, rounding) for root, own in zip(roots, known)]
    if all(roots):
        kept = [(np.maximum(d, 0), np.maximum(-d, 0)) for d in diagonals if d is not None]

        def by_output(sign: int, units: Arrays) -> Arrays:
            return [root(sign, u) for root, u in zip(roots, units)]

        return Root(outputs, by_output, all(_is_convex(*pair, rounding) for pair in kept))

    if width > widest:
        return None
    for scales in _powers_of_two(count, dtype):
        scaled = _joined(multiply(split(scales[:, None] * _joined(probe), outputs)))
        if not is_close(scaled, scales[:, None] * _joined(bent), rounding):
            return None
    units = (np.tile(unit, (count, 1)) for unit in np.eye(width, dtype=dtype))
    blocks = np.stack([_joined(multiply(split(unit, outputs))) for unit in units], 1).astype(float)
    values, vectors = np.linalg.eigh((blocks + blocks.swapaxes(1, 2)) / 2)
    halves = {sign: vectors * _diagonal(values, sign, 1)[:, None] for sign in (1, -1)}

    def by_row(sign: int, units: Arrays) -> Arrays:
        return split(np.einsum("nij,nj->ni", halves[sign], _joined(units)).astype(dtype), outputs)

    upwards, downwards = (np.sum(half * half, 2) for half in halves.values())
    return Root(outputs, by_row, _is_convex(upwards, downwards, rounding))


def any_numbers(shape: Sequence[int], dtype: Any, seed: int = 0) -> np.ndarray:
    """No two of them are likely to be close."""
    return 2 * np.random.default_rng(seed).random(shape, dtype) - 1


def is_close(found: np.ndarray, true: np.ndarray, rounding: float) -> bool:
    """Each entry is judged alone, or one steep term would hide how the others interact."""
    least = rounding**2 * np.abs(true).max(initial=0)
    return bool(np.all(np.abs(found - true) <= _allowed(rounding) * np.abs(true) + least))


def split(matrix: np.ndarray, like: Arrays) -> Arrays:
    pieces = np.split(matrix, np.cumsum([z[0].size for z in like[:-1]], dtype=int), 1)
    return [piece.reshape(z.shape) for piece, z in zip(pieces, like)]


def _joined(arrays: Arrays) -> np.ndarray:
    return np.hstack([each.reshape(len(each), -1) for each in arrays])


def _allowed(rounding: float) -> float:
    return min(256 * rounding, 0.05)


def _powers_of_two(size: int, dtype: Any) -> Iterator[np.ndarray]:
    """Scaling by them rounds nothing. Any two places differ in at least one of the vectors."""
    values = np.outer(2.0 ** -np.arange(8), [1, -1]).ravel().astype(dtype)
    for shift in range(0, max(size - 1, 1).bit_length(), 4):
        yield values[(np.arange(size) >> shift) & 15]


def _is_convex(upwards: np.ndarray, downwards: np.ndarray, rounding: float) -> bool:
    """From the diagonals of H's two parts. Each output of a row is judged alone."""
    return bool(np.all(downwards.sum(0) <= _allowed(rounding / 32) * upwards.sum(0)))


def _diagonal(diagonal: np.ndarray, sign: int, units: Any) -> np.ndarray:
    return np.sqrt(np.maximum(sign * diagonal, 0)) * units


def _softmax(z: Any, top: Any, others: Any, probe: Any, bent: Any, rounding: float) -> Any:
    """H = weight·(diag p − p·pᵀ). H·(1 − top) is `others`, in which nothing cancels."""

    def total(terms: np.ndarray) -> np.ndarray:
        return np.einsum("...i->...", terms)[..., None]

    with np.errstate(all="ignore"):
        p = np.exp(z - total(np.where(top, z, 0)), dtype=np.float64)
        p /= total(p)
        weight = -total(others * top) / (total(p * top) * total(p * ~top))
        weight = np.where(np.isfinite(weight) & (weight > 0), weight, 0)
    size, gap = total(abs(bent)), total(abs(weight * p * (probe - total(p * probe)) - bent))
    noise = min(16 * rounding * weight.mean(), size.mean() / 100)
    if not np.all(gap <= _allowed(rounding) * (size + size.mean()) + noise):
        return None
    # H's rank is one less than the classes. A reflection of its usual root clears the top class's
    # column, so that nothing cancels. That class's unit then serves the last, whose own is idle.
    root, lift = np.sqrt(weight * p * ~top).astype(z.dtype), np.sqrt(p * top)
    p, last = ((p + lift) / (1 + total(lift))).astype(z.dtype), root[..., -1:] * top

    def multiply(sign: int, units: np.ndarray) -> np.ndarray:
        if sign < 0:
            return np.zeros_like(units)
        scaled = root * units
        scaled[..., -1:] = total(last * units)
        return scaled - p * total(scaled)

    return multiply
