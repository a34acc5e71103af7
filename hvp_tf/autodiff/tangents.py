"""Jacobian-vector products: how fast tensors change when the leaves move along a direction."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.autodiff.backprop import transposed_gradients
from hvp_tf.compat import tf
from hvp_tf.graph.walk import key
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.table import rule_for


def push_forward(
    results: Sequence[tf.Tensor], leaves: Sequence[tf.Tensor], direction: Sequence[tf.Tensor]
) -> list[tf.Tensor | None]:
    """J·direction for each result; None where that is zero."""
    path = differentiable_path(leaves, results)
    rules = [rule for link in path for rule in [rule_for(link.op).forward] if rule]
    if len(rules) < len(path):
        return transposed_gradients(results, leaves, direction)  # Slower, but general.
    tangents = {key(leaf): tangent for leaf, tangent in zip(leaves, direction)}
    for (op, _, _), rule in zip(path, rules):
        moved = rule(op, [tangents.get(key(tensor)) for tensor in op.inputs])
        tangents.update(zip(map(key, op.outputs), moved))
    return [tangents.get(key(result)) for result in results]
