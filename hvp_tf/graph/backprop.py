"""`tf.gradients`, once and twice. None stands for zero throughout.

Differentiating a v2 loop or branch rewrites it. That fails once a session has run it, and makes
each further derivative carry the earlier ones' state. So only fresh copies are differentiated.
"""

from __future__ import annotations

from typing import Optional, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.layout import Layout, dense
from hvp_tf.graph.refusal import explaining_refusals
from hvp_tf.graph.replay import Replay, Rules
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.walk import Link, differentiable_path, key

Parts = Sequence[Optional[tf.Tensor]]


def gradients(
    ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], seeds: Parts | None = None
) -> list[tf.Tensor | None]:
    """Σ seed·∂y/∂x for each x. The `xs` count as independent, even if one is made from another."""
    return _backward(*_fresh(ys, xs), seeds)


def hessian_product(
    y: tf.Tensor, xs: Sequence[tf.Tensor], direction: Parts, seed: tf.Tensor | None = None
) -> list[tf.Tensor | None]:
    """∂²y/∂xs²·direction. `seed`, a 1, is where the first backward pass starts."""
    ys, xs = _fresh([y], xs)
    return _backward(_backward(ys, xs, None if seed is None else [seed]), xs, direction)


class Expansion:
    """The first and second derivatives of `y` in `xs`, which share a backward pass if they can."""

    def __init__(self, y: tf.Tensor, xs: Sequence[tf.Tensor]) -> None:
        self._y, self._xs = y, xs
        self._can_share = not _has_functions(differentiable_path(xs, [y]))
        self.gradient = Once(lambda: gradients([y], xs))

    def product(self, direction: Parts) -> list[tf.Tensor | None]:
        if self._can_share:
            return _backward(self.gradient(), self._xs, direction)
        return hessian_product(self._y, self._xs, direction)


def transposed_gradients(
    ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], direction: Parts
) -> list[tf.Tensor | None]:
    """∂ys/∂xs·direction: the backward pass is linear in its seeds, and this is its transpose."""
    ys, xs = _fresh(ys, xs)
    seeds = [tf.identity(tf.zeros_like(y)) for y in ys]
    return _backward(_backward(ys, xs, seeds), seeds, direction)


def join(layout: Layout, parts: Parts) -> tf.Tensor:
    """One derivative a variable, as a flat vector."""
    return layout.flatten(
        tf.zeros(variable.shape, layout.dtype) if part is None else part
        for variable, part in zip(layout, parts)
    )


class _Retracing(Rules):
    def opens(self, op: tf.Operation) -> bool:
        return True


def _has_functions(path: Sequence[Link]) -> bool:
    return any(compat.function_names(link.op) for link in path)


def _fresh(
    ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor]
) -> tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]:
    path = differentiable_path(xs, ys)
    if not _has_functions(path):
        return ys, xs
    copies = [tf.identity(x) for x in xs]
    # What carries no derivative is shared, and so is out of the way of tf.gradients.
    on_path = {link.op for link in path}
    fixed = {key(t): (t, t) for op in on_path for t in op.inputs if t.op not in on_path}
    return Replay(ys, [*fixed.values(), *zip(xs, copies)], _Retracing()).results, copies


def _backward(ys: Parts, xs: Sequence[tf.Tensor], seeds: Parts | None) -> list[tf.Tensor | None]:
    if seeds is None:
        pairs = [(y, None) for y in ys]
    else:
        pairs = [(y, seed) for y, seed in zip(ys, seeds) if y is not None and seed is not None]
    if not pairs:
        return [None] * len(xs)
    with explaining_refusals():
        found = tf.gradients(
            [y for y, _ in pairs], list(xs), [seed for _, seed in pairs], stop_gradients=list(xs)
        )
    results = [dense(gradient) for gradient in found]
    for result, x in zip(results, xs):
        if result is not None:
            result.set_shape(x.shape)
    return results
