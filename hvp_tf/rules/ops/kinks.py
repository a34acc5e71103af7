"""Ops with kinks, such as relu and abs, and the comparisons behind a choice between pieces.

A norm has a kink at 0 too, which its square cancels.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import Mark, cut, has_mark
from hvp_tf.rules.batching import aligned, broadcasting
from hvp_tf.rules.rule import (
    Kink,
    Repair,
    Rule,
    Seam,
    SeamKind,
    by_type,
    diagonal,
    is_complex,
    is_real,
    is_zero,
    linear,
    number,
    one,
    seam_at,
    zero,
)
from hvp_tf.rules.shapes import RESHAPES

# For a comparison of a with b: the side that a tie joins, and whether it is true on the right.
_COMPARISONS = {
    "Greater": (-1, True),
    "GreaterEqual": (1, True),
    "Less": (1, False),
    "LessEqual": (-1, False),
}


def _one_sided_abs(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    """TensorFlow's slope of 0 at 0 takes the curvature from smooth functions of |x|."""
    return [tf.where_v2(x > 0, x, -x)]


def _phase(op: tf.Operation, z: tf.Tensor) -> list[tf.Tensor]:
    """The sign of a complex number is not flat."""
    return [z / tf.cast(tf.abs(tf.where_v2(tf.equal(z, 0), one(z), z)), z.dtype)]


def _idle(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor] | None:
    """A kink at 0 that its input only touches, as in relu(x²), is none."""
    return [tf.identity(x)] if is_never_negative(x) else None


def _idle_floor(op: tf.Operation, a: tf.Tensor, b: tf.Tensor) -> list[tf.Tensor] | None:
    if _floors_variance(op):  # Only rounding can reach that floor.
        return [a + cut(tf.nn.relu(-a))]
    return _idle(op, b) if _is_scalar(a, 0) else None


def _floors_variance(op: tf.Operation) -> bool:
    """Whether it is max(mean(d²) − mean(d)², 0), as in `nn.moments` and so in layer norms."""
    difference = op.inputs[0].op
    if difference.type != "Sub" or not _is_scalar(op.inputs[1], 0):
        return False
    mean_of, square_of = (tensor.op for tensor in difference.inputs)
    if (mean_of.type, square_of.type) != ("Mean", "Square"):
        return False
    square, mean = mean_of.inputs[0].op, square_of.inputs[0].op
    if (square.type, mean.type) != ("Square", "Mean") or square.inputs[0] is not mean.inputs[0]:
        return False
    ours, theirs = (tf.get_static_value(each.inputs[1]) for each in (mean, mean_of))
    is_alike = mean.get_attr("keep_dims") == mean_of.get_attr("keep_dims")
    return is_alike and ours is not None and np.array_equal(ours, theirs)


def _maximum_seam(op: tf.Operation, live: Sequence[int]) -> Seam | None:
    return None if _guards_root(op) or _floors_variance(op) else _AT_A_TIE(op, live)


def _at_zero(side: int, pieces: Callable[..., Sequence[Any]]) -> Callable[..., list[Kink]]:
    return lambda op: [Kink(op.inputs[0], 0, side, pieces)] if is_real(op) else []


def _relu6(op: tf.Operation) -> list[Kink]:
    x = op.inputs[0]
    return [Kink(x, 0, -1, lambda x: (0, x)), Kink(x, 6, 1, lambda x: (x, 6))]


def _leaky(op: tf.Operation) -> list[Kink]:
    return [Kink(op.inputs[0], 0, -1, lambda x: (op.get_attr("alpha") * x, x))]


def _chosen(
    test: tf.Operation, if_true: Callable[..., Any], if_false: Callable[..., Any]
) -> list[Kink]:
    """The kink of an op that gives one function of its inputs or another, as `test` says."""
    if test.type not in _COMPARISONS or not is_real(test):
        return []
    side, is_true_on_right = _COMPARISONS[test.type]
    left, right = (if_false, if_true) if is_true_on_right else (if_true, if_false)
    a, b = test.inputs
    return [Kink(a, b, side, lambda *inputs: (left(*inputs), right(*inputs)), test)]


def _select(op: tf.Operation) -> list[Kink]:
    test, value, _ = op.inputs
    picks_rows = op.type == "Select" and test.shape.rank not in {0, value.shape.rank} - {None}
    if picks_rows or not value.dtype.is_floating:
        return []
    return _chosen(test.op, lambda _, a, b: a, lambda _, a, b: b)


