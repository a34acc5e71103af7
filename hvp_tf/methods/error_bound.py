"""A bound on a stochastic network's error, from a sample of its networks."""

from __future__ import annotations

import math

from scipy.special import rel_entr

from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number


def error_bound(mean_error: float, samples: int, *, delta: float = 0.01) -> float:
    """An upper bound on a stochastic network's expected error, with probability 1 − delta.

    `mean_error` is the mean error of `samples` sampled networks. The bound is the largest p with
    KL(Bernoulli(mean_error) ‖ Bernoulli(p)) ≤ ln(2/delta) / samples.
    """
    check_number(mean_error, "mean_error")
    check_count(samples, "samples", least=1)
    check_number(delta, "delta", positive=True)
    if mean_error > 1 or delta >= 1:
        raise InputError(
            f"mean_error must be at most 1 and delta below 1, got {mean_error} and {delta}."
        )
    q, allowed = float(mean_error), math.log(2 / delta) / samples
    # Bisection that keeps the upper end, since a bound may err upwards only.
    low, high = q, 1.0
    for _ in range(100):
        p = (low + high) / 2
        low, high = (p, high) if rel_entr(q, p) + rel_entr(1 - q, 1 - p) <= allowed else (low, p)
    return high
