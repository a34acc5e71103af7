"""The diagonal of the empirical Fisher matrix, as elastic weight consolidation uses it."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf.autodiff.per_example import ExampleGradients, checked_losses
from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_layout
from hvp_tf.graph.scopes import building


def diagonal_fisher(example_losses: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """The mean of the squared gradients of the examples, which are never held all at once."""
    layout = as_layout(params, example_losses)
    with building(layout.graph, "diagonal_fisher"):
        examples = ExampleGradients(checked_losses(example_losses, layout), layout)
        return examples.sum_of_squares() / tf.cast(examples.count, layout.dtype)
