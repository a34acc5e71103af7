"""Ops that choose between branches, such as relu and abs."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import PIECEWISE_CONSTANT, post_order

# The inputs of backward ops that say only which branch the forward op took.
BRANCH_INPUTS = {
    "ReluGrad": (1,),
    "Relu6Grad": (1,),
    "LeakyReluGrad": (1,),
    "MaxPoolGrad": (0, 1),
    "MaxPoolGradV2": (0, 1),
    "MaxPool3DGrad": (0, 1),
}

_DECISIONS = PIECEWISE_CONSTANT.difference(["OnesLike", "ZerosLike"]).union(
    ["ArgMax", "ArgMin", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"]
)

# For an op and one of its inputs: +1 if at a tie it acts as for a larger input, -1 if a smaller.
_SIDE_AT_TIE = {
    "Relu": (-1,),
    "Maximum": (1, -1),
    "Minimum": (-1, 1),
    "Greater": (-1, 1),
    "GreaterEqual": (1, -1),
    "Less": (1, -1),
    "LessEqual": (-1, 1),
}
_SCALINGS = ("Identity", "Mul", "Neg", "RealDiv", "Reshape")
_CURVED = ("Cos", "Cosh", "Exp", "Log1p", "LogSigmoid", "Pow", "Sigmoid", "Softplus", "Square")


def branch_inputs(op: tf.Operation) -> Sequence[int]:
    """The floating-point inputs from which `op` takes only a decision."""
    if op.type in _DECISIONS:
        return [i for i, tensor in enumerate(op.inputs) if tensor.dtype.is_floating]
    return BRANCH_INPUTS.get(op.type, ())


def one_sided_abs(op: tf.Operation, x: tf.Tensor) -> tf.Tensor | None:
    """|x| with slope ±1 at 0, where it may be half of something smooth.

    With TensorFlow's slope of 0 there, |x|², Huber's loss and relu(x) + log1p(exp(-|x|)) all come
    out wrong. They are right if every kink at 0 takes the same side. A plain L1 term keeps its 0.
    """
    if x.dtype.is_complex or not _is_curved_later(op.outputs[0]):
        return None
    source = op.inputs[0]
    negations = [each.outputs[0] for each in source.consumers() if each.type == "Neg"]
    sides = _sides_taken(source) + [-side for each in negations for side in _sides_taken(each)]
    return tf.where_v2(x >= 0 if sum(sides) > 0 else x > 0, x, -x)


def _sides_taken(tensor: tf.Tensor) -> list[int]:
    return [
        side
        for op in tensor.consumers()
        for side, operand in zip(_SIDE_AT_TIE.get(op.type, ()), op.inputs)
        if operand is tensor
    ]


def _is_curved_later(tensor: tf.Tensor) -> bool:
    def users(op: tf.Operation) -> list[tf.Operation]:
        passes = op.type in (*_SCALINGS, "Minimum")  # Huber's loss clips before it squares.
        return op.outputs[0].consumers() if passes else []

    reached = set(post_order(tensor.consumers(), users))
    factors = reached | {tensor.op}
    return any(
        op.type in _CURVED or (op.type == "Mul" and all(t.op in factors for t in op.inputs))
        for op in reached
    )
