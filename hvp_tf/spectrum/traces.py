"""The trace and the diagonal, by Hutch++.

Half of the products find the dominant directions and measure them exactly. The others probe what
is left with random signs. Those probes are independent, so their spread is an honest error.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import numpy as np
from scipy.linalg import qr

from hvp_tf.graph.settings import check_count
from hvp_tf.spectrum.products import Products

_SKETCH_BYTES = 2**29


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A `value` and its standard `error`. Both are numbers, or arrays of the same shape."""

    value: Any
    error: Any

    def __str__(self) -> str:
        if np.ndim(self.value):
            return f"{self.value} ± {self.error}"
        return f"{self.value:.6g} ± {self.error:.2g}"


def trace(bound: Any, *, products: int = 100, seed: int | None = None) -> Estimate:
    """The sum of the eigenvalues. It is exact if there are no more parameters than `products`."""
    found = _estimate(Products(bound, seed), products, "trace", lambda rows: rows.sum(axis=-1))
    return Estimate(float(found.value), float(found.error))


def diagonal(bound: Any, *, products: int = 100, seed: int | None = None) -> Estimate:
    """Each entry of the diagonal, with its own error."""
    return _estimate(Products(bound, seed), products, "diagonal", lambda rows: rows)


def _estimate(
    multiply: Products, count: int, name: str, reduce: Callable[[np.ndarray], np.ndarray]
) -> Estimate:
    check_count(count, "products", least=4)
    with multiply.working(name, min(count, multiply.size)):
        if multiply.size <= count:
            parts = [np.diagonal(columns, start) for start, columns in multiply.columns()]
            value = reduce(np.concatenate(parts).astype(np.float64))
            return Estimate(value, np.zeros_like(value))

        rank = max(min(count // 4, _SKETCH_BYTES // (multiply.size * multiply.dtype.itemsize)), 1)
        sketch = np.concatenate([multiply(signs) for signs in multiply.signs(rank)])
        basis = qr(sketch.T, mode="economic", overwrite_a=True)[0].T
        images = multiply(basis)
        # With P the projection on the basis, A = P·A + A·P − P·A·P + (I − P)·A·(I − P).
        inner = (images @ basis.T) @ basis
        exact = np.einsum("ij,ij->j", basis, 2 * images - inner, dtype=np.float64)

        probes, first, total, squares = count - 2 * rank, None, 0.0, 0.0
        for signs in multiply.signs(probes):
            rest = multiply(signs - (signs @ basis.T) @ basis)
            samples = reduce((signs * (rest - (rest @ basis.T) @ basis)).astype(np.float64))
            first = samples[0] if first is None else first  # Taken off, to spare the variance.
            total += (samples - first).sum(axis=0)
            squares += np.square(samples - first).sum(axis=0)
    mean = total / probes
    variance = np.maximum(squares - probes * mean**2, 0) / (probes - 1) / probes
    rounding = 4 * multiply.epsilon * reduce(np.abs(exact))
    return Estimate(reduce(exact) + first + mean, np.sqrt(variance + rounding**2))
