"""Tells whether two ways to compute the same numbers differ by more than rounding and chance."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.walk import ancestors, nested_ops
from hvp_tf.rules import precision
from hvp_tf.runtime.feeds import Feed

# Changes the last digits of each float among a feed's values.
Shake = Callable[[Feed], Feed]

# With fewer, a random loss would now and then be refused.
_SHAKES = 64


def agrees(measure: Callable[[Shake], Any], expected: Any, rounding: float) -> bool:
    """A loss may cancel to almost nothing, or be random. So a gap is judged by how far the
    measurement moves when it is repeated, with the last digits of its inputs changed.
    """
    random, expected = np.random.RandomState(0), np.asarray(expected, np.float64)
    size = min(16 * rounding, 2**-6)

    def shake(feed: Feed) -> Feed:
        floats = {t: v for t, v in feed.items() if getattr(v, "dtype", None) in ("f4", "f8")}
        noise = {t: 1 + size * random.standard_normal(np.shape(v)) for t, v in floats.items()}
        return {**feed, **{t: np.asarray(v * noise[t], v.dtype) for t, v in floats.items()}}

    found = np.asarray(measure(lambda feed: feed), np.float64)
    is_finite = np.isfinite(expected)
    if found.shape != expected.shape or (np.isfinite(found) != is_finite).any():
        return False

    def largest(values: Any) -> float:
        return float(np.fmax.reduce(np.abs(np.where(is_finite, values, 0)).ravel(), initial=0))

    with np.errstate(invalid="ignore"):
        gap = largest(found - expected) - max(4 * rounding, 2e-5) * largest(expected)
        return gap <= 0 or any(3 * largest(measure(shake) - found) >= gap for _ in range(_SHAKES))


def nudged(weights: np.ndarray) -> np.ndarray:
    """Nearby weights, at which zeros and ties no longer make two losses look alike."""
    noise = np.random.RandomState(weights.size).standard_normal(weights.shape)
    return np.asarray(weights + 0.2 * (np.abs(weights).max(initial=0) or 1) * noise, weights.dtype)


def rounding_of(tensors: Sequence[tf.Tensor]) -> float:
    """The epsilon of the coarsest arithmetic on the way to `tensors`."""
    ops = nested_ops(ancestors(tensors))
    return precision.rounding(ops, (tensor for op in ops for tensor in op.outputs))
