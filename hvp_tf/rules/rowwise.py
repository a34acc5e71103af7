"""Which ops make each row of their results from the same row of their inputs.

A row is an index along the first axis.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.rules.table import rule_for

# The input that gives a size for each axis.
SIZES = {"BroadcastTo": 1, "Reshape": 1, "Slice": 2, "StridedSliceGrad": 0}
_ON_EACH_IMAGE = ("AvgPool", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "LRN", "MaxPool")


def is_elementwise(op: tf.Operation) -> bool:
    return rule_for(op).is_elementwise or op.type in ("StopGradient", "Erfc", "Floor")


def rowwise_inputs(op: tf.Operation) -> Sequence[int]:
    """The inputs that have the results' rows. None do if the op is not known to keep them apart.

    Its derivatives keep them apart too, except where they sum over them for another input.
    """
    shapes = [tensor.shape for tensor in (*op.inputs, *op.outputs)]
    if compat.gradient_override(op) or any(shape.rank is None for shape in shapes):
        return ()
    kind, first, rank = op.type, shapes[0], shapes[-1].rank
    given = functools.partial(_given, op)
    if is_elementwise(op):  # A Select's condition may be a vector, with a truth for each row.
        return [i for i, x in enumerate(op.inputs) if x.shape.rank == rank or kind == "Select"]
    if kind in ("ConcatV2", "Pack"):
        axis = op.get_attr("axis") if kind == "Pack" else given(-1)
        return range(op.get_attr("N")) if _spares_rows(axis, rank) else ()
    if kind == "Split":
        return (1,) if _spares_rows(given(0), rank) else ()
    tests = {
        "BiasAdd": lambda: True,
        "ExpandDims": lambda: _spares_rows(given(1), rank),
        "LogSoftmax": lambda: rank > 1,
        "MatMul": lambda: not op.get_attr("transpose_a"),
        "Mean": lambda: _spares_rows(given(1), first.rank),
        "Reshape": lambda: (first[1:].num_elements() or -1) == shapes[-1][1:].num_elements(),
        "Slice": lambda: all(given(i) is not None and given(i)[0] == 1 - i for i in (1, 2)),
        "Softmax": lambda: rank > 1,
        "SplitV": lambda: _spares_rows(given(2), rank),
        "Squeeze": lambda: _spares_rows(op.get_attr("squeeze_dims") or None, first.rank),
        "StridedSlice": lambda: _takes_all_rows(op),
        "Sum": lambda: _spares_rows(given(1), first.rank),
        # Its derivative moves the rows to another axis.
        "Tile": lambda: op.get_attr("T") == tf.bool and given(1) is not None and given(1)[0] == 1,
        "Unpack": lambda: _spares_rows(op.get_attr("axis"), first.rank),
    }
    return (0,) if kind in tests and first.rank and rank and tests[kind]() else ()


def row_sources(tensor: tf.Tensor) -> Sequence[int]:
    """The same for one result, of more kinds of op, with no word on their derivatives' ops.

    An input may have fewer rows, and then they are repeated.
    """
    op, rank = tensor.op, tensor.shape.rank
    ranks, kind = [each.shape.rank for each in op.inputs], op.type
    if not (rank and ranks) or None in ranks or compat.gradient_override(op):
        return ()
    given = functools.partial(_given, op)
    if kind == "GatherV2":
        if op.get_attr("batch_dims") > 0:
            return (0, 1)
        axis = None if op.get_attr("batch_dims") else given(2)
        return (0,) if _spares_rows(axis, ranks[0]) else (1,) if axis == 0 and ranks[1] else ()
    if kind in ("BatchMatMul", "BatchMatMulV2"):
        return [index for index in (0, 1) if ranks[index] == rank > 2]
    if kind == "SparseSoftmaxCrossEntropyWithLogits":
        return (0, 1)
    if kind.startswith("FusedBatchNorm") and "Grad" not in kind:
        return () if tensor.value_index or op.get_attr("is_training") else (0,)
    if kind in _ON_EACH_IMAGE:
        is_row = True
    elif kind in ("BroadcastTo", "Tile"):
        is_row = ranks[0] == rank
    elif kind in ("Cumsum", "Max", "Min", "Prod"):
        is_row = _spares_rows(given(1), ranks[0])
    elif kind in ("Pad", "Transpose"):
        is_row = given(1) is not None and not np.any(given(1)[0])
    else:
        return [index for index in rowwise_inputs(op) if ranks[index]]
    return (0,) if is_row else ()


def _spares_rows(axes: Any, rank: int) -> bool:
    return axes is not None and rank > 1 and bool(np.all(np.mod(axes, rank)))


def _given(op: tf.Operation, index: int) -> Any:
    return tf.get_static_value(op.inputs[index])


def _takes_all_rows(op: tf.Operation) -> bool:
    """It is `x[:, ...]`, or `x[..., i]` where the dots stand for some axis."""
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    begin, end, ellipsis, new, shrink = (op.get_attr(f"{kind}_mask") for kind in kinds)
    strides = tf.get_static_value(op.inputs[3])
    if strides is None:
        return False
    if ellipsis & 1:
        return bool(len(strides) - 1 - bin(new).count("1") < op.inputs[0].shape.rank)
    return bool(begin & end & ~new & ~shrink & 1 and strides[0] == 1)
