"""A curvature matrix on fixed data and parameters, as a SciPy operator."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.template import VectorFunction
from hvp_tf.compat import tf
from hvp_tf.curvature.product import Product
from hvp_tf.graph.layout import Layout, as_array
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.passes import Passes
from hvp_tf.runtime.pins import draws, fixed_part, variable_reads, with_whole_reads

# Of the vectors that go into one run.
_MOST_BYTES = 2**26


class FedProduct:
    """The ops that multiply a fed vector. Damping stays apart, to be added once for all batches."""

    def __init__(
        self, point: Point, product: Product, layout: Layout, damping: tf.Tensor | None
    ) -> None:
        self.point = point
        self.vector = tf.placeholder(layout.dtype, [layout.size], name="vector")
        self.result = product.use(lambda multiply: multiply(self.vector), None)
        self.damping = tf.zeros([], layout.dtype) if damping is None else damping
        self.draws = draws(point, [self.result])
        self.fixed = fixed_part([self.result], [self.vector])


class BoundOps:
    """The same for several vectors, one a row, and the loss beside them."""

    def __init__(
        self, point: Point, product: Product, layout: Layout, damping: Any, loss: tf.Tensor
    ) -> None:
        self.point, self.layout = point, layout
        self.vectors = tf.placeholder(layout.dtype, [None, layout.size], name="vectors")
        self.vector = tf.placeholder(layout.dtype, [layout.size], name="vector")
        # One vector goes past the loop, which would cost it a tenth more.
        both = (
            product.use(lambda A: A(self.vector), None),
            product.use(lambda A: each_row(A, self.vectors), None),
        )
        self.result, self.results, self.loss = with_whole_reads([*both, point.scalar(loss)])
        self.damping = tf.zeros([], layout.dtype) if damping is None else damping
        self.draws = draws(point, [self.result, self.results, self.loss])
        self.reads = variable_reads(
            [self.result, self.results, self.loss, *point.leaves_of(layout)]
        )
        self.fixed = fixed_part([self.result, self.results], [self.vector, self.vectors])


def each_row(function: VectorFunction, rows: tf.Tensor) -> tf.Tensor:
    """One at a time, so that memory does not grow with the rows."""
    with compat.light_control_flow():
        return tf.map_fn(function, rows, parallel_iterations=1)


def snapshot(passes: Passes, reads: Sequence[tf.Tensor], also: Any = ()) -> Any:
    """Makes all later passes see the variables as they are now. Returns the values of `also`."""
    values, found = passes.first((list(reads), also))
    # A fetched array may be the variable's own memory.
    passes.hold({read: np.array(value) for read, value in zip(reads, values)})
    return found


def in_runs(rows: np.ndarray) -> Iterable[np.ndarray]:
    return np.array_split(rows, min(len(rows), 1 + rows.nbytes // _MOST_BYTES)) if len(rows) else ()


class Symmetric(LinearOperator):
    """A subclass supplies `_multiply`, which takes and gives one vector a row."""

    def _multiply(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _matmat(self, x: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(x):
            return self._matmat(x.real) + 1j * self._matmat(x.imag)
        columns = as_array(x, "The vectors", (self.shape[1], None), tf.as_dtype(self.dtype))
        rows = np.ascontiguousarray(columns.T)
        if len(rows) == 1:
            return self._multiply(rows).T
        return np.concatenate([rows[:0], *map(self._multiply, in_runs(rows))]).T

    def _matvec(self, x: np.ndarray) -> np.ndarray:
        return self._matmat(np.reshape(np.asarray(x), (-1, 1)))[:, 0]

    def _adjoint(self) -> Symmetric:
        return self

    _transpose = _adjoint


class BoundOperator(Symmetric):
    def __init__(self, ops: BoundOps, feeds: Feeds, session: Any) -> None:
        self.params = layout = ops.layout
        super().__init__(np.dtype(layout.dtype.as_numpy_dtype), (layout.size, layout.size))
        self._ops = ops
        self._passes = Passes(ops.point, feeds, session, ops.draws)
        self._passes.keep(ops.fixed)
        self._damping = snapshot(self._passes, ops.reads, ops.damping)

    def _multiply(self, rows: np.ndarray) -> np.ndarray:
        ops = self._ops
        if len(rows) == 1:
            products = self._passes.combined([ops.result], {ops.vector: rows[0]})[0][None]
        else:
            (products,) = self._passes.combined([ops.results], {ops.vectors: rows})
        return products + self._damping * rows if self._damping else products

    def _losses(self, moves: Iterable[np.ndarray]) -> np.ndarray:
        """The loss at the bound parameters plus each move, with the same random draws."""
        passes, leaves = self._passes.only(self._ops.draws), self._ops.point.leaves_of(self.params)
        start = self.params.flatten(passes.first(leaves))
        feeds = (dict(zip(leaves, self.params.unflatten(start + move))) for move in moves)
        return np.array([passes.combined([self._ops.loss], feed)[0] for feed in feeds])
