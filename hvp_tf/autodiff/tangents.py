"""Jacobian-vector products: how fast tensors change when the leaves move along a direction."""

from __future__ import annotations

from typing import Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import Parts, transposed_gradients
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import Key, PathNode, descendants, distinct, key, post_order, producers
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.table import rule_for


def push_forward(
    results: Sequence[tf.Tensor], leaves: Sequence[tf.Tensor], direction: Sequence[tf.Tensor | None]
) -> list[tf.Tensor | None]:
    """J·direction for each result; None where that is zero.

    An op without a forward rule has its backward pass transposed, which is slower but general.
    """
    path = {node.op: node for node in differentiable_path(leaves, results)}
    tangents = {key(leaf): dx for leaf, dx in zip(leaves, direction) if dx is not None}
    # Lists have no tangents of their own, so loops go as one, with all that lies between them.
    bulky = list(filter(_has_insides, path))
    after = descendants(bulky, path)
    between = set(post_order(bulky, lambda op: after.intersection(producers(op.inputs))))
    later = [op for op in path if op in after and op not in between]
    for op in path:
        if op not in after:
            _push(path[op], tangents)
    inputs = distinct(t for op in path if op in between for t in op.inputs if key(t) in tangents)
    wanted = (*results, *(tensor for op in later for tensor in op.inputs))
    outputs = distinct(t for t in wanted if t.op in between and t.value_index in path[t.op].outputs)
    if inputs:
        moved = transposed_gradients(outputs, inputs, [tangents[key(t)] for t in inputs])
        _record(outputs, moved, tangents)
    for op in later:
        _push(path[op], tangents)
    return [tangents.get(key(result)) for result in results]


def _has_insides(op: tf.Operation) -> bool:
    has_list = any(t.dtype in (tf.variant, tf.resource) for t in (*op.inputs, *op.outputs))
    return has_list or bool(compat.function_names(op))


def _push(node: PathNode, tangents: dict[Key, tf.Tensor]) -> None:
    op, rule = node.op, rule_for(node.op).forward
    given = [tangents.get(key(tensor)) for tensor in op.inputs]
    if all(dx is None for dx in given):
        return
    if rule:
        _record(op.outputs, rule(op, given), tangents)
        return
    # On a copy, since tf.gradients walks all that reads its sources.
    inputs = [x if dx is None else tf.identity(x) for x, dx in zip(op.inputs, given)]
    xs, dxs = zip(*((x, dx) for x, dx in zip(inputs, given) if dx is not None))
    copies = clone(op, inputs, keep_gradient=True)
    moved = transposed_gradients([copies[index] for index in node.outputs], xs, dxs)
    _record([op.outputs[index] for index in node.outputs], moved, tangents)


def _record(ys: Sequence[tf.Tensor], moves: Parts, tangents: dict[Key, tf.Tensor]) -> None:
    for y, dy in zip(ys, moves):
        if dy is not None:
            dy.set_shape(y.shape)  # The user may have known more than TensorFlow.
            tangents[key(y)] = dy
