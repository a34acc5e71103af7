"""The Hessian from first derivatives alone."""

from __future__ import annotations

import functools
from typing import Any, Iterable

from hvp_tf.autodiff.derivatives import central_difference
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Need
from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.product import Product, Route
from hvp_tf.graph.settings import check_number


class FiniteDifference(Operator):
    """∇²loss + damping·I, by central differences of the gradient. No variable is written.

    The parameters are moved a distance `step` along v, each way. By default that is chosen from the
    dtype and from the size of the parameters that v moves.
    """

    _need = Need.GRADIENT

    def __init__(
        self,
        loss: tf.Tensor,
        params: Iterable[Any],
        *,
        step: float | None = None,
        damping: Any = 0.0,
    ) -> None:
        super().__init__(loss, params, damping)
        if step is not None:
            check_number(step, "step", positive=True)
        self._step = None if step is None else float(step)

    def _product(self, point: Point) -> Product:
        gradient = point.gradient(self._loss, self._params)

        def multiply(v: tf.Tensor) -> tf.Tensor:
            choose = functools.partial(self._choose_step, point, v)
            return central_difference(point, [gradient], self._params, v, choose)[0]

        return Product(multiply, self._params, Route.FINITE_DIFFERENCE)

    def _noise(self, point: Point) -> float:
        return float(32 * point.rounding(point[self._loss]) ** (2 / 3))

    def _choose_step(self, point: Point, v: tf.Tensor, default: tf.Tensor) -> Any:
        return default if self._step is None else self._step
