"""The Hessian of a KL divergence, by the cheapest route that equals it."""

from __future__ import annotations

import functools
from typing import Any

from hvp_tf.autodiff.derivatives import pearlmutter
from hvp_tf.autodiff.linear_map import Trace
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.compile.tuning import Tuning
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.curvature.gauss_newton import checked_outputs
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.curvature.product import Route
from hvp_tf.curvature.stationarity import is_stationary
from hvp_tf.graph.scopes import Lazy


class Fisher(Curvature):
    """∇²kl + damping·I: the Fisher matrix, where the two distributions are equal.

    Where the KL's gradient at the network's `outputs` is zero, the Hessian is Jᵀ·H·J, which costs
    about half as much. Each run tests that, and otherwise takes the exact route. By default the
    outputs are those of the last layers.
    """

    @takes_functions
    def __init__(
        self, kl: tf.Tensor, params: Any, *, outputs: Any = None, damping: Any = 0.0
    ) -> None:
        given = () if outputs is None else checked_outputs(outputs, params)
        super().__init__(Term(kl, outputs=given), params, damping)

    def trace(self, point: Point) -> Trace:
        parts = self.cut(point, guesses=True, opens=True)
        if not parts.outputs:
            return self._exact(point)
        return self._new_trace(
            point,
            parts.multiply,
            tuning=Tuning.ASSUMING,
            is_valid=is_stationary(parts),
            fallback=Lazy(
                self.params.graph, "Fisher", lambda: self._exact(point).tuned(), late=True
            ),
            route=Route.GAUSS_NEWTON,
        )

    def _exact(self, point: Point) -> Trace:
        seed = tf.identity(tf.ones([], self.loss.dtype.base_dtype))
        multiply = functools.partial(
            pearlmutter, point, self.loss, self.params, seed=seed, opens=True
        )
        return self._new_trace(point, multiply, seeds=[seed], route=Route.HESSIAN)
