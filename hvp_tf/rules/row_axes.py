"""On which axis a tensor has the batch's rows, and which ops work along that axis."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.rules.table import rule_for

REDUCTIONS = (
    "All",
    "Any",
    "ArgMax",
    "ArgMin",
    "EuclideanNorm",
    "Max",
    "Mean",
    "Min",
    "Prod",
    "Sum",
)
_ALONG_LAST = ("LogSoftmax", "NthElement", "Softmax", "TopKV2")
_ALONG_GIVEN = ("Cumprod", "Cumsum", "CumulativeLogsumexp", "ReverseV2", "Roll")


def free_axes(tensor: tf.Tensor) -> list[int]:
    sizes = tensor.shape.as_list() if tensor.shape.rank else []
    return [axis for axis, size in enumerate(sizes) if size is None]


def axis_of(tensor: tf.Tensor, axes: Sequence[int | None]) -> int | None:
    """From the `axes` of its op's inputs. None if that cannot be told."""
    op, free = tensor.op, free_axes(tensor)
    known = [(each, axis) for each, axis in zip(op.inputs, axes) if axis is not None]
    if not known:
        return None
    if op.type == "Transpose":
        order = tf.get_static_value(op.inputs[1])
        return _swapped(op, known[0][1]) if order is None else list(order).index(known[0][1])
    if len(free) == 1:
        return free[0]
    stays = (
        a for t, a in known if t.shape.rank == tensor.shape.rank or (a == 0 and op.type != "Pack")
    )
    return next((axis for axis in stays if axis in free), None)


def reduces(op: tf.Operation, axis: int | None) -> bool:
    return op.type in REDUCTIONS and _is_among(axis, op.inputs[1], op.inputs[0])


def mixes(op: tf.Operation, axis: int | None) -> bool:
    """Whether a row of the result depends on other rows of the first input, or on their order."""
    if (
        axis is None or not op.inputs[0].dtype.is_floating
    ):  # Integers may be a ragged tensor's splits.
        return False
    if op.type in _ALONG_LAST:
        return bool(axis == op.inputs[0].shape.rank - 1)
    if op.type in _ALONG_GIVEN:
        return _is_among(axis, op.inputs[-1], op.inputs[0])
    if op.type != "StridedSlice" or axis or op.get_attr("ellipsis_mask") & 1:
        return False
    # Bounds that are computed may part inputs that were joined, as in a siamese network.
    is_whole = op.get_attr("begin_mask") & op.get_attr("end_mask") | op.get_attr("new_axis_mask")
    begin, end, strides = map(tf.get_static_value, op.inputs[1:])
    is_fixed = all(each is not None for each in (begin, end, strides))
    return bool(is_fixed and not is_whole & 1 and strides[0] == 1)


def pairs(tensor: tf.Tensor, rows: Sequence[tf.Tensor]) -> bool:
    """Whether each row of one input meets each row of another, as in a contrastive loss."""
    meets = rule_for(tensor.op).is_elementwise or tensor.op.type in ("Einsum", "MatMul")
    return meets and [len(free_axes(each)) for each in (tensor, *rows)] == [2, 1, 1]


def leaves_out(part: tf.Tensor, axis: int) -> bool:
    """Whether it is a part of a shape, without the size of that axis."""
    op = part.op
    if op.type == "Unpack":
        return bool(part.value_index != axis)
    if op.type not in ("GatherV2", "Slice", "StridedSlice"):
        return False
    count, given = op.inputs[0].shape.num_elements(), list(map(tf.get_static_value, op.inputs[1:3]))
    if any(each is None for each in given):
        return False
    start, other = (np.ravel(each) for each in given)
    if op.type == "GatherV2" or part.shape.rank == 0:
        return axis not in (start % count if count else start)
    if op.type == "Slice":
        return (
            axis not in range(count or 64)[start[0] : None if other[0] < 0 else start[0] + other[0]]
        )
    ends = [
        None if op.get_attr(f"{n}_mask") else v[0] for n, v in (("begin", start), ("end", other))
    ]
    return axis not in range(count or 64)[slice(*ends)]


def constant(tensor: tf.Tensor) -> Any:
    """TensorFlow folds neither the product of a known shape nor a size picked from it."""
    op = tensor.op
    if op.type not in ("Cast", "Prod", "StridedSlice") or tensor.shape.rank != 0:
        return tf.get_static_value(tensor)
    sizes = constant(op.inputs[0])
    if op.type == "StridedSlice" and sizes is not None:
        place = tf.get_static_value(op.inputs[1])
        return None if place is None else sizes[tuple(place)]
    return None if sizes is None else np.prod(sizes)


def _swapped(transpose: tf.Operation, axis: int) -> int | None:
    """A softmax along another axis swaps that with the last, in an order that is not folded."""
    order, rank = transpose.inputs[1].op, transpose.inputs[0].shape.rank
    last = (
        tf.get_static_value(order.inputs[3])
        if order.type == "ConcatV2" and order.get_attr("N") == 4
        else None
    )
    if last is None or not rank:
        return None
    return rank - 1 if axis == last[0] else int(last[0]) if axis == rank - 1 else axis


def _is_among(axis: int | None, axes: tf.Tensor, tensor: tf.Tensor) -> bool:
    given, rank = tf.get_static_value(axes), tensor.shape.rank
    return given is not None and bool(rank) and axis in np.ravel(given) % rank
