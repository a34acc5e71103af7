"""What ops do besides computing: write variables, assert, consume input."""

from __future__ import annotations

import re

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import post_order, producers

_WRITES = re.compile("(Resource)?(Assign|Scatter|Apply|SparseApply|CountUpTo|StridedSliceAssign)")
_CONSUMES = re.compile("IteratorGetNext|QueueDequeue|ReaderRead|(Ordered)?(Map)?Unstage")
_ASSERTS = ("Assert", "CheckNumerics")
_INLINED = ("Case", "If", "StatefulPartitionedCall", "While")
_GROUPS = ("NoOp", "Identity")

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


def writes_variable(op: tf.Operation) -> bool:
    if not _WRITES.match(op.type):
        return False
    return compat.is_ref(op.inputs[0]) or op.inputs[0].dtype == tf.resource


def consumes_input(op: tf.Operation) -> bool:
    return bool(_CONSUMES.match(op.type))


def may_ignore_feeds(op: tf.Operation) -> bool:
    """A session may inline such an op's function, and then a value fed to its result is lost."""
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
