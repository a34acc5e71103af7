"""Sums over a batch's rows, whose rounding grows with their number."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone

# Up to this many terms, a sum rounds about as much as the ops around it.
_FEW = 16


def is_long(op: tf.Operation) -> bool:
    """Whether it adds many numbers into a result of a known size, such as a weight's gradient."""
    if op.type != "Sum" or op.outputs[0].dtype != tf.float32:
        return False
    # Where the axes are not constant, only a reshape of the result knows its size.
    reshaped = [each.outputs[0] for each in op.outputs[0].consumers() if each.type == "Reshape"]
    sizes, terms = (t.shape.num_elements() for t in (*op.outputs, *reshaped)), op.inputs[0].shape
    count = terms.num_elements()
    return any(size and (count is None or count > _FEW * size) for size in sizes)


def unrounded(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    wide = tf.AttrValue(type=tf.float64.as_datatype_enum)
    return [tf.cast(clone(op, [tf.cast(inputs[0], tf.float64), inputs[1]], T=wide)[0], tf.float32)]
