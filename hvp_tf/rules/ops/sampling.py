"""Random draws."""

from __future__ import annotations

import re
from typing import Any, Callable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.rules.rule import Gap, Rule, by_type

# A generator's ops keep their state in a variable, and so have no seed of their own.
_GENERATORS = re.compile("NonDeterministicInts|RngReadAndSkip|Stateful(?!PartitionedCall)")


def is_random(op: tf.Operation) -> bool:
    """Whether two runs of `op` on the same inputs may differ by chance."""
    if op.type in ("FractionalAvgPool", "FractionalMaxPool"):
        return not op.get_attr("deterministic")
    if not compat.is_stateful(op) or (op.outputs[:1] and op.outputs[0].dtype == tf.resource):
        return False
    attrs = {attr.name for attr in op.op_def.attr}
    if "dropout" in attrs:  # cuDNN's layers
        return bool(op.get_attr("dropout"))
    return "seed" in attrs or bool(_GENERATORS.match(op.type))


def is_draw(op: tf.Operation) -> bool:
    """Whether it makes random numbers, by chance or from a seed that it is given."""
    return is_random(op) or (op.type.startswith("Stateless") and not compat.function_names(op))


def _noise(stateless: Callable[..., tf.Tensor]) -> Rule:
    return Rule(
        seeded=lambda op, seed, shape: stateless(shape=shape, seed=seed, dtype=op.outputs[0].dtype)
    )


def _integers(op: tf.Operation, seed: tf.Tensor, shape: tf.Tensor, *ends: Any) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, seed, *ends, dtype=op.outputs[0].dtype)


def _classes(op: tf.Operation, seed: tf.Tensor, logits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, count, seed, op.outputs[0].dtype)


def _shuffle(op: tf.Operation, seed: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if rows.shape.rank == 0:
        return tf.identity(rows)
    keys = tf.random.stateless_uniform(tf.shape(rows)[:1], seed, dtype=tf.float64)
    return tf.gather(rows, tf.nn.top_k(keys, tf.size(keys)).indices)


_ON_AVERAGE = Gap(1, "its gradient is true only on average")

RULES = by_type(
    {
        "RandomUniform": _noise(tf.raw_ops.StatelessRandomUniform),
        "RandomStandardNormal": _noise(tf.raw_ops.StatelessRandomNormal),
        "TruncatedNormal": _noise(tf.raw_ops.StatelessTruncatedNormal),
        "RandomUniformInt": Rule(seeded=_integers),
        "Multinomial": Rule(seeded=_classes),
        "RandomShuffle": Rule(seeded=_shuffle, is_reparameterised=True),
        "RandomPoisson RandomPoissonV2": Rule(is_flat=True),
        "ParameterizedTruncatedNormal RandomGamma StatelessParameterizedTruncatedNormal "
        "StatelessRandomGammaV2 StatelessRandomGammaV3": Rule(
            gap=_ON_AVERAGE, is_reparameterised=True
        ),
    }
)
