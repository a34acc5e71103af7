"""Which ops make each row of their results from the same row of their inputs.

A row is an index along the first axis. The ops of these ops' derivatives are of the same kind,
apart from those that sum over the rows for an input without any.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.rules.table import rule_for

# The input that gives a size for each axis.
SIZES = {"BroadcastTo": 1, "Reshape": 1, "Slice": 2, "StridedSliceGrad": 0}


def is_elementwise(op: tf.Operation) -> bool:
    return rule_for(op).is_elementwise or op.type in ("StopGradient", "Erfc", "Floor")


def rowwise_inputs(op: tf.Operation) -> Sequence[int]:
    """The inputs that have the results' rows. None do if the op is not known to keep them apart."""
    shapes = [tensor.shape for tensor in (*op.inputs, *op.outputs)]
    if compat.gradient_override(op) or any(shape.rank is None for shape in shapes):
        return ()
    kind, first, rank = op.type, shapes[0], shapes[-1].rank

    def given(index: int) -> Any:
        return tf.get_static_value(op.inputs[index])

    def spares_rows(axes: Any, rank: int) -> bool:
        return axes is not None and rank > 1 and bool(np.all(np.mod(axes, rank)))

    if is_elementwise(op):  # A Select's condition may be a vector, with a truth for each row.
        return [i for i, x in enumerate(op.inputs) if x.shape.rank == rank or kind == "Select"]
    if kind in ("ConcatV2", "Pack"):
        axis = op.get_attr("axis") if kind == "Pack" else given(-1)
        return range(op.get_attr("N")) if spares_rows(axis, rank) else ()
    if kind == "Split":
        return (1,) if spares_rows(given(0), rank) else ()
    tests = {
        "BiasAdd": lambda: True,
        "ExpandDims": lambda: spares_rows(given(1), rank),
        "LogSoftmax": lambda: rank > 1,
        "MatMul": lambda: not op.get_attr("transpose_a"),
        "Mean": lambda: spares_rows(given(1), first.rank),
        "Reshape": lambda: (first[1:].num_elements() or -1) == shapes[-1][1:].num_elements(),
        "Slice": lambda: all(given(i) is not None and given(i)[0] == 1 - i for i in (1, 2)),
        "Softmax": lambda: rank > 1,
        "SplitV": lambda: spares_rows(given(2), rank),
        "Squeeze": lambda: spares_rows(op.get_attr("squeeze_dims") or None, first.rank),
        "StridedSlice": lambda: _takes_all_rows(op),
        "Sum": lambda: spares_rows(given(1), first.rank),
        # Its derivative moves the rows to another axis.
        "Tile": lambda: op.get_attr("T") == tf.bool and given(1) is not None and given(1)[0] == 1,
        "Unpack": lambda: spares_rows(op.get_attr("axis"), first.rank),
    }
    return (0,) if kind in tests and first.rank and rank and tests[kind]() else ()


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
