"""The trace and the diagonal: from the matrix's own backward passes, or else by Hutch++.

Half of the products find the dominant directions and measure them exactly. The others probe what
is left with random signs. Those probes are independent, so their spread is an honest error.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Iterable

import numpy as np
from scipy.linalg import norm

from hvp_tf.graph.settings import check_count
from hvp_tf.spectrum.blocks import layers
from hvp_tf.spectrum.eigen import eigenpairs, krylov
from hvp_tf.spectrum.products import Products

_SKETCH_BYTES = 2**30
_DEPTH = 12  # Of a Krylov space that also has to resolve an eigenvalue.
_TOLERANCE = 1e-3  # Of a layer's top eigenvalue.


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
    return _estimate(Products(bound, seed), products, lambda rows: rows.sum(axis=-1))


def diagonal(bound: Any, *, products: int = 100, seed: int | None = None) -> Estimate:
    """Each entry of the diagonal, with its own error."""
    return _estimate(Products(bound, seed), products, lambda rows: rows)


def layer_traces(bound: Any, *, products: int = 100, seed: int | None = None) -> dict[str, Any]:
    """An `Estimate` of the trace of each of the `layers`, all from one set of products."""
    return _of_layers(bound, functools.partial(_estimate, Products(bound, seed), products))


def layer_figures(bound: Any, products: int, seed: int) -> tuple[dict[str, Any], Estimate]:
    """Each layer's size, top eigenvalue and trace; and the whole trace."""
    blocks, rows = layers(bound), {}
    traces = _of_layers(bound, functools.partial(_known, Products(bound, seed), products))
    for index, (name, block) in enumerate(blocks.items()):
        own = seed * len(blocks) + index  # So that the errors are independent.
        found = (_top(block, own), traces[name]) if traces else _top_and_trace(block, products, own)
        rows[name] = block.shape[0], *found
    values, errors = zip(*(dataclasses.astuple(row[2]) for row in rows.values()))
    if traces and any(errors):  # The layers have shared their draws.
        return rows, trace(bound, products=products, seed=seed)
    return rows, Estimate(sum(values), float(norm(errors)))


def _of_layers(bound: Any, estimate: Callable[..., Any]) -> Any:
    blocks = layers(bound)

    def reduce(rows: np.ndarray) -> np.ndarray:
        return np.array([sum(rows[..., s].sum(-1) for s in b.spans) for b in blocks.values()]).T

    found = estimate(reduce)
    return found and dict(zip(blocks, map(Estimate, found.value.tolist(), found.error.tolist())))


def _top(bound: Any, seed: int) -> float:
    return float(eigenpairs(bound, tolerance=_TOLERANCE, seed=seed)[0][0])


def _top_and_trace(bound: Any, products: int, seed: int) -> tuple[float, Estimate]:
    """A deep Krylov space holds the top eigenvector, and deflates so well that fewer probes do."""
    multiply = Products(bound, seed)
    rank = _rank(multiply, products)
    if products < multiply.size and rank == products // 2 >= 2 * _DEPTH:
        with multiply.working("trace", rank + rank // 2):
            basis, images = krylov(multiply, rank, rank // _DEPTH)
            values, mixes = np.linalg.eigh(basis @ images.T)
            top, mix = float(values[-1]), mixes[:, -1]
            is_found = norm(mix @ images - top * mix @ basis) <= _TOLERANCE * top
            # It holds no more copies of an eigenvalue than its width, and each output may add one.
            if is_found and values[-(rank // _DEPTH)] < 0.99 * top:
                return top, _deflated(multiply, basis, images, rank // 2, lambda rows: rows.sum(-1))
    return _top(bound, seed), trace(bound, products=products, seed=seed)


def _estimate(multiply: Products, count: int, reduce: Callable[..., Any]) -> Estimate:
    check_count(count, "products", least=4)
    known = multiply.size > count and _known(multiply, count, reduce)
    if known:
        return known
    with multiply.working("diagonal", min(count, multiply.size)):
        if multiply.size <= count:
            parts = [np.diagonal(columns, start) for start, columns in multiply.columns()]
            return _mean([reduce(np.concatenate(parts).astype(np.float64)[None])])
        rank = _rank(multiply, count)
        return _deflated(multiply, *krylov(multiply, rank, rank // 2), count - rank, reduce)


def _known(multiply: Products, count: int, reduce: Callable[..., Any]) -> Estimate | None:
    """From backward passes, where the matrix has a form that allows it."""
    diagonals = getattr(multiply.operator, "known_diagonal", lambda *_: None)
    found = diagonals(count, multiply.random)
    return None if found is None else _mean(reduce(multiply.counted(d[None])) for d in found)


def _rank(multiply: Products, count: int) -> int:
    return max(min(count // 2, _SKETCH_BYTES // (multiply.size * multiply.dtype.itemsize)), 2)


def _deflated(multiply: Products, basis: Any, images: Any, probes: int, reduce: Any) -> Estimate:
    def probe(signs: np.ndarray) -> np.ndarray:
        rest = multiply(signs - (signs @ basis.T) @ basis)
        return reduce((signs * (rest - (rest @ basis.T) @ basis)).astype(np.float64))

    # With P the projection on the basis, A = P·A + A·P − P·A·P + (I − P)·A·(I − P).
    exact = np.zeros(multiply.size)
    for row, image in zip(basis, images):
        exact += row * (2 * image - (basis @ image) @ basis)
    rounding = 4 * multiply.epsilon * reduce(np.abs(exact))
    return _mean(map(probe, multiply.signs(probes)), reduce(exact), rounding)


def _mean(groups: Iterable[np.ndarray], offset: Any = 0, rounding: Any = 0) -> Estimate:
    """Of independent samples, which come a few rows at a time. A single one is exact."""
    count, first, total, squares = 0, None, 0.0, 0.0
    for samples in groups:
        first = samples[0].copy() if first is None else first  # Taken off, to spare the variance.
        count, total = count + len(samples), total + (samples - first).sum(axis=0)
        squares += np.square(samples - first).sum(axis=0)
    variance = np.maximum(squares - total**2 / count, 0) / max(count - 1, 1) / count
    both = offset + first + total / count, np.sqrt(variance + rounding**2)
    return Estimate(*(each if np.ndim(each) else float(each) for each in both))
