"""The uncentred covariance of the examples' gradients."""

from __future__ import annotations

from typing import Any, Callable

from hvp_tf.autodiff.per_example import checked_losses
from hvp_tf.compat import tf
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.graph.scopes import building


class EmpiricalFisher(GaussNewton):
    """mean(gᵢ·gᵢᵀ) + damping·I, where gᵢ is the gradient of the i-th of `example_losses`.

    That is the Gauss-Newton matrix of mean(lossᵢ²)/2 through the losses, so no gᵢ is ever formed.
    """

    @takes_functions
    def __init__(self, example_losses: tf.Tensor, params: Any, *, damping: Any = 0.0) -> None:
        with building(params.graph, "EmpiricalFisher"):
            losses = checked_losses(example_losses, params)
            half_square = tf.reduce_mean(tf.square(losses)) / 2
            mean_loss = tf.reduce_mean(losses)
        super().__init__(half_square, params, outputs=losses, damping=damping)
        self.loss = mean_loss

    @staticmethod
    def loss_function(given: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *batch: tf.reduce_mean(given(*batch))
