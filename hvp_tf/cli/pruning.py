"""Cuts another tool's meta graph down to what a request needs, before TensorFlow imports it."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Iterator

from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.control_flow_pb2 import CondContextDef, WhileContextDef

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.export.graph_defs import called_functions, missing_ops, node_name
from hvp_tf.graph.walk import post_order

_KEYS = tf.GraphKeys
_VARIABLES = (_KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES, _KEYS.LOCAL_VARIABLES)
_CONTEXTS = {_KEYS.WHILE_CONTEXT: WhileContextDef, _KEYS.COND_CONTEXT: CondContextDef}


def pruned(whole: tf.MetaGraphDef, wanted: Collection[str] | None) -> tf.MetaGraphDef:
    """The ops that the `wanted` ones need, or all that can run here, and what restores them."""
    nodes = {node.name: node for node in whole.graph_def.node}
    blocked = _blocked(whole.graph_def)
    for name in wanted or ():
        if name in blocked:
            raise InputError(
                f"{name} is computed by the op {blocked[name]}, which this TensorFlow lacks. Use "
                "a TensorFlow that has it, or ask for a tensor that comes before it."
            )

    def inputs(name: str) -> list[str]:
        return [n for n in map(node_name, nodes[name].input) if n not in blocked and n in nodes]

    def with_inputs(names: Iterable[str]) -> set[str]:
        return set(post_order((n for n in names if n in nodes and n not in blocked), inputs))

    needed = with_inputs(nodes if wanted is None else wanted)
    listed = whole.collection_def
    tables = list(listed[_KEYS.TABLE_INITIALIZERS].node_list.value)
    tables = [n for n in tables if any("Table" in nodes[m].op for m in with_inputs([n]) & needed)]
    result = tf.MetaGraphDef(meta_info_def=whole.meta_info_def)
    extra = list(tables)
    if tables:
        result.collection_def[_KEYS.TABLE_INITIALIZERS].node_list.value.extend(tables)
    for key, entry in _entries(whole):
        names = set(map(node_name, _names_in(entry)))
        if names & needed and all(name in nodes and name not in blocked for name in names):
            result.collection_def[key].bytes_list.value.append(entry.SerializeToString())
            extra += names
    saver = whole.saver_def
    ends = [saver.filename_tensor_name, saver.restore_op_name]
    if all(name in nodes and name not in blocked for name in map(node_name, ends)):
        result.saver_def.CopyFrom(saver)
        result.saver_def.save_tensor_name = saver.filename_tensor_name  # Nothing is saved.
        extra += map(node_name, ends)

    kept, graph_def = needed | with_inputs(extra), result.graph_def
    graph_def.versions.CopyFrom(whole.graph_def.versions)
    graph_def.node.extend(node for node in whole.graph_def.node if node.name in kept)
    graph_def.library.function.extend(called_functions(graph_def.node, whole.graph_def.library))
    for node in graph_def.node:
        node.input[:] = [each for each in node.input if node_name(each) not in blocked]
        if "_class" in node.attr:
            del node.attr["_class"]
    return result


def _blocked(graph_def: tf.GraphDef) -> dict[str, str]:
    """The nodes that need an op which is not installed, each with one such op."""
    readers: dict[str, list[str]] = {node.name: [] for node in graph_def.node}
    for node in graph_def.node:
        for name in () if node.op == "NoOp" else map(node_name, node.input):  # A group goes on.
            readers.setdefault(name, []).append(node.name)
    blocked: dict[str, str] = {}
    for name, kind in missing_ops(graph_def).items():
        found = post_order([name], lambda each: [n for n in readers[each] if n not in blocked])
        blocked.update(dict.fromkeys(found, kind))
    return blocked


def _entries(whole: tf.MetaGraphDef) -> Iterator[tuple[str, Any]]:
    """The variables, loops and branches. No other collection matters, and many are stale."""
    for key in _VARIABLES:
        for text in whole.collection_def[key].bytes_list.value:
            variable = VariableDef.FromString(text)
            # Values come from the checkpoint, so the initialiser and its constants can go.
            variable.initializer_name = node_name(variable.variable_name)
            variable.initial_value_name = ""
            yield key, variable
    for key, kind in _CONTEXTS.items():
        for text in whole.collection_def[key].bytes_list.value:
            yield key, kind.FromString(text)


def _names_in(message: Any) -> Iterator[str]:
    """Of the tensors and ops that a collection's entry mentions."""
    for field, value in message.ListFields():
        if field.name == "external_values":
            yield from (*value.keys(), *value.values())
        elif field.name not in ("context_name", "save_slice_info_def"):
            is_many = hasattr(value, "extend")
            for each in value if is_many else [value]:
                if isinstance(each, str):
                    yield each
                elif hasattr(each, "ListFields"):
                    yield from _names_in(each)
