"""The generalised Gauss-Newton matrix."""

from __future__ import annotations

from typing import Any

from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.linear_map import Trace
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Need
from hvp_tf.compat import tf
from hvp_tf.compile.tuning import Tuning
from hvp_tf.curvature.by_rows import Linearised
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import Layout, check_graph
from hvp_tf.graph.walk import distinct


class GaussNewton(Curvature):
    """Jᵀ·H·J + damping·I, where J = ∂outputs/∂θ and H = ∂²loss/∂outputs².

    `outputs` is a tensor or a nest of them. This is the Hessian of the loss with the outputs
    linearised, so a term that bypasses them, such as weight decay, keeps its exact curvature.
    """

    way_out = PLAIN_OPS

    @takes_functions
    def __init__(self, loss: tf.Tensor, params: Any, *, outputs: Any, damping: Any = 0.0) -> None:
        super().__init__(
            Term(loss, Need.JACOBIAN, checked_outputs(outputs, params)), params, damping
        )

    def trace(self, point: Point) -> Trace:
        multiply = self.cut(point, opens=True).multiply
        return self._new_trace(point, multiply, tuning=Tuning.TILES, route=Route.GAUSS_NEWTON)

    def linearised(self, point: Point) -> Linearised:
        return Linearised(self.cut(point))


def checked_outputs(outputs: Any, layout: Layout) -> list[tf.Tensor]:
    tensors = tf.nest.flatten(outputs)
    if not tensors:
        raise InputError("outputs is empty. Pass the network's outputs, such as its logits.")
    for tensor in tensors:
        check_graph(tensor, "Each of outputs", layout.graph)
    # A variable is linear in itself, so it need not be named.
    return distinct(tensor for tensor in tensors if isinstance(tensor, tf.Tensor))
