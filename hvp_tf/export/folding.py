"""A copier that leaves out what constants have made dead."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.constructs import MERGE
from hvp_tf.graph.copier import Copier, clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.walk import PathNode, key, post_order

_SHIFTS = ("Add", "AddV2", "Identity", "Mul")


class Folding(Copier):
    """Also inlines every call, and gives no thought to gradients."""

    def must_retrace(self, op: tf.Operation) -> bool:
        return True

    def known(self, tensor: tf.Tensor) -> Any:
        return _evaluate(tensor)

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[tf.Tensor]:
        kind = node.op.type
        if kind in ("StopGradient", "PreventGradient", "IdentityN"):
            return list(inputs)
        if kind in ("Select", "SelectV2") and inputs[0].shape.rank == 0:
            choice = _evaluate(inputs[0]) if _same_shape(inputs[1], inputs[2]) else None
            if choice is not None:
                return [inputs[1 if choice else 2]]
        draw = _draw_behind(inputs[0]) if kind == "GreaterEqual" else None
        if draw is not None and _always_reaches(inputs[0], draw, inputs[1]):  # Dropout at rate 0.
            return [tf.fill(draw.op.inputs[0], 1.0) > 0]  # 1.15's TFLite cannot fill with True.
        return clone(node.op, inputs)


def _same_shape(a: tf.Tensor, b: tf.Tensor) -> bool:
    return None not in (a.shape.rank, b.shape.rank) and a.shape.as_list() == b.shape.as_list()


def _draw_behind(tensor: tf.Tensor) -> tf.Tensor | None:
    """The uniform draw that `tensor` only scales and shifts, if there is one."""
    while tensor.op.type in _SHIFTS:
        if any(_evaluate(operand) is None for operand in list(tensor.op.inputs)[1:]):
            return None
        tensor = tensor.op.inputs[0]
    return tensor if tensor.op.type.endswith("RandomUniform") else None


def _always_reaches(noise: tf.Tensor, draw: tf.Tensor, rate: tf.Tensor) -> bool:
    values = [*(_evaluate(noise, {key(draw): end}) for end in (0, 1)), _evaluate(rate)]
    are_numbers = all(value is not None and np.ndim(value) == 0 for value in values)
    return are_numbers and bool(min(values[:2]) >= values[2])


def _evaluate(tensor: tf.Tensor, given: dict[Any, float] | None = None) -> Any:
    """The value of a tensor that constants decide, even from outside its loop; or else None."""
    given = given or {}

    def sources(op: tf.Operation) -> list[tf.Tensor]:
        if (op, 0) in given:
            return []
        outer = compat.captured(op.outputs[0]) if op.type == "Placeholder" else None
        return list(op.inputs) if outer is None else [outer]

    def is_open(op: tf.Operation) -> bool:
        if op.type == "Placeholder":
            return not sources(op)
        return compat.is_stateful(op) or op.type in MERGE or bool(compat.function_names(op))

    ops = post_order([tensor.op], lambda op: [source.op for source in sources(op)])
    if any(is_open(op) for op in ops if (op, 0) not in given):
        return None
    with tf.Graph().as_default() as graph:
        values: dict[tf.Operation, list[tf.Tensor]] = {}
        for op in ops:
            inputs = [values[source.op][source.value_index] for source in sources(op)]
            if (op, 0) in given:
                values[op] = [tf.constant(given[op, 0], op.outputs[0].dtype)]
            else:
                values[op] = inputs if op.type == "Placeholder" else clone(op, inputs)
    with tf.Session(graph=graph) as session:
        return session.run(values[tensor.op][tensor.value_index])
