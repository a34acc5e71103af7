"""Copies a model into float64, so that small differences of its values mean something."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.copiers import Repeating
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.walk import PathNode
from hvp_tf.rules import tf32
from hvp_tf.rules.rule import epsilon, is_inexact
from hvp_tf.rules.table import rule_for

_WIDER = {
    narrow.as_datatype_enum: (tf.complex128 if narrow.is_complex else tf.float64).as_datatype_enum
    for narrow in (tf.bfloat16, tf.float16, tf.float32, tf.complex64)
}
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

    def insists(self, op: tf.Operation) -> bool:
        return "element_dtype" in op.node_def.attr  # A list must suit the items that it will get.

    def opens(self, op: tf.Operation) -> bool:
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
        changes = _wider_attributes(op) if self._widens or is_plumbing else None
        if changes is not None:
            return clone(op, wide, **changes)
        repair = rule_for(op).repair(op, 2)
        if repair and self._widens and op.type.startswith(_BY_FORM):
            return list(repair.form(op, *wide))
        results = [tensor for tensor in op.outputs if is_inexact(tensor)]
        if node.inputs and results:
            ends = [*results, *(op.inputs[index] for index in node.inputs)]
            epsilons = [epsilon(t.dtype) for t in filter(is_inexact, ends)]
            self.rounding = max(self.rounding, tf32.rounding([op]), *epsilons)
        pairs = zip(inputs, op.inputs)
        return clone(op, [tf.cast(x, t.dtype.base_dtype) if is_inexact(t) else x for x, t in pairs])


def widened(value: Any) -> Any:
    is_tensor = isinstance(value, tf.Tensor)
    wider = _WIDER.get(value.dtype.base_dtype.as_datatype_enum) if is_tensor else None
    return tf.cast(value, tf.as_dtype(wider)) if wider else value


def _wider_attributes(op: tf.Operation) -> dict[str, tf.AttrValue] | None:
    """None if the op has no kernel in float64."""
    definition, attrs = op.op_def, op.node_def.attr
    is_fixed = any(arg.type in _WIDER for arg in (*definition.input_arg, *definition.output_arg))
    if is_fixed or op.type.startswith(_TIED_TO_DTYPE) or compat.is_stateful(op):
        return None
    changes, types = {}, {}
    for attr in definition.attr:
        if attr.type == "list(type)":
            wider = [_WIDER.get(each, each) for each in attrs[attr.name].list.type]
            changes[attr.name] = tf.AttrValue(list={"type": wider})
        elif attr.type == "type" and attr.name in attrs:
            types[attr.name] = _WIDER.get(attrs[attr.name].type, attrs[attr.name].type)
            changes[attr.name] = tf.AttrValue(type=types[attr.name])
            if types[attr.name] not in (attr.allowed_values.list.type or types.values()):
                return None
    has_kernel = any(
        all(types[name] in allowed for name, allowed in kernel.items() if name in types)
        for kernel in compat.cpu_kernels(op.type)
    )
    return changes if has_kernel else None
