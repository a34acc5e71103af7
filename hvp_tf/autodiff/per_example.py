"""The gradient of each example's loss."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients, or_zeros
from hvp_tf.autodiff.linear_map import LinearMap, linear_map
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.compile.rebatch import Rebatch, Rows, shaped_like
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout, as_layout, check_graph
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.refusal import is_guarded
from hvp_tf.graph.scopes import building
from hvp_tf.graph.walk import ancestors, bare, computed_from, key
from hvp_tf.rules.batching import Batching
from hvp_tf.rules.paths import smooth_sources
from hvp_tf.rules.rows import outer_factors


def per_example_gradients(example_losses: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """A matrix with the flat gradient of each loss as a row.

    Its time grows with the batch. Where examples may interact, as under batch norm, it is still
    right, and its time grows with the square of the batch.
    """
    layout = as_layout(params, example_losses)
    with building(layout.graph, "per_example_gradients"):
        losses = checked_losses(example_losses, layout)
        matrix = ExampleGradients(losses, layout).matrix()
        matrix.set_shape([losses.shape[0], layout.size])
        return matrix


class ExampleGradients:
    """A dense layer's are outer products, from one backward pass. The rest take a loop."""

    def __init__(self, losses: tf.Tensor, layout: Layout) -> None:
        point = Point(layout, once=[losses])
        copy = point.vouched_slope(point[losses], losses, layout)
        self._leaves, self._dtype = point.leaves, layout.dtype
        self.count = tf.size(copy)
        self._factors = _factors(copy, self._leaves)
        others = [leaf for leaf, pair in zip(self._leaves, self._factors) if not pair]
        self._sizes = [leaf.shape.num_elements() for leaf in others]
        self._other = entry_gradient(copy, others, 1) if others else None

    def matrix(self) -> tf.Tensor:
        others = self._other and each_row(self._other, tf.range(self.count), self._dtype)
        return self._joined(lambda left, right: left[:, :, None] * right[:, None], others, 1)

    def sum_of_squares(self) -> tf.Tensor:
        def add(index: tf.Tensor, total: tf.Tensor) -> Any:
            return index + 1, total + tf.square(other(index))

        other: Any = self._other
        start = [0, tf.zeros([sum(self._sizes)], self._dtype)]
        others = other and compat.light_while(lambda i, _: i < self.count, add, start, 2)[1]
        return self._joined(lambda *pair: tf.matmul(*map(tf.square, pair), True), others, 0)

    def _joined(self, formula: Any, others: tf.Tensor | None, axis: int) -> tf.Tensor:
        rest = iter([] if others is None else tf.split(others, self._sizes, axis))
        parts = [
            tf.reshape(formula(*pair), [self.count] * axis + [leaf.shape.num_elements()])
            if pair
            else next(rest)
            for leaf, pair in zip(self._leaves, self._factors)
        ]
        return tf.concat(parts, axis)


def entry_gradient(tensor: tf.Tensor, leaves: Sequence[tf.Tensor], width: Any) -> LinearMap:
    """i ↦ the flat gradient of the i-th number in `tensor`, whose rows hold `width` each.

    That is not linear, but its calls are to share all that does not depend on i.
    """

    def gradient(index: tf.Tensor) -> tf.Tensor:
        can_copy = _copyable(tensor, leaves)
        row = Rebatch(functools.partial(_one_row, index // width), can_copy)(tensor)
        seed = tf.reshape(tf.one_hot(index % width, width, dtype=row.dtype), tf.shape(row))
        parts = or_zeros(gradients([row], leaves, [seed]), leaves)
        return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)

    return linear_map(gradient, tf.int32, [])


def _copyable(tensor: tf.Tensor, leaves: Sequence[tf.Tensor]) -> Callable[..., bool]:
    """Tells whether to copy an op before `tensor` on fewer rows."""
    moving = computed_from(set(map(key, leaves)), ancestors([tensor]))

    def can_copy(op: tf.Operation, way: Batching) -> bool:
        # A guard can be replayed on fewer rows, unless their number is fixed.
        can_replay = is_guarded(op) and op.outputs[0].shape.as_list()[way.axis] is None
        return op in moving and (can_replay or not op.control_inputs)

    return can_copy


def _one_row(index: tf.Tensor, tensor: tf.Tensor, rows: Rows) -> tf.Tensor:
    count = tf.maximum(tf.shape(tensor)[rows.axis], 1)
    places = (index * rows.span + tf.range(rows.span)) % count
    if rows == Rows():  # A slice copies nothing, and its gradient is dense.
        row = tf.strided_slice(tensor, places, places + 1)
    else:
        row = tf.gather(tensor[None], places, axis=rows.axis + 1)[0]
    return shaped_like(tensor, row, rows.axis, rows.span)


def _all_rows(count: tf.Tensor, tensor: tf.Tensor, rows: Rows) -> tf.Tensor:
    times = count // tf.maximum(tf.shape(tensor)[0], 1)
    return shaped_like(tensor, tf.tile(tensor, [times] + [1] * (tensor.shape.rank - 1)))


def _factors(losses: tf.Tensor, leaves: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
    """For each leaf, two matrices whose rows' outer products are its gradients; or nothing."""
    take, can_copy = functools.partial(_all_rows, tf.size(losses)), _copyable(losses, leaves)
    rows = Rebatch(take, lambda op, way: way.is_leading and can_copy(op, way))
    pairs = zip(gradients([rows(losses)], leaves), leaves)
    own = set(map(key, map(bare, leaves)))
    ends = [*rows.entries, *(t for t in rows.weights if key(bare(t)) not in own)]
    shared = set(smooth_sources(leaves, ends))
    return [[] if g is None or key(x) in shared else _as_factors(bare(g).op, x) for g, x in pairs]


def _as_factors(total: tf.Operation, leaf: tf.Tensor) -> list[tf.Tensor]:
    """From the op that sums the leaf's gradient over the rows."""
    shape = leaf.shape.as_list()
    if outer_factors(total):
        return outer_factors(total)
    total = total.inputs[0].op if total.type == "Reshape" else total
    is_bias = total.type == "BiasAddGrad" and total.get_attr("data_format") == b"NHWC"
    if not (is_bias or total.type == "Sum") or (total.inputs[0].shape.rank or 0) <= len(shape):
        return []
    terms = total.inputs[0]
    if terms.op.type == "Einsum":  # With dots, its gradient has the rows last.
        return []
    sizes, count = [1] * (terms.shape.rank - len(shape)) + shape, tf.shape(terms)[0]
    rows = tf.reduce_sum(terms, [axis for axis, size in enumerate(sizes) if axis and size == 1])
    return [tf.ones([count, 1], rows.dtype), tf.reshape(rows, [count, int(np.prod(shape))])]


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
