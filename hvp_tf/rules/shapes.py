"""What is known of a shape before a run."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvp_tf.compat import tf

RESHAPES = ("EnsureShape", "ExpandDims", "Reshape", "Squeeze")


def is_static(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.is_fully_defined())


def has_one_row(tensor: tf.Tensor, axis: int = 0) -> bool:
    return bool(tensor.shape.rank and tensor.shape.as_list()[axis] == 1)


def free_axes(tensor: tf.Tensor) -> list[int]:
    sizes = tensor.shape.as_list() if tensor.shape.rank else []
    return [axis for axis, size in enumerate(sizes) if size is None]


def row_shape(tensor: tf.Tensor) -> list[int]:
    """The sizes after the last unknown one. The first axis is always left out."""
    sizes = tensor.shape.as_list()[1:] if tensor.shape.rank else []
    while None in sizes:
        sizes = sizes[1:]
    return sizes


def is_one_axis(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 1 + len(row_shape(tensor)))


def has_full_rows(tensor: tf.Tensor) -> bool:
    """Whether only a lack of rows can make it empty."""
    return is_one_axis(tensor) and 0 not in row_shape(tensor)


def leaves_out(part: tf.Tensor, axis: int) -> bool:
    """Whether `part` is cut from a shape, and lacks the size of `axis`."""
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
    """Its static value, or None. TensorFlow folds neither a shape's product nor its sizes."""
    op = tensor.op
    if op.type not in ("Cast", "Prod", "StridedSlice") or tensor.shape.rank != 0:
        return tf.get_static_value(tensor)
    sizes = constant(op.inputs[0])
    if op.type == "StridedSlice" and sizes is not None:
        place = tf.get_static_value(op.inputs[1])
        return None if place is None else sizes[tuple(place)]
    return None if sizes is None else np.prod(sizes)
