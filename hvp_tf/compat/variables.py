"""Kinds of variables and tensors, and what lies behind a variable."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import variables as tf_variables

# On TensorFlow 2, `tf.compat.v1.Variable` is a subclass that most variables do not belong to.
Variable = tf_variables.Variable


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor or a variable, as against an array or a number."""
    return isinstance(value, (tf.Tensor, Variable, tf.IndexedSlices))


def is_eager(value: Any) -> bool:
    """Whether it is a tensor or a variable that has a value, and lies in no graph."""
    if isinstance(value, Variable):
        value = variable_source(value)
    elif isinstance(value, tf.IndexedSlices):
        value = value.values
    return isinstance(value, ops.EagerTensor)


def is_symbolic(value: Any) -> bool:
    return is_tensor(value) and not is_eager(value)


def is_keras_variable(value: Any) -> bool:
    """Whether `value` is a Keras 3 variable, which wraps one of TensorFlow's."""
    return isinstance(getattr(value, "value", None), Variable)


def variable_parts(variable: Any) -> list[Any]:
    """The plain variables behind a partitioned or Keras 3 variable; anything else as it is."""
    if isinstance(variable, tf_variables.PartitionedVariable):
        return list(variable)
    return [variable.value if is_keras_variable(variable) else variable]


def variable_source(variable: tf.Variable) -> tf.Tensor:
    """The tensor through which ops reach a variable: its handle, or its reference."""
    return variable.handle if hasattr(variable, "handle") else variable.op.outputs[0]


def held_by(handle: tf.Tensor) -> tf.TensorSpec | None:
    """What the variable with this eager handle holds. None for another resource, or a tensor."""
    data = handle._handle_data if handle.dtype == tf.resource else None
    contents = list(data.shape_and_type) if data else []
    return tf.TensorSpec(contents[0].shape, contents[0].dtype) if len(contents) == 1 else None


def variable_from_proto(proto: Any) -> tf.Variable:
    """A variable of either kind, over ops that are in the default graph."""
    return ops.get_from_proto_function(tf.GraphKeys.GLOBAL_VARIABLES)(proto)


def is_ref(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype._is_ref_dtype)


def checkpoint_entry(variable: tf.Variable) -> tuple[str, list[int]]:
    """The name and shape under which a Saver stores a variable, or the whole that it is part of."""
    part = variable._save_slice_info
    if part:
        return part.full_name, list(part.full_shape)
    return variable.op.name, variable.shape.as_list()
