"""Gradients in a few ops, for where `Sizes` proves what is broadcast.

Unless every size is known, TensorFlow's own functions work that out in each run. Those ops, and
their derivatives, would be half of a second backward pass.
"""

from __future__ import annotations

from typing import Any, Callable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import PathNode
from hvp_tf.rules.precision import EXACT_ENOUGH
from hvp_tf.rules.sizes import Sizes, broadcast_axes, for_reshape, product

_Part = Callable[[tf.Tensor], tf.Tensor]


def short_gradient(node: PathNode, sizes: Sizes) -> Callable[..., list[Any]] | None:
    """A gradient function that leaves out the inputs which are off the path, or else None."""
    op = node.op
    make = _PARTS.get(op.type)
    if not make or op.outputs[0].dtype not in EXACT_ENOUGH:
        return None
    if compat.gradient_override(op) or None in (sizes[t] for t in (op.outputs[0], *op.inputs)):
        return None
    parts: Any = {place: make(op, place, sizes) for place in node.inputs}
    if None in parts.values():
        return None

    def gradient(op: tf.Operation, seed: Any) -> list[Any]:
        seed = tf.convert_to_tensor(seed)
        return [parts[place](seed) if place in parts else None for place in range(len(op.inputs))]

    return gradient


def _of_broadcast(op: tf.Operation, place: int, sizes: Sizes) -> _Part | None:
    own, whole = sizes[op.inputs[place]], sizes[op.outputs[0]]
    axes, shape = broadcast_axes(own, whole), for_reshape(own)
    if axes is None or (shape is None and len(own) < len(whole)):
        return None

    def part(seed: tf.Tensor) -> tf.Tensor:
        seed = seed * op.inputs[1 - place] if op.type == "Mul" else seed
        total = tf.reduce_sum(seed, [len(whole) + a for a in axes], keepdims=True) if axes else seed
        total = tf.reshape(total, shape) if len(own) < len(whole) else total
        return -total if op.type == "Sub" and place else total

    return part


def _of_reduction(op: tf.Operation, place: int, sizes: Sizes) -> _Part | None:
    shape, given = sizes[op.inputs[0]], sizes.integers(op.inputs[1])
    if not (shape and given and op.get_attr("keep_dims")):
        return None
    axes = {axis % len(shape) for axis in given}
    count = product([shape[axis] for axis in axes]) if op.type == "Mean" else 1
    if not (isinstance(count, int) and count):
        return None
    return lambda seed: tf.broadcast_to(seed / count if count > 1 else seed, tf.shape(op.inputs[0]))


_PARTS = {
    **dict.fromkeys(("Add", "AddV2", "BroadcastTo", "Mul", "Sub"), _of_broadcast),
    **dict.fromkeys(("Mean", "Sum"), _of_reduction),
}
