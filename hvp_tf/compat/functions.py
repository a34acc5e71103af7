"""The functions that ops run, and copies of ops that may run one."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import func_graph, function_def_to_graph, ops
from tensorflow.python.ops import custom_gradient

from hvp_tf.compat.gradients import (
    GRADIENT_OVERRIDE,
    custom_gradient_parts,
    gradient_override,
    is_tensorflows_own_gradient,
)
from hvp_tf.compat.graphs import enclosing_graphs, is_colocated, set_device

try:
    from tensorflow.python.ops.handle_data_util import copy_handle_data
except ImportError:  # 1.15
    copy_handle_data = custom_gradient.copy_handle_data

# These speak of the original's neighbours and shapes, not of what it computes.
_NOT_COPIED = ("_class", "_output_shapes")


def captured(placeholder: tf.Tensor) -> tf.Tensor | None:
    """The outer tensor for which a function that is being traced has made `placeholder`."""
    pairs = getattr(placeholder.graph, "captures", ())
    return next((outer for outer, inner in pairs if inner is placeholder), None)


def create_like(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    *,
    name: str,
    keep_gradient: bool = False,
    changes: Mapping[str, tf.AttrValue] | None = None,
) -> tf.Operation:
    """An op of the same type, attributes and device in the default graph."""
    graph = tf.get_default_graph()
    dropped = _NOT_COPIED if keep_gradient else (*_NOT_COPIED, GRADIENT_OVERRIDE)
    attrs = {key: value for key, value in op.node_def.attr.items() if key not in dropped}
    attrs.update(changes or {})
    dtypes = None if changes else [output.dtype for output in op.outputs]
    if op.type.endswith("While") and graph._get_control_flow_context() is not None:
        # After a v1 loop's last turn, its fixed inputs alone would start this one, and hang it.
        inputs = list(map(tf.identity, inputs))
    # The public method spends as long on its arguments as on the op.
    create = graph.create_op if graph.building_function else graph._create_op_internal
    twin = create(op.type, list(inputs), dtypes, name=name, attrs=attrs, op_def=op.op_def)
    # An op that was only put beside a variable would draw the local copy back to the server.
    if op.device and not is_colocated(op):
        set_device(twin, op.device)
    for original, output in zip(op.outputs, twin.outputs):
        if output.dtype == tf.variant and function_names(op):
            copy_handle_data(original, output)
    return twin


def function_library(graph: tf.Graph, *, shapes: bool) -> Any:
    """The definitions of its functions. The whole graph may be too large to write out."""
    scratch = tf.Graph()
    for function in list(graph._functions.values()):
        scratch._add_function(function)
    return scratch.as_graph_def(add_shapes=shapes).library


def scratch_function() -> tf.Graph:
    """A graph whose ops may read the tensors of any other. Its `captures` lists those."""
    return func_graph.FuncGraph("scratch", collections={})


def make_plain(function: tf.Graph) -> None:
    """Only a function's graph can read eager tensors, and only a plain one can be fed."""
    function.__class__, function._building_function = tf.Graph, False
    function._graph_key = f"graph-key-{ops.uid()}/"


def was_traced(graph: tf.Graph) -> bool:
    """Whether it began as a function's graph, whose tensors no user can feed."""
    return hasattr(graph, "structured_outputs")


def function_names(op: tf.Operation) -> list[str]:
    """The functions that a call, `If`, `Case` or `While` runs; empty for any other op."""
    kind = op.type.replace("Stateless", "").replace("Stateful", "")
    if kind == "Case":
        return [branch.name for branch in op.get_attr("branches")]
    attrs = {
        "While": ("cond", "body"),
        "If": ("then_branch", "else_branch"),
        "PartitionedCall": ("f",),
    }.get(kind)
    if attrs:
        return [op.get_attr(attr).name for attr in attrs]
    return [op.type] if op.graph._is_function(op.type) else []


def _function(graph: tf.Graph, name: str) -> Any:
    return next(filter(None, (outer._get_function(name) for outer in enclosing_graphs(graph))))


def op_types(op: tf.Operation) -> set[str]:
    """The op's type, and those of all the ops in the functions that it runs."""
    found, pending = {op.type}, function_names(op)
    while pending:
        for node in _definition(_function(op.graph, pending.pop())).node_def:
            found.add(node.op)
            for attr in node.attr.values():
                pending += [each.name for each in (attr.func, *attr.list.func) if each.name]
    return found


def has_own_gradient(call: tf.Operation) -> bool:
    """Whether a `Defun` was given a gradient function."""
    if not call.graph._is_function(call.type):
        return False
    function = _function(call.graph, call.type)
    if re.fullmatch(r"swish_grad_(f\d+)\1", getattr(function, "grad_func_name", None) or ""):
        return False  # TensorFlow 2.0's `tf.nn.swish`, whose gradient is the true one.
    return any(getattr(function, name, None) for name in ("grad_func_name", "python_grad_func"))


def _definition(function: Any) -> Any:
    return getattr(function, "cached_definition", None) or function.definition


def _is_lost_in_import(op: tf.Operation) -> bool:
    """A custom gradient may read its graph's tensors. MatrixDiagV3 needs its static sizes."""
    if op.type == "MatrixDiagV3":
        return True
    if op.type != "IdentityN" or not gradient_override(op):
        return False
    return custom_gradient_parts(op) is not None and not is_tensorflows_own_gradient(op)


def function_graph(op: tf.Operation, name: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    """A graph that holds the body of one of `op`'s functions.

    It is a scratch one, unless only the original will do. All who read that body share it.
    """
    known = op.graph._hvp_tf_bodies = getattr(op.graph, "_hvp_tf_bodies", {})
    signature = name, *(str(argument.shape) for argument in arguments)
    if signature not in known:
        known[signature] = _read_function(op, name, arguments)
    return known[signature]


def _traced_graph(function: Any) -> tf.Graph | None:
    """From 2.14, reading `graph` would import one for a function that has none."""
    if hasattr(function, "_cached_graph"):
        return function._cached_graph
    return getattr(function, "graph", None)


def _read_function(op: tf.Operation, name: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    function = _function(op.graph, name)
    traced = _traced_graph(function)
    if traced is not None and any(map(_is_lost_in_import, traced.get_operations())):
        return traced
    definition = _definition(function)
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(
            definition, input_shapes=[argument.shape for argument in arguments]
        )
