"""Repeated passes over the same data, which see the same random draws and input batches."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph import effects
from hvp_tf.graph.constructs import Construct, Reader
from hvp_tf.graph.plan import Plan
from hvp_tf.graph.point import Point
from hvp_tf.graph.walk import ancestors, descendants, key
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feed, Feeds, as_batches, is_single, weighted

_CHANGED = (
    "The batches changed between two passes. They must give the same feeds, in the same order, "
    "each time that they are iterated."
)


def can_pin(tensor: tf.Tensor) -> bool:
    """Whether a tensor's value can be fetched in one run and fed in the next."""
    graph = tensor.graph
    is_plain = tensor.dtype.base_dtype not in (tf.resource, tf.variant)
    return is_plain and graph.is_feedable(tensor) and graph.is_fetchable(tensor.op)


def draws(point: Point, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """What `tensors` are computed from that changes from run to run."""
    reader = Reader()
    plan = Plan(tensors, (), reader)
    moving = descendants([leaf.op for leaf in point.leaves], plan.ops)

    def changes(op: tf.Operation) -> bool:
        if op.type in (
            "PyFunc",
            "EagerPyFunc",
        ):  # It may load data, unless it is part of the model.
            return op not in moving
        return effects.is_random(op) or effects.consumes_input(op)

    found: list[tf.Tensor] = []
    for step in plan.steps:
        if isinstance(step, Construct):
            inside = [op for b in step.bodies for op in ancestors(b.results, b.arguments)]
        else:
            inside = reader.nested_ops(step) if compat.is_stateful(step) else []
        results = [t for t in step.outputs if t is not None and key(t) in plan.used]
        is_model = len(inside) > 1 and any(tensor.op in moving for tensor in results)
        if any(map(changes, inside)) and not is_model:
            found.extend(filter(can_pin, results))
    return found


def variable_reads(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The values of variables that `tensors` are computed from."""
    kinds = ("ReadVariableOp", "Variable", "VariableV2")
    return [
        op.outputs[0] for op in ancestors(tensors) if op.type in kinds and can_pin(op.outputs[0])
    ]


class Passes:
    """Evaluates tensors built on `point` over `feeds`.

    The first pass records the `pinned` tensors of each batch, and later passes feed them back.
    """

    def __init__(
        self, point: Point, feeds: Feeds, session: Any, pinned: Sequence[tf.Tensor] = ()
    ) -> None:
        self._point = point
        self._graph = point.layout.graph
        self._batches = as_batches(feeds, self._graph)
        self._session = sessions.resolve(session, self._graph)
        self._pinned = list(pinned)
        # The weight and the pinned values of each batch.
        self._seen: list[tuple[float, Feed]] = []
        self._count: int | None = None
        self.is_single = is_single(self._batches)

    def pin(self, tensors: Sequence[tf.Tensor]) -> None:
        """Adds to what the first pass records."""
        self._pinned.extend(tensors)

    def first(self, fetches: Any, extra: Feed | None = None) -> Any:
        """`fetches` on the first batch alone."""
        return next(self._runs(fetches, extra))[0]

    def combined(self, tensors: Sequence[tf.Tensor], extra: Feed | None = None) -> list[np.ndarray]:
        """The weighted mean or sum of each tensor over the batches."""
        if self.is_single:
            return self.first(list(tensors), extra)
        totals: list[Any] = [0.0] * len(tensors)
        weights = []
        for values, weight in self._runs(list(tensors), extra):
            totals = [t + weight * np.asarray(v, np.float64) for t, v in zip(totals, values)]
            weights.append(weight)
        if self._count not in (None, len(weights)):
            raise InputError(_CHANGED)
        self._count = len(weights)
        divisor = sum(weights) if self._batches.reduction == "mean" else 1.0
        return [
            np.asarray(total / divisor, tensor.dtype.as_numpy_dtype)
            for total, tensor in zip(totals, tensors)
        ]

    def _runs(self, fetches: Any, extra: Feed | None) -> Iterator[tuple[Any, float]]:
        for index, (feed, weight) in enumerate(weighted(self._batches, self._graph)):
            self._check_reachable(feed)
            if index == len(self._seen):
                values, pins = sessions.run(
                    self._session, (fetches, self._pinned), {**feed, **(extra or {})}
                )
                self._seen.append((weight, dict(zip(self._pinned, pins))))
            elif weight == self._seen[index][0]:
                feed = {**feed, **self._seen[index][1], **(extra or {})}
                values = sessions.run(self._session, fetches, feed)
            else:
                raise InputError(_CHANGED)
            yield values, weight

    def _check_reachable(self, feed: Feed) -> None:
        for tensor in feed:
            if isinstance(tensor, tf.Tensor) and self._point.replaces(tensor):
                raise InputError(
                    f"Cannot feed {tensor.name!r}: it is computed from the parameters, so it has "
                    "no one value as they move. Write the loss against a placeholder instead."
                )
