"""Joins batches that fit in their budget together, where that provably changes nothing.

A solve then takes one run, and not one for each batch in each product.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, ancestors, key
from hvp_tf.rules.rows import FIXED, Kind, Role, Roles
from hvp_tf.rules.shapes import free_axes
from hvp_tf.runtime.feeds import Batches, Feed, Feeds, as_batches, weighted

# A run holds the forward pass, the backward one, the residuals and a product's own tensors.
_PASSES = 4
_VARIABLES = ("ReadVariableOp", "VarHandleOp", "Variable", "VariableV2")
# These overflow on a count of rows, or lose a row's share of the gradient.
_HALVES = (tf.float16, tf.bfloat16)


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
            tensor: np.concatenate([feed[tensor] for feed in taken]) if _has_rows(tensor) else value
            for tensor, value in taken[0].items()
        }

    def _weigh_row(self, fed: frozenset[Key]) -> float:
        """The bytes that a row takes in a forward pass, or infinity if batches must stay apart."""
        inputs = [op.outputs[index] for op, index in fed]
        roles = Roles({key(t): Role(Kind.ROWS) if _has_rows(t) else FIXED for t in inputs})
        ops = ancestors([*self._losses, *self._settings], fed)
        tensors = [*inputs, *(tensor for op in ops for tensor in op.outputs)]
        # On batches that are joined, a mean and its derivatives are the weighted mean of theirs.
        can_join = (
            all(map(_is_plain, ops))
            and all(roles[t].kind is not Kind.UNKNOWN and roles[t].is_apart for t in tensors)
            and all(roles[loss].kind in (Kind.MEAN, Kind.FIXED) for loss in self._losses)
            and all(roles[setting] == FIXED for setting in self._settings)
        )
        rows = [tensor for tensor in tensors if can_join and roles[tensor].kind is Kind.ROWS]
        sizes = (np.prod([size or 1 for size in t.shape.as_list()]) * t.dtype.size for t in rows)
        return float(sum(size * roles[t].span for size, t in zip(sizes, rows))) or math.inf


def _has_rows(fed: tf.Tensor) -> bool:
    return free_axes(fed) == [0]


def _is_plain(op: tf.Operation) -> bool:
    """Whether it is a function of its inputs, with a gradient that is linear in its seeds."""
    is_pure = op.type in _VARIABLES or not (compat.is_stateful(op) or "PyFunc" in op.type)
    has_own_gradient = compat.gradient_override(op) and not compat.is_tensorflows_own_gradient(op)
    is_precise = all(tensor.dtype.base_dtype not in _HALVES for tensor in op.outputs)
    is_opaque = has_own_gradient or compat.function_names(op)
    return bool(op.outputs) and is_pure and is_precise and not is_opaque


def _is_like(first: Feed, feed: Feed, weight: float) -> bool:
    """Whether the feed counts by its rows, and has the same inputs, of which only rows differ."""
    return feed.keys() == first.keys() and all(
        isinstance(tensor, tf.Tensor)
        and isinstance(value, np.ndarray)
        and (len(value) == weight if _has_rows(tensor) else np.array_equal(value, first[tensor]))
        for tensor, value in feed.items()
    )
