"""The generalised Gauss-Newton matrix."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.autodiff.backprop import Derivatives, Parts, gradients, join
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.linear_map import LinearMap
from hvp_tf.autodiff.network import last_layers
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Need
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.autodiff.tuning import Tuning
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import Layout, check_graph
from hvp_tf.graph.walk import distinct
from hvp_tf.rules.paths import differentiable_path


class GaussNewton(Curvature):
    """Jᵀ·H·J + damping·I, where J = ∂outputs/∂θ and H = ∂²loss/∂outputs².

    `outputs` is a tensor or a nest of them. A term that reaches the loss past them, such as weight
    decay, keeps its exact curvature: this is the Hessian of the loss with the outputs linearised.
    """

    way_out = PLAIN_OPS

    @takes_functions
    def __init__(self, loss: tf.Tensor, params: Any, *, outputs: Any, damping: Any = 0.0) -> None:
        super().__init__(
            Term(loss, Need.JACOBIAN, checked_outputs(outputs, params)), params, damping
        )

    def linearise(self, point: Point) -> LinearMap:
        multiply = NetworkAndHead(point, self.terms[0], self.params, opens=True).multiply
        return self._traced(point, multiply, tuning=Tuning.TILES, route=Route.GAUSS_NEWTON)


class NetworkAndHead:
    """A term's loss, cut into a network that gives `outputs` and a head that reads them.

    Where the user named none, it `guesses` those of the last layers. If it `opens` loops, the
    point's `sequences` must close what is built on it.
    """

    def __init__(
        self,
        point: Point,
        term: Term,
        layout: Layout,
        *,
        guesses: bool = False,
        opens: bool = False,
    ) -> None:
        self._point, self._layout, self._leaves = point, layout, point.leaves_of(layout)
        self.loss = loss = point.scalar(term.loss)
        self.outputs = _output_copies(point, loss, term.outputs)
        if guesses and not self.outputs:
            self.outputs = last_layers(loss, self._leaves)
        if opens:
            self.loss, *self.outputs = point.sequences.opened([loss, *self.outputs])
        self.ties = point.sequences.ties
        # The head may read parameters too, and J is the identity for those.
        self.cut = [*self.outputs, *self._leaves]
        self.head = Derivatives(self.loss, self.cut, ties=self.ties)

    def multiply(self, v: tf.Tensor) -> tf.Tensor:
        self._point.require_repeatable()
        direction = self._layout.unflatten(v)
        moves = self.ties.forward(push_forward, self.outputs, self._leaves, direction)
        return self.pull_back(self.head.product([*moves, *direction]))

    def pull_back(self, seeds: Parts) -> tf.Tensor:
        """Jᵀ·seeds."""
        return join(self._layout, gradients(self.cut, self._leaves, seeds, self.ties))


def checked_outputs(outputs: Any, layout: Layout) -> list[tf.Tensor]:
    tensors = tf.nest.flatten(outputs)
    if not tensors:
        raise InputError("outputs is empty. Pass the network's outputs, such as its logits.")
    for tensor in tensors:
        check_graph(tensor, "Each of outputs", layout.graph)
    # A variable is linear in itself, so it need not be named.
    return distinct(tensor for tensor in tensors if isinstance(tensor, tf.Tensor))


def _output_copies(point: Point, loss: tf.Tensor, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The copies of those of the user's `outputs` that move with the parameters."""
    moving = [tensor for tensor in outputs if point.replaces(tensor)]
    for tensor in moving:
        if point[tensor] is not loss and not differentiable_path([point[tensor]], [loss]):
            raise InputError(
                f"The loss is not computed from the output {tensor.name!r}. Pass the very tensors "
                "that it reads: the logits, say, and not a softmax made of them beside it."
            )
    return [point[tensor] for tensor in moving]