def step_factor(op: tf.Operation) -> list[Kink]:
    """The kink of a product with a sign or a mask, as in sign(x)·log1p(|x|)."""
    return (_step(op.inputs[0], 1) or _step(op.inputs[1], 0)) if is_real(op) else []


def _step(factor: tf.Tensor, other: int) -> list[Kink]:
    if factor.op.type == "Sign":
        x = factor.op.inputs[0]
        return [Kink(x, 0, 0, lambda *inputs: (-inputs[other], inputs[other]), factor.op)]
    if factor.op.type == "Cast":
        return _chosen(factor.op.inputs[0].op, lambda *inputs: inputs[other], lambda *inputs: 0)
    return []


def _extreme(side: int) -> Callable[[tf.Operation], list[Kink]]:
    """At a tie, both `maximum` and `minimum` give their first input."""
    return lambda op: [Kink(op.inputs[0], op.inputs[1], side, lambda a, b: (b, a)[::side])]


def _are_equal(op: tf.Operation, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.equal(a, b)


def _is_at_an_end(op: tf.Operation, x: tf.Tensor, *ends: tf.Tensor) -> tf.Tensor:
    low, high = ends or (0, 6)
    return tf.equal(x, low) | tf.equal(x, high)


def _comparison_seam(op: tf.Operation, live: Sequence[int]) -> Seam | None:
    """|x| > 0 is one more way to say x ≠ 0."""
    if _guards_root(op):
        return None
    sides = list(op.inputs)
    is_gap = op.type not in _COMPARISONS or any(
        b.shape.rank == 0 and number(b) == 0 and is_never_negative(a)
        for a, b in (sides, sides[::-1])
    )
    return Seam(SeamKind.GAP if is_gap else SeamKind.SIDES, _are_equal)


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
    if op.type in ("Mean", "Sum", "Identity", *RESHAPES):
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
    if op.type in ("Identity", *RESHAPES):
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
    """The seam of a norm, or of a root that nothing keeps from 0."""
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


def _guards_root(op: tf.Operation) -> bool:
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


AT_ZERO = seam_at(SeamKind.SIDES, is_zero)
_AT_A_TIE = seam_at(SeamKind.SIDES, _are_equal, (0, 1))
_AT_AN_END = seam_at(SeamKind.SIDES, _is_at_an_end, (0, 1, 2))

_CHOICE = Rule(is_elementwise=True, forward=linear, kinks=_select, seam=root_seam)

RULES = by_type(
    {
        "Abs": Rule(
            [Repair(2, _one_sided_abs, is_real)],
            rewrite=_idle,
            is_elementwise=True,
            decided=_one_sided_abs,
            kinks=_at_zero(0, lambda x: (-x, x)),
            seam=AT_ZERO,
        ),
        "Relu": Rule(
            rewrite=_idle,
            forward=diagonal,
            is_elementwise=True,
            kinks=_at_zero(-1, lambda x: (0, x)),
            seam=AT_ZERO,
        ),
        "Relu6": Rule(forward=diagonal, is_elementwise=True, kinks=_relu6, seam=_AT_AN_END),
        "ClipByValue": Rule(seam=_AT_AN_END),
        "LeakyRelu": Rule(forward=diagonal, is_elementwise=True, kinks=_leaky, seam=AT_ZERO),
        "LeakyReluGrad Relu6Grad ReluGrad": Rule(decides=(1,), batching=aligned),
        "Maximum": Rule(
            rewrite=_idle_floor,
            is_elementwise=True,
            kinks=_extreme(1),
            seam=_maximum_seam,
        ),
        "Minimum": Rule(is_elementwise=True, kinks=_extreme(-1), seam=_AT_A_TIE),
        "Select": dataclasses.replace(_CHOICE, batching=aligned),
        "SelectV2": _CHOICE,
        "Equal Greater GreaterEqual Less LessEqual NotEqual": Rule(
            is_elementwise=True, decides=(0, 1), seam=_comparison_seam
        ),
        "IsFinite IsInf IsNan LogicalAnd LogicalNot LogicalOr": Rule(is_elementwise=True),
        "Sign": Rule(
            [Repair(1, _phase, is_complex)],
            is_elementwise=True,
            is_flat=True,
            decides=(0,),
            seam=AT_ZERO,
        ),
        "Bitcast Bucketize LowerBound UpperBound": Rule(decides=(0, 1)),
        "FloorMod": Rule(decided=lambda op, x, y: [x - y * (x // y)]),
        "Ceil Floor FloorDiv Rint Round": Rule(is_flat=True, decides=(0, 1), batching=broadcasting),
    }
)
