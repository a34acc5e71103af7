"""Ops that choose between pieces, such as relu and abs, and the comparisons behind a choice."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from hvp_tf.compat import tf
from hvp_tf.rules.ops.roots import is_never_negative
from hvp_tf.rules.rule import (
    Kink,
    Repair,
    Rule,
    all_inputs,
    by_type,
    diagonal,
    is_complex,
    is_real,
    linear,
    number,
    one,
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
    return [Kink(a, b, side, lambda *inputs: (left(*inputs), right(*inputs)))]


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
        return [Kink(factor.op.inputs[0], 0, 0, lambda *inputs: (-inputs[other], inputs[other]))]
    if factor.op.type == "Cast":
        return _chosen(factor.op.inputs[0].op, lambda *inputs: inputs[other], lambda *inputs: 0)
    return []


def _extreme(side: int) -> Callable[[tf.Operation], list[Kink]]:
    """At a tie, both `maximum` and `minimum` give their first input."""
    return lambda op: [Kink(op.inputs[0], op.inputs[1], side, lambda a, b: (b, a)[::side])]


RULES = by_type(
    {
        "Abs": Rule(
            [Repair(2, _one_sided_abs, is_real)],
            rewrite=_idle,
            is_elementwise=True,
            kinks=_at_zero(0, lambda x: (-x, x)),
        ),
        "Relu": Rule(
            rewrite=_idle,
            forward=diagonal,
            is_elementwise=True,
            kinks=_at_zero(-1, lambda x: (0, x)),
        ),
        "Relu6": Rule(forward=diagonal, is_elementwise=True, kinks=_relu6),
        "LeakyRelu": Rule(forward=diagonal, is_elementwise=True, kinks=_leaky),
        "LeakyReluGrad Relu6Grad ReluGrad": Rule(decides=(1,), rows=all_inputs),
        "Maximum": Rule(rewrite=_idle_floor, is_elementwise=True, kinks=_extreme(1)),
        "Minimum": Rule(is_elementwise=True, kinks=_extreme(-1)),
        "Select SelectV2": Rule(is_elementwise=True, forward=linear, kinks=_select),
        "Equal Greater GreaterEqual Less LessEqual NotEqual": Rule(
            is_elementwise=True, decides=(0, 1)
        ),
        "LogicalAnd LogicalNot LogicalOr": Rule(is_elementwise=True),
        "Sign": Rule(
            [Repair(1, _phase, is_complex)], is_elementwise=True, is_flat=True, decides=(0,)
        ),
        "Ceil Floor FloorDiv Rint Round": Rule(is_flat=True, decides=(0, 1)),
        "ArgMax ArgMin": Rule(decides=(0,)),
    }
)
