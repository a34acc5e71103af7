"""Finds the reads that come after a write to their variable, which a copy cannot repeat."""

from __future__ import annotations

import collections
from typing import Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import constructs, effects
from hvp_tf.graph.walk import Key, bodies_of, descendants, key


class Writes:
    """The writes among `ops`. The variables in `earlier` were written before any of them runs."""

    def __init__(self, ops: Sequence[tf.Operation], earlier: Container[Key] = ()) -> None:
        self._ops, self._earlier = ops, earlier
        self.writers: dict[Key, list[tf.Operation]] = collections.defaultdict(list)
        for op in ops:
            for variable in written_by(op):
                self.writers[_variable(variable)].append(op)
        self._after: dict[Key, set[tf.Operation]] = {}

    def precede(self, op: tf.Operation, tensor: tf.Tensor) -> bool:
        """Whether `tensor` stands for a variable that is written before `op` runs."""
        variable = _variable(tensor)
        if variable in self._earlier:
            return True
        if variable not in self.writers:
            return False
        if variable not in self._after:
            self._after[variable] = descendants(self.writers[variable], self._ops)
        # A ref variable's snapshot shares its memory. But a v1 branch that reads it may not run,
        # as in a batch norm that is used twice.
        is_direct = (
            tensor.op.type not in constructs.SWITCH
            or compat.is_ref(tensor)
            or tensor.dtype == tf.resource
        )
        awaited = [*op.control_inputs, *(t.op for t in op.inputs if is_direct)]
        return not self._after[variable].isdisjoint(awaited)


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """The inputs of `op` that stand for a variable which it writes."""
    if effects.writes_variable(op):
        return [op.inputs[0]]
    found = []
    for body in bodies_of(op) if compat.is_stateful(op) else ():
        inside = Writes(body.get_operations()).writers
        passed = list(op.inputs)[len(op.inputs) - len(body.inputs) :]
        found += [outer for outer, inner in zip(passed, body.inputs) if key(inner) in inside]
    return found


def _variable(tensor: tf.Tensor) -> Key:
    while tensor.op.type in ("Identity", *constructs.ENTER, *constructs.SWITCH):
        source = tensor.op.inputs[0]
        if tensor.op.type == "Identity" and not (
            source.dtype == tf.resource or compat.is_ref(source)
        ):
            break
        tensor = source
    return key(tensor)
