"""Joins batches that fit in their budget together, where that provably changes nothing.

A solve then takes one run, and not one for each batch in each product.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.means import Kind, has_free_rows, kinds_of
from hvp_tf.runtime.feeds import Batches, Feed, Feeds, as_batches, weighted

# A run holds the forward pass, the backward one, the residuals and a product's own tensors.
_PASSES = 4


class Joiner:
    """For a caller who averages `losses` over the batches, and reads `settings` from the first."""

    def __init__(self, losses: Sequence[tf.Tensor], settings: Sequence[Any]) -> None:
        self._losses, self._graph = losses, losses[0].graph
        self._settings = [each for each in settings if isinstance(each, tf.Tensor)]
        self._row_bytes = functools.lru_cache(maxsize=None)(self._weigh_row)

    def __call__(self, feeds: Feeds) -> Feeds:
        listed = feeds.feeds if isinstance(feeds, Batches) else feeds
        if not isinstance(listed, (list, tuple)) or len(listed) < 2:
            return feeds
        batches = as_batches(feeds, self._graph)
        if batches.reduction != "mean":
            return feeds
        taken, size = [], 0.0
        for feed, weight in weighted(batches, self._graph):  # One by one, since each may be a copy.
            taken.append(feed)
            is_like = _is_like(taken[0], feed, weight)
            size += weight * self._row_bytes(frozenset(map(key, feed))) if is_like else math.inf
            if _PASSES * size > batches.keep_bytes:
                return feeds
        return {
            tensor: np.concatenate([feed[tensor] for feed in taken])
            if has_free_rows(tensor)
            else value
            for tensor, value in taken[0].items()
        }

    def _weigh_row(self, fed: frozenset[Key]) -> float:
        """The bytes that a row takes in a forward pass, or infinity if batches must stay apart."""
        given = {k: Kind.ROWS if has_free_rows(k[0].outputs[k[1]]) else Kind.FIXED for k in fed}
        kinds = kinds_of([*self._losses, *self._settings], given)
        are_means = all(kinds.get(key(t)) in (Kind.MEAN, Kind.FIXED) for t in self._losses)
        if not (are_means and all(kinds[key(t)] is Kind.FIXED for t in self._settings)):
            return math.inf
        rows = [op.outputs[index] for (op, index), kind in kinds.items() if kind is Kind.ROWS]
        return sum(t.shape[1:].num_elements() * t.dtype.size for t in rows) or math.inf


def _is_like(first: Feed, feed: Feed, weight: float) -> bool:
    """Whether the feed counts by its rows, and has the same inputs, of which only rows differ."""
    return feed.keys() == first.keys() and all(
        isinstance(tensor, tf.Tensor)
        and isinstance(value, np.ndarray)
        and (
            len(value) == weight if has_free_rows(tensor) else np.array_equal(value, first[tensor])
        )
        for tensor, value in feed.items()
    )
