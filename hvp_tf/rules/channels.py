"""Ops that treat all of a channel's pixels alike, and the layers that they can move past.

Each function knows only images whose channels come last.
"""

from __future__ import annotations

from typing import NamedTuple

from hvp_tf.compat import tf
from hvp_tf.graph.convolutions import same_padding
from hvp_tf.rules.precision import EXACT_ENOUGH
from hvp_tf.rules.shapes import has_full_rows

# By type, the places where the images may be.
_AFFINE = {"Add": (0, 1), "AddV2": (0, 1), "BiasAdd": (0,), "Mul": (0, 1), "Sub": (0,)}
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_NEVER_FALLING = ("Elu", "Relu", "Relu6", "Selu", "Sigmoid", "Softplus", "Tanh")


class Affine(NamedTuple):
    """x·scale + shift, with one number of each for a channel. None changes nothing."""

    scale: tf.Tensor | None = None
    shift: tf.Tensor | None = None

    def then(self, op: tf.Operation, other: tf.Tensor) -> Affine:
        """This map and then `op`, which has an `affine_input` and one `other`."""
        (scale, shift), vector = self, other if other.shape.rank == 1 else tf.reshape(other, [-1])
        if scales(op):
            scale = vector if scale is None else scale * vector
            return Affine(scale, None if shift is None else shift * vector)
        vector = -vector if op.type == "Sub" else vector
        return Affine(scale, vector if shift is None else shift + vector)


def affine_input(op: tf.Operation) -> int | None:
    """The place of the images, if the op scales or shifts each of their channels."""
    if op.type == "BiasAdd" and not _is_channels_last(op):
        return None
    places = _AFFINE.get(op.type, ())
    return next((i for i in places if _is_by_channel(op.inputs[1 - i], op.inputs[i])), None)


def scales(op: tf.Operation) -> bool:
    """Of an op that has an `affine_input`."""
    return bool(op.type == "Mul")


def keeps_order(op: tf.Operation) -> bool:
    """Whether it never turns the larger of two numbers into the smaller."""
    return op.type in _NEVER_FALLING or (op.type == "LeakyRelu" and op.get_attr("alpha") >= 0)


def keeps_channels(op: tf.Operation) -> bool:
    """Whether it only drops an axis of one pixel, as a convolution of sequences does."""
    if op.type != "Squeeze" or not op.inputs[0].shape.rank:
        return False
    axes = op.get_attr("squeeze_dims")
    return bool(axes) and not {-1, op.inputs[0].shape.rank - 1}.intersection(axes)


def is_hidden_by_relu(op: tf.Operation) -> bool:
    """Whether it puts zeros around a relu's images. No maximum can tell them from lower numbers."""
    if op.type != "Pad" or op.inputs[0].op.type not in ("Relu", "Relu6"):
        return False
    amounts = tf.get_static_value(op.inputs[1])
    return amounts is not None and not amounts[-1].any()


def is_convolution(op: tf.Operation) -> bool:
    is_known = op.type in _CONVOLUTIONS and op.inputs[1].shape.is_fully_defined()
    return is_known and _is_channels_last(op)


def scaled_filters(op: tf.Operation, filters: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """With which the convolution gives its result times `scale`."""
    is_depthwise = op.type.startswith("Depthwise")
    return filters * (tf.reshape(scale, op.inputs[1].shape[2:]) if is_depthwise else scale)


def is_max_pool(op: tf.Operation) -> bool:
    """Whether each window holds some pixels of one channel, and nothing else."""
    if op.type != "MaxPool" or not _is_channels_last(op) or op.get_attr("padding") == b"EXPLICIT":
        return False
    return bool(op.get_attr("ksize")[3] == op.get_attr("strides")[3] == 1)


def is_padded_as_same(op: tf.Operation) -> bool:
    """Whether an unpadded convolution reads a Pad that adds just the zeros of SAME padding."""
    pad = op.inputs[0].op
    if pad.type != "Pad" or op.get_attr("padding") != b"VALID" or max(op.get_attr("dilations")) > 1:
        return False
    amounts, images = tf.get_static_value(pad.inputs[1]), pad.inputs[0]
    if amounts is None or not has_full_rows(images):
        return False
    return bool(amounts.tolist() == same_padding(op, images.shape, op.inputs[1].shape))


def _is_channels_last(op: tf.Operation) -> bool:
    return bool(op.get_attr("data_format").endswith(b"C"))


def _is_by_channel(vector: tf.Tensor, images: tf.Tensor) -> bool:
    # In half precision, another order of factors could leave the range.
    if images.dtype not in EXACT_ENOUGH or images.shape.rank not in (3, 4, 5):
        return False
    count, shape = images.shape.as_list()[-1], vector.shape
    fits = count and shape.num_elements() == count and 0 < shape.rank <= images.shape.rank
    return bool(fits and shape.as_list()[-1] == count)
