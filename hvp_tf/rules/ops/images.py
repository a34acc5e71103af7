"""Resizing, warping and colours."""

from __future__ import annotations

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.rule import Gap, Repair, Rule, by_type, one, zero


def _resize(op: tf.Operation, images: tf.Tensor, size: tf.Tensor) -> list[tf.Tensor]:
    """A resize is one matrix along each axis: the one that it makes of an identity matrix."""
    result = images
    for axis in (1, 2):
        basis = tf.eye(tf.shape(images)[axis])[None, :, None, :]
        weights = clone(op, [tf.cast(basis, images.dtype), tf.stack([size[axis - 1], 1])])[0]
        # Each pass moves the axis that it has resized to the end.
        result = tf.tensordot(result, tf.cast(weights[0, :, 0, :], images.dtype), [[1], [1]])
    return [tf.cast(tf.transpose(result, [0, 2, 3, 1]), op.outputs[0].dtype)]


def _hsv(op: tf.Operation, colours: tf.Tensor) -> list[tf.Tensor]:
    """Its gradient is wrong where two channels tie, and below zero."""
    red, green, blue = tf.unstack(colours, 3, axis=-1)
    value = tf.maximum(red, tf.maximum(green, blue))
    chroma = value - tf.minimum(red, tf.minimum(green, blue))

    def ratio(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.where_v2(b > 0, a / tf.where_v2(b > 0, b, one(b)), zero(b))

    not_red = tf.where_v2(green >= blue, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = ratio(tf.where_v2(red >= value, green - blue, not_red), 6 * chroma)
    return [tf.stack([tf.where_v2(hue < 0, hue + 1, hue), ratio(chroma, value), value], -1)]


RULES = by_type(
    {
        "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": Rule([Repair(2, _resize)]),
        "RGBToHSV": Rule([Repair(1, _hsv)]),
        "ImageProjectiveTransform ImageProjectiveTransformV2 ImageProjectiveTransformV3": Rule(
            gap=Gap(1, "its gradient is an approximation")
        ),
    }
)
