"""The exact Hessian."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf.autodiff.derivatives import pearlmutter
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.tuning import Tuning
from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.product import Product, Route


class Hessian(Operator):
    """∇²loss + damping·I, by Pearlmutter's method: H·v is the gradient of ∇loss·v."""

    def __init__(self, loss: tf.Tensor, params: Iterable[Any], *, damping: Any = 0.0) -> None:
        super().__init__(loss, params, damping)

    def _product(self, point: Point) -> Product:
        params = self._params
        return Product(
            self._map(point, lambda v: pearlmutter(point, self._loss, params, v)),
            params,
            Route.HESSIAN,
            Tuning.KERNELS,
        )
