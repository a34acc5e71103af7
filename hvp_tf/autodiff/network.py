"""Guesses where a loss's network ends and its head begins."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import ancestors, descendants, distinct, nested_ops, post_order
from hvp_tf.rules.paths import differentiable_path

_LAYERS = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum", "SparseTensorDenseMatMul")
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")


def contracts(op: tf.Operation) -> bool:
    return any(each.type.startswith(_LAYERS) for each in nested_ops([op]))


def last_layers(loss: tf.Tensor, leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The tensors that the layers, with their biases, hand on to the rest of the loss.

    A poor guess costs time and never accuracy.
    """
    path = differentiable_path(leaves, [loss])
    live = {node.op: [node.op.inputs[index] for index in node.inputs] for node in path}
    everything = ancestors([loss])
    fed = [op for op in everything if op.type == "Placeholder"]
    after_data = descendants([op for op in fed if op.outputs[0].dtype != tf.resource], everything)
    network: set[tf.Operation] = set()

    def feeders(op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in live[op] if tensor.op in live and tensor.op not in network]

    # The ops that give weights, and those that layers have computed from weights.
    reads: set[tf.Operation] = {leaf.op for leaf in leaves}
    after_layers: set[tf.Operation] = set()
    for op, inputs in live.items():
        others = [tensor for tensor in inputs if tensor.op not in reads]
        weights = [t.shape for t in inputs if t.op in reads and op.type in _SUMS]
        is_layer = contracts(op) and any(t.op in reads or t.op not in after_data for t in inputs)
        is_after = is_layer or any(tensor.op in after_layers for tensor in others)
        # In meta-learning, a weight plus a step that the layers computed is a weight again.
        is_adapted = is_after and any(op.outputs[0].shape == shape for shape in weights)
        if is_adapted or (op.type == "Identity" and not others):
            reads.add(op)
        elif is_after or contracts(op):
            after_layers.add(op)
        from_network = [t for t in others if t.op in network or contracts(t.op)]
        adds_bias = weights and from_network and op.type != "Sub"
        reads_list = any(t.dtype == tf.variant and t.op in network for t in inputs)
        if is_layer or is_adapted or adds_bias or reads_list:
            network.update(post_order([op], feeders))
    handed_on = (t for op, inputs in live.items() if op not in network for t in inputs)
    return distinct(tensor for tensor in handed_on if tensor.op in network)
