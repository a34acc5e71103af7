"""The diagonal of the empirical Fisher matrix, as elastic weight consolidation uses it."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf.autodiff.per_example import checked_losses, example_gradients
from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_layout
from hvp_tf.graph.scopes import building


def diagonal_fisher(example_losses: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """The mean of the squared gradients of the examples, which are never held all at once."""
    layout = as_layout(params, example_losses)
    with building(layout.graph, "diagonal_fisher"):
        pieces = example_gradients(checked_losses(example_losses, layout), layout)
        count = tf.cast(tf.add_n([each.count for each in pieces]), layout.dtype)
        return tf.add_n([each.sum_of_squares() for each in pieces]) / count
