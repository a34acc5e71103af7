"""Reads an op whose gradient was replaced, by `custom_gradient` or by an override map."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.layout import dense
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.walk import ancestors, can_vary, descendants, distinct, key
from hvp_tf.rules.table import rule_for


@dataclasses.dataclass(frozen=True)
class Backward:
    """A gradient function, traced in a scratch graph."""

    seeds: Sequence[tf.Tensor]
    # One for each argument.
    gradients: Sequence[tf.Tensor | None]
    # Each tensor of the model that the function reads, and what stands for it here.
    captures: Sequence[tuple[tf.Tensor, tf.Tensor]]


class Wrapping:
    """`body` computes `results` from `arguments`, and `backward()` claims to be its derivative.

    That is None if the function was lost, as it is when a graph is saved.
    """

    def __init__(self, op: tf.Operation, frame: Frame) -> None:
        self.op, self._frame = op, frame
        self.results, self.arguments = list(op.outputs), list(op.inputs)
        if op.type == "IdentityN":  # It passes on the results, and then the arguments.
            count = _count_results(op, frame)
            self.results, self.arguments = self.arguments[:count], self.arguments[count:]
        self.sources = distinct(map(self.source_of, self.arguments))
        starts = {*map(key, self.arguments), *map(key, self.sources)}
        ops = ancestors(self.results, starts.union(frame.plan.given), lambda _: ())
        self.body = descendants([o for o in ops if starts.intersection(map(key, o.inputs))], ops)
        self.backward = Once(self._trace)

    def source_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """The variable or tensor of which `tensor` is only a reading."""
        while key(tensor) not in self._frame.plan.given and not compat.gradient_override(tensor.op):
            if tensor.op.type not in ("Identity", "ReadVariableOp"):
                break
            tensor = tensor.op.inputs[0]
        return tensor

    def could_be_true(self) -> bool:
        """Without the function: false for the bodies to which people give a surrogate gradient."""
        inside = [each for op in self.body for each in self._frame.plan.reader.nested_ops(op)]
        flat = [op for op in inside if rule_for(op).is_flat and not op.type.endswith("Like")]
        does_something = any(op.type != "Identity" for op in inside)
        return self.op.type == "IdentityN" and does_something and not flat

    def _trace(self) -> Backward | None:
        op, count = self.op, len(self.results)
        scratch = compat.scratch_function()
        try:
            with scratch.as_default():
                seeds = [tf.placeholder(t.dtype.base_dtype, t.shape) for t in op.outputs]
                found = compat.gradient_function(op)(op, *seeds)  # type: ignore[misc]
                found = list(found) if isinstance(found, (list, tuple)) else [found]
                gradients = [
                    None if each is None or not can_vary(x) else tf.identity(dense(each))
                    for x, each in zip(op.inputs, found)
                ]
        except Exception:  # Nothing is registered, or under this name another graph's function.
            return None
        graphs = compat.enclosing_graphs(tf.get_default_graph())
        graphs += [each.plan.results[0].graph for each in self._frame.chain()]
        captures = list(scratch.captures)
        captures = [pair for pair in captures if pair[1].op.type != "Const"]
        is_foreign = any(compat.is_eager(t) or t.graph not in graphs for t, _ in captures)
        if is_foreign or len(found) != len(op.inputs):
            return None
        return Backward(seeds[:count], gradients[len(op.inputs) - len(self.arguments) :], captures)


def wrapping_of(op: tf.Operation, frame: Frame) -> Wrapping | None:
    if compat.function_names(op):  # A call's override is TensorFlow's, and rewrites the call.
        return None
    is_custom = compat.gradient_override(op) and not compat.is_tensorflows_own_gradient(op)
    return Wrapping(op, frame) if is_custom else None


def _count_results(op: tf.Operation, frame: Frame) -> int:
    parts = compat.custom_gradient_parts(op)
    used = [tensor.value_index for tensor in op.outputs if key(tensor) in frame.plan.used]
    return max(parts[1] if parts else 1, 1 + max(used, default=0))
