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
from hvp_tf.runtime.planning import CannotCutError, Planner, some_places, unequal_parts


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
    planner, total = Planner(loss, inputs, params, session), sum(rows)

    def can_cut() -> bool:
        if any(tensor.shape[:1].is_fully_defined() for tensor in inputs):
            return True  # The graph takes no other number of rows, so there is no whole to compare.
        places = some_places(total, min(total, FEW_ROWS))

        def feed(start: int, stop: int) -> Feed:
            some = {tensor: arrays[tensor][places[start:stop]] for tensor in inputs}
            return {**prepare({**arrays, **some}, graph), **constants}

        return planner.agrees_in_parts(feed, unequal_parts(len(places)))

    try:
        cut = planner.plan(total, options.batch_size or total, rows[0], can_cut, training=True)
    except CannotCutError as reason:
        if not options.reduction:
            raise InputError(
                f"--batch_size may change the loss, {reason}. Leave it out, or ask for the mean or "
                "the sum of the batches' own losses with --reduction."
            ) from None
        weights = rows if options.reduction == "mean" else None
        batched = hvp_tf.Batches(feeds, weights=weights, reduction=options.reduction)
        return kind(loss, params).bind(batched, session)
    if cut.most == total:
        return kind(loss, params).bind({**arrays, **constants}, session)
    shares = planner.shares()
    feeds = list(beside(feeds, shares.extras(feeds, rows, session)))
    budget: Any = {} if options.batch_size else {"keep_bytes": KEEP_BYTES}
    return kind(shares.loss, params).bind(hvp_tf.Batches(feeds, weights=rows, **budget), session)


def _bounded_size(loss: tf.Tensor, arrays: Feed) -> int | None:
    shapes = [
        np.shape(a) for t, a in arrays.items() if a.ndim and not t.shape[:1].is_fully_defined()
    ]
    if len({shape[0] for shape in shapes}) != 1:
        return None
    size = most_rows(loss, shapes[0][0], max(max(shape[1:2], default=1) for shape in shapes))
    return size if size < shapes[0][0] else None
