"""A curvature matrix on fixed data and parameters, as a SciPy operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.compat import tf
from hvp_tf.curvature.product import Product
from hvp_tf.graph.layout import Layout, as_array
from hvp_tf.graph.point import Point
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.passes import Passes, draws, variable_reads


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
        self.reads = variable_reads([self.result])


class BoundOperator(LinearOperator):
    def __init__(self, ops: FedProduct, feeds: Feeds, session: Any) -> None:
        size = ops.vector.shape.as_list()[0]
        super().__init__(np.dtype(ops.vector.dtype.as_numpy_dtype), (size, size))
        self._ops = ops
        self._passes = Passes(ops.point, feeds, session, ops.draws)
        self._damping, values = self._passes.first((ops.damping, ops.reads))
        self._variables = {read: np.array(value) for read, value in zip(ops.reads, values)}

    def _matvec(self, x: np.ndarray) -> np.ndarray:
        vector = self._ops.vector
        v = as_array(np.asarray(x).ravel(), "The vector", self.shape[:1], vector.dtype)
        (product,) = self._passes.combined([self._ops.result], {**self._variables, vector: v})
        return product + self._damping * v

    def _adjoint(self) -> BoundOperator:
        return self

    _transpose = _adjoint
