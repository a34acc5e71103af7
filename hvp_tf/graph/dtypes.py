"""Widens tensors and ops to float64, or to complex128."""

from __future__ import annotations

from typing import Any

from hvp_tf.compat import tf

WIDER = {
    narrow.as_datatype_enum: (tf.complex128 if narrow.is_complex else tf.float64).as_datatype_enum
    for narrow in (tf.bfloat16, tf.float16, tf.float32, tf.complex64)
}


def widened(value: Any) -> Any:
    is_tensor = isinstance(value, tf.Tensor)
    wider = WIDER.get(value.dtype.base_dtype.as_datatype_enum) if is_tensor else None
    return tf.cast(value, tf.as_dtype(wider)) if wider else value


def wider_attributes(op: tf.Operation) -> dict[str, tf.AttrValue]:
    """For a copy of `op` on widened inputs."""
    changes = {}
    for name, value in op.node_def.attr.items():
        if value.list.type:
            changes[name] = tf.AttrValue(list={"type": [WIDER.get(t, t) for t in value.list.type]})
        elif value.type:
            changes[name] = tf.AttrValue(type=WIDER.get(value.type, value.type))
    return changes
