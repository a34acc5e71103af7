"""How much an op's arithmetic rounds, and copies of ops that compute in a wider dtype.

Two kinds of op lose more digits than their dtype suggests. Recent GPUs round the inputs of float32
matmuls and convolutions to TF32, which has ten bits. And some kernels add up a 16-bit op's
derivatives in 16 bits too, where a bfloat16 sum of ones stops growing at 256.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.copier import clone
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.walk import PathNode
from hvp_tf.rules.rule import epsilon, is_inexact

# In half precision, a regrouped product could leave the range.
EXACT_ENOUGH = (tf.float32, tf.float64)
_HALVES = (tf.bfloat16, tf.float16)
# From the number of a dtype to that of a wider one.
WIDER = {
    narrow.as_datatype_enum: (tf.complex128 if narrow.is_complex else tf.float64).as_datatype_enum
    for narrow in (*_HALVES, tf.float32, tf.complex64)
}
_TO_FLOAT32 = {half.as_datatype_enum: tf.float32.as_datatype_enum for half in _HALVES}

_TF32 = ("BatchMatMul", "Conv2D", "Conv3D", "CudnnRNN", "DepthwiseConv2d", "Einsum", "MatMul")
_BROADCASTS = ("Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "SquaredDifference", "Sub")
_REPEATS = ("BroadcastTo", "GatherV2", "Tile")


def rounding(ops: Iterable[tf.Operation], tensors: Iterable[tf.Tensor]) -> float:
    """The largest epsilon among the dtypes of `tensors`, and TF32 if any of `ops` uses that."""
    dtypes = {tensor.dtype for tensor in tensors if is_inexact(tensor)}
    return max([2.0**-10 if any(map(uses_tf32, ops)) else 0.0, *map(epsilon, dtypes)])


def uses_tf32(op: tf.Operation) -> bool:
    is_candidate = op.type.startswith(_TF32) and op.outputs[0].dtype in (tf.float32, tf.complex64)
    return is_candidate and compat.uses_tf32() and not compat.hides_gpus(op.graph)


def without_tf32(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The results of `op` on `inputs`, by way of float64."""
    if op.type.startswith("CudnnRNN"):  # It hands its gradient a buffer that cannot be cast.
        raise UnsupportedOpError(
            f"Differences of {describe(op)} would be lost in TF32's rounding. First call "
            "tf.config.experimental.enable_tensor_float_32_execution(False)."
        )
    return _by_way_of(WIDER, op, inputs)


def repeats_halves(node: PathNode) -> bool:
    """Whether a 16-bit op uses each number of an input that moves more than once."""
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
    """The same results for an op that `repeats_halves`, with derivatives that add up in float32."""
    first = widened(inputs[0], _TO_FLOAT32)
    if op.type == "GatherV2":  # Its gradient is slices, which a reshape's adds up and a cast's not.
        first = tf.reshape(first, tf.shape(first))
    return _by_way_of(_TO_FLOAT32, op, [first, *inputs[1:]])


def _by_way_of(wider: Mapping[int, int], op: tf.Operation, inputs: Sequence[Any]) -> list[Any]:
    results = clone(op, [widened(x, wider) for x in inputs], **wider_attributes(op, wider))
    return [tf.cast(result, op.outputs[0].dtype) for result in results]


def widened(value: Any, wider: Mapping[int, int] = WIDER) -> Any:
    is_tensor = isinstance(value, tf.Tensor)
    dtype = wider.get(value.dtype.base_dtype.as_datatype_enum) if is_tensor else None
    return tf.cast(value, tf.as_dtype(dtype)) if dtype else value


def wider_attributes(op: tf.Operation, wider: Mapping[int, int] = WIDER) -> dict[str, Any]:
    """The attributes for a copy of `op` on widened inputs."""
    changes = {}
    for name, value in op.node_def.attr.items():
        if value.list.type:
            changes[name] = tf.AttrValue(list={"type": [wider.get(t, t) for t in value.list.type]})
        elif value.type:
            changes[name] = tf.AttrValue(type=wider.get(value.type, value.type))
    return changes
