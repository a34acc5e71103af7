"""Reads a weight's gradient as sums over the rows, from the ops that compute it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.convolutions import is_plain_convolution
from hvp_tf.graph.walk import Key, bare, key
from hvp_tf.rules.rows import outer_factors, to_result
from hvp_tf.rules.rule import number
from hvp_tf.rules.shapes import RESHAPES


class Term(NamedTuple):
    """Σ leftᵀ·right, where each is cut into rows of its width. Flat, it is in the weight's order.

    With no `left` it is the sum of the rows of `right`. An integer one stands for one-hot rows.
    """

    left: tf.Tensor | None
    right: tf.Tensor
    widths: tuple[int, int]
    # The convolution, if `left` holds images whose patches are the rows.
    window: tf.Operation | None = None

    @property
    def is_layer(self) -> bool:
        return self.left is not None and self.left.dtype.is_floating

    @property
    def origin(self) -> Key:
        """A layer's weights and its bias get their gradients from one tensor."""
        delta = self.right
        while delta.op.type == "Sum" or only_reshapes(delta.op):
            delta = delta.op.inputs[0]
        return key(delta)


def only_reshapes(op: tf.Operation) -> bool:
    """Whether its result has the same numbers in the same order, if perhaps in another dtype."""
    if compat.gradient_override(op):
        return False
    if op.type == "Transpose":  # tensordot makes some that move nothing.
        order = op.inputs[1]
        order = order.op.inputs[0] if order.op.type == "InvertPermutation" else order
        order = tf.get_static_value(order)
        return order is not None and list(order) == sorted(order)
    is_float_cast = op.type == "Cast" and op.inputs[0].dtype.is_floating
    return is_float_cast or op.type in ("Identity", *RESHAPES)


def is_flipped(matrix: tf.Tensor) -> bool:
    way = matrix.op.type == "Transpose" and matrix.shape.rank == 2 and to_result(matrix)
    return bool(way and not way.is_leading)


def terms_of(gradient: tf.Tensor, shape: Sequence[int]) -> list[Term] | None:
    """None unless all of the gradient, whose shape is `shape`, is understood."""
    op = bare(gradient).op
    if op.type == "AddN":
        return joined([terms_of(tensor, shape) for tensor in op.inputs])
    if op.type == "SelectV2" and op.inputs[0].shape.rank == 0 and number(op.inputs[2]) == 0:
        return terms_of(op.inputs[1], shape)  # A repair, for an empty batch.
    if only_reshapes(op):
        inner = op.inputs[0]
        is_known = inner.shape.is_fully_defined() and inner.op.type != "Sum"
        return terms_of(inner, inner.shape.as_list() if is_known else shape)
    if is_flipped(op.outputs[0]) and len(shape) == 2:
        found = terms_of(op.inputs[0], shape[::-1])
        if found and all(t.is_layer and not t.window and t.widths[1] == shape[0] for t in found):
            return [Term(t.right, t.left, t.widths[::-1]) for t in found]
    if op.type == "UnsortedSegmentSum" and shape and op.outputs[0].shape.is_compatible_with(shape):
        return _lookups(op.inputs[1], op.inputs[0], _widths(shape, 1))
    term = _term(op, shape)
    return [term] if term else None


def _lookups(indices: tf.Tensor, values: tf.Tensor, widths: tuple[int, int]) -> list[Term] | None:
    """Each gather's gradient flattens its indices, and those of several are joined."""
    maker = indices.op.inputs[0].op if indices.op.type == "Cast" else indices.op
    if maker.type == values.op.type == "ConcatV2" and len(maker.inputs) == len(values.op.inputs):
        pairs = list(zip(maker.inputs, values.op.inputs))[:-1]
        return joined([_lookups(*pair, widths) for pair in pairs])
    return [Term(indices, values, widths)] if maker.type == values.op.type == "Reshape" else None


def joined(found: Sequence[Any]) -> Any:
    """The lists as one, or None if any is."""
    return (
        None if any(each is None for each in found) else [term for terms in found for term in terms]
    )


def _term(op: tf.Operation, shape: Sequence[int]) -> Term | None:
    result, inputs = op.outputs[0], op.inputs
    if op.type == "Conv2DBackpropFilter" and is_plain_convolution(op, result.shape):
        return Term(inputs[0], inputs[2], _widths(result.shape.as_list(), 3), op)
    if op.type == "Einsum" and len(inputs) == 2 and result.shape.is_compatible_with(shape):
        *terms, letters = op.get_attr("equation").decode().replace("->", ",").split(",")
        for (left, right), tensors in ((terms, list(inputs)), (terms[::-1], list(inputs)[::-1])):
            count = sum(letter in left for letter in letters)
            summed = left[: len(left) - count]
            is_plain = (left, right) == (summed + letters[:count], summed + letters[count:])
            if is_plain and summed.isalpha() and len(set(summed)) == len(summed):
                return _unless_broadcast(tensors, len(summed), _widths(shape, count))
    if len(shape) == 2 and outer_factors(op) and result.shape.is_compatible_with(shape):
        left, right = outer_factors(op)
        return Term(left, right, _widths(shape, 1))
    return _sum(op, shape)


def _sum(op: tf.Operation, shape: Sequence[int]) -> Term | None:
    """Of a gradient that undoes a broadcast."""
    is_bias = op.type == "BiasAddGrad" and op.get_attr("data_format") == b"NHWC"
    if not (is_bias or op.type == "Sum") or not op.inputs[0].shape.rank:
        return None
    terms, rank = op.inputs[0], op.inputs[0].shape.rank
    sizes = [1] * (rank - len(shape)) + list(shape)
    # With dots, an einsum's gradient has the rows last.
    has_dots = terms.op.type == "Einsum" and b"." in terms.op.get_attr("equation")
    if has_dots or sizes[0] != 1 or len(sizes) != rank:
        return None
    found = None
    if terms.op.type.startswith("BatchMatMul") and len(shape) == 2:
        is_outer = terms.op.get_attr("adj_x") and not terms.op.get_attr("adj_y")
        found = is_outer and _unless_broadcast(list(terms.op.inputs), rank - 1, _widths(shape, 1))
    axes = [axis for axis, size in enumerate(sizes) if axis and size == 1]
    return found or Term(None, tf.reduce_sum(terms, axes), _widths(shape, 0))


def _unless_broadcast(sides: Sequence[tf.Tensor], summed: int, widths: Any) -> Term | None:
    if any(side.shape.rank is None for side in sides):
        return None
    left, right = (side.shape.as_list()[:summed] for side in sides)
    is_alike = all((a == 1) == (b == 1) for a, b in zip(left, right))
    fits = all(side.shape[summed:].num_elements() in (None, n) for side, n in zip(sides, widths))
    return Term(sides[0], sides[1], widths) if is_alike and fits else None


def _widths(shape: Sequence[int], axes: int) -> tuple[int, int]:
    left, right = (tf.TensorShape(part).num_elements() for part in (shape[:axes], shape[axes:]))
    return left, right
