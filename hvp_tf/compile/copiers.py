"""Copies of the model's copy: at other parameters, or for another vector."""

from __future__ import annotations

from typing import Any, Container, Iterable, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.marks import Mark, has_mark
from hvp_tf.graph.refusal import is_gate
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import PathNode, can_vary
from hvp_tf.rules import precision, sums
from hvp_tf.rules.ops.sampling import is_random
from hvp_tf.rules.table import passes_derivatives, rule_for


class Repeating(Copier):
    """Keeps every random draw."""

    def reuses(self, op: tf.Operation, follows_values: bool) -> bool:
        # A py_func that sees only shapes may well be drawing something.
        return is_random(op) or (op.type in ("EagerPyFunc", "PyFunc") and not follows_values)

    def passes_derivatives(self, op: tf.Operation) -> bool:
        return passes_derivatives(op)


def replayed(
    results: Sequence[tf.Tensor], substitutes: Iterable[tuple[tf.Tensor, Any]]
) -> list[tf.Tensor]:
    return Replay(results, substitutes, Repeating()).results


class Moving(Repeating):
    """Gives values near the point, which need no guards. Samples stay as they are there.

    So do the results of the user's stops with `stops`. Values that are `differenced` keep the
    choices of their kinks, and all of float32's digits.
    """

    def __init__(self, *, stops: bool, differenced: bool = False) -> None:
        self._stops, self._differenced = stops, differenced

    def keeps(self, assertion: tf.Operation) -> bool:
        return not has_mark(assertion, Mark.GUARD)

    def must_retrace(self, op: tf.Operation) -> bool:
        is_dropped = op.type == "Assert" and not self.keeps(op)
        return bool(self.held_inputs(op)) or is_dropped or self._widens(op)

    def held_inputs(self, op: tf.Operation) -> Container[int]:
        if op.type == "StatelessMultinomial" or (self._stops and is_held(op)):
            return (0,)
        if not self._differenced:
            return ()
        is_rounding = op.type == "Cast" and not can_vary(op.outputs[0])
        decides = (0,) if is_rounding else rule_for(op).decides
        return [i for i, t in enumerate(op.inputs) if i in decides and t.dtype.is_floating]

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Any) -> list[tf.Tensor]:
        if is_gate(node.op):
            return [inputs[1]]
        if self._widens(node.op):
            return precision.without_tf32(node.op, inputs)
        return super().copy(node, inputs, frame)

    def _widens(self, op: tf.Operation) -> bool:
        return self._differenced and precision.uses_tf32(op)


class SummingExactly(Repeating):
    """Takes long sums in float64, but for those that are `shared` with the original."""

    def __init__(self, shared: Container[tf.Operation]) -> None:
        self._shared = shared

    def must_copy(self, op: tf.Operation) -> bool:
        return op not in self._shared and sums.is_long(op)

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Any) -> list[tf.Tensor]:
        if self.must_copy(node.op):
            return sums.unrounded(node.op, inputs)
        return super().copy(node, inputs, frame)


def is_held(op: tf.Operation) -> bool:
    return op.type == "StopGradient" and has_mark(op, Mark.HELD)
