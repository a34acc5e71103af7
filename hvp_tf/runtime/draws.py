"""Finds what changes from run to run: random draws, and batches from an input pipeline."""

from __future__ import annotations

import dataclasses
import re
import zlib
from typing import Any, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph import effects
from hvp_tf.graph.constructs import Construct, Plan, Step
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.stand_ins import is_flow
from hvp_tf.graph.walk import Key, ancestors, descendants, key, nested_ops, post_order
from hvp_tf.rules.ops.sampling import is_random

# Ops with state whose results stay the same from run to run, or are the user's to change.
_STEADY = re.compile(
    "(Is|Read|Temporary)?Var|Resource|TensorArray|Stack|Lookup|.*HashTable|Print|CheckNumerics"
    "|Cudnn|Xla"
)


def can_pin(tensor: tf.Tensor) -> bool:
    """Whether a tensor's value can be fetched in one run, and stand in for it in the next."""
    graph = tensor.graph
    is_plain = tensor.dtype.base_dtype not in (tf.resource, tf.variant) and not is_flow(tensor)
    # For an unknown rank, this op gives a scalar in place of the vector that it promises.
    is_plain &= tensor.op.type != "TensorListElementShape"
    is_plain &= not effects.may_ignore_feeds(tensor.op)
    return is_plain and graph.is_feedable(tensor) and graph.is_fetchable(tensor.op)


def may_change(op: tf.Operation) -> bool:
    """An op with state counts unless it is known not to."""
    if is_random(op) or effects.consumes_input(op):
        return True
    if not compat.is_stateful(op) or _STEADY.match(op.type) or compat.function_names(op):
        return False
    has_value = any(tensor.dtype not in (tf.resource, tf.variant) for tensor in op.outputs)
    return has_value and not effects.writes_variable(op)


def is_piped(draw: tf.Tensor) -> bool:
    """Whether a draw comes from an input pipeline, as each member of a batch does."""
    ops = post_order([draw.op], lambda op: [t.op for t in op.inputs if not can_pin(t)])
    return any(map(effects.consumes_input, ops))


class Changes(NamedTuple):
    """The tensors to pin, and the model's own ops that have state and no seed, such as py_funcs."""

    draws: list[tf.Tensor]
    doubtful: list[tf.Operation]


def changes_in(tensors: Sequence[Any], inputs: Sequence[Any], leaves: Sequence[Any]) -> Changes:
    """What to pin, for `tensors` to be the same in each run that has the same `inputs`.

    A result that cannot be pinned gives way to what is computed from it. That must end before the
    model begins, or else this raises.
    """
    plan = Plan(tensors, set(map(key, inputs)))
    moving = descendants([source.op for source in (*inputs, *leaves)], plan.ops)
    found = Changes([], [])
    # What changes and is not pinned, with the op that makes it change.
    loose: dict[Key, tf.Operation] = {}
    for step in plan.steps:
        inside = _contents(step)
        results = [t for t in step.outputs if t is not None and key(t) in plan.used]
        is_model = any(tensor.op in moving for tensor in results)
        cause = next((loose[key(t)] for t in step.inputs if key(t) in loose), None)
        if cause is not None and is_model:
            raise UnsupportedOpError(
                f"Cannot repeat the result of {describe(cause)}, so it would change between runs: "
                "the model reads it as a list or a handle. Make that a tensor first, with "
                "TensorArray.stack for example, and pass the tensor to the model."
            )
        changing = list(filter(may_change, inside))
        if is_model:
            drawing = [op for op in changing if is_random(op) or effects.consumes_input(op)]
            found.doubtful.extend(op for op in changing if op not in drawing)
            # Draws in its loops have seeds, or `Point.require_repeatable` refuses them.
            changing = [op for op in drawing if op is step]
        cause = cause or next(iter(changing), None)
        for tensor in results if cause is not None else ():
            if tf.get_static_value(tensor) is not None:
                continue
            if can_pin(tensor):
                found.draws.append(tensor)
            else:
                loose[key(tensor)] = cause
    return found


def require_repeated(first: Sequence[Any], second: Sequence[Any], cause: tf.Operation) -> None:
    """Raises unless two runs that were fed the same differ by no more than rounding."""
    for a, b in zip(first, second):
        if np.abs(a - b).max(initial=0) > np.finfo(a.dtype).eps ** 0.5 * np.abs(a).max(initial=0):
            raise UnsupportedOpError(
                f"Two runs on the same data differ, and {describe(cause)} may be the cause. It is "
                "part of the model, so its result cannot be fixed. Draw outside the model, or with "
                "tf.random, and pass the numbers in."
            )


def _contents(step: Step) -> list[tf.Operation]:
    """All the ops that a step runs, unless none of them has state."""
    ops = [step]
    if isinstance(step, Construct):
        ops = [op for body in step.bodies for op in ancestors(body.results, body.arguments)]
    if not any(compat.is_stateful(op) or is_random(op) for op in ops):
        return []
    return [each for op in ops for each in (nested_ops([op]) if compat.is_stateful(op) else [op])]


@dataclasses.dataclass(frozen=True)
class Noise:
    """Stands for a draw, such as dropout's, that would be too much to keep for every batch."""

    like: tf.Tensor
    shape: tuple[int, ...]
    seed: int

    def draw(self) -> np.ndarray:
        random = np.random.default_rng(self.seed)
        draw = random.random if self.like.op.type == "RandomUniform" else random.standard_normal
        return np.asarray(draw(self.shape, self.like.dtype.as_numpy_dtype))


def compact(tensor: tf.Tensor, value: Any) -> Any:
    """`value`, or a `Noise` that gives other numbers from the same distribution."""
    is_noise = tensor.op.type in ("RandomUniform", "RandomStandardNormal")
    if is_noise and tensor.dtype in (tf.float32, tf.float64) and np.size(value) > 64:
        return Noise(tensor, value.shape, zlib.crc32(value.flat[:64].tobytes()))
    return value
