"""Ops that choose between pieces, such as relu and abs, and the comparisons behind a choice."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

from hvp_tf.compat import tf
from hvp_tf.rules.batching import aligned, broadcasting
from hvp_tf.rules.ops.roots import guards_root, is_never_negative, root_seam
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
)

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


def _idle_floor(op: tf.Operation, floor: tf.Tensor, x: tf.Tensor) -> list[tf.Tensor] | None:
    return _idle(op, x) if floor.shape.rank == 0 and number(floor) == 0 else None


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
    if guards_root(op):
        return None
    sides = list(op.inputs)
    is_gap = op.type not in _COMPARISONS or any(
        b.shape.rank == 0 and number(b) == 0 and is_never_negative(a)
        for a, b in (sides, sides[::-1])
    )
    return Seam(SeamKind.GAP if is_gap else SeamKind.SIDES, _are_equal)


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
            seam=lambda op, live: None if guards_root(op) else _AT_A_TIE(op, live),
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
