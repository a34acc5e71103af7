"""Smooth functions of each number."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.batching import aligned, broadcasting
from hvp_tf.rules.ops.kinks import (
    AT_ZERO,
    is_even,
    root_seam,
    square_without_root,
    squared_size,
    step_factor,
    times_itself,
)
from hvp_tf.rules.rule import (
    Gap,
    Limit,
    Repair,
    Rule,
    SeamKind,
    Tangents,
    bilinear,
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


def _square(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor] | None:
    result = square_without_root(x)
    return None if result is None else [result]


def _multiply(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor] | None:
    result = times_itself(op, x, y)
    return None if result is None else [result]


def _power(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor] | None:
    exponent: Any = number(op.inputs[1]) if y.shape.rank == 0 else 0
    square = square_without_root(x) if is_even(exponent) else None
    if square is not None:
        return [square if exponent == 2 else square ** (exponent / 2)]
    exponents = tf.get_static_value(op.inputs[1])
    if exponents is not None and not np.isin(exponents, (0, 1)).any():
        return None
    # Differentiating x⁰ or x¹ at 0 multiplies 0 by infinity.
    special = tf.equal(x, 0) & (tf.equal(y, 0) | tf.equal(y, 1))
    ordinary = tf.pow(tf.where_v2(special, one(x), x), y)
    return [tf.where_v2(special, tf.where_v2(tf.equal(y, 0), one(x), x), ordinary)]


def _with_zero_factor(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """x·f(y), but 0 where x is 0. TensorFlow takes the slope in x there for 0 too."""
    function = {"Xdivy": tf.reciprocal, "Xlog1py": tf.log1p, "Xlogy": tf.log}[op.type]
    singular = tf.equal(x, 0) & ~tf.is_finite(tf.abs(function(y)))
    x, y = tf.where_v2(singular, zero(x), x), tf.where_v2(singular, one(y), y)
    return [x / y if op.type == "Xdivy" else x * function(y)]


def _atan2(op: tf.Operation, y: tf.Tensor, x: tf.Tensor) -> list[tf.Tensor]:
    """On 1.15 its gradient does not undo broadcasting."""
    return clone(op, [y * tf.ones_like(x), x * tf.ones_like(y)])


def _softsign(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    return [x / (1 + tf.abs(x))]


def _selu(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    left = 1.7580993408473768 * tf.expm1(tf.where_v2(x < 0, x, zero(x)))
    return [tf.where_v2(x < 0, left, 1.0507009873554805 * x)]


def _one_sided_bessel(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    """At 0, its factor exp(−|x|) takes the side of `abs`, with which 1.15's bessel_i0 cancels."""
    is_origin = tf.equal(x, 0)
    near = tf.where_v2(is_origin, x, zero(x))
    series = 1 + tf.square(near) / 4 if op.type == "BesselI0e" else near / 2
    elsewhere = clone(op, [tf.where_v2(is_origin, one(x), x)])[0]
    return [tf.where_v2(is_origin, series * tf.exp(near), elsewhere)]


def _product_or_zero(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """Its gradient lacks a conjugate."""
    return [tf.where_v2(tf.equal(y, 0) & ~tf.is_finite(tf.abs(x)), zero(x), x) * y]


def _squared_distance(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    return [tf.cast(squared_size(x - y), x.dtype)]


def _in_float64(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    """In float32, the kernel of its derivative is far off below −8."""
    return [tf.cast(tf.digamma(tf.cast(x, tf.float64)), x.dtype)]


def _away_from_one(
    op: tf.Operation, inputs: Sequence[tf.Tensor], is_curved: bool, readers: Any
) -> Limit | None:
    way_out = "Move its input off that number."
    return Limit(tf.not_equal(inputs[0], 1), "its input is 1", way_out) if is_curved else None


def _total(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    return [tf.add_n([dx for dx in tangents if dx is not None])]


def _quotient(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    (_, y), (dx, dy) = op.inputs, tangents
    change = dx if dy is None else -op.outputs[0] * dy if dx is None else dx - op.outputs[0] * dy
    return [change / y]


_SURROGATE = Gap(1, "its gradient is a straight-through estimate")
_FILLS_ZERO = seam_at(SeamKind.GAP, lambda op, x, y: is_zero(op, y), (1,))

RULES = by_type(
    {
        "Add AddV2 Identity Neg Sub": Rule(is_elementwise=True, forward=linear),
        "AddN": Rule(is_elementwise=True, forward=_total, batching=aligned),
        "Mul": Rule(is_elementwise=True, rewrite=_multiply, forward=bilinear, kinks=step_factor),
        "Square": Rule(is_elementwise=True, rewrite=_square, forward=diagonal),
        "Pow": Rule(is_elementwise=True, rewrite=_power, seam=root_seam),
        "Exp Sigmoid": Rule(is_elementwise=True, forward=diagonal, backward_terms=tf.multiply),
        "Asinh Atan Cos Cosh Erf Expm1 Log Log1p Reciprocal Rsqrt Sin Sinh Softplus Tan Tanh": Rule(
            is_elementwise=True, forward=diagonal
        ),
        "Elu": Rule(is_elementwise=True, forward=diagonal, seam=AT_ZERO),
        "Selu": Rule(is_elementwise=True, forward=diagonal, decided=_selu, seam=AT_ZERO),
        "Sqrt": Rule(is_elementwise=True, forward=diagonal, seam=root_seam),
        "ComplexAbs": Rule(seam=root_seam),
        "BesselI0e BesselI1e": Rule(
            [Repair(2, _one_sided_bessel)], decided=_one_sided_bessel, seam=AT_ZERO
        ),
        "DivNoNan": Rule(seam=_FILLS_ZERO, batching=broadcasting),
        "Cast": Rule(is_elementwise=True),
        "RealDiv": Rule(is_elementwise=True, forward=_quotient),
        "SquaredDifference": Rule([Repair(1, _squared_distance, is_complex)], is_elementwise=True),
        "MulNoNan": Rule(
            [Repair(1, _product_or_zero, is_complex)], seam=_FILLS_ZERO, batching=broadcasting
        ),
        "Digamma": Rule([Repair(1, _in_float64, lambda op: op.get_attr("T") != tf.float64)]),
        "Spence": Rule(limit=_away_from_one),
        "EluGrad ReciprocalGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad "
        "TanhGrad": Rule(batching=aligned),
        "Div Erfc": Rule(batching=broadcasting),
        "Xdivy": Rule([Repair(1, _with_zero_factor)], seam=_FILLS_ZERO, batching=broadcasting),
        "Xlog1py Xlogy": Rule([Repair(1, _with_zero_factor)], batching=broadcasting),
        "Atan2": Rule([Repair(1, _atan2)]),
        "Softsign": Rule([Repair(2, _softsign, is_real)], seam=AT_ZERO, batching=broadcasting),
        "StopGradient": Rule(is_flat=True, batching=broadcasting),
        "OnesLike ZerosLike": Rule(is_elementwise=True, is_flat=True),
        "Print": Rule(decides=range(1, 2**31)),  # Those are only shown.
        "EagerPyFunc": Rule(gap=Gap(1, "its gradient rests on a tape that copies cannot share")),
        "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel "
        "QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 "
        "QuantizeAndDequantizeV4 QuantizeAndDequantizeV4Grad": Rule(gap=_SURROGATE),
    }
)
