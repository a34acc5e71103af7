"""Which ops keep a batch's rows apart, and which only sum over them."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.replay import clone

# The inputs of one shape, for ops that work on each element.
_ELEMENTWISE = "AddN EluGrad LeakyReluGrad Relu6Grad ReluGrad SeluGrad SigmoidGrad SoftplusGrad"
_ELEMENTWISE += " TanhGrad"


def row_shape(tensor: tf.Tensor) -> list[int]:
    """The known sizes at the end of the shape, short of the first."""
    sizes = tensor.shape.as_list()[1:] if tensor.shape.rank else []
    while None in sizes:
        sizes = sizes[1:]
    return sizes


def is_one_axis(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 1 + len(row_shape(tensor)))


def sums_rows(op: tf.Operation) -> bool:
    if op.type == "MatMul":
        return op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    return op.type in ("BiasAddGrad", "Conv2DBackpropFilter")


def row_inputs(op: tf.Operation) -> Sequence[int]:
    """The inputs that have the batch's rows; none if the op may mix them."""
    if op.type in _ELEMENTWISE.split():
        rows: Sequence[int] = range(len(op.inputs))
    elif op.type == "MatMul":
        rows = (0, 1) if sums_rows(op) else () if op.get_attr("transpose_a") else (0,)
    elif op.type in ("Add", "AddV2", "Mul", "Sub"):  # The other must not broadcast along rows.
        ranks = [tensor.shape.rank for tensor in op.inputs]
        rows = [i for i in (0, 1) if ranks[1 - i] in range(len(row_shape(op.inputs[i])) + 1)]
    else:
        rows = {"Conv2DBackpropFilter": (0, 2), "Conv2DBackpropInput": (2,)}.get(op.type, ())
        if op.type in ("BiasAdd", "BiasAddGrad", "Conv2D", "DepthwiseConv2dNative", "Reshape"):
            rows = (0,)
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
    result.set_shape([None, *row])
    return result
