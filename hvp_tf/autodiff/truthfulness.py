"""Tests whether a custom gradient is its function's derivative, which second derivatives need."""

from __future__ import annotations

from typing import Callable

from hvp_tf.autodiff.backprop import gradients
from hvp_tf.autodiff.honouring import Excerpt, Honoured
from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.marks import cut
from hvp_tf.graph.walk import ancestors, computed_from, key
from hvp_tf.rules import tf32
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.rule import diagonal, epsilon, is_inexact, one
from hvp_tf.rules.table import rule_for

_ROUNDINGS = 16


def plain_untruth(honoured: Honoured) -> bool:
    """Whether the gradient ignores the arguments, as if a curved or flat function were linear."""
    wrapping = honoured.wrapping
    if honoured.backward.captures:
        return False
    kinds = [rule_for(op) for op in wrapping.body if not op.type.endswith("Like")]
    if any(rule.is_flat for rule in kinds) and len(kinds) == 1:
        return True
    return any(rule.forward is diagonal for rule in kinds) and len(kinds) <= 2


def is_true(honoured: Honoured, frame: Frame, new_copier: Callable[[], Copier]) -> tf.Tensor | None:
    """Whether, in this run, each result changes as the gradient says when the arguments are nudged.

    None if the gradient is not even linear in its seeds, as when it clips them.
    """
    wrapping = honoured.wrapping
    starts = {key(tensor) for tensor in _independent(honoured, frame)}
    function = Excerpt(wrapping.results, starts, frame)
    points = [cut(value) for value in function.values]
    is_live = [any(key(t) in each.live for each in frame.chain()) for t in function.inputs]
    moving = [i for i, x in enumerate(points) if is_live[i] and x.dtype.is_floating]
    floating = [i for i, result in enumerate(wrapping.results) if result.dtype.is_floating]
    ends = filter(is_inexact, (*wrapping.results, *points))
    rounding = max(tf32.rounding(wrapping.body), *(epsilon(t.dtype) for t in ends))
    step = max(rounding**0.25, 1e-4)
    moves = {i: step * _direction(points[i], salt) for salt, i in enumerate(moving)}

    def values(by: float) -> list[tf.Tensor]:
        at = [x + by * moves[i] if i in moves else x for i, x in enumerate(points)]
        return function(at, new_copier())

    centre = values(0)
    seeds = [tf.identity(tf.zeros_like(value)) for value in centre]
    slopes = honoured.gradients([cut(value) for value in honoured.reads.values], seeds)
    by_source = {key(function.inputs[i]): move for i, move in moves.items()}
    pairs = [
        (slope, by_source[key(wrapping.source_of(argument))])
        for argument, slope in zip(wrapping.arguments, slopes)
        if slope is not None and key(wrapping.source_of(argument)) in by_source
    ]
    claims = gradients([slope for slope, _ in pairs], seeds, [move for _, move in pairs])
    claimed = [claim for claim in claims if claim is not None]
    if computed_from(set(map(key, seeds)), ancestors(claimed)).intersection(t.op for t in claimed):
        return None

    sides = {by: values(by) for by in (1, -1, 1 / 8, -1 / 8)}
    sizes = [_largest(points[i]) for i in moving]
    verdicts = [tf.constant(True)]
    for i in floating:
        changes = tf.stack([(side[i] - centre[i]) / by for by, side in sides.items()])
        low, high = tf.reduce_min(changes, 0), tf.reduce_max(changes, 0)
        claim = tf.zeros_like(low) if claims[i] is None else claims[i]
        noise = _ROUNDINGS * rounding * tf.reduce_max([_largest(centre[i]), *sizes])
        # The one-sided changes bracket the true one, even at a kink, but for their own errors.
        slack = 2 * (high - low) + step * tf.abs(claim) + tf.cast(noise, low.dtype)
        is_off = (claim < low - slack) | (claim > high + slack)
        verdicts.append(~tf.reduce_any(is_off & tf.reduce_all(tf.is_finite(changes), 0)))
    return tf.reduce_all(verdicts)


def _independent(honoured: Honoured, frame: Frame) -> list[tf.Tensor]:
    """The arguments, but for one that follows from others and leaves its gradient to them."""
    wrapping = honoured.wrapping
    found = []
    for argument, gradient in zip(wrapping.arguments, honoured.backward.gradients):
        source = wrapping.source_of(argument)
        others = [each for each in wrapping.sources if each is not source]
        if gradient is not None or not differentiable_path(others, [source]):
            found.append(source)
    return found


def _direction(x: tf.Tensor, salt: int) -> tf.Tensor:
    """Keeps signs, and is a smooth function of x, so that a symmetric matrix stays so."""
    size = tf.where_v2(tf.equal(x, 0), one(x), tf.minimum(tf.abs(x), 1))
    return size * tf.cos(7 * x + (0.5 + 2 * salt))


def _largest(tensor: tf.Tensor) -> tf.Tensor:
    sizes = tf.cast(tf.abs(tensor), tf.float64)
    return tf.reduce_max(tf.where_v2(tf.is_finite(sizes), sizes, tf.zeros([], tf.float64)))
