"""A loss as a network and a head, for products that linearise the network."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.autodiff.backprop import Derivatives, Parts, gradients, join
from hvp_tf.autodiff.network import last_layers
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.compat import tf
from hvp_tf.compile.folding import folded
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import Layout
from hvp_tf.rules.paths import differentiable_path


class NetworkAndHead:
    """A loss, cut into a network that gives `outputs` and a head that reads them.

    Where the user named none, it `guesses` those of the last layers. If it `opens` loops, the
    point's `sequences` must close what is built on it.
    """

    def __init__(
        self,
        point: Point,
        loss: tf.Tensor,
        outputs: Sequence[tf.Tensor],
        layout: Layout,
        *,
        guesses: bool = False,
        opens: bool = False,
    ) -> None:
        self._point, self.layout, self.leaves = point, layout, point.leaves_of(layout)
        self.loss = loss = point.scalar(loss)
        self.outputs = _output_copies(point, loss, outputs)
        if guesses and not self.outputs:
            self.outputs = last_layers(loss, self.leaves)
        ends = folded([loss, *self.outputs], self.leaves, keeps_layers=not opens)
        self.loss, *self.outputs = point.sequences.opened(ends) if opens else ends
        self.ties = point.sequences.ties
        # The head may read parameters too, and J is the identity for those.
        self.cut = [*self.outputs, *self.leaves]
        self.head = Derivatives(self.loss, self.cut, ties=self.ties)

    def multiply(self, v: tf.Tensor) -> tf.Tensor:
        self._point.require_repeatable()
        direction = self.layout.unflatten(v)
        moves = self.ties.forward(push_forward, self.outputs, self.leaves, direction)
        return self.pull_back(self.head.product([*moves, *direction]))

    def pull_back(self, seeds: Parts) -> tf.Tensor:
        """Jᵀ·seeds."""
        return join(self.layout, gradients(self.cut, self.leaves, seeds, self.ties))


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
