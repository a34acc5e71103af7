"""Convolutions, and the ops of their backward passes."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.convolutions import is_plain_convolution, same_padding
from hvp_tf.graph.copier import clone
from hvp_tf.rules.batching import Batching, Effect, counting, first_axis
from hvp_tf.rules.rule import Repair, Rule, bilinear, by_type, zero
from hvp_tf.rules.shapes import has_full_rows, row_shape

# The widest depthwise filter whose gradient oneDNN computes quickly.
_STRIP = 3
_VALID = tf.AttrValue(s=b"VALID")


def zero_if_empty(index: int) -> Callable[..., list[tf.Tensor]]:
    """For a kernel that leaves its result unwritten when this input is empty."""

    def form(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
        (result,) = clone(op, inputs)
        return [tf.where_v2(tf.size(inputs[index]) > 0, result, zero(result))]

    return form


def runs_on_onednn(op: tf.Operation) -> bool:
    return compat.uses_onednn() and op.get_attr("T") in (tf.float32, tf.bfloat16, tf.float16)


def _ones(op: tf.Operation, name: str) -> dict[str, tf.AttrValue]:
    return {name: tf.AttrValue(list={"i": [1] * len(op.get_attr(name))})}


def _spatial(op: tf.Operation, name: str) -> Sequence[int]:
    letters = op.get_attr("data_format").decode()
    return [value for value, letter in zip(op.get_attr(name), letters) if letter not in "NC"]


def _is_dilated(op: tf.Operation) -> bool:
    return max(op.get_attr("dilations")) > 1


def _undilated(op: tf.Operation, images: tf.Tensor, filters: tf.Tensor) -> list[tf.Tensor]:
    """Zeros go between the filter's entries. The backward kernels ignore dilations, or raise."""
    is_obeyed = _obeys_dilations(op, filters) if op.type.startswith("Depthwise") else 1
    for axis, dilation in enumerate(_spatial(op, "dilations")):
        rate = 1 + (dilation - 1) * is_obeyed
        length = filters.shape.as_list()[axis] if filters.shape.rank else None
        length = tf.shape(filters)[axis] if length is None else length
        places = tf.range((length - 1) * rate + 1)
        is_entry = tf.reshape(
            tf.equal(places % rate, 0), [-1, *[1] * (len(op.get_attr("strides")) - axis - 1)]
        )
        filters = tf.where_v2(
            is_entry, tf.gather(filters, places // rate, axis=axis), zero(filters)
        )
    return clone(op, [images, filters], **_ones(op, "dilations"))


def _obeys_dilations(op: tf.Operation, filters: tf.Tensor) -> tf.Tensor:
    """1 or 0. oneDNN's depthwise kernel does, and TensorFlow's own does not, so this tries it."""
    # A constant would be folded, by TensorFlow's own kernel.
    unit = tf.cast(~tf.reduce_any(tf.abs(filters) < 0), filters.dtype)
    shape = [1 if letter in "NC" else 2 for letter in op.get_attr("data_format").decode()]
    options = {name: op.get_attr(name) for name in ("data_format", "dilations")}
    sums = tf.nn.depthwise_conv2d_native(
        tf.fill(shape, unit), tf.fill([2, 2, 1, 1], unit), [1] * 4, "SAME", **options
    )
    return tf.cast(tf.reduce_max(sums) < 4, tf.int32)


def _without_dilations(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """The kernel ignores them, and so its gradient must."""
    return clone(op, inputs, **_ones(op, "dilations"))


def _skips_pixels(op: tf.Operation) -> bool:
    filters = op.inputs[1] if op.type == "Conv2D" else op.outputs[0]
    is_pointwise = filters.shape[:2].num_elements() == 1 and op.get_attr("padding") != b"EXPLICIT"
    return is_pointwise and max(op.get_attr("strides")) > 1 and compat.uses_onednn()


def _unstrided(op: tf.Operation, images: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """oneDNN's AVX2 kernel gets the gradient of a strided 1×1 filter wrong."""
    options = {name: op.get_attr(name) for name in ("strides", "data_format")}
    # A strided slice is ten times slower.
    seen = tf.raw_ops.AvgPool(value=images, ksize=[1] * 4, padding="VALID", **options)
    return clone(op, [seen, *rest], **_ones(op, "strides"), **_ones(op, "dilations"))


def sees_mostly_padding(op: tf.Operation) -> bool:
    """Whether it is a Conv2D on images that are at most half as large as its filters."""
    if op.type != "Conv2D" or not is_plain_convolution(op, op.inputs[1].shape):
        return False
    images, filters = op.inputs
    if op.get_attr("padding") != b"SAME" or _is_dilated(op) or not has_full_rows(images):
        return False
    pixels, taps = images.shape[1:3].num_elements(), filters.shape[:2].num_elements()
    # The matrix of `as_dense` has a block for each pair of pixels.
    return bool(filters.shape.num_elements() and 2 * pixels <= taps and pixels**2 <= 2 * taps)


def as_dense(op: tf.Operation) -> tf.Tensor:
    """Its result, by one matrix from all the pixels of an image to all of the result's."""
    images, filters = op.inputs
    before, after, sizes = row_shape(images), row_shape(op.outputs[0]), filters.shape.as_list()
    paddings, links = same_padding(op, images.shape, filters.shape)[1:], []
    for axis, stride in enumerate(_spatial(op, "strides")):
        pixel, window, tap = np.ogrid[: before[axis], : after[axis], : sizes[axis]]
        links.append(pixel + paddings[axis][0] == window * stride + tap)
    taps = np.einsum("pqi,rsj->prqsij", *links, dtype=float).reshape(-1, sizes[0] * sizes[1])
    blocks = tf.constant(taps, filters.dtype) @ tf.reshape(filters, [taps.shape[1], -1])
    blocks = tf.reshape(blocks, [before[0] * before[1], -1, *sizes[2:]])
    width = np.prod(before)
    matrix = tf.reshape(tf.transpose(blocks, [0, 2, 1, 3]), [width, -1])
    return tf.reshape(tf.reshape(images, [-1, width]) @ matrix, [-1, *after])


def needs_strips(op: tf.Operation) -> bool:
    """Whether it is the gradient of a depthwise filter for which oneDNN has only a slow kernel."""
    if op.type != "DepthwiseConv2dNativeBackpropFilter" or not runs_on_onednn(op):
        return False
    images, filters = op.inputs[0], op.outputs[0].shape
    is_usual = op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    is_known = filters.is_fully_defined() and has_full_rows(images) and has_full_rows(op.inputs[2])
    if not (is_usual and is_known) or _is_dilated(op):
        return False
    (height, width, _, copies), (_, rows, columns, _) = filters.as_list(), images.shape.as_list()
    return bool(copies == 1 and (width > _STRIP or height > rows or width > columns))


def in_strips(op: tf.Operation, images: tf.Tensor, _: tf.Tensor, deltas: tf.Tensor) -> tf.Tensor:
    """That gradient by the fast kernel, which takes a few columns at a time and no padding."""
    filters = op.outputs[0].shape
    height, width, *rest = filters.as_list()
    if op.get_attr("padding") == b"SAME":
        images = tf.pad(images, same_padding(op, op.inputs[0].shape, filters))
    reach, strips = (op.inputs[2].shape.as_list()[2] - 1) * op.get_attr("strides")[2], []
    for start in range(0, width, _STRIP):
        count = min(_STRIP, width - start)
        seen = tf.slice(images, [0, 0, start, 0], [-1, -1, reach + count, -1])
        strips += clone(op, [seen, tf.constant([height, count, *rest]), deltas], padding=_VALID)
    return tf.concat(strips, 1)


def _may_be_cropped_away(op: tf.Operation) -> bool:
    return op.get_attr("padding") != b"SAME" and not has_full_rows(op.inputs[2])


def _may_be_empty(op: tf.Operation) -> bool:
    return not op.inputs[2].shape.num_elements()


def _transposed_batching(op: tf.Operation) -> list[Batching]:
    """Its sizes may also be just a height and a width."""
    has_rows = op.inputs[0].shape.num_elements() == 4
    return [Batching({2: 0}, 0, resize=counting(op, 0, 2, 0))] if has_rows else []


_DILATED = Repair(1, _undilated, _is_dilated)
_IGNORED = Repair(1, _without_dilations, _is_dilated)
_EMPTY = Repair(0, zero_if_empty(2), _may_be_empty)

RULES = by_type(
    {
        "Conv2D": Rule(
            [Repair(1, _unstrided, _skips_pixels), _DILATED],
            forward=bilinear,
            batching=first_axis(0),
        ),
        "DepthwiseConv2dNative": Rule([_DILATED], forward=bilinear, batching=first_axis(0)),
        "Conv3D": Rule(batching=first_axis(0)),
        "Conv2DBackpropInput": Rule(batching=_transposed_batching, sizes=0),
        "Conv2DBackpropFilter": Rule(
            [
                Repair(0, _unstrided, _skips_pixels),
                Repair(0, zero_if_empty(2), _may_be_cropped_away),
            ],
            batching=lambda op: [Batching({0: 0, 2: 0}, None, Effect.SUMS)],
        ),
        "Conv3DBackpropFilterV2": Rule([_EMPTY]),
        "DepthwiseConv2dNativeBackpropFilter": Rule([_IGNORED, _EMPTY]),
        "DepthwiseConv2dNativeBackpropInput": Rule([_IGNORED]),
    }
)
