"""Refuses batches whose losses, combined in the default way, are not the loss of all their rows."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Sequence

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
from hvp_tf.runtime.feeds import (
    Batches,
    Feed,
    Feeds,
    is_empty,
    is_single,
    listed,
    row_inputs,
    weighted,
)
from hvp_tf.runtime.team import Team

_AS_THEY_ARE = (
    "To average the batches' losses all the same, give each one's weight with "
    "hvp_tf.Batches(feeds, weights=...)."
)


class _Study:
    """How the `losses` depend on the `rows`, which are the inputs that hold them."""

    def __init__(self, point: Point, losses: Sequence[tf.Tensor], rows: frozenset[Key]) -> None:
        def values() -> list[tf.Tensor]:
            ends = [(point[t.op.inputs[0]], point[t]) for t in self.means]
            sizes = [tf.size(terms) // tf.maximum(tf.size(mean), 1) for terms, mean in ends]
            return [tf.cast(t, tf.float64) for t in [point[t] for t in totals.counts] + sizes]

        self.inputs = [op.outputs[index] for op, index in rows]
        self.totals = totals = Totals(losses, self.inputs, sources(point.layout))
        self.means = [tensor for tensor in totals.means if tensor.op.type == "Mean"]
        # Each count must be in proportion to this power of the batch's rows. A mean has one too.
        self.counts = [(t.op, max(totals[t].powers)) for t in totals.counts]
        self.counts += [(tensor.op, 1) for tensor in self.means]
        self.values = Lazy(point.layout.graph, "counts", values, late=True)
        # The counts that depend on the data's values, and not just on their shapes.
        masked = [t.op for t in totals.counts if totals[t].reads_values]
        self.masked = [op for op, _ in self.counts] if totals.selects_rows else masked


class Averaging:
    """Of the user's `losses`, which `point` has copied. Explicit weights are taken as they are."""

    def __init__(self, point: Point, losses: Sequence[tf.Tensor]) -> None:
        self._losses, self._graph = losses, point.layout.graph
        self._studies = functools.lru_cache(maxsize=None)(functools.partial(_Study, point, losses))

    def check(self, feeds: Feeds, session: Any, team: Team | None = None) -> None:
        is_shared = bool(team and team.is_cluster and not team.is_alone)
        if feeds is None or is_empty(feeds) or (is_single(feeds) and not is_shared):
            return
        batches = listed(feeds)
        if batches.weights is not None:
            return
        each = functools.partial(weighted, batches, self._graph, may_be_empty=is_shared)
        study = self._study(each())
        if batches.reduction == "sum":
            return _check_sum(study.totals)
        _check_mean(study.totals, self._losses)
        if is_shared:
            _check_worker(study)
        shapes = (frozenset((t, np.shape(f[t])[1:]) for t in row_inputs(f)) for f, _ in each())
        if study.masked or (study.counts and len(set(shapes)) > 1):
            session, values = sessions.resolve(session, self._graph), study.values()
            found = [(rows, *sessions.run(session, values, feed)) for feed, rows in each()]
            rows, *columns = zip(*found)
            for (op, power), column in zip(study.counts, columns):
                width = max(map(np.size, column))
                table = np.array([np.resize(part, width) for part in column])
                _check_count(op, power, table, np.c_[list(rows)])

    def ignores_order(self, batches: Batches) -> bool:
        """Whether it is all the same which rows share a batch."""
        if batches.weights is not None:
            return False
        study = self._study(weighted(batches, self._graph, may_be_empty=True))
        totals = study.totals
        return not (totals.has_statistics or totals.obstacle or totals.selects_rows or study.masked)

    def _study(self, feeds: Iterator[tuple[Feed, float]]) -> _Study:
        first, _ = next(feeds, ({}, 0))
        return self._studies(frozenset(map(key, row_inputs(first))))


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


def _check_worker(study: _Study) -> None:
    """It cannot see the others' batches, so nothing but the leading size may decide its counts."""
    shapes, suspects = [tensor.shape for tensor in study.inputs], list(study.masked)
    is_time_major = any(s[:1].is_fully_defined() and not s.is_fully_defined() for s in shapes)
    for op in (tensor.op for tensor in study.means):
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


def _check_count(op: tf.Operation, power: int, values: np.ndarray, rows: np.ndarray) -> None:
    each_row = values / rows**power
    if np.allclose(each_row, each_row[0], rtol=1e-5, atol=0, equal_nan=True):
        return
    if power != 1 or values.shape[1] != 1:
        raise InputError(
            f"The loss uses {describe(op)}, which is taken over each batch and differs "
            "between them. Compute it over all the rows and feed it, or pass one batch. "
            + _AS_THEY_ARE
        )
    weights = np.array2string(values[:, 0], separator=", ", threshold=64, max_line_width=2**20)
    raise InputError(
        "Batches are averaged by their leading size, but the loss counts something else in "
        f"{describe(op)}, as a masked or time-major mean does. If all its terms divide by "
        f"that count, pass hvp_tf.Batches(feeds, weights={weights}). If not, pass one batch."
    )
