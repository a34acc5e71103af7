"""Cuts, cleans and renames GraphDefs."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Mapping

from hvp_tf.compat import tf
from hvp_tf.graph.walk import post_order

# Of the private attributes, only this one is about how to run an op, not where or how it was built.
_KEPT = ("_lower_using_switch_merge",)
_SHAPES = ("_output_shapes", "_input_shapes")


def cut(graph: tf.Graph, ops: Iterable[tf.Operation], *, shapes: bool = False) -> tf.GraphDef:
    """These ops and their functions, with no devices, colocation or gradient overrides."""
    whole, names = graph.as_graph_def(add_shapes=shapes), {op.name for op in ops}
    result = tf.GraphDef(node=[n for n in whole.node if n.name in names], versions=whole.versions)
    functions = {function.signature.name: function for function in whole.library.function}

    def called(nodes: Iterable[Any]) -> list[str]:
        return [name for node in nodes for name in _callees(node) if name in functions]

    used = post_order(called(result.node), lambda name: called(functions[name].node_def))
    result.library.function.extend(functions[name] for name in used)
    for function in result.library.function:
        _prune(function)
    kept = (*_KEPT, *_SHAPES) if shapes else _KEPT
    for node in all_nodes(result):
        node.device = ""
        node.ClearField("experimental_debug_info")
        for name in [name for name in node.attr if name.startswith("_") and name not in kept]:
            del node.attr[name]
    return result


def all_nodes(graph_def: tf.GraphDef) -> Iterator[Any]:
    return itertools.chain(graph_def.node, *(f.node_def for f in graph_def.library.function))


def rename(graph_def: tf.GraphDef, names: Mapping[str, str]) -> None:
    """Gives nodes new `names`. Any other node that has one of those makes way."""
    names, taken = dict(names), {node.name for node in graph_def.node} | set(names.values())
    for name in set(names.values()) - set(names):
        names[name] = next(f"{name}_{n}" for n in itertools.count(1) if f"{name}_{n}" not in taken)
        taken.add(names[name])
    for node in graph_def.node:
        node.name = names.get(node.name, node.name)
        for index, text in enumerate(node.input):
            old = node_name(text)
            node.input[index] = text.replace(old, names.get(old, old), 1)


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def imported(graph_def: tf.GraphDef) -> tf.Graph:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def _prune(function: Any) -> None:
    nodes = {node.name: node for node in function.node_def}

    def named(references: Iterable[str]) -> list[str]:
        return [name for name in map(node_name, references) if name in nodes]

    ends = named([*function.ret.values(), *function.control_ret.values()])
    live = set(post_order(ends, lambda name: named(nodes[name].input)))
    for index in reversed(range(len(nodes))):
        if function.node_def[index].name not in live:
            del function.node_def[index]


def _callees(node: Any) -> list[str]:
    functions = [f for value in node.attr.values() for f in (value.func, *value.list.func)]
    return [node.op, *(function.name for function in functions)]
