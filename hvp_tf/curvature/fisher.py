"""The Hessian of a KL divergence, by the cheapest route that equals it."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.gauss_newton import Split, checked_outputs, output_copies
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.product import Product, Result, Route, damped
from hvp_tf.graph.derivatives import pearlmutter
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.network import last_layers
from hvp_tf.graph.point import Point
from hvp_tf.graph.template import VectorFunction
from hvp_tf.graph.tuning import Tuning
from hvp_tf.runtime.params import as_params

# How far, in units of rounding, the outputs may lie from the KL's minimum.
_ROUNDINGS = 128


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

        exact = Product(multiply, params, Route.HESSIAN)
        return (
            _EitherRoute(Split(point, kl, params, outputs), params, exact, seed)
            if outputs
            else exact
        )


class _EitherRoute(Product):
    def __init__(self, split: Split, layout: Layout, exact: Product, seed: tf.Tensor) -> None:
        super().__init__(split.multiply, layout, Route.GAUSS_NEWTON, Tuning.ASSUMING)
        self._exact = exact.template
        self._seed = seed
        self._stationary = _is_stationary(split) & self.template.holds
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


def _is_stationary(split: Split) -> tf.Tensor:
    """Whether the head's gradient g is no more than rounding in the outputs z would cause.

    |g| over the curvature along g is how far z lies from the minimum, whatever the KL's scale.
    """
    count = len(split.outputs)
    slopes = split.head.gradient()[:count]
    steepest = _largest(slopes)
    direction = [
        None if g is None else tf.div_no_nan(g, tf.cast(steepest, g.dtype)) for g in slopes
    ]
    distance = steepest / _largest(split.head.product(direction)[:count])
    tolerance = _ROUNDINGS * max(float(np.finfo(z.dtype.as_numpy_dtype).eps) for z in split.outputs)
    is_near = distance <= tolerance * (1 + _largest(split.outputs))
    # For a very narrow distribution, a small distance is still a real divergence.
    total = tf.add_n([_in_float64(tf.reduce_sum, g) for g in slopes if g is not None] or [steepest])
    return tf.equal(steepest, 0) | (is_near & (distance * total <= tolerance))


def _in_float64(reduce: VectorFunction, tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(reduce(tf.abs(tensor)), tf.float64)


def _largest(tensors: Sequence[tf.Tensor | None]) -> tf.Tensor:
    sizes = [_in_float64(tf.reduce_max, tensor) for tensor in tensors if tensor is not None]
    return tf.reduce_max([tf.zeros([], tf.float64), *sizes])
