"""What ops do besides computing: write variables, assert, draw random numbers, consume input."""

from __future__ import annotations

import re
from typing import Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import post_order, producers

_WRITES = re.compile("(Resource)?(Assign|Scatter|Apply|SparseApply|CountUpTo|StridedSliceAssign)")
_CONSUMES = re.compile("IteratorGetNext|QueueDequeue|ReaderRead|(Ordered)?(Map)?Unstage")
_ASSERTS = ("Assert", "CheckNumerics")
_GROUPS = ("NoOp", "Identity")

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")

# Random ops whose inputs give only a shape or a range.
NOISE = frozenset({"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"})
SAMPLERS = NOISE | {"Multinomial"}


def writes_variable(op: tf.Operation) -> bool:
    if not _WRITES.match(op.type):
        return False
    return compat.is_ref(op.inputs[0]) or op.inputs[0].dtype == tf.resource


def consumes_input(op: tf.Operation) -> bool:
    return bool(_CONSUMES.match(op.type))


def is_random(op: tf.Operation) -> bool:
    named = op.type in SAMPLERS or re.search("Random|Rng|Normal|CandidateSampler", op.type)
    return bool(named) and compat.is_stateful(op)


def is_assertion(op: tf.Operation) -> bool:
    return op.type in _ASSERTS


def awaited(op: tf.Operation) -> list[tf.Operation]:
    """The ops that `op` waits for, seen through `tf.group` and through `tf.Assert`'s wrapping."""
    if not op.control_inputs:
        return []

    def members(group: tf.Operation) -> list[tf.Operation]:
        return [*group.control_inputs, *producers(group.inputs)] if group.type in _GROUPS else []

    return [each for each in post_order(op.control_inputs, members) if each.type not in _GROUPS]


def draw_from_seed(op: tf.Operation, inputs: Sequence[tf.Tensor], seed: tf.Tensor) -> tf.Tensor:
    """A draw like that of `op`, one of the `SAMPLERS`, that `seed` alone decides."""
    dtype = op.outputs[0].dtype
    if op.type == "Multinomial":
        return tf.random.stateless_categorical(inputs[0], inputs[1], seed, dtype)
    if op.type == "RandomUniformInt":
        return tf.random.stateless_uniform(inputs[0], seed, inputs[1], inputs[2], dtype)
    draw = {
        "RandomUniform": tf.raw_ops.StatelessRandomUniform,
        "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
        "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
    }[op.type]
    return draw(shape=inputs[0], seed=seed, dtype=dtype)


def new_seed(previous: tf.Tensor | None = None, salt: int = 0) -> tf.Tensor:
    """A seed for stateless draws: a fresh one each run, or one that follows from `previous`."""
    if previous is None:
        return tf.random.uniform([2], 0, 2**62, tf.int64)
    return tf.random.stateless_uniform([2], previous + salt, 0, 2**62, tf.int64)
