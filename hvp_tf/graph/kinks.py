"""Ops that choose between branches, such as relu and abs."""

from __future__ import annotations

from typing import Sequence

import numpy as np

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
    "Relu6": (-1,),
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
    return sum(_side_taken(op, twin) for twin in _twins(tensor) for op in set(twin.consumers()))


def _side_taken(op: tf.Operation, tensor: tf.Tensor) -> int:
    sides = _SIDE_AT_TIE.get(op.type)
    if not sides and op.type != "Neg":
        return 0
    others = [tf.get_static_value(each) for each in op.inputs if each is not tensor]
    if sides and not any(value is not None and np.all(value != 0) for value in others):
        return sum(side for side, operand in zip(sides, op.inputs) if operand is tensor)
    # A negation, or a bound away from 0 as in a clip, passes the question on.
    result = op.outputs[0]
    onward = sum(_side_taken(user, result) for user in set(result.consumers()))
    return -onward if op.type == "Neg" else onward


def _twins(tensor: tf.Tensor, depth: int = 4) -> list[tf.Tensor]:
    """`tensor` and its recomputations. Each use of a resource variable, for one, is a new read."""
    op = tensor.op
    if not (depth and op.inputs):
        return [tensor]
    users = {user for source in _twins(op.inputs[0], depth - 1) for user in source.consumers()}
    return [user.outputs[tensor.value_index] for user in users if _repeats(user, op, depth)]


def _repeats(op: tf.Operation, other: tf.Operation, depth: int) -> bool:
    if op is other:
        return True
    alike = op.type == other.type and len(op.inputs) == len(other.inputs)
    if not (alike and depth >= 0 and (op.inputs or op.type == "Const")):
        return False
    return dict(op.node_def.attr) == dict(other.node_def.attr) and all(
        a.value_index == b.value_index and _repeats(a.op, b.op, depth - 1)
        for a, b in zip(op.inputs, other.inputs)
    )
