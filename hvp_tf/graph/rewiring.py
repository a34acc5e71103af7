"""Copies ops exactly as they are, v1 loops included, for runs that nobody differentiates."""

from __future__ import annotations

from typing import Container, Mapping, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.constructs import ENTER
from hvp_tf.graph.walk import Key, key, post_order, producers


def ops_between(results: Sequence[tf.Tensor], given: Container[Key]) -> list[tf.Operation]:
    """The ops that compute `results` from the `given` tensors, placeholders and other sources."""

    def parents(op: tf.Operation) -> list[tf.Operation]:
        return [] if _is_source(op) else [*producers(op.inputs, given), *op.control_inputs]

    return [op for op in post_order(producers(results), parents) if not _is_source(op)]


def rewired(
    results: Sequence[tf.Tensor],
    ops: Sequence[tf.Operation],
    given: Container[Key],
    substitutes: Mapping[Key, tf.Tensor],
) -> list[tf.Tensor]:
    """`results` from copies of `ops`. They read the `given` tensors, or else their substitutes."""
    graph, copied, inputs = tf.get_default_graph(), set(ops), {}
    scope, graph_def = graph.unique_name("copy"), tf.GraphDef(versions=graph.graph_def_versions)
    for op in ops:
        node = graph_def.node.add()
        node.CopyFrom(op.node_def)
        node.attr.pop("_class", None)  # It names ops outside the copy.
        # Some ops refuse inputs of which less is known than when they were made.
        node.attr["_output_shapes"].CopyFrom(_shapes(op))
        if op.type in ENTER:
            node.attr["frame_name"].s = f"{scope}/".encode() + node.attr["frame_name"].s
        for tensor in op.inputs:
            if tensor.op not in copied or key(tensor) in given:
                inputs[tensor.name] = substitutes.get(key(tensor), tensor)
        for other in op.control_inputs:
            if other not in copied:
                inputs[f"^{other.name}"] = other.outputs[0]
    names = [tensor.name for tensor in results if tensor.op in copied]
    copies = iter(tf.import_graph_def(graph_def, inputs, names, "rewired") if names else ())
    return [next(copies) if tensor.op in copied else tensor for tensor in results]


def _shapes(op: tf.Operation) -> tf.AttrValue:
    return tf.AttrValue(list={"shape": [tensor.shape.as_proto() for tensor in op.outputs]})


def _is_source(op: tf.Operation) -> bool:
    """A fed placeholder waits for nothing, whatever its control inputs say."""
    return op.type == "Placeholder" or bool(op.outputs and not (op.inputs or op.control_inputs))
