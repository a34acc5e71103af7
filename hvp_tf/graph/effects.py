"""What ops do besides computing: write variables, assert, consume input."""

from __future__ import annotations

import collections
import re
from typing import Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, bodies_of, descendants, key, post_order, producers

_WRITES = re.compile("(Resource)?(Assign|Scatter|Apply|SparseApply|CountUpTo|StridedSliceAssign)")
_CONSUMES = re.compile("IteratorGetNext|QueueDequeue|ReaderRead|(Ordered)?(Map)?Unstage")
_ASSERTS = ("Assert", "CheckNumerics")
_INLINED = ("Case", "If", "StatefulPartitionedCall", "While")
_GROUPS = ("NoOp", "Identity")
_HAND_IN = ("Enter", "RefEnter", "RefSwitch", "Switch")

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


def writes_variable(op: tf.Operation) -> bool:
    return bool(_WRITES.match(op.type)) and _is_variable(op.inputs[0])


def consumes_input(op: tf.Operation) -> bool:
    return bool(_CONSUMES.match(op.type))


def may_ignore_feeds(op: tf.Operation) -> bool:
    """Whether a session may inline the op's function, and so lose a value fed to its result."""
    return op.type in _INLINED


def is_assertion(op: tf.Operation) -> bool:
    return op.type in _ASSERTS


def awaited(op: tf.Operation) -> list[tf.Operation]:
    """The ops that `op` waits for, seen through `tf.group` and through `tf.Assert`'s wrapping."""
    if not op.control_inputs:
        return []

    def members(group: tf.Operation) -> list[tf.Operation]:
        return [*group.control_inputs, *producers(group.inputs)] if group.type in _GROUPS else []

    return [each for each in post_order(op.control_inputs, members) if each.type not in _GROUPS]


def new_seed(previous: tf.Tensor | None = None, salt: int = 0) -> tf.Tensor:
    """A seed for stateless draws: a fresh one each run, or one that follows from `previous`."""
    if previous is None:
        return tf.random.uniform([2], 0, 2**62, tf.int64)
    return tf.random.stateless_uniform([2], previous + salt, 0, 2**62, tf.int64)


class Writes:
    """Finds the reads among `ops` that come after a write to their variable, as no copy can.

    The variables in `earlier` were written before any of `ops` runs.
    """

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
        is_direct = not tensor.op.type.endswith("Switch") or _is_variable(tensor)
        before = [*op.control_inputs, *(t.op for t in op.inputs if is_direct)]
        return not self._after[variable].isdisjoint(before)


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """The inputs of `op` that stand for a variable which it writes."""
    if writes_variable(op):
        return [op.inputs[0]]
    found = []
    for body in bodies_of(op) if compat.is_stateful(op) else ():
        inside = Writes(body.get_operations()).writers
        passed = list(op.inputs)[len(op.inputs) - len(body.inputs) :]
        found += [outer for outer, inner in zip(passed, body.inputs) if key(inner) in inside]
    return found


def _is_variable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype == tf.resource or compat.is_ref(tensor))


def _variable(tensor: tf.Tensor) -> Key:
    """The variable that `tensor` hands into a loop or branch, or is a snapshot of."""
    while tensor.op.type in _HAND_IN or (
        tensor.op.type == "Identity" and _is_variable(tensor.op.inputs[0])
    ):
        tensor = tensor.op.inputs[0]
    return key(tensor)
