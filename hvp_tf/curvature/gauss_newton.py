"""The generalised Gauss-Newton matrix."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from hvp_tf.autodiff.backprop import Expansion, Parts, gradients, join
from hvp_tf.autodiff.derivatives import central_difference
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.autodiff.tuning import Tuning
from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Form, Operator
from hvp_tf.curvature.product import Product, Route
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import Layout, check_graph
from hvp_tf.graph.walk import key
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.runtime.params import as_params


class GaussNewton(Operator):
    """Jᵀ·H·J + damping·I, where J = ∂outputs/∂θ and H = ∂²loss/∂outputs².

    `outputs` is a tensor or a nest of them. A term that reaches the loss past them, such as weight
    decay, keeps its exact curvature: this is the Hessian of the loss with the outputs linearised.
    """

    _way_out = PLAIN_OPS

    def __init__(
        self, loss: tf.Tensor, params: Iterable[Any], *, outputs: Any, damping: Any = 0.0
    ) -> None:
        params = as_params(params)
        super().__init__(loss, params, damping, checked_outputs(outputs, params))

    def _demands(self) -> list[Demand]:
        head = Demand(Need.CURVATURE, [self._loss], self._outputs)
        return [head, Demand(Need.JACOBIAN, self._outputs)]

    def _forms(self) -> list[Form]:
        return [Form(1.0, self._loss, self._outputs)]

    def _product(self, point: Point) -> Product:
        multiply = self._map(point, self._split(point).multiply)
        return Product(multiply, self._params, Route.GAUSS_NEWTON, Tuning.TILES)

    def _differenced(self, point: Point, v: tf.Tensor, stretch: tf.Tensor) -> tf.Tensor:
        split = self._split(point)
        parts = zip(split.cut, split.head.gradient())
        slopes = [tf.zeros_like(z) if slope is None else slope for z, slope in parts]
        changes = central_difference(point, slopes, self._params, v, lambda step: stretch * step)
        return split.pull_back(changes)

    def _split(self, point: Point) -> Split:
        loss = point.scalar(self._loss)
        return Split(point, loss, self._params, output_copies(point, loss, self._outputs))


class Split:
    """A loss, cut into a network that gives `outputs` and a head that reads them."""

    def __init__(
        self, point: Point, loss: tf.Tensor, layout: Layout, outputs: Sequence[tf.Tensor]
    ) -> None:
        point.require_repeatable()
        self._layout = layout
        self._leaves = point.leaves_of(layout)
        self.outputs = list(outputs)
        # The head may read parameters too, and J is the identity for those.
        self.cut = [*outputs, *self._leaves]
        self.head = Expansion(loss, self.cut)

    def multiply(self, v: tf.Tensor) -> tf.Tensor:
        direction = self._layout.unflatten(v)
        moves = push_forward(self.outputs, self._leaves, direction)
        return self.pull_back(self.head.product([*moves, *direction]))

    def pull_back(self, seeds: Parts) -> tf.Tensor:
        """Jᵀ·seeds."""
        return join(self._layout, gradients(self.cut, self._leaves, seeds))


def checked_outputs(outputs: Any, layout: Layout) -> list[tf.Tensor]:
    tensors = tf.nest.flatten(outputs)
    if not tensors:
        raise InputError("outputs is empty. Pass the network's outputs, such as its logits.")
    for tensor in tensors:
        check_graph(tensor, "Each of outputs", layout.graph)
    # A variable is linear in itself, so it need not be named.
    return list({key(t): t for t in tensors if isinstance(t, tf.Tensor)}.values())


def output_copies(point: Point, loss: tf.Tensor, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The copies of those of the user's `outputs` that move with the parameters."""
    moving = [tensor for tensor in outputs if point.replaces(tensor)]
    for tensor in moving:
        if point[tensor] is not loss and not differentiable_path([point[tensor]], [loss]):
            raise InputError(
                f"The loss is not computed from the output {tensor.name!r}. Pass the very tensors "
                "that it reads: the logits, say, and not a softmax made of them beside it."
            )
    return [point[tensor] for tensor in moving]
