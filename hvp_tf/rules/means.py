"""Proves that a loss is a mean of terms that each come from one row of the batch.

On two batches joined, such a loss and its derivatives are the mean of theirs, weighted by rows.
"""

from __future__ import annotations

import enum
from typing import Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, ancestors, key
from hvp_tf.rules.rowwise import is_elementwise, row_sources

_VARIABLES = ("ReadVariableOp", "VarHandleOp", "Variable", "VariableV2")
# These overflow on a count of rows, or lose a row's share of the gradient.
_HALVES = (tf.float16, tf.bfloat16)
# Linear in the first input.
_SCALINGS = ("Identity", "Mean", "Mul", "Neg", "RealDiv", "Reshape", "Squeeze", "Sum")
# Linear in all the inputs together.
_SUMS = ("Add", "AddN", "AddV2", "Sub")


class Kind(enum.Enum):
    """How a tensor depends on the batch."""

    FIXED = enum.auto()
    # Each row comes from the batch's row in the same place.
    ROWS = enum.auto()
    # The number of rows, and a shape that starts with that and is otherwise fixed.
    COUNT = enum.auto()
    SHAPE = enum.auto()
    # A mean over the rows, perhaps scaled and shifted by what is fixed.
    MEAN = enum.auto()


def kinds_of(results: Sequence[tf.Tensor], fed: Mapping[Key, Kind]) -> dict[Key, Kind]:
    """Of the `results` and all that they are computed from. Empty if any of those has no kind."""
    kinds = dict(fed)
    for op in ancestors(results, fed):
        inputs = [kinds.get(key(tensor)) for tensor in op.inputs]
        if not _is_plain(op):
            return {}
        for tensor in op.outputs:
            kind = Kind.FIXED if set(inputs) <= {Kind.FIXED} else _kind(tensor, inputs)
            if kind is None:
                return {}
            kinds.setdefault(key(tensor), kind)
    return kinds


def _is_plain(op: tf.Operation) -> bool:
    """Whether it is a function of its inputs, with a gradient that is linear in its seeds."""
    is_pure = op.type in _VARIABLES or not (compat.is_stateful(op) or "PyFunc" in op.type)
    has_own_gradient = compat.gradient_override(op) and not compat.is_tensorflows_own_gradient(op)
    is_precise = all(tensor.dtype.base_dtype not in _HALVES for tensor in op.outputs)
    is_opaque = has_own_gradient or compat.function_names(op)
    return bool(op.outputs) and is_pure and is_precise and not is_opaque


def _kind(tensor: tf.Tensor, inputs: list[Kind | None]) -> Kind | None:
    op, varying = tensor.op, [kind for kind in inputs if kind is not Kind.FIXED]
    only_first = inputs[0] if len(varying) == 1 else None
    if op.type == "IdentityN":
        return inputs[tensor.value_index]
    if set(varying) == {Kind.MEAN}:
        is_scaled = op.type in _SCALINGS and (only_first is Kind.MEAN or op.type == "Mul")
        return Kind.MEAN if op.type in _SUMS or (is_scaled and len(varying) == 1) else None
    if op.type == "Mean" and only_first is Kind.ROWS:
        axes = tf.get_static_value(op.inputs[1])
        if axes is not None and 0 in np.mod(axes, op.inputs[0].shape.rank).ravel():
            return Kind.MEAN
    if (op.type, only_first) in (("Shape", Kind.ROWS), ("Pack", Kind.COUNT)):
        return Kind.SHAPE
    if op.type == "StridedSlice" and only_first is Kind.SHAPE:
        is_first = tensor.shape.rank == 0 and np.array_equal(tf.get_static_value(op.inputs[1]), [0])
        return Kind.COUNT if is_first else None
    return Kind.ROWS if has_free_rows(tensor) and _keeps_rows(tensor, inputs) else None


def has_free_rows(tensor: tf.Tensor) -> bool:
    """Whether its first size, and no other, is unknown."""
    shape = tensor.shape
    return bool(shape.rank and shape.as_list()[0] is None and shape[1:].is_fully_defined())


def _keeps_rows(tensor: tf.Tensor, inputs: list[Kind | None]) -> bool:
    op = tensor.op
    if op.type in ("BroadcastTo", "Tile"):
        return inputs == [Kind.FIXED, Kind.SHAPE] and _is_one_row(op.inputs[0], tensor)
    if op.type == "Reshape" and inputs[1] is Kind.SHAPE:
        return inputs[0] is Kind.ROWS
    if op.type == "Reshape" and tf.get_static_value(op.inputs[1]) is None:
        return False
    sources = (0,) if op.type == "OneHot" and op.get_attr("axis") == -1 else row_sources(tensor)
    for index, kind in enumerate(inputs):
        is_spread = (
            is_elementwise(op) and kind is Kind.FIXED and _is_one_row(op.inputs[index], tensor)
        )
        if not is_spread and kind is not (Kind.ROWS if index in sources else Kind.FIXED):
            return False
    return True


def _is_one_row(tensor: tf.Tensor, result: tf.Tensor) -> bool:
    return tensor.shape.rank == result.shape.rank and tensor.shape.as_list()[0] == 1
