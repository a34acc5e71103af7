"""Guesses where a loss's network ends and its head begins."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import ancestors, descendants, distinct, nested_ops, post_order
from hvp_tf.rules.paths import differentiable_path

_LAYERS = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum", "SparseTensorDenseMatMul")
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")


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

    def is_weight(tensor: tf.Tensor) -> bool:
        return tensor.op not in after_data

    def is_layer(op: tf.Operation) -> bool:
        contracts = any(each.type.startswith(_LAYERS) for each in nested_ops([op]))
        return contracts and any(map(is_weight, live[op]))

    def feeders(op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in live[op] if tensor.op in live and tensor.op not in network]

    network.update(post_order(filter(is_layer, live), feeders))
    reads, after_layers = {leaf.op for leaf in leaves}, descendants(network, live)
    for op, inputs in live.items():
        from_network = [tensor for tensor in inputs if tensor.op in network]
        if op.type == "Identity" and inputs[0].op in reads:
            reads.add(op)
        weights = [t.shape for t in inputs if t.op in reads and op.type in _SUMS]
        # In meta-learning, a weight plus a step that the layers computed is a weight again.
        is_adapted = op in after_layers and any(op.outputs[0].shape == shape for shape in weights)
        if is_adapted:
            reads.add(op)
        adds_bias = weights and from_network and op.type != "Sub"
        if is_adapted or adds_bias or any(tensor.dtype == tf.variant for tensor in from_network):
            network.update(post_order([op], feeders))
    handed_on = (t for op, inputs in live.items() if op not in network for t in inputs)
    return distinct(tensor for tensor in handed_on if tensor.op in network)
