"""Squares of roots. A norm has a kink at 0, which its square cancels."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import Mark, has_mark
from hvp_tf.rules.rule import Seam, SeamKind, is_zero, number, zero

_RESHAPES = ("ExpandDims", "Identity", "Reshape", "Squeeze")


def is_never_negative(x: tf.Tensor, depth: int = 8) -> bool:
    op = x.op
    if not (depth and x.dtype.is_floating) or compat.gradient_override(op):
        return False
    if op.type in ("Abs", "ComplexAbs", "L2Loss", "Square", "SquaredDifference"):
        return True
    if op.type == "Pow":
        return is_even(number(op.inputs[1]))
    if op.type == "Mul" and op.inputs[0] is op.inputs[1]:
        return True
    if op.type in ("Add", "AddN", "AddV2", "Mul"):
        return all(is_never_negative(each, depth - 1) for each in op.inputs)
    if op.type in ("Mean", "Sum", *_RESHAPES):
        return is_never_negative(op.inputs[0], depth - 1)
    return op.type == "Const" and bool(np.all(tf.get_static_value(x) >= 0))


def is_even(exponent: float | None) -> bool:
    return exponent is not None and np.isrealobj(exponent) and exponent > 0 and exponent % 2 == 0


def square_without_root(x: tf.Tensor) -> tf.Tensor | None:
    """x², if x is a root or a multiple of one."""
    op = x.op
    if compat.gradient_override(op) or has_mark(op, Mark.BOUNDARY) or not x.dtype.is_floating:
        return None
    if op.type == "ComplexAbs":
        return squared_size(op.inputs[0])
    if op.type == "EuclideanNorm":
        return tf.reduce_sum(squared_size(op.inputs[0]), op.inputs[1], op.get_attr("keep_dims"))
    radicand = _radicand(op)
    if radicand is not None:
        if is_never_negative(radicand):
            return radicand
        return radicand + tf.where_v2(radicand < 0, zero(x) + np.nan, zero(x))
    if op.type in _RESHAPES:
        inner = square_without_root(op.inputs[0])
        return None if inner is None else clone(op, [inner, *list(op.inputs)[1:]])[0]
    for index in {"Mul": (0, 1), "RealDiv": (0,)}.get(op.type, ()):
        factor = op.inputs[index]
        inner = None if factor.op.type in ("Mul", "RealDiv") else square_without_root(factor)
        if inner is not None:
            return clone(op, [inner, tf.square(op.inputs[1 - index])])[0]
    return None


def times_itself(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor | None:
    """x·y, if that is the square of a root, or a multiple of one."""
    if x is y:
        return square_without_root(x)
    # Python reads 0.5 * d * d as (0.5 * d) * d.
    for scaled, root in ((x.op, y), (y.op, x)):
        operands = list(scaled.inputs)[: 1 if scaled.type == "RealDiv" else None]
        if scaled.type in ("Mul", "Neg", "RealDiv") and sum(t is root for t in operands) == 1:
            square = square_without_root(root)
            if square is not None:
                return clone(scaled, [square if t is root else t for t in scaled.inputs])[0]
    return None


def squared_size(z: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.real(z)) + tf.square(tf.imag(z)) if z.dtype.is_complex else tf.square(z)


def root_seam(op: tf.Operation, live: Sequence[int]) -> Seam | None:
    """That of a norm, or of a root that nothing keeps from 0."""
    if op.type == "ComplexAbs":
        return Seam(SeamKind.ROOT, is_zero)
    if op.type == "EuclideanNorm":
        return Seam(SeamKind.ROOT, lambda op, *inputs: is_zero(op, clone(op, inputs)[0]))
    radicand = _radicand(op)
    if radicand is None or _has_floor(radicand):
        return None
    if op.type.startswith("Select"):
        return Seam(SeamKind.ROOT, lambda op, test, *_: test)
    return Seam(SeamKind.ROOT, is_zero)


def guards_root(op: tf.Operation) -> bool:
    """Whether it is the test or the floor in tf.norm, which has one seam as a whole."""
    readers = op.outputs[0].consumers()
    if op.type == "Maximum":
        readers = [
            each for root in readers if root.type == "Sqrt" for each in root.outputs[0].consumers()
        ]
    return any(each.type.startswith("Select") and _radicand(each) is not None for each in readers)


def _has_floor(x: tf.Tensor) -> bool:
    terms = x.op.inputs if x.op.type in ("Add", "AddV2", "Maximum") else ()
    return any(t.shape.rank == 0 and t.dtype.is_floating and (number(t) or 0) > 0 for t in terms)


def _radicand(op: tf.Operation) -> tf.Tensor | None:
    if op.type == "Sqrt" or (op.type == "Pow" and _is_scalar(op.inputs[1], 0.5)):
        return op.inputs[0]
    if op.type not in ("Select", "SelectV2"):
        return None
    # tf.norm guards its root: where(s == 0, 0, sqrt(maximum(s, tiny))), for a sum of squares s.
    test, at_zero, root = (tensor.op for tensor in op.inputs)
    if (test.type, root.type) != ("Equal", "Sqrt") or root.inputs[0].op.type != "Maximum":
        return None
    total, floor = root.inputs[0].op.inputs
    least = number(floor) if floor.shape.rank == 0 else None
    smallest = np.finfo(np.float32 if total.dtype == tf.bfloat16 else total.dtype.as_numpy_dtype)
    gives_zero = at_zero.type == "ZerosLike" and at_zero.inputs[0] is root.inputs[0]
    gives_zero |= number(op.inputs[1]) == 0 and _adds_no_axes(op.inputs[1], total)
    is_guard = test.inputs[0] is total and _is_scalar(test.inputs[1], 0) and gives_zero
    if is_guard and least is not None and least <= smallest.tiny and is_never_negative(total):
        return total
    return None


def _is_scalar(tensor: tf.Tensor, value: float) -> bool:
    return bool(tensor.shape.rank == 0 and number(tensor) == value)


def _adds_no_axes(tensor: tf.Tensor, other: tf.Tensor) -> bool:
    is_same = tensor.shape.is_fully_defined() and tensor.shape == other.shape
    return bool(tensor.shape.rank == 0 or is_same)
