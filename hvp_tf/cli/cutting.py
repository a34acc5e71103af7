"""Binds a graph's loss to a file's arrays, in batches that give the loss of all the rows."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

import numpy as np

import hvp_tf
from hvp_tf.cli import matching
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.runtime.cutting import FEW_ROWS, KEEP_BYTES, most_rows
from hvp_tf.runtime.feeds import Feed, beside, prepare
from hvp_tf.runtime.shares import Shares


def bound(
    options: argparse.Namespace,
    kind: Any,
    loss: tf.Tensor,
    variables: Sequence[tf.Variable],
    arrays: Feed,
    constants: Feed,
    session: tf.Session,
) -> Any:
    """The operator `kind` of the loss. The `constants` go to each batch as they are."""
    graph, params, size = session.graph, hvp_tf.FlatParams(variables), options.batch_size
    constants = prepare(constants, graph)
    if size is None:
        size = _bounded_size(loss, arrays)
    batches, rows = matching.cut(arrays, size, graph)
    feeds = [{**batch, **constants} for batch in batches]
    if len(feeds) == 1:
        return kind(loss, params).bind(feeds[0], session)
    inputs = [tensor for tensor, value in batches[0].items() if value.shape != arrays[tensor].shape]
    shares = Shares(loss, inputs, params)
    is_asked = options.batch_size is not None
    if not shares.obstacle and (
        is_asked
        if shares.totals.has_statistics
        else _can_cut(shares, inputs, arrays, constants, session)
    ):
        feeds = list(beside(feeds, shares.extras(feeds, rows, session)))
        budget: Any = {} if is_asked else {"keep_bytes": KEEP_BYTES}
        return kind(shares.loss, params).bind(
            hvp_tf.Batches(feeds, weights=rows, **budget), session
        )
    if not is_asked:
        return kind(loss, params).bind({**arrays, **constants}, session)
    if not options.reduction:
        reason = f"because of {shares.obstacle}" if shares.obstacle else "as it does on a few rows"
        raise InputError(
            f"--batch_size may change the loss, {reason}. Leave it out, or ask for the mean or the "
            "sum of the batches' own losses with --reduction."
        )
    weights = rows if options.reduction == "mean" else None
    batched = hvp_tf.Batches(feeds, weights=weights, reduction=options.reduction)
    return kind(loss, params).bind(batched, session)


def _bounded_size(loss: tf.Tensor, arrays: Feed) -> int | None:
    shapes = [
        np.shape(a) for t, a in arrays.items() if a.ndim and not t.shape[:1].is_fully_defined()
    ]
    if len({shape[0] for shape in shapes}) != 1:
        return None
    size = most_rows(loss, shapes[0][0], max(max(shape[1:2], default=1) for shape in shapes))
    return size if size < shapes[0][0] else None


def _can_cut(
    shares: Shares, inputs: Sequence[tf.Tensor], arrays: Feed, constants: Feed, session: tf.Session
) -> bool:
    if any(tensor.shape[:1].is_fully_defined() for tensor in inputs):
        return True  # The graph takes no other number of rows, so there is nothing to compare with.

    def rows(start: int, stop: int) -> Feed:
        feed = {**arrays, **{tensor: arrays[tensor][start:stop] for tensor in inputs}}
        return {**prepare(feed, session.graph), **constants}

    count = min(len(arrays[inputs[0]]), FEW_ROWS)
    first = max(count // 3, 1)
    parts = [rows(0, first), rows(first, count)]
    return shares.is_true_to(rows(0, count), parts, [first, count - first], session)
