"""Finds the tensors to fetch in one run and feed to the next."""

from __future__ import annotations

from typing import Sequence

from hvp_tf import compat
from hvp_tf.autodiff.copiers import replayed
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.graph import effects
from hvp_tf.graph.constructs import Construct, Reader
from hvp_tf.graph.plan import Plan
from hvp_tf.graph.stand_ins import detached
from hvp_tf.graph.walk import ancestors, descendants, key, post_order
from hvp_tf.rules.table import is_random


def can_pin(tensor: tf.Tensor) -> bool:
    """Whether a tensor's value can be fetched in one run and fed in the next."""
    graph = tensor.graph
    is_plain = tensor.dtype.base_dtype not in (tf.resource, tf.variant)
    # For an unknown rank, this op gives a scalar in place of the vector that it promises.
    is_plain &= tensor.op.type != "TensorListElementShape"
    return is_plain and graph.is_feedable(tensor) and graph.is_fetchable(tensor.op)


def draws(point: Point, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """What `tensors` are computed from that changes from run to run."""
    point.require_repeatable()
    reader = Reader()
    plan = Plan(tensors, (), reader)
    moving = descendants([leaf.op for leaf in point.leaves], plan.ops)

    def changes(op: tf.Operation) -> bool:
        if op.type in ("PyFunc", "EagerPyFunc"):  # It may load data, unless it is in the model.
            return op not in moving
        return is_random(op) or effects.consumes_input(op)

    found: list[tf.Tensor] = []
    for step in plan.steps:
        if isinstance(step, Construct):
            inside = [op for b in step.bodies for op in ancestors(b.results, b.arguments)]
        else:
            inside = reader.nested_ops(step) if compat.is_stateful(step) else []
        results = [t for t in step.outputs if t is not None and key(t) in plan.used]
        is_model = len(inside) > 1 and any(tensor.op in moving for tensor in results)
        if any(map(changes, inside)) and not is_model:
            found.extend(filter(can_pin, results))
    return found


def variable_reads(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The values of variables that `tensors` are computed from."""
    kinds = ("ReadVariableOp", "Variable", "VariableV2")
    return [
        op.outputs[0] for op in ancestors(tensors) if op.type in kinds and can_pin(op.outputs[0])
    ]


def fixed_part(results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """What to keep from one run, for `results` to cost only what depends on the `sources`."""
    ops = ancestors(results)
    moving = descendants([source.op for source in sources], ops)

    def is_kept(tensor: tf.Tensor) -> bool:
        return tensor.op not in moving and can_pin(tensor)

    redone = post_order(
        (tensor.op for tensor in results),
        lambda op: [tensor.op for tensor in op.inputs if not is_kept(tensor)],
    )
    varying = descendants([op for op in ops if op.type != "Const" and not op.inputs], ops)
    kept = (t for op in redone for t in op.inputs if is_kept(t) and t.op in varying and t.op.inputs)
    return list({key(tensor): tensor for tensor in kept}.values())


def with_whole_reads(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`tensors`, or copies that use no variable but through `variable_reads`, as a lookup would."""
    handles = {
        key(tensor): tensor
        for op in ancestors(tensors)
        for tensor in op.inputs
        if tensor.op.type == "VarHandleOp" and op.type != "ReadVariableOp"
    }
    if not handles:
        return list(tensors)
    return replayed(tensors, [(handle, detached(handle)) for handle in handles.values()])
