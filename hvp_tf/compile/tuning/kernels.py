"""Lays out a layer's fixed operand, once, in the way that the CPU's kernels read fastest."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.convolutions import is_plain_convolution, patches
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import key
from hvp_tf.rules.ops.convolutions import in_strips, needs_strips, runs_on_onednn
from hvp_tf.rules.ops.pooling import can_keep_winners, listed_winners, window, with_winners
from hvp_tf.rules.rows import outer_factors
from hvp_tf.rules.shapes import has_full_rows, row_shape

# A matmul is slow by the width of the operand that it transposes. Below this it hardly matters.
_NARROW = 32
# Patches may take this many times the memory of their layer's input and output.
_MOST_GROWTH = 4
# From so many channels on, oneDNN's unstrided convolution is as fast as a matmul.
_DEEP = 16


class Kernels:
    """`moving` tells which of an op's inputs move. Only the weights' shapes need be known."""

    def __init__(self) -> None:
        self._prepared: dict[Any, tf.Tensor] = {}

    def result(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], moving: Sequence[bool]
    ) -> tf.Tensor | None:
        """By other ops, or None where its own kernel is the best."""
        if can_keep_winners(op) and not any(moving[:2]):
            name = key(inputs[0]), str(window(op))
            if name not in self._prepared:
                self._prepared[name] = listed_winners(op, inputs[0])
            return with_winners(op, inputs, self._prepared[name])
        if needs_strips(op):
            return in_strips(op, *inputs)
        if op.type not in ("Conv2D", "Conv2DBackpropInput") or not has_full_rows(op.outputs[0]):
            return None
        filters, is_forward = inputs[1], op.type == "Conv2D"
        if not _is_matmul(op, filters.shape, can_prepare=is_forward and not moving[0]):
            return None
        widths = _widths(filters.shape)
        if is_forward:
            rows = self._patches(op, inputs[0], filters.shape) @ tf.reshape(filters, widths)
        else:
            deltas = tf.reshape(inputs[2], [-1, widths[1]])
            rows = tf.matmul(deltas, tf.reshape(filters, widths), transpose_b=True)
        return tf.reshape(rows, [-1, *row_shape(op.outputs[0])])

    def total(
        self, op: tf.Operation, tiles: Sequence[Sequence[tf.Tensor]], moving: Sequence[bool]
    ) -> tf.Tensor:
        """The result of an op that sums over rows, from its inputs for each part of the batch."""
        shape = op.outputs[0].shape
        factors = outer_factors(op)
        if factors and shape.is_fully_defined():
            step = 1 if factors[0] is op.inputs[0] else -1
            return self._contract([each[::step] for each in tiles], _widths(shape), moving[::step])
        if op.type == "Conv2DBackpropFilter" and _is_matmul(op, shape, can_prepare=not moving[0]):
            widths = _widths(shape)
            pairs = [
                (self._patches(op, x, shape), tf.reshape(d, [-1, widths[1]])) for x, _, d in tiles
            ]
            return tf.reshape(self._contract(pairs, widths, moving[::2]), shape)
        return add([clone(op, inputs, keep_gradient=True)[0] for inputs in tiles])

    def _contract(
        self, pairs: Sequence[Sequence[tf.Tensor]], widths: Sequence[int], moving: Sequence[bool]
    ) -> tf.Tensor:
        """Σ aᵀ·b, as the transpose of Σ bᵀ·a where that is faster."""
        narrow, wide = sorted(widths)
        prepares = narrow >= _NARROW and wide < 4 * narrow and not all(moving)
        left = int(moving[0] if prepares else widths[1] < widths[0])
        total = add(
            [
                tf.matmul(self._transposed(pair[left], widths[left]), pair[1 - left])
                if prepares
                else tf.matmul(pair[left], pair[1 - left], transpose_a=True)
                for pair in pairs
            ]
        )
        return tf.transpose(total) if left else total

    def _transposed(self, matrix: tf.Tensor, width: int) -> tf.Tensor:
        if key(matrix) not in self._prepared:
            # Grappler would fold a bare transpose back into the matmul.
            self._prepared[key(matrix)] = tf.reshape(tf.transpose(matrix), [width, -1])
        return self._prepared[key(matrix)]

    def _patches(self, op: tf.Operation, images: tf.Tensor, filters: tf.TensorShape) -> tf.Tensor:
        """One row for each window."""
        name, width = (key(images), _window(op, filters)), _widths(filters)[0]
        if name in self._prepared:
            return self._prepared[name]
        sources = [images]
        if _is_pointwise(op, filters):
            parts = sources
        elif images.op.type == "SplitV" and tf.get_static_value(images.op.inputs[2]) == 0:
            # A tile may be empty, and then its own patches would have no gradient.
            (whole, sizes, _), sources = images.op.inputs, images.op.outputs
            parts = tf.split(patches(op, whole, filters), sizes, num=len(sources))
        else:
            parts = [patches(op, images, filters)]
        for source, part in zip(sources, parts):
            self._prepared[key(source), name[1]] = tf.reshape(part, [-1, width])
        return self._prepared[name]


def add(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    """Transposed convolutions of one kind become one, over all their channels.

    Most of such an op's time goes into scattering its result, however many channels it reads.
    That is not so for oneDNN's kernel.
    """
    kinds: dict[Any, list[tf.Tensor]] = {}
    for index, term in enumerate(terms):
        kinds.setdefault(_kind_of_transposed(term.op) or index, []).append(term)
    sums = [_joined([term.op for term in same]) if same[1:] else same[0] for same in kinds.values()]
    return tf.add_n(sums) if sums[1:] else sums[0]


def _kind_of_transposed(op: tf.Operation) -> str | None:
    if op.type != "Conv2DBackpropInput" or runs_on_onednn(op):
        return None
    filters = op.inputs[1].shape
    return _window(op, filters) if is_plain_convolution(op, filters) else None


def _joined(ops: Sequence[tf.Operation]) -> tf.Tensor:
    sizes, filters, deltas = zip(*(op.inputs for op in ops))
    return clone(ops[0], [sizes[0], tf.concat(filters, 3), tf.concat(deltas, 3)])[0]


def _window(op: tf.Operation, filters: tf.TensorShape) -> str:
    settings = [op.get_attr(name) for name in ("strides", "dilations", "padding")]
    return str([filters.as_list()[:2], settings])


def _is_pointwise(op: tf.Operation, filters: tf.TensorShape) -> bool:
    return filters.as_list()[:2] == [1, 1] and max(op.get_attr("strides")) == 1


def _is_matmul(op: tf.Operation, filters: tf.TensorShape, *, can_prepare: bool) -> bool:
    """Whether to run the convolution as a matmul with its input's patches."""
    if not (is_plain_convolution(op, filters) and filters.num_elements()):
        return False
    height, width, depth, count = filters.as_list()
    _, down, across, _ = op.get_attr("strides")
    if not can_prepare or (runs_on_onednn(op) and depth >= _DEEP and down == across == 1):
        return _is_pointwise(op, filters)
    return bool(height * width * depth <= _MOST_GROWTH * (down * across * depth + count))


def _widths(weights: tf.TensorShape) -> tuple[int, int]:
    """Of a layer's input and output."""
    return weights[:-1].num_elements(), weights.as_list()[-1]
