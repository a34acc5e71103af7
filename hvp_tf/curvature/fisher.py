"""The Hessian of a KL divergence, by the cheapest route that equals it."""

from __future__ import annotations

import functools
from typing import Any

from hvp_tf.autodiff.backprop import Parts, gradients, or_zeros
from hvp_tf.autodiff.derivatives import pearlmutter
from hvp_tf.autodiff.heads import NetworkAndHead
from hvp_tf.autodiff.linear_map import Trace
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import SummingExactly
from hvp_tf.compile.tuning import Tuning
from hvp_tf.curvature.by_rows import Linearised
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.curvature.gauss_newton import checked_outputs
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.curvature.product import Route
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.walk import ancestors
from hvp_tf.rules import precision
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.table import rule_for

# How far the outputs may lie from the KL's minimum, in units of their own rounding.
_ROUNDINGS = 128
# The same for the rounding of the head's own arithmetic, which has few steps.
_HEAD_ROUNDINGS = 8


class Fisher(Curvature):
    """∇²kl + damping·I: the Fisher matrix, when the KL's two distributions are equal.

    Then the KL's gradient at the network's `outputs` is zero, so its Hessian equals the
    Gauss-Newton matrix, which costs about half as much. Each run tests that gradient, and uses the
    full Hessian if it is not zero. By default the outputs are those of the last layers.
    """

    @takes_functions
    def __init__(
        self, kl: tf.Tensor, params: Any, *, outputs: Any = None, damping: Any = 0.0
    ) -> None:
        given = () if outputs is None else checked_outputs(outputs, params)
        super().__init__(Term(kl, outputs=given), params, damping)

    def trace(self, point: Point) -> Trace:
        parts = self.cut(point, guesses=True, opens=True)
        if not parts.outputs:
            return self._exact(point)
        return self._new_trace(
            point,
            parts.multiply,
            tuning=Tuning.ASSUMING,
            is_valid=_is_stationary(parts),
            fallback=Lazy(
                self.params.graph, "Fisher", lambda: self._exact(point).tuned(), late=True
            ),
            route=Route.GAUSS_NEWTON,
        )

    def linearised(self, point: Point) -> Linearised:
        parts = self.cut(point, guesses=True)
        return Linearised(parts, lambda: _is_stationary(parts))

    def _exact(self, point: Point) -> Trace:
        seed = tf.identity(tf.ones([], self.loss.dtype.base_dtype))
        multiply = functools.partial(
            pearlmutter, point, self.loss, self.params, seed=seed, opens=True
        )
        return self._new_trace(point, multiply, seeds=[seed], route=Route.HESSIAN)


def _is_stationary(parts: NetworkAndHead) -> tf.Tensor:
    """Whether g, the KL's gradient at the outputs z, is only rounding: Jᵀ·H·J leaves out Σ gᵢ·∇²zᵢ.

    Each gᵢ is judged alone, against bounds that scale as it does, so no large output or large
    weight can hide a small one.
    """
    outputs = parts.outputs
    plain = or_zeros(parts.head.gradient(), outputs)
    # All rows read an adapted weight, and terms that cancel in each are summed apart.
    copier = SummingExactly(set(ancestors([parts.loss])))
    slopes = Replay(plain, zip(outputs, outputs), copier).results
    rounding = precision.rounding(ancestors(outputs), outputs)
    # In half precision, that many roundings would be a real distance.
    tolerance = min(_ROUNDINGS * rounding, max(4 * rounding, 1e-3))
    reaches = [tolerance * _size(z) for z in outputs]
    moves = [tf.sign(g) * reach for g, reach in zip(slopes, reaches)]
    explained = or_zeros(_changes(parts, plain, moves), outputs)
    terms = or_zeros(_exponential_terms(parts), outputs)

    verdicts, leftovers = [], []
    for g, change, term, reach in zip(slopes, explained, terms, reaches):
        size = tf.abs(g)
        head_noise = tf.abs(term) * (min(_HEAD_ROUNDINGS * rounding, tolerance) + 2 * reach)
        verdicts.append(tf.reduce_all(size <= tf.abs(change) + head_noise))
        # About the KL that is left: |g| times the distance to the minimum.
        left = size * reach * tf.div_no_nan(size, tf.abs(change) + head_noise)
        leftovers.append(tf.cast(tf.reduce_sum(left), tf.float64))
    # For a very narrow distribution, a small distance is still a real divergence.
    return tf.reduce_all([*verdicts, tf.add_n(leftovers) <= tolerance])


def _changes(parts: NetworkAndHead, slopes: list[tf.Tensor], moves: list[tf.Tensor]) -> Parts:
    """H·moves. Forward rules take a third of the ops that a second backward pass does."""
    path = differentiable_path(parts.cut, slopes)
    if all(rule_for(node.op).forward for node in path):
        return parts.ties.forward(push_forward, slopes, parts.cut, moves)
    return parts.head.product(moves)


def _size(z: tf.Tensor) -> tf.Tensor:
    """Of each output: the largest in its column, since one near zero is so by cancelling."""
    size = tf.abs(z)
    return tf.reduce_max(size, tf.range(tf.maximum(tf.rank(z) - 1, 0)))


def _exponential_terms(parts: NetworkAndHead) -> Parts:
    """How large the terms are that cancel in g. A softmax rounds them even where z is 0."""
    head = [node.op for node in differentiable_path(parts.cut, [parts.loss])]
    after_outputs = {node.op for node in differentiable_path(parts.outputs, [parts.loss])}
    ops = [op for op in head if op in after_outputs and rule_for(op).backward_terms]
    if not ops:
        return [None] * len(parts.outputs)
    seeds: dict[tf.Operation, tf.Tensor | None] = {}
    while len(seeds) < len(ops):  # One backward pass serves all that do not feed each other.
        left = [op for op in ops if op not in seeds]
        earlier = set(ancestors(tensor for op in left for tensor in op.inputs))
        last = [op for op in left if op not in earlier] or left[:1]
        results = [op.outputs[0] for op in last]
        seeds.update(zip(last, gradients([parts.loss], results, ties=parts.ties)))
    sizes = []
    for op in ops:
        seed, terms = seeds[op], rule_for(op).backward_terms
        sizes.append(None if seed is None or not terms else tf.abs(terms(seed, op.outputs[0])))
    return gradients([op.inputs[0] for op in ops], parts.cut, sizes, parts.ties)
