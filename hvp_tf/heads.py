"""A categorical policy that is restricted to the legal actions.

The last axis of `logits` indexes the actions. `legal` is true or nonzero for each allowed action,
and broadcasts with `logits`. An illegal action's logit affects no value or derivative, even if it
is infinite or NaN. A row with no legal action has probabilities, entropy and KL of 0, and its
sample is −1.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.scopes import building_on

__all__ = ["masked_entropy", "masked_kl", "masked_log_softmax", "masked_sample", "masked_softmax"]

# Its exponential is 0, and unlike −∞ it can be multiplied by 0.
_ILLEGAL_LOG_PROBABILITY = -1e9


def masked_softmax(logits: Any, legal: Any) -> tf.Tensor:
    """The probabilities, exactly 0 for illegal actions."""
    with _masking("masked_softmax", logits, legal) as (logits, legal):
        return _or_else(legal, tf.nn.softmax(_floored(logits, legal)), 0)


def masked_log_softmax(logits: Any, legal: Any) -> tf.Tensor:
    """The log-probabilities, with −10⁹ for illegal actions."""
    with _masking("masked_log_softmax", logits, legal) as (logits, legal):
        return _or_else(legal, tf.nn.log_softmax(_floored(logits, legal)), _ILLEGAL_LOG_PROBABILITY)


def masked_entropy(logits: Any, legal: Any) -> tf.Tensor:
    """The entropy −Σ p·log p of each row, over the legal actions."""
    with _masking("masked_entropy", logits, legal) as (logits, legal):
        log_p = masked_log_softmax(logits, legal)
        return -tf.reduce_sum(tf.exp(log_p) * log_p, axis=-1)


def masked_kl(logits: Any, other_logits: Any, legal: Any) -> tf.Tensor:
    """KL(p ‖ q) for each row, with p from `logits` and q from `other_logits`."""
    with _masking("masked_kl", logits, legal, other_logits) as (logits, legal):
        other_logits = tf.convert_to_tensor(other_logits, logits.dtype.base_dtype)
        log_p, log_q = (masked_log_softmax(each, legal) for each in (logits, other_logits))
        return tf.reduce_sum(tf.exp(log_p) * (log_p - log_q), axis=-1)


def masked_sample(logits: Any, legal: Any, *, seed: Any = None) -> tf.Tensor:
    """Samples a legal action for each row, as int64.

    `seed` is an ordinary op seed, or a tensor of two integers that fully determines the sample.
    """
    with _masking("masked_sample", logits, legal) as (logits, legal):
        dtype = logits.dtype.base_dtype
        draw = tf.random.stateless_uniform if compat.is_tensor(seed) else tf.random.uniform
        # A draw of exactly 0 would sink a legal action to −∞.
        tiny = float(np.finfo(dtype.as_numpy_dtype).tiny)
        uniform = tf.maximum(draw(tf.shape(logits), seed=seed, dtype=dtype), tiny)
        scores = masked_log_softmax(logits, legal) - tf.log(-tf.log(uniform))
        scores = _or_else(legal, _or_else(~tf.is_nan(scores), scores, dtype.min / 2), dtype.min)
        return _or_else(tf.reduce_any(legal, axis=-1), tf.argmax(scores, axis=-1), -1)


@contextlib.contextmanager
def _masking(name: str, logits: Any, legal: Any, *others: Any) -> Iterator[tuple[Any, Any]]:
    with building_on(name, logits, legal, *others):
        logits, legal = tf.convert_to_tensor(logits), tf.convert_to_tensor(legal)
        dtype = logits.dtype.base_dtype
        if dtype not in (tf.float32, tf.float64):
            raise InputTypeError(f"logits must be float32 or float64, but are {dtype.name}.")
        if logits.shape.rank == 0 or not legal.shape[-1:].is_compatible_with(logits.shape[-1:]):
            raise InputError(
                f"legal, of shape {legal.shape}, must end in one entry for each action of the "
                f"logits, of shape {logits.shape}."
            )
        legal = tf.cast(legal, dtype) + tf.zeros_like(logits)
        yield logits + tf.zeros_like(legal), tf.not_equal(legal, 0)


def _floored(logits: tf.Tensor, legal: tf.Tensor) -> tf.Tensor:
    least = logits.dtype.base_dtype.min
    # A legal −∞ becomes finite, and stays above the illegal ones.
    return _or_else(legal, tf.maximum(logits, least / 8), least / 4)


def _or_else(keep: tf.Tensor, values: tf.Tensor, other: float) -> tf.Tensor:
    # Without broadcasting, which TensorFlow 1.15 cannot convert to TFLite.
    return tf.where(keep, values, tf.zeros_like(values) + other)
