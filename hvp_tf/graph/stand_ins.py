"""Plain values that stand for state in a replay: a variable's handle, and a v1 TensorArray."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Sequence

from hvp_tf import compat
from hvp_tf.compat import list_ops, tf
from hvp_tf.graph.constructs import ENTER, EXIT, MERGE, SWITCH
from hvp_tf.graph.walk import post_order, producers

# These hand a TensorArray's flow on.
_PASSING = ("Identity", "StopGradient", *ENTER, *EXIT, *MERGE, *SWITCH, "NextIteration")
_GIVING_FLOWS = re.compile("TensorArray(Grad|Scatter|Split|Write|V)")


@dataclasses.dataclass(frozen=True, eq=False)
class Handle:
    """Stands for the handle of a variable that holds `value`."""

    value: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """Stands for a TensorArray's handle. Its flow becomes a list, which differentiates twice."""

    dtype: tf.DType
    grows: bool


def stand_in(source: tf.Tensor, value: tf.Tensor) -> Any:
    """What replaces a variable's `source` tensor, for the variable to seem to hold `value`."""
    return Handle(value) if source.dtype == tf.resource else value


def detached(value: Any) -> Any:
    """`value`, read here if it is a variable: functions take values better than references."""
    if not isinstance(value, tf.Tensor):
        return value
    if value.op.type == "VarHandleOp":
        read = tf.raw_ops.ReadVariableOp(resource=value, dtype=value.op.get_attr("dtype"))
        read.set_shape(tf.TensorShape(value.op.get_attr("shape")))
        return Handle(read)
    return tf.identity(value) if compat.is_ref(value) else value


def read_variable(op: tf.Operation, inputs: Sequence[Any]) -> list[Any] | None:
    """The results of an op that takes a `Handle`, or None if it does more than read."""
    if op.type in ("Identity", "IdentityN", "StopGradient"):
        return None if compat.gradient_override(op) else list(inputs)
    value = getattr(inputs[0], "value", None)
    if op.type == "ReadVariableOp":
        return [tf.identity(value)]
    if op.type == "ResourceGather":
        return [tf.gather(value, inputs[1], batch_dims=op.get_attr("batch_dims"))]
    if op.type == "ResourceGatherNd":
        return [tf.gather_nd(value, inputs[1])]
    if op.type == "VariableShape":
        return [tf.shape(value, out_type=op.outputs[0].dtype)]
    return None


def is_flow(tensor: tf.Tensor) -> bool:
    """A flow is a number that only orders a TensorArray's ops. Feeding it skips the writes."""
    if tensor.dtype != tf.float32 or tensor.shape.rank:
        return False
    ops = post_order([tensor.op], lambda op: producers(op.inputs) if op.type in _PASSING else ())
    return any(_GIVING_FLOWS.match(op.type) for op in ops)


def gather_items(items: tf.Tensor, indices: tf.Tensor, dtype: tf.DType, shape: Any) -> tf.Tensor:
    """Gathers from a list, whose own gradient would count a repeated index only once."""
    if indices.op.type == "Range":
        return list_ops.tensor_list_gather(items, indices, dtype, shape)
    distinct, places = tf.unique(indices)
    return tf.gather(list_ops.tensor_list_gather(items, distinct, dtype, shape), places)


def use_array(op: tf.Operation, inputs: Sequence[Any]) -> list[Any] | None:
    """The results of a v1 TensorArray op, computed on a list; None if there is no such form."""
    kind = op.type[len("TensorArray") : -len("V3")]
    if op.type == "TensorArrayV3":
        dtype, shape = op.get_attr("dtype"), tf.TensorShape(op.get_attr("element_shape"))
        items = list_ops.tensor_list_reserve(shape, inputs[0], dtype)
        return [Array(dtype, op.get_attr("dynamic_size")), items]
    array, items = inputs[0], inputs[-1]
    if not isinstance(array, Array):
        return None
    shape = op.outputs[0].shape if op.outputs else tf.TensorShape(None)
    if kind == "Size":
        return [list_ops.tensor_list_length(items)]
    if kind == "Read":
        return [list_ops.tensor_list_get_item(items, inputs[1], array.dtype, shape)]
    if kind == "Gather":
        return [gather_items(items, inputs[1], array.dtype, shape[1:])]
    if kind == "Concat":
        return [list_ops.tensor_list_concat(items, array.dtype), None]
    if kind == "Write":
        if array.grows:
            size = tf.maximum(list_ops.tensor_list_length(items), inputs[1] + 1)
            items = tf.raw_ops.TensorListResize(input_handle=items, size=size)
        return [list_ops.tensor_list_set_item(items, inputs[1], inputs[2])]
    if kind == "Scatter":
        return [list_ops.tensor_list_scatter(inputs[2], inputs[1], input_handle=items)]
    if kind == "Split":
        return [list_ops.tensor_list_split(inputs[1], None, inputs[2])]
    return None
