"""Finds what changes from run to run: random draws, and batches from an input pipeline."""

from __future__ import annotations

import dataclasses
import zlib
from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import effects
from hvp_tf.graph.constructs import Construct, Reader
from hvp_tf.graph.plan import Plan
from hvp_tf.graph.walk import ancestors, descendants, key
from hvp_tf.rules.ops.sampling import is_random


def can_pin(tensor: tf.Tensor) -> bool:
    """Whether a tensor's value can be fetched in one run and fed in the next."""
    graph = tensor.graph
    is_plain = tensor.dtype.base_dtype not in (tf.resource, tf.variant)
    # For an unknown rank, this op gives a scalar in place of the vector that it promises.
    is_plain &= tensor.op.type != "TensorListElementShape"
    return is_plain and graph.is_feedable(tensor) and graph.is_fetchable(tensor.op)


def may_change(op: tf.Operation) -> bool:
    return op.type in ("PyFunc", "EagerPyFunc") or is_random(op) or effects.consumes_input(op)


def draws(tensors: Sequence[Any], inputs: Sequence[Any], leaves: Sequence[Any]) -> list[tf.Tensor]:
    """What `tensors` are computed from that changes from run to run, short of the `inputs`."""
    reader = Reader()
    plan = Plan(tensors, set(map(key, inputs)), reader)
    moving = descendants([source.op for source in (*inputs, *leaves)], plan.ops)

    def changes(op: tf.Operation) -> bool:  # A py_func may load data, unless it is in the model.
        return may_change(op) and not (op.type.endswith("PyFunc") and op in moving)

    found: list[tf.Tensor] = []
    for step in plan.steps:
        if isinstance(step, Construct):
            inside = [op for b in step.bodies for op in ancestors(b.results, b.arguments)]
        else:
            inside = reader.nested_ops(step) if compat.is_stateful(step) else []
        results = [t for t in step.outputs if t is not None and key(t) in plan.used]
        is_model = len(inside) > 1 and any(tensor.op in moving for tensor in results)
        if any(map(changes, inside)) and not is_model:
            found.extend(filter(can_pin, results))
    return found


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
    is_noise = tensor.op.type in ("RandomUniform", "RandomStandardNormal")
    if is_noise and tensor.dtype in (tf.float32, tf.float64) and np.size(value) > 64:
        return Noise(tensor, value.shape, zlib.crc32(value.flat[:64].tobytes()))
    return value
