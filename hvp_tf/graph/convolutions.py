"""A convolution is a dense layer over its input's patches."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hvp_tf.compat import tf


def is_plain_convolution(op: tf.Operation, filters: tf.TensorShape) -> bool:
    """Whether a Conv2D, or a gradient of one, has channels last, one group and usual padding."""
    images = op.outputs[0] if op.type == "Conv2DBackpropInput" else op.inputs[0]
    return bool(
        op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
        and filters.is_fully_defined()
        and images.shape.rank == 4
        and images.shape.as_list()[-1] == filters.as_list()[2]
    )


def same_padding(op: tf.Operation, images: tf.TensorShape, filters: tf.TensorShape) -> list[Any]:
    """The zeros that SAME adds around each axis, with channels last and no dilations."""
    return _margins(images[1:-1].as_list(), filters.as_list(), op.get_attr("strides")[1:])


def _margins(sizes: Any, reach: Any, strides: Any) -> list[Any]:
    windows = zip(sizes, reach, strides)
    totals = [max((size - 1) // step * step + width - size, 0) for size, width, step in windows]
    return [[0, 0], *([total // 2, total - total // 2] for total in totals), [0, 0]]


def patches(op: tf.Operation, images: tf.Tensor, filters: tf.TensorShape) -> tf.Tensor:
    """What each of the op's windows sees of `images`: [image, row, column, pixels]."""
    window = (op.get_attr(name) for name in ("strides", "dilations"))
    size = [1, *filters.as_list()[:2], 1]
    return tf.image.extract_patches(images, size, *window, op.get_attr("padding").decode())


def patches_view(op: tf.Operation, images: np.ndarray) -> np.ndarray:
    """The same of an array, for a filter's gradient: [image, row, column, y, x, channel]."""
    strides, dilations = (np.array(op.get_attr(name)[1:3]) for name in ("strides", "dilations"))
    window = np.array(op.outputs[0].shape.as_list()[:2])
    reach = (window - 1) * dilations + 1
    if op.get_attr("padding") == b"SAME":
        images = np.pad(images, _margins(images.shape[1:3], reach, strides))
    counts = np.maximum((images.shape[1:3] - reach) // strides + 1, 0)
    first, *steps, last = images.strides
    shape = len(images), *counts, *window, images.shape[3]
    return as_strided(images, shape, (first, *(strides * steps), *(dilations * steps), last))
