"""Other views of a bound operator: its layers, its entries, and the loss around it."""

from __future__ import annotations

import collections
import re
from typing import Any, Iterable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.compat import tf
from hvp_tf.curvature.bound import BoundOperator
from hvp_tf.curvature.symmetric import Symmetric
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_array
from hvp_tf.graph.settings import check_count
from hvp_tf.runtime.holding import physical_memory
from hvp_tf.spectrum.products import Products


def layers(bound: Any, *, by_variable: bool = False) -> dict[str, LinearOperator]:
    """Returns the diagonal block of each layer, by name.

    A layer consists of the variables of one innermost scope or Keras layer. One outside any scope
    is its own layer. The blocks add no ops, and reuse the bound operator's cached passes.
    """
    if not isinstance(bound, Symmetric) or not hasattr(bound, "params"):
        raise InputTypeError("Only what an operator's bind returns has layers.")
    scopes = (re.sub(r"/part_\d+$", "", name) for name in bound.params.names)
    owners = getattr(bound.params, "layers", [each.rpartition("/")[0] or each for each in scopes])
    spans, start = collections.defaultdict(list), 0
    for name, variable in zip(bound.params.names if by_variable else owners, bound.params):
        size = variable.shape.num_elements()
        spans[name].append(slice(start, start + size))
        start += size
    return {name: _Block(bound, each) for name, each in spans.items()}


class _Block(Symmetric):
    def __init__(self, whole: Symmetric, spans: list[slice]) -> None:
        size = sum(span.stop - span.start for span in spans)
        super().__init__(whole.dtype, (size, size))
        self._whole, self.spans, self.team = whole, spans, whole.team

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        places = np.r_[tuple(self.spans)]
        results = np.empty_like(rows)
        for start, stop in Products(self._whole, 0).spans(len(rows)):
            padded = np.zeros((stop - start, self._whole.shape[0]), self.dtype)
            padded[:, places] = rows[start:stop]
            results[start:stop] = self._whole.multiply_rows(padded)[:, places]
        return results

    def known_diagonal(self, passes: int, random: Any) -> Iterable[np.ndarray] | None:
        known, places = self._whole.known_diagonal(passes, random), np.r_[tuple(self.spans)]
        return None if known is None else (each[places] for each in known)


def dense(bound: Any, *, max_bytes: int | None = None) -> np.ndarray:
    """The whole matrix, unless it takes over `max_bytes`: by default, a quarter of the memory."""
    products = Products(bound, 0)
    if max_bytes is None:
        max_bytes = physical_memory() // 4
    check_count(max_bytes, "max_bytes")
    needed = products.size**2 * products.dtype.itemsize
    if needed > max_bytes:
        raise InputError(
            f"A dense matrix of {products.size:,} rows takes {needed / 2**30:,.3g} GiB, "
            f"and max_bytes allows {max_bytes / 2**30:,.3g}. Take a block, or use eigenpairs."
        )
    matrix = np.empty((products.size, products.size), products.dtype)
    with products.working("dense", products.size):
        for start, columns in products.columns():
            matrix[:, start : start + len(columns)] = columns.T
    return matrix


def loss_along(bound: Any, vectors: Any, distances: Iterable[float]) -> np.ndarray:
    """The loss at θ + distance·v, for each distance (rows) and each column v of `vectors`."""
    if not isinstance(bound, BoundOperator):
        raise InputTypeError("loss_along takes what a curvature operator's bind returns.")
    columns = np.reshape(vectors, (-1, 1)) if np.ndim(vectors) == 1 else vectors
    rows = as_array(columns, "vectors", (bound.shape[0], None), tf.as_dtype(bound.dtype)).T
    return bound.losses_after(float(d) * row for d in distances for row in rows).reshape(
        -1, len(rows)
    )
