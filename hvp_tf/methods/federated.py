"""Combines the updates of federated clients, some of whom may lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import as_array, as_tensor
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.scopes import building_on
from hvp_tf.graph.settings import check_number
from hvp_tf.methods.parts import as_matrix, stacked

_NOT_FINITE = "A client's update is not finite. Leave that client out."
_BAD_WEIGHTS = "weights must be one for each client, finite, not negative, and not all 0."


def aggregate_updates(
    updates: Any,
    *,
    rule: str = "mean",
    weights: Any = None,
    robust_threshold: float = 0,
    clip: float | None = None,
    noise: float = 0.0,
    seed: int | None = None,
) -> tf.Tensor:
    """Combines the rows of `updates`, one for each client, into a single update.

    Each row is first clipped to the norm `clip`. `rule` then combines the rows: "mean" is weighted
    by `weights`, such as the clients' data sizes, "median" works on each coordinate, and "sign" is
    the sign of the summed signs. Gaussian noise with standard deviation noise·clip is added.
    Finally, each coordinate where |Σ sign(update)| is below `robust_threshold` is negated.
    """
    if rule not in ("mean", "median", "sign"):
        raise InputError(f'rule must be "mean", "median" or "sign", got {rule!r}.')
    if weights is not None and rule != "mean":
        raise InputError(f"The {rule} takes no weights: each client has one vote.")
    check_number(robust_threshold, "robust_threshold")
    check_number(noise, "noise")
    if clip is not None:
        check_number(clip, "clip", positive=True)
    elif noise:
        raise InputError("noise is a multiple of clip. Give clip too.")

    with building_on("aggregate_updates", updates, weights):
        updates, weights = stacked(updates), stacked(weights)
        matrix = as_matrix(updates, "updates")
        if not (compat.is_tensor(updates) or np.isfinite(updates).all()):
            raise InputError(_NOT_FINITE)
        rows = tf.cast(matrix, tf.float64)  # A liar's square must not overflow.
        factor = checked_one(tf.is_finite(rows), [_NOT_FINITE], tf.float64)
        if clip is not None:
            rows *= clip / tf.maximum(tf.norm(rows, axis=1, keepdims=True), clip)
        votes, count = tf.reduce_sum(tf.sign(rows), axis=0), tf.shape(rows)[0]
        if rule == "mean":
            result = tf.reduce_sum(_shares(weights, rows)[:, None] * rows, axis=0)
        elif rule == "median":
            ordered = tf.sort(rows, axis=0)
            result = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2
        else:
            result = tf.sign(votes)
        if noise and clip:
            result += tf.random.normal(tf.shape(result), 0, noise * clip, tf.float64, seed)
        result = tf.where_v2(tf.abs(votes) < robust_threshold, -result, result)
        return tf.cast(result * factor, matrix.dtype.base_dtype)


def _shares(weights: Any, rows: tf.Tensor) -> tf.Tensor:
    if weights is None:
        weights = tf.ones(tf.shape(rows)[:1], tf.float64)
    elif compat.is_tensor(weights):
        weights = tf.cast(weights, tf.float64)
    else:
        weights = as_array(weights, "weights", (None,), tf.float64)
        if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise InputError(_BAD_WEIGHTS)
    weights = as_tensor(weights, "weights", rows.shape.as_list()[:1], tf.float64)
    total, fits = tf.reduce_sum(weights), tf.equal(tf.size(weights), tf.shape(rows)[0])
    is_sound = fits & tf.reduce_all(weights >= 0) & (total > 0) & tf.is_finite(total)
    return weights / total * checked_one(is_sound, [_BAD_WEIGHTS], tf.float64)
