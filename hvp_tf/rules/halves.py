"""16-bit ops whose derivatives add up many numbers, which some kernels do in 16 bits too.

A bfloat16 sum of ones stops growing at 256. In float32 these ops give the same values.
"""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import PathNode

_HALVES = (tf.bfloat16, tf.float16)
_BROADCASTS = ("Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "SquaredDifference", "Sub")
_REPEATS = ("BroadcastTo", "GatherV2", "Tile")


def repeats_halves(node: PathNode) -> bool:
    """Whether the op uses each number of an input that moves more than once."""
    op = node.op
    if op.type not in (*_BROADCASTS, *_REPEATS) or op.outputs[0].dtype not in _HALVES:
        return False
    shape = op.outputs[0].shape
    shapes = [op.inputs[index].shape for index in node.inputs]
    differs = any(
        not (s.rank == shape.rank is not None and s.as_list() == shape.as_list()) for s in shapes
    )
    return differs or op.type in _REPEATS


def in_float32(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    name = "Tparams" if op.type == "GatherV2" else "T"
    wide = [tf.cast(x, tf.float32) if x.dtype in _HALVES else x for x in inputs]
    if op.type == "GatherV2":  # Its gradient is slices, which a reshape's adds up and a cast's not.
        wide[0] = tf.reshape(wide[0], tf.shape(wide[0]))
    (result,) = clone(op, wide, **{name: tf.AttrValue(type=tf.float32.as_datatype_enum)})
    return [tf.cast(result, op.outputs[0].dtype)]
