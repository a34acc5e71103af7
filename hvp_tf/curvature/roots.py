"""Square roots of a loss's Hessian in its outputs, one for each row, from a few products."""

from __future__ import annotations

from typing import Any, Callable, Iterator, List, Sequence

import numpy as np

Arrays = List[np.ndarray]
_Multiply = Callable[[Arrays], Arrays]

# Of a row's outputs, if its Hessian must be factored.
MOST_FACTORED = 128


class Root:
    """H = Σ sign·S·Sᵀ over the `factors`, each of which multiplies by its S in all the rows."""

    def __init__(self, outputs: Arrays, factors: Sequence[tuple[int, _Multiply]]) -> None:
        self._outputs, self._factors = outputs, factors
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
            for sign, factor in self._factors:
                seed = factor(split(units, self._outputs))
                if not column or any(each.any() for each in seed):
                    yield sign if is_exact else sign / passes, seed


def root_of(outputs: Arrays, multiply: _Multiply, rounding: float, widest: int) -> Root | None:
    """None if the rows interact, or if they are too wide and have a Hessian of no known form."""
    random = np.random.RandomState(0)
    probe = [powers_of_two(z.shape, random).astype(z.dtype) for z in outputs]
    bent, sums = multiply(probe), multiply([np.ones_like(z) for z in outputs])
    roots: list[Any] = [_diagonal(*each, rounding) for each in zip(sums, probe, bent)]
    if not all(roots) and all(z.ndim > 1 for z, root in zip(outputs, roots) if not root):
        tops = [np.arange(z.shape[-1]) == z.argmax(-1)[..., None] for z in outputs]
        others = multiply([(~top).astype(z.dtype) for top, z in zip(tops, outputs)])
        each = zip(roots, zip(outputs, tops, others, probe, bent))
        roots = [root or _softmax(*known, rounding) for root, known in each]
    if all(roots):
        return Root(outputs, [(1, lambda units: [root(u) for root, u in zip(roots, units)])])

    count, width = _joined(outputs).shape
    scales = powers_of_two((count, 1), random).astype(outputs[0].dtype)
    scaled = _joined(multiply(split(scales * _joined(probe), outputs)))
    if width > widest or not is_close(scaled, scales * _joined(bent), rounding):
        return None
    units = (np.tile(unit, (count, 1)) for unit in np.eye(width, dtype=scales.dtype))
    blocks = np.stack([_joined(multiply(split(unit, outputs))) for unit in units], 1)
    values, vectors = np.linalg.eigh(blocks + blocks.swapaxes(1, 2))

    def factor(sign: int) -> tuple[int, _Multiply]:
        matrices = vectors * np.sqrt(np.maximum(sign * values / 2, 0))[:, None]
        return sign, lambda u: split(np.einsum("nij,nj->ni", matrices, _joined(u)), outputs)

    is_convex = is_close(np.abs(values), values, rounding / 16)
    return Root(outputs, [factor(1)] if is_convex else [factor(1), factor(-1)])


def powers_of_two(shape: Sequence[int], random: Any) -> np.ndarray:
    """Scaling by them rounds nothing. Up to sixteen are all different."""
    values, size = np.outer([1, -1], 2.0 ** -np.arange(8)).ravel(), int(np.prod(shape))
    places = random.permutation(16)[:size] if size <= 16 else random.randint(16, size=size)
    return values[places].reshape(shape)


def is_close(found: np.ndarray, true: np.ndarray, rounding: float, noise: float = 0.0) -> bool:
    size = np.abs(true).sum(dtype=np.float64)
    allowed = min(256 * rounding, 0.05) * size + min(noise, size / 100)
    return bool(np.abs(found - true).sum(dtype=np.float64) <= allowed)


def split(matrix: np.ndarray, like: Arrays) -> Arrays:
    pieces = np.split(matrix, np.cumsum([z[0].size for z in like[:-1]], dtype=int), 1)
    return [piece.reshape(z.shape) for piece, z in zip(pieces, like)]


def _joined(arrays: Arrays) -> np.ndarray:
    return np.hstack([each.reshape(len(each), -1) for each in arrays])


def _diagonal(sums: np.ndarray, probe: np.ndarray, bent: np.ndarray, rounding: float) -> Any:
    """Each entry is judged alone, or one steep output would hide how the others interact."""
    least = rounding**2 * np.abs(bent).max(initial=0)
    is_apart = np.allclose(sums * probe, bent, min(256 * rounding, 0.05), least)
    is_convex = is_close(np.abs(sums), sums, rounding / 16)
    return np.sqrt(np.maximum(sums, 0)).__mul__ if is_apart and is_convex else None


def _softmax(z: Any, top: Any, others: Any, probe: Any, bent: Any, rounding: float) -> Any:
    """H = weight·(diag p − p·pᵀ). H·(1 − top) is `others`, in which nothing cancels."""

    def total(terms: np.ndarray) -> np.ndarray:
        return np.einsum("...i->...", terms)[..., None]

    with np.errstate(all="ignore"):
        p = np.exp(z - total(np.where(top, z, 0)), dtype=np.float64)
        p /= total(p)
        weight = -total(others * top) / (total(p * top) * total(p * ~top))
    weight = np.where(np.isfinite(weight) & (weight > 0), weight, 0)
    noise = 4 * rounding * weight.sum()
    if not is_close(weight * p * (probe - total(p * probe)), bent, rounding, noise):
        return None
    # H's rank is one less than the classes. A reflection of its usual root clears the top class's
    # column, so that nothing cancels. That class's unit then serves the last, whose own is idle.
    root, lift = np.sqrt(weight * p * ~top).astype(z.dtype), np.sqrt(p * top)
    p, last = ((p + lift) / (1 + total(lift))).astype(z.dtype), root[..., -1:] * top

    def multiply(units: np.ndarray) -> np.ndarray:
        scaled = root * units
        scaled[..., -1:] = total(last * units)
        return scaled - p * total(scaled)

    return multiply
