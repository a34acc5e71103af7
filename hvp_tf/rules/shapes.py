"""What is known of a shape before a run."""

from __future__ import annotations

from hvp_tf.compat import tf


def row_shape(tensor: tf.Tensor) -> list[int]:
    """The known sizes at the end of the shape, short of the first."""
    sizes = tensor.shape.as_list()[1:] if tensor.shape.rank else []
    while None in sizes:
        sizes = sizes[1:]
    return sizes


def is_one_axis(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 1 + len(row_shape(tensor)))


def has_full_rows(tensor: tf.Tensor) -> bool:
    """Whether only a lack of rows can make it empty."""
    return is_one_axis(tensor) and 0 not in row_shape(tensor)
