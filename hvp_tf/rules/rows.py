"""Which ops keep a batch's rows apart, and which only sum over them."""

from __future__ import annotations

from typing import Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.shapes import is_one_axis, row_shape
from hvp_tf.rules.table import rule_for


def sums_rows(op: tf.Operation) -> bool:
    return rule_for(op).sums_rows(op)


def row_inputs(op: tf.Operation) -> Sequence[int]:
    """The inputs that have the batch's rows; none if the op may mix them."""
    rows = rule_for(op).rows(op)
    if not rows:
        return ()
    ends = [op.inputs[index] for index in rows] + ([] if sums_rows(op) else op.outputs[:1])
    if not all(row_shape(tensor) and 0 not in row_shape(tensor) for tensor in ends):
        return ()
    if op.type == "Reshape":
        sizes = {tf.TensorShape(row_shape(tensor)).num_elements() for tensor in ends}
        return rows if len(sizes) == 1 else ()
    if "Conv" in op.type or (
        "data_format" in op.node_def.attr and op.get_attr("data_format") != b"NHWC"
    ):
        return rows if all(map(is_one_axis, ends)) else ()
    is_layer = op.type == "MatMul" or sums_rows(op)
    return rows if is_layer or all(row_shape(t) == row_shape(ends[0]) for t in ends) else ()


def row_tensors(op: tf.Operation) -> list[tf.Tensor]:
    return [op.inputs[index] for index in row_inputs(op)]


def on_some_rows(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """The result of an op that keeps rows apart, where its `row_inputs` have any number of rows."""
    row = row_shape(op.outputs[0])
    if op.type == "Reshape":
        return inputs[0] if row == row_shape(op.inputs[0]) else tf.reshape(inputs[0], [-1, *row])
    if op.type == "Conv2DBackpropInput":
        inputs = [tf.concat([tf.shape(inputs[2])[:1], row], 0), *inputs[1:]]
    result = clone(op, inputs, keep_gradient=True)[0]
    return as_rows(op, result)


def as_rows(op: tf.Operation, result: tf.Tensor) -> tf.Tensor:
    """`result`, with rows shaped like the op's. With none, oneDNN's convolutions misshape it."""
    row = row_shape(op.outputs[0])
    if "Conv" in result.op.type and compat.uses_onednn():
        # The op in between keeps Grappler from dropping reshapes that seem to change nothing.
        return tf.reshape(tf.ensure_shape(tf.reshape(result, [-1]), [None]), [-1, *row])
    result.set_shape([None, *row])
    return result
