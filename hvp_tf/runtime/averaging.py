"""Refuses batches whose losses, combined in the default way, are not the loss of all their rows."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import sources
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.totals import Form, Totals
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Batches, Feed, Feeds, is_empty, is_single, row_inputs, weighted
from hvp_tf.runtime.team import Team

_AS_THEY_ARE = (
    "To average the batches' losses all the same, give each one's weight with "
    "hvp_tf.Batches(feeds, weights=...)."
)


class _Count(NamedTuple):
    """A scalar of each batch, which must be in proportion to that power of the batch's rows."""

    op: tf.Operation
    power: int
    reads_values: bool


class Averaging:
    """Of the user's `losses`, which `point` has copied. Explicit weights are taken as they are."""

    def __init__(self, point: Point, losses: Sequence[tf.Tensor]) -> None:
        self._point, self._losses, self._graph = point, losses, point.layout.graph
        self._study = functools.lru_cache(maxsize=None)(self._new_study)

    def check(self, feeds: Feeds, session: Any, team: Team | None = None) -> None:
        is_shared = bool(team and team.is_cluster and not team.is_alone)
        if feeds is None or is_empty(feeds) or (is_single(feeds) and not is_shared):
            return
        listed = [feeds] if isinstance(feeds, Mapping) else feeds
        batches = listed if isinstance(listed, Batches) else Batches(listed)
        if batches.weights is not None:
            return
        first = next(self._each(batches, is_shared), ({}, 0))[0]
        totals, counts, values = self._study_of(first)
        if batches.reduction == "sum":
            return _check_sum(totals)
        _check_mean(totals, self._losses)
        by_values = [each for each in counts if each.reads_values or totals.selects_rows]
        if is_shared:
            _check_worker(by_values, totals, row_inputs(first))
        if by_values or (counts and not self._have_one_shape(batches)):
            rows, found = [], []
            for feed, weight in self._each(batches, is_shared):
                rows.append(weight)
                found.append(sessions.run(sessions.resolve(session, self._graph), values(), feed))
            for count, each in zip(counts, zip(*found)):
                width = max(map(np.size, each))
                table = np.array([np.resize(part, width) for part in each])
                _check_count(count, table, np.c_[rows])

    def ignores_order(self, batches: Batches) -> bool:
        """Whether it is all the same which rows share a batch."""
        if batches.weights is not None:
            return False
        totals, counts, _ = self._study_of(next(self._each(batches, True), ({}, 0))[0])
        is_masked = totals.selects_rows or any(each.reads_values for each in counts)
        return not (totals.has_statistics or totals.obstacle or is_masked)

    def _each(self, batches: Batches, may_be_empty: bool) -> Iterator[tuple[Feed, float]]:
        return weighted(batches, self._graph, may_be_empty=may_be_empty)

    def _have_one_shape(self, batches: Batches) -> bool:
        feeds = (feed for feed, _ in self._each(batches, True))
        return len({frozenset((t, np.shape(f[t])[1:]) for t in row_inputs(f)) for f in feeds}) < 2

    def _study_of(self, feed: Feed) -> tuple[Totals, list[_Count], Lazy[list[tf.Tensor]]]:
        return self._study(frozenset(map(key, row_inputs(feed))))

    def _new_study(
        self, rows: frozenset[Key]
    ) -> tuple[Totals, list[_Count], Lazy[list[tf.Tensor]]]:
        point, inputs = self._point, [op.outputs[index] for op, index in rows]
        totals = Totals(self._losses, inputs, sources(point.layout))
        means = [tensor for tensor in totals.means if tensor.op.type == "Mean"]
        counts = [
            _Count(t.op, max(totals[t].powers), totals[t].reads_values) for t in totals.counts
        ]
        counts += [_Count(tensor.op, 1, False) for tensor in means]

        def values() -> list[tf.Tensor]:
            sizes = [
                tf.size(point[t.op.inputs[0]]) // tf.maximum(tf.size(point[t]), 1) for t in means
            ]
            return [
                tf.cast(t, tf.float64) for t in (*map(point.__getitem__, totals.counts), *sizes)
            ]

        return totals, counts, Lazy(self._graph, "counts", values, late=True)


def _check_sum(totals: Totals) -> None:
    if any(loss.has_prior for loss in totals.losses):
        raise InputError(
            "The loss has a term that does not depend on the batch, such as a prior, and "
            'reduction="sum" would count it once for each batch. Divide that term by the number of '
            'batches, and pass hvp_tf.Batches(feeds, weights=[1] * len(feeds), reduction="sum").'
        )


def _check_mean(totals: Totals, losses: Sequence[tf.Tensor]) -> None:
    if totals.obstacle:
        raise InputError(
            f"Because of {describe(totals.obstacle)}, the loss may not be a mean over rows, and "
            f"then cutting them into batches changes it. Pass them as one batch. {_AS_THEY_ARE}"
        )
    for loss, growth in zip(losses, totals.losses):
        if growth.powers != {0}:
            advice = (
                'Pass hvp_tf.Batches(feeds, reduction="sum").'
                if all(each.powers == {1} or each.form is Form.FIXED for each in totals.losses)
                else "Make each of its terms a mean, or pass one batch."
            )
            raise InputError(
                f"The loss, {describe(loss.op)}, holds a sum over rows, and batches are averaged. "
                f"{advice} {_AS_THEY_ARE}"
            )


def _check_worker(by_values: Sequence[_Count], totals: Totals, inputs: Sequence[tf.Tensor]) -> None:
    """It cannot see the others' batches, so nothing but the leading size may decide its counts."""
    is_time_major = any(
        t.shape[:1].is_fully_defined() and not t.shape.is_fully_defined() for t in inputs
    )
    suspects = [each.op for each in by_values]
    for op in (tensor.op for tensor in totals.means if tensor.op.type == "Mean"):
        shape = op.inputs[0].shape
        if is_time_major or (shape.rank and shape.as_list().count(None) > 1):
            suspects.append(op)
    if suspects:
        raise InputError(
            f"Workers count for their feeds' leading size, but {describe(suspects[0])} may count "
            "something else, as a masked or time-major mean does. Pass "
            "hvp_tf.Batches([feed], weights=[count]), with the count that this worker's mean "
            "divides by."
        )


def _check_count(count: _Count, values: np.ndarray, rows: np.ndarray) -> None:
    each_row = values / rows**count.power
    if np.allclose(each_row, each_row[0], rtol=1e-5, atol=0, equal_nan=True):
        return
    if count.power != 1 or values.shape[1] != 1:
        raise InputError(
            f"The loss uses {describe(count.op)}, which is taken over each batch and differs "
            "between them. Compute it over all the rows and feed it, or pass one batch. "
            + _AS_THEY_ARE
        )
    weights = np.array2string(values[:, 0], separator=", ", threshold=64, max_line_width=2**20)
    raise InputError(
        "Batches are averaged by their leading size, but the loss counts something else in "
        f"{describe(count.op)}, as a masked or time-major mean does. If all its terms divide by "
        f"that count, pass hvp_tf.Batches(feeds, weights={weights}). If not, pass one batch."
    )
