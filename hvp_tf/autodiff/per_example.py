"""The gradient of each example's loss."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from hvp_tf.autodiff.linear_map import LinearMap
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout, as_layout, check_graph
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.scopes import building


def per_example_gradients(example_losses: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """A matrix with the flat gradient of each loss as a row.

    It takes a backward pass for each, so it is right even where examples interact, as under batch
    norm, and its time grows with the square of the batch.
    """
    layout = as_layout(params, example_losses)
    with building(layout.graph, "per_example_gradients"):
        losses = checked_losses(example_losses, layout)
        gradient, rows = row_gradient(losses, layout), tf.range(tf.size(losses))
        matrix = each_row(gradient, rows, layout.dtype)
        matrix.set_shape([losses.shape[0], layout.size])
        return matrix


def row_gradient(values: tf.Tensor, layout: Layout) -> Callable[[tf.Tensor], tf.Tensor]:
    """i ↦ the flat gradient of `values[i]`. All its uses share one forward pass."""
    point, dtype, count = Point(layout, once=[values]), values.dtype.base_dtype, tf.size(values)
    pull_back = LinearMap(lambda seed: point.gradient(values, layout, seed), dtype, values.shape)
    return lambda index: pull_back(tf.one_hot(index, count, dtype=dtype))


def checked_losses(example_losses: Any, layout: Layout) -> tf.Tensor:
    """The losses as a vector."""
    check_graph(example_losses, "example_losses", layout.graph)
    if not example_losses.dtype.is_floating:
        raise InputTypeError(f"example_losses are {example_losses.dtype.name}, not floating-point.")
    shape = example_losses.shape
    if shape.rank is not None and (shape.rank == 0 or shape[1:].num_elements() != 1):
        raise InputError(
            f"example_losses must hold one loss for each example, but have shape {shape}. Take "
            "them before the mean over the batch, and sum over any other axes."
        )
    if shape.rank is None:
        return tf.ensure_shape(example_losses, [None])
    return tf.reshape(example_losses, [-1])
