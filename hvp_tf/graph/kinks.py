"""Ops that choose between branches, such as relu and abs."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import PIECEWISE_CONSTANT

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


def branch_inputs(op: tf.Operation) -> Sequence[int]:
    """The floating-point inputs from which `op` takes only a decision."""
    if op.type in _DECISIONS:
        return [i for i, tensor in enumerate(op.inputs) if tensor.dtype.is_floating]
    return BRANCH_INPUTS.get(op.type, ())


def side_at_zero(tensor: tf.Tensor) -> int:
    """Which side other ops take where `tensor` is 0: positive for the right, 0 if none does."""
    negations = [op.outputs[0] for op in tensor.consumers() if op.type == "Neg"]
    return sum(_sides_taken(tensor)) - sum(sum(_sides_taken(each)) for each in negations)


def _sides_taken(tensor: tf.Tensor) -> list[int]:
    return [
        side
        for op in tensor.consumers()
        for side, operand in zip(_SIDE_AT_TIE.get(op.type, ()), op.inputs)
        if operand is tensor
    ]
