"""The diagonal of the empirical Fisher matrix, as elastic weight consolidation uses it."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.autodiff.per_example import checked_losses, row_gradient
from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_layout
from hvp_tf.graph.scopes import building


def diagonal_fisher(example_losses: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """The mean of the squared gradients of the examples, which are held one at a time."""
    layout = as_layout(params, example_losses)
    with building(layout.graph, "diagonal_fisher"):
        losses = checked_losses(example_losses, layout)
        gradient, count = row_gradient(losses, layout), tf.size(losses)
        _, total = compat.light_while(
            lambda index, _: index < count,
            lambda index, total: (index + 1, total + tf.square(gradient(index))),
            [0, tf.zeros([layout.size], layout.dtype)],
            at_once=2,
        )
        return total / tf.cast(count, layout.dtype)
