"""Reads an op that is linear in its moving inputs as a sum of their multiples."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.rules.broadcasts import Broadcast, broadcast_at
from hvp_tf.rules.rule import number
from hvp_tf.rules.shapes import RESHAPES
from hvp_tf.rules.sizes import Shape, Sizes, broadcast_axes, product

# Each multiplies the input in this place by a function of the other.
SLOPES = {"SigmoidGrad": 1, "SoftplusGrad": 0, "TanhGrad": 1}
_SUMS = ("Add", "AddN", "AddV2", "BiasAdd", "Identity", "Neg", "Sub")


class Linear(NamedTuple):
    """Σ number·tensor over the `parts`, times a fixed `factor`, broadcast to `shape`.

    That is then summed along the `axes`, which count from the end.
    """

    parts: Sequence[tuple[float, tf.Tensor]]
    shape: Shape
    factor: tf.Tensor | None = None
    # What to apply to the factor first.
    function: Callable[[tf.Tensor], tf.Tensor] | None = None
    axes: tuple[int, ...] = ()


def as_linear(op: tf.Operation, moves: Callable[[tf.Tensor], bool], sizes: Sizes) -> Linear | None:
    """None if the op is of no such kind, or if that depends on what is fed."""
    if len(op.outputs) != 1 or not op.inputs or compat.gradient_override(op):
        return None
    if op.type in ("BiasAdd", "BiasAddGrad") and op.get_attr("data_format") != b"NHWC":
        return None
    found = broadcast_at(op)
    if found:
        return _of_broadcast(found, sizes) if moves(found.source) else None
    shape, first = sizes[op.outputs[0]], op.inputs[0]
    moving = [tensor for tensor in op.inputs if moves(tensor) and tensor.dtype.is_floating]
    if shape is None or not moving or any(sizes[tensor] is None for tensor in op.inputs):
        return None
    if op.type in _SUMS:
        signs = {"Neg": [-1.0], "Sub": [1.0, -1.0]}.get(op.type, [1.0] * len(op.inputs))
        parts = [(sign, tensor) for sign, tensor in zip(signs, op.inputs) if moves(tensor)]
        return Linear(parts, shape) if all(moves(t) or _is_zero(t) for t in op.inputs) else None
    if len(moving) != 1:
        return None
    if op.type in ("BiasAddGrad", "Mean", "Sum"):
        return _of_reduction(op, sizes)
    parts = [(1.0, moving[0])]
    if op.type == "Mul":
        return Linear(parts, shape, op.inputs[int(moves(first))])
    if op.type in SLOPES and moving[0] is op.inputs[SLOPES[op.type]]:
        return Linear(parts, shape, op.inputs[1 - SLOPES[op.type]], _slope(op.type))
    if op.type == "RealDiv" and moves(first):
        return _of_quotient(op, shape, sizes)
    return Linear(parts, shape) if _only_repeats(op, shape, sizes) else None


def operand(op: tf.Operation) -> tf.Tensor:
    """What the op would be linear in, if all else were fixed."""
    found = broadcast_at(op)
    return found.source if found else op.inputs[0]


def _of_broadcast(found: Broadcast, sizes: Sizes) -> Linear | None:
    own, other = sizes.entries(found.own), sizes.entries(found.other)
    source = sizes[found.source]
    if own is None or other is None or None in own + other or source is None:
        return None
    # A stack of matrices is broadcast by its leading sizes alone.
    tail = list(source[max(len(own), len(other) if found.is_undone else 0) :])
    own, whole = own + tail, sizes.broadcast(own + tail, other + tail)
    axes = broadcast_axes(own, whole) if found.is_undone else ()
    return None if axes is None else Linear([(1.0, found.source)], whole, axes=axes)


def _of_reduction(op: tf.Operation, sizes: Sizes) -> Linear | None:
    shape = sizes[op.inputs[0]]
    given = range(len(shape) - 1) if op.type == "BiasAddGrad" else sizes.integers(op.inputs[1])
    if given is None or not shape:
        return None
    axes = tuple(sorted({axis % len(shape) - len(shape) for axis in given}))
    count = product([shape[axis] for axis in axes]) if op.type == "Mean" else 1
    is_counted = isinstance(count, int) and count
    return Linear([(1 / is_counted, op.inputs[0])], shape, axes=axes) if is_counted else None


def _of_quotient(op: tf.Operation, shape: Shape, sizes: Sizes) -> Linear | None:
    x, divisor = op.inputs
    if divisor.op.type == "Cast" and divisor.shape.rank == 0 and divisor.op not in sizes.feedable:
        count = _count(divisor.op.inputs[0], sizes)
        if isinstance(count, int) and count > 0:
            return Linear([(1 / count, x)], shape)
    return Linear([(1.0, x)], shape, divisor, tf.reciprocal) if _is_modest(divisor.op) else None


def _count(tensor: tf.Tensor, sizes: Sizes) -> Any:
    """On 1.15 a mean's count is a // max(b, 1). Where b is 0, there is nothing to divide."""
    op = tensor.op
    is_ratio = op.type == "FloorDiv" and op.inputs[1].op.type == "Maximum"
    parts = [op.inputs[0], *op.inputs[1].op.inputs] if is_ratio else [tensor]
    above, *below = ((sizes.entries(each) or [None])[0] for each in parts)
    return product([above], below) if below[1:] in ([], [1]) else None


def _is_modest(op: tf.Operation) -> bool:
    """Whether it is a constant whose reciprocal cannot take a coefficient out of the range."""
    if op.type == "Cast" and op.inputs[0].dtype.is_floating:
        op = op.inputs[0].op
    # Unlike `get_static_value`, this lets the user go on feeding the constant.
    values = tf.make_ndarray(op.get_attr("value")) if op.type == "Const" else np.nan
    return bool(np.all((values > 1e-6) & (values < 1e6)))


def _only_repeats(op: tf.Operation, shape: Shape, sizes: Sizes) -> bool:
    """Whether its result is its first input, broadcast."""
    old = sizes[op.inputs[0]]
    if op.type == "Tile":
        return all(a in (1, b) for a, b in zip(old, shape))
    if op.type == "Transpose":
        return sizes.integers(op.inputs[1]) == list(range(len(old)))
    if op.type in RESHAPES:
        return bool(shape == (1,) * (len(shape) - len(old)) + old)
    return bool(op.type == "BroadcastTo")


def _is_zero(tensor: tf.Tensor) -> bool:
    return tensor.op.type in ("Const", "Fill", "ZerosLike") and number(tensor) == 0


@functools.lru_cache(maxsize=None)
def _slope(kind: str) -> Callable[[tf.Tensor], tf.Tensor]:
    scaled, other = ("dy", "y") if SLOPES[kind] else ("gradients", "features")
    return lambda y: getattr(tf.raw_ops, kind)(**{scaled: tf.raw_ops.OnesLike(x=y), other: y})
