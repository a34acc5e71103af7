"""The variables that a traced function writes: counters, moving averages, seeds and RNN states."""

from __future__ import annotations

from typing import Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.effects import written_by
from hvp_tf.graph.walk import descendants, nested_ops
from hvp_tf.rules.ops.sampling import is_draw, is_random

_CHANGES = {"AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}


def follow_writes(
    ops: Sequence[tf.Operation], trainable: Container[tf.Operation]
) -> dict[tf.Operation, tf.Tensor | None]:
    """Writes never run. So a later read, as by a second call of a dropout layer, gets the value.

    Where that is not known, the read waits for the write, and a replay refuses it. Returns each
    variable that is written, with its last value if that is known.
    """
    last: dict[tf.Operation, tf.Operation] = {}
    values: dict[tf.Operation, tf.Tensor] = {}
    generators: dict[tf.Operation, None] = {}
    for op in ops:
        variables = [tensor.op for tensor in op.inputs if tensor.op in last]
        if op.type == "ReadVariableOp" and op.inputs[0].op in values:
            compat.reroute(op.outputs[0], values[op.inputs[0].op])
            continue
        for variable in variables:
            compat.make_wait(op, last[variable])
        handles = [tensor.op for tensor in op.inputs if tensor.op.type == "VarHandleOp"]
        if handles and any(map(_advances_generator, nested_ops([op]))):
            generators.update({each: None for each in handles if each not in trainable})
        for handle in written_by(op):
            variable, value = handle.op, None
            if op.type == "AssignVariableOp":
                value = op.inputs[1]
            elif op.type in _CHANGES and (variable in values or variable not in last):
                start = values.get(variable)
                if start is None:
                    start = tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.inputs[1].dtype)
                value = _CHANGES[op.type](start, op.inputs[1])
            last[variable] = op
            values.pop(variable, None)
            if value is not None and variable not in trainable:
                values[variable] = tf.stop_gradient(value)
    return {**generators, **{variable: values.get(variable) for variable in last}}


def is_seed(variable: tf.Operation, ops: Sequence[tf.Operation]) -> bool:
    """Whether a variable that is written is the state of a random generator among `ops`."""
    shape = tf.TensorShape(variable.get_attr("shape"))
    if not (variable.get_attr("dtype").is_integer and shape.num_elements() in (2, 3)):
        return False
    return any(map(is_draw, nested_ops(descendants([variable], ops))))


def _advances_generator(op: tf.Operation) -> bool:
    return is_random(op) and any(tensor.dtype == tf.resource for tensor in op.inputs)
