"""`tf.gradients`, once and twice. None stands for zero throughout.

Differentiating a v2 loop or branch rewrites it. That fails once a session has run it, and makes
each further derivative carry the earlier ones' state. So only fresh copies are differentiated.

The ops that a backward pass creates get their repairs too: for their own kernels, and for their
derivatives if they are to be differentiated `again`.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.compile.loops.ties import Parts, Tie, Ties
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.layout import Layout, dense
from hvp_tf.graph.refusal import explaining_refusals
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.walk import PathNode, key, nested_ops, post_order
from hvp_tf.rules.backward import short_gradient
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.sizes import Sizes
from hvp_tf.rules.table import RULES, rule_for


def gradients(
    ys: Sequence[tf.Tensor],
    xs: Sequence[tf.Tensor],
    seeds: Parts | None = None,
    ties: Ties | None = None,
) -> list[tf.Tensor | None]:
    """Σ seed·∂y/∂x for each x. The `xs` count as independent, even if one is made from another."""
    return _backward(*_fresh(ys, xs, ties), seeds, ties=ties)


class Derivatives:
    """The first and second derivatives of `y` in `xs`, which share a backward pass if they can.

    `seed`, a 1, is where that pass starts. With `sizes`, the passes are built from fewer ops.
    """

    def __init__(
        self,
        y: tf.Tensor,
        xs: Sequence[tf.Tensor],
        seed: Any = None,
        ties: Ties | None = None,
        sizes: Sizes | None = None,
    ) -> None:
        self._y, self._xs, self._seeds = y, xs, None if seed is None else [seed]
        self._ties = ties
        self._can_share = shares = not _has_functions(_path([y], xs, ties)[1])
        self._pass = functools.partial(_backward, ties=ties, sizes=sizes if shares else None)
        self.gradient = Once(lambda: self._pass(*_fresh([y], xs, ties), self._seeds, again=shares))

    def product(self, direction: Parts) -> list[tf.Tensor | None]:
        if self._can_share:
            return self._pass(self.gradient(), self._xs, direction)
        ys, xs = _fresh([self._y], self._xs, self._ties)
        return self._pass(self._pass(ys, xs, self._seeds, again=True), xs, direction)


def transposed_gradients(
    ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], direction: Parts
) -> list[tf.Tensor | None]:
    """∂ys/∂xs·direction: the backward pass is linear in its seeds, and this is its transpose."""
    ys, xs = _fresh(ys, xs)
    seeds = [tf.identity(tf.zeros_like(y)) for y in ys]
    return _backward(_backward(ys, xs, seeds, again=True), seeds, direction)


def join(layout: Layout, parts: Parts) -> tf.Tensor:
    """One derivative a variable, as a flat vector."""
    return layout.flatten(
        tf.zeros(variable.shape, layout.dtype) if part is None else part
        for variable, part in zip(layout, parts)
    )


def or_zeros(parts: Parts, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.zeros_like(x) if part is None else part for x, part in zip(like, parts)]


class _Retracing(Repeating):
    def must_retrace(self, op: tf.Operation) -> bool:
        return True


class _Repairing(Repeating):
    def __init__(self, order: int) -> None:
        self._order = order

    def must_copy(self, op: tf.Operation) -> bool:
        # Reading a function back into a graph is slow, and most have nothing to repair.
        repairs = (r for kind in compat.op_types(op) if kind in RULES for r in RULES[kind].repairs)
        is_suspect = any(repair.order <= self._order for repair in repairs)
        return is_suspect and any(map(self.must_retrace, nested_ops([op])))

    def must_retrace(self, op: tf.Operation) -> bool:
        return rule_for(op).repair(op, self._order) is not None

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[tf.Tensor]:
        repair = rule_for(node.op).repair(node.op, self._order)
        return list(repair.form(node.op, *inputs)) if repair else super().copy(node, inputs, frame)


def _repaired(results: Parts, version: int, order: int) -> list[tf.Tensor | None]:
    """`results`, with repairs to the ops that were made since the graph had this `version`."""
    wanted, copier = [result for result in results if result is not None], _Repairing(order)

    def newer(tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
        ops = (tensor.op for tensor in tensors if tensor.graph is tf.get_default_graph())
        return [op for op in ops if compat.birth(op) > version]

    ops = post_order(newer(wanted), lambda op: newer(op.inputs))
    if not any(map(copier.must_copy, ops)):
        return list(results)
    ends = [*wanted, *(tensor for op in ops for tensor in op.inputs)]
    copies = iter(Replay(wanted, [(t, t) for t in ends if not newer([t])], copier).results)
    return [None if result is None else next(copies) for result in results]


def _has_functions(path: Sequence[PathNode]) -> bool:
    return any(compat.function_names(node.op) for node in path)


def _path(
    ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], ties: Ties | None
) -> tuple[list[Tie], list[PathNode]]:
    """The ties and the ops between the two."""
    found = ties.between(xs, ys) if ties else []
    starts, ends = [*xs, *(tie.port for tie in found)], [*ys, *(tie.source for tie in found)]
    return found, differentiable_path(starts, ends)


def _fresh(
    ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], ties: Ties | None = None
) -> tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]:
    crossed, path = _path(ys, xs, ties)
    if not _has_functions(path):
        return ys, xs
    copies = [tf.identity(x) for x in xs]
    # What carries no derivative is shared, and so is out of the way of tf.gradients.
    on_path = {node.op for node in path}
    fixed = {key(t): (t, t) for op in on_path for t in op.inputs if t.op not in on_path}
    given = [*fixed.values(), *zip(xs, copies), *((tie.port, tie.new_port()) for tie in crossed)]
    replay = Replay([*ys, *(tie.source for tie in crossed)], given, _Retracing())
    if ties:
        ties.add_copies(crossed, replay.values)
    return replay.results[: len(ys)], copies


def _backward(
    ys: Parts,
    xs: Sequence[tf.Tensor],
    seeds: Parts | None,
    *,
    again: bool = False,
    ties: Ties | None = None,
    sizes: Sizes | None = None,
) -> list[tf.Tensor | None]:
    if seeds is None:
        pairs = [(y, None) for y in ys]
    else:
        pairs = [(y, seed) for y, seed in zip(ys, seeds) if y is not None and seed is not None]
    if not pairs:
        return [None] * len(xs)
    derive = functools.partial(_repaired_gradients, again=again, sizes=None if ties else sizes)
    ys, seeds = zip(*pairs)
    return list(ties.backward(derive, ys, xs, seeds) if ties else derive(ys, xs, seeds))


def _repaired_gradients(
    ys: Parts, xs: Sequence[tf.Tensor], seeds: Parts, *, again: bool, sizes: Sizes | None
) -> Parts:
    version = tf.get_default_graph().version
    short = {n.op: short_gradient(n, sizes) for n in differentiable_path(xs, ys)} if sizes else {}
    with explaining_refusals(), compat.with_gradient_functions(short):
        found = tf.gradients(list(ys), list(xs), list(seeds), stop_gradients=list(xs))
    results = _repaired([dense(gradient) for gradient in found], version, order=int(again))
    for result, x in zip(results, xs):
        if result is not None:
            result.set_shape(x.shape)
    return results
