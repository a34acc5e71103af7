"""The Hessian of a KL divergence, by the cheapest route that equals it."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from hvp_tf import compat
from hvp_tf.autodiff.derivatives import pearlmutter
from hvp_tf.autodiff.network import last_layers
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.template import VectorFunction
from hvp_tf.autodiff.tuning import Tuning
from hvp_tf.compat import tf
from hvp_tf.curvature.gauss_newton import Split, checked_outputs, output_copies
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.product import Product, Result, Route, damped
from hvp_tf.curvature.stationarity import is_stationary
from hvp_tf.graph.layout import Layout
from hvp_tf.runtime.params import as_params


class Fisher(Operator):
    """∇²kl + damping·I: the Fisher matrix, where the two distributions are equal.

    Where the KL's gradient at the network's `outputs` is zero, the Hessian is Jᵀ·H·J, which costs
    about half as much. Each run tests that, and otherwise takes the exact route. By default the
    outputs are those of the last layers.
    """

    def __init__(
        self, kl: tf.Tensor, params: Iterable[Any], *, outputs: Any = None, damping: Any = 0.0
    ) -> None:
        params = as_params(params)
        given = () if outputs is None else checked_outputs(outputs, params)
        super().__init__(kl, params, damping, given)

    def _product(self, point: Point) -> Product:
        kl, params = point.scalar(self._loss), self._params
        outputs = output_copies(point, kl, self._outputs)
        outputs = outputs or last_layers(kl, point.leaves_of(params))
        seed = tf.identity(tf.ones([], kl.dtype))

        def multiply(v: tf.Tensor) -> tf.Tensor:
            return pearlmutter(point, self._loss, params, v, seed)

        exact = Product(self._map(point, multiply), params, Route.HESSIAN)
        if not outputs:
            return exact
        split = Split(point, kl, params, outputs)
        fast = self._map(point, split.multiply)
        return _EitherRoute(fast, is_stationary(split, kl), params, exact, seed)


class _EitherRoute(Product):
    def __init__(
        self,
        fast: VectorFunction,
        is_equal: tf.Tensor,
        layout: Layout,
        exact: Product,
        seed: tf.Tensor,
    ) -> None:
        super().__init__(fast, layout, Route.GAUSS_NEWTON, Tuning.ASSUMING)
        self._exact = exact.template
        self._seed = seed
        self._stationary = is_equal & self.template.holds
        self.route = tf.where_v2(self._stationary, self.route, exact.route)

    def use(
        self, consumer: Callable[[VectorFunction], Result], damping: tf.Tensor | None
    ) -> Result:
        with compat.light_control_flow():
            return tf.cond(
                self._stationary,
                lambda: consumer(damped(self.template, damping)),
                lambda: consumer(damped(self._exact.localised(self._seed), damping)),
                strict=True,
            )
