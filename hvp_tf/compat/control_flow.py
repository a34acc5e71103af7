"""Loops and branches of a chosen kind, and calls of XLA."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import cond_v2, control_flow_ops, while_v2

_Result = TypeVar("_Result")

functional_cond = cond_v2.cond_v2
functional_case = cond_v2.indexed_case
functional_while = while_v2.while_loop


def in_control_flow() -> bool:
    """Whether new ops go into a loop, a branch or a function."""
    graph = tf.get_default_graph()
    return graph.building_function or graph._get_control_flow_context() is not None


def light_while(proceed: Any, advance: Any, start: list[Any], at_once: int = 1) -> list[Any]:
    """A v1 loop, except inside a function, whichever kind the user has chosen for theirs.

    A v2 loop passes every tensor that it reads through three ops in each iteration.
    """
    if tf.get_default_graph().building_function:
        options = {"parallel_iterations": at_once, "return_same_structure": True}
        return tf.while_loop(proceed, advance, start, **options)
    with tf.name_scope("while"):
        loop = control_flow_ops.WhileContext(parallel_iterations=at_once)
        if loop.outer_context is None:
            tf.add_to_collection(tf.GraphKeys.WHILE_CONTEXT, loop)
        return loop.BuildLoop(proceed, advance, start, None, True)


def light_cond(
    is_true: tf.Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
) -> _Result:
    """A v1 branch, in which a v1 loop can lie."""
    graph = tf.get_default_graph()
    if graph.building_function:
        return tf.cond(is_true, if_true, if_false, strict=True)
    with tf.name_scope("cond"):
        pivots = [tf.identity(side) for side in tf.raw_ops.Switch(data=is_true, pred=is_true)]
        predicate, sides = tf.identity(is_true), []
        for op in (predicate.op, pivots[0].op.inputs[0].op, *(pivot.op for pivot in pivots)):
            graph.prevent_fetching(op)
        for side, build in enumerate((if_false, if_true)):
            branch = control_flow_ops.CondContext(predicate, pivots[side], side)
            branch.Enter()
            try:
                structure, results = branch.BuildCondBranch(build)
                branch.ExitResult(results)
            finally:
                branch.Exit()
            if branch.outer_context is None:
                tf.add_to_collection(tf.GraphKeys.COND_CONTEXT, branch)
            sides.append(tf.nest.flatten(results))
        merged = [tf.raw_ops.Merge(inputs=list(pair))[0] for pair in zip(*sides)]
    return tf.nest.pack_sequence_as(structure, merged)


def xla_while(proceed: Any, advance: Any, start: list[Any]) -> list[Any]:
    """A loop in an `xla_call`, whose body may use the call's settings as shapes."""
    results = functional_while(proceed, advance, start, return_same_structure=True)
    for op in tf.get_default_graph().get_operations():
        if op.type.endswith("While"):
            op._set_attr("_xla_propagate_compile_time_consts", tf.AttrValue(b=True))
    return results


def xla_call(
    function: Callable[..., list[tf.Tensor]], inputs: Sequence[tf.Tensor], settings: Sequence[int]
) -> list[tf.Tensor]:
    """`function(*inputs)`, compiled for their shapes, and for the values of those at `settings`."""
    order = [*settings, *(index for index in range(len(inputs)) if index not in settings)]
    moved = [inputs[index] for index in order]

    def in_order(*arguments: tf.Tensor) -> list[tf.Tensor]:
        return function(*(arguments[order.index(index)] for index in range(len(order))))

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in moved]
    traced = tf.wrap_function(in_order, specs)  # 1.15's tf.function would import all of contrib.
    graph, count = tf.get_default_graph(), len(settings)
    traced.add_to_graph(graph)
    tensors = {"Tconstants": moved[:count], "Targs": moved[count:], "Tresults": traced.outputs}
    attrs = {
        name: tf.AttrValue(list={"type": [t.dtype.base_dtype.as_datatype_enum for t in each]})
        for name, each in tensors.items()
    }
    attrs.update(Nresources=tf.AttrValue(i=0), function=tf.AttrValue(func={"name": traced.name}))
    op = graph._create_op_internal("XlaLaunch", moved, attrs=attrs)
    for result, like in zip(op.outputs, traced.outputs):
        result.set_shape(like.shape)
    return list(op.outputs)


def is_in_context(op: tf.Operation) -> bool:
    """Whether it lies in a v1 loop or branch."""
    return op._get_control_flow_context() is not None


def loop_passes_gradients(merge: tf.Operation) -> bool:
    """False for a v1 loop that was made with `back_prop=False`."""
    return bool(getattr(merge._get_control_flow_context(), "back_prop", True))
