"""The Hessian from first derivatives alone."""

from __future__ import annotations

import functools
from typing import Any

from hvp_tf.autodiff.derivatives import central_difference
from hvp_tf.autodiff.linear_map import Trace
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Need
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.curvature.product import Route
from hvp_tf.graph.settings import check_number


class FiniteDifference(Curvature):
    """∇²loss + damping·I, by central differences of the gradient. No variable is written.

    The gradient is taken a distance `step` along v, on either side. The default depends on the
    dtype, and on the size of the parameters in which v is not zero.
    """

    @takes_functions
    def __init__(
        self,
        loss: tf.Tensor,
        params: Any,
        *,
        step: float | None = None,
        damping: Any = 0.0,
    ) -> None:
        super().__init__(Term(loss, Need.GRADIENT), params, damping)
        if step is not None:
            check_number(step, "step", positive=True)
        self.step = None if step is None else float(step)

    def trace(self, point: Point) -> Trace:
        gradient = point.gradient(self.loss, self.params)

        def multiply(v: tf.Tensor) -> tf.Tensor:
            choose = functools.partial(self.choose_step, point, v)
            return central_difference(point, [gradient], self.params, v, choose)[0]

        vouched = point.vouched(multiply, self.loss, self.params)
        return Trace(vouched, self.dtype, self.shape[1:], route=Route.FINITE_DIFFERENCE)

    def choose_step(self, point: Point, v: tf.Tensor, default: tf.Tensor) -> Any:
        return default if self.step is None else self.step
