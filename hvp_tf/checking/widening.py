"""Copies a model into float64, so that small differences of its values mean something."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.graph.copier import clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.walk import PathNode
from hvp_tf.rules.precision import WIDER, rounding, widened, wider_attributes
from hvp_tf.rules.rule import epsilon, is_inexact
from hvp_tf.rules.table import rule_for

_PASSING = ("CheckNumerics", "CheckNumericsV2", "IdentityN", "PreventGradient")
# In another dtype, these would compute something else.
_TIED_TO_DTYPE = ("Bitcast", "Const", "NextAfter", "PyFunc", "Stateless")
# These have no float64 kernel, and a repair whose form has.
_BY_FORM = ("FusedBatchNorm", "LRN")


class Widening(Repeating):
    """Each op is the user's own, unrepaired. One that cannot be widened adds to `rounding`."""

    def __init__(self, *, widens: bool = True) -> None:
        self._widens = widens
        self.rounding = epsilon(tf.float64)

    def must_copy(self, op: tf.Operation) -> bool:
        return "element_dtype" in op.node_def.attr  # A list must suit the items that it will get.

    def must_retrace(self, op: tf.Operation) -> bool:
        return True

    def keeps(self, assertion: tf.Operation) -> bool:
        return False

    def passed_in(self, value: Any) -> Any:
        return widened(value)

    def finish(self, original: tf.Tensor, copy: Any) -> Any:
        return widened(copy)

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[tf.Tensor]:
        op, wide = node.op, list(map(widened, inputs))
        if op.type in _PASSING:
            return wide
        is_plumbing = any(t.dtype == tf.variant for t in (*op.inputs, *op.outputs))
        if (self._widens or is_plumbing) and _has_wider_kernel(op):
            return clone(op, wide, **wider_attributes(op))
        repair = rule_for(op).repair(op, 2)
        if repair and self._widens and op.type.startswith(_BY_FORM):
            return list(repair.form(op, *wide))
        results = [tensor for tensor in op.outputs if is_inexact(tensor)]
        if node.inputs and results:
            ends = [*results, *(op.inputs[index] for index in node.inputs)]
            self.rounding = max(self.rounding, rounding([op], ends))
        pairs = zip(inputs, op.inputs)
        return clone(op, [tf.cast(x, t.dtype.base_dtype) if is_inexact(t) else x for x, t in pairs])


def _has_wider_kernel(op: tf.Operation) -> bool:
    definition, changes = op.op_def, wider_attributes(op)
    is_fixed = any(arg.type in WIDER for arg in (*definition.input_arg, *definition.output_arg))
    if is_fixed or op.type.startswith(_TIED_TO_DTYPE) or compat.is_stateful(op):
        return False
    types = {name: value.type for name, value in changes.items() if value.type}
    declared = {attr.name: attr.allowed_values.list.type for attr in definition.attr}

    def suits(allowed: Any) -> bool:
        return all(types[name] in allowed[name] for name in types if name in allowed)

    is_declared = suits({name: allowed for name, allowed in declared.items() if allowed})
    return is_declared and any(map(suits, compat.cpu_kernels(op.type)))
