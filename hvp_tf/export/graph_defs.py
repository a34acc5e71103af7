"""Cuts, cleans and renames GraphDefs."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Mapping

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import post_order

# Of the private attributes, only this one is about how to run an op, not where or how it was built.
_KEPT = ("_lower_using_switch_merge",)
_SHAPES = ("_output_shapes", "_input_shapes")


def cut(graph: tf.Graph, ops: Iterable[tf.Operation], *, shapes: bool = False) -> tf.GraphDef:
    """These ops and their functions, with no devices, colocation or gradient overrides."""
    result = tf.GraphDef(versions=graph.graph_def_versions)
    for op in filter(set(ops).__contains__, graph.get_operations()):
        result.node.append(op.node_def)
        if shapes and op.outputs:
            known = [tensor.shape.as_proto() for tensor in op.outputs]
            result.node[-1].attr["_output_shapes"].CopyFrom(tf.AttrValue(list={"shape": known}))
    library = compat.function_library(graph, shapes=shapes)
    result.library.function.extend(called_functions(result.node, library))
    for function in result.library.function:
        _prune(function)
    kept = (*_KEPT, *_SHAPES) if shapes else _KEPT
    for node in all_nodes(result):
        node.device = ""
        node.ClearField("experimental_debug_info")
        for name in [name for name in node.attr if name.startswith("_") and name not in kept]:
            del node.attr[name]
    return result


def called_functions(nodes: Iterable[Any], library: Any) -> list[Any]:
    """Those that the nodes run, at any depth."""
    functions = {function.signature.name: function for function in library.function}

    def called(nodes: Iterable[Any]) -> list[str]:
        return [name for node in nodes for name in _callees(node) if name in functions]

    used = post_order(called(nodes), lambda name: called(functions[name].node_def))
    return [functions[name] for name in used]


def missing_ops(graph_def: tf.GraphDef) -> dict[str, str]:
    """The nodes that are, or that call, an op which is not installed; each with one such op."""
    functions = {function.signature.name for function in graph_def.library.function}
    found = {}
    for node in graph_def.node:
        calls = functions.intersection(_callees(node))
        bodies = called_functions([node], graph_def.library) if calls else []
        for each in (node, *(inner for body in bodies for inner in body.node_def)):
            if each.op not in functions and not compat.is_installed(each.op):
                found[node.name] = each.op
    return found


def frozen_variable(name: str) -> str | None:
    """The variable whose value an export keeps in the constant of this name, if there is one."""
    start, end = "variables/", "/value"
    return name[len(start) : -len(end)] if name.startswith(start) and name.endswith(end) else None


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
