"""Resizing and warping."""

from __future__ import annotations

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.rule import Gap, Repair, Rule, by_type


def _resize(op: tf.Operation, images: tf.Tensor, size: tf.Tensor) -> list[tf.Tensor]:
    """A resize is one matrix along each axis: the one that it makes of an identity matrix."""
    result = images
    for axis in (1, 2):
        basis = tf.eye(tf.shape(images)[axis])[None, :, None, :]
        weights = clone(op, [tf.cast(basis, images.dtype), tf.stack([size[axis - 1], 1])])[0]
        # Each pass moves the axis that it has resized to the end.
        result = tf.tensordot(result, tf.cast(weights[0, :, 0, :], images.dtype), [[1], [1]])
    return [tf.cast(tf.transpose(result, [0, 2, 3, 1]), op.outputs[0].dtype)]


RULES = by_type(
    {
        "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": Rule([Repair(2, _resize)]),
        "ImageProjectiveTransform ImageProjectiveTransformV2 ImageProjectiveTransformV3": Rule(
            gap=Gap(1, "its gradient is an approximation")
        ),
    }
)
