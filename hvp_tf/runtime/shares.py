"""Rewrites a loss so that its mean over batches, weighted by their rows, is that of all the rows.

Each count, such as a mask's sum, is fed its total over all the batches. Each sum that moves is
scaled up from the batch's rows to all of them. The loss is linear in those sums, and so it and its
derivatives are right on average, whatever else it holds.
"""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import constructs
from hvp_tf.graph.constructs import Plan
from hvp_tf.graph.copier import Copier, clone
from hvp_tf.graph.layout import Layout, sources
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.graph.walk import Key, ancestors, key
from hvp_tf.rules.ops.sampling import is_draw
from hvp_tf.rules.terms import row_parts
from hvp_tf.rules.totals import Totals
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake, agrees, rounding_of
from hvp_tf.runtime.draws import can_pin
from hvp_tf.runtime.feeds import Feed

Tensors = Sequence[tf.Tensor]
_CONTROL = (*constructs.ENTER, *constructs.MERGE, *constructs.SWITCH)


class Shares:
    """`loss` is the new one, which needs `extras` fed. `obstacle` says why it may be wrong."""

    def __init__(self, loss: tf.Tensor, rows: Tensors, layout: Layout, outputs: Tensors) -> None:
        self._original, self._graph = loss, layout.graph
        self.totals = totals = Totals([loss], rows, sources(layout))
        self.obstacle = totals.obstacle and describe(totals.obstacle)
        (growth,) = totals.losses
        self._is_sum = growth.powers == {1}
        # By the number of counts that each is computed from: a batch's own, and its placeholder.
        self._counts: dict[int, list[tuple[tf.Tensor, tf.Tensor]]] = {}
        # The sums that move.
        self._sums: list[tf.Tensor] = []
        network = set(ancestors([*rows, *outputs]))
        self._row_parts = Once(lambda: [row_parts(each, network, totals) for each in self._sums])
        with hoisted(self._graph, "shares"):
            # All the rows, and this batch's.
            self._all, self._own = (tf.placeholder(tf.float64, []) for _ in "ab")
            self._copies: dict[Key, tf.Tensor] = {}
            self._rewrite()
        self.loss = self[loss]

    def __getitem__(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._copies.get(key(tensor), tensor)

    def extras(self, feeds: Iterable[Feed], rows: Sequence[int], session: Any) -> list[Feed]:
        """What to feed beside each batch. This takes a pass over them."""
        whole = np.float64(sum(rows))
        extras: list[Feed] = [{self._all: whole, self._own: np.float64(size)} for size in rows]
        for _, pairs in sorted(self._counts.items()):
            counts, places = zip(*pairs)
            totals: Any = [0.0] * len(pairs)
            for feed, extra in zip(feeds, extras):
                found = sessions.run(session, counts, {**feed, **extra})
                totals = [total + np.asarray(each, float) for total, each in zip(totals, found)]
            common = {t: np.asarray(v, t.dtype.as_numpy_dtype) for t, v in zip(places, totals)}
            extras = [{**extra, **common} for extra in extras]
        return extras

    def of_each_row(self) -> tf.Tensor:
        """Each row's loss. Their mean is the loss, or their sum if it has nothing but sums.

        On several rows it is right only if it `has_plain_rows`.
        """
        rows, sums = tf.cast(self._own, tf.int32), self._sums
        zeros = [tf.zeros(total.shape, total.dtype) for total in sums]
        without = Replay([self.loss], zip(sums, zeros), Copier()).results[0]
        losses = tf.fill([rows], without)
        factors = tf.gradients(without, zeros) if sums else ()
        for total, parts, factor in zip(sums, self._row_parts(), factors):
            if factor is not None and parts is None:
                losses += tf.cast(tf.reduce_sum(factor * total), losses.dtype)
            elif factor is not None and parts:
                losses += tf.cast(parts(factor, rows), losses.dtype) * tf.cast(
                    self._own, losses.dtype
                )
        return losses / tf.cast(self._all, losses.dtype) if self._is_sum else losses

    @property
    def has_plain_rows(self) -> bool:
        return all(self._row_parts())

    def is_true_to(
        self,
        whole: Feed,
        parts: Sequence[Feed],
        rows: Sequence[int],
        session: Any,
        each: Any = None,
    ) -> bool:
        """Whether the `parts` give the loss of the `whole`, or else the same `each` of its rows."""
        target = self.loss if each is None else each
        steps = Plan([self._original]).steps
        ops = [step for step in steps if isinstance(step, tf.Operation)]  # None in a branch.
        draws = [op.outputs[0] for op in ops if is_draw(op) and op.outputs[0].dtype.is_floating]
        draws = [tensor for tensor in draws if can_pin(tensor)]

        def calmed(feed: Feed) -> Feed:  # A row's draws depend on its place in the batch.
            values = sessions.run(session, draws, feed) if draws else ()
            return {**feed, **{t: np.full_like(v, 0.99) for t, v in zip(draws, values)}}

        def values(feeds: Sequence[Feed], sizes: Sequence[int]) -> list[Any]:
            pairs = zip(feeds, self.extras(feeds, sizes, session))
            return [sessions.run(session, target, {**feed, **extra}) for feed, extra in pairs]

        def measure(shake: Shake) -> Any:
            found = values([calmed(shake(part)) for part in parts], rows)
            if each is None:
                return np.average(np.array(found, float), weights=rows)
            return np.hstack(found)

        try:
            if each is None:
                expected = sessions.run(session, self._original, calmed(whole))
            else:
                (expected,) = values([calmed(whole)], [sum(rows)])
            if not np.isfinite(expected).all():  # These rows tell nothing.
                return True
            return agrees(measure, expected, rounding_of([self._original]))
        except tf.errors.InvalidArgumentError:
            return False

    def _rewrite(self) -> None:
        totals, scale = self.totals, self._all / self._own
        kinds = totals.sums, totals.means, totals.counts, totals.divisions
        sums, means, counts, divisions = (set(map(key, each)) for each in kinds)
        depths: dict[tf.Operation, int] = {}
        for op in ancestors([self._original]):
            depths[op] = depth = max((depths.get(t.op, 0) for t in op.inputs), default=0)
            outputs = op.outputs
            if any(key(tensor) in self._copies for tensor in op.inputs):
                if op.type in _CONTROL or compat.gradient_override(op) or is_draw(op):
                    self.obstacle = self.obstacle or describe(op)
                    continue
                with tf.control_dependencies(op.control_inputs):
                    outputs = clone(op, [self[tensor] for tensor in op.inputs])
            for original, new in zip(op.outputs, outputs):
                new.set_shape(original.shape)
                name = key(original)
                if name in sums:
                    new = self._summed(new, scale)
                elif name in divisions:
                    new = new / tf.cast(scale, new.dtype)
                elif name in means and op.type == "Mean" and original.shape.is_fully_defined():
                    total, size = _sum_and_size(new.op)
                    mean = self._summed(total, scale) / self._counted(size, depth)
                    new = tf.cast(mean, new.dtype)
                elif name in means:
                    if totals[original].powers != {0}:  # A call's parts cannot be scaled apart.
                        self.obstacle = self.obstacle or describe(op)
                    self._sums.append(new)
                elif name in counts:
                    new = self._count(original, new, depth)
                if name in counts or name in means:
                    depths[op] = depth + 1
                if new is not original:
                    self._copies[name] = new

    def _summed(self, total: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        self._sums.append(total)
        return total * tf.cast(scale, total.dtype)

    def _count(self, original: tf.Tensor, own: tf.Tensor, depth: int) -> tf.Tensor:
        if not own.shape.is_fully_defined():
            self.obstacle = self.obstacle or describe(original.op)
            return own
        if own.op.type == "Mean":
            total, size = (self._counted(each, depth) for each in _sum_and_size(own.op))
            return tf.cast(total / size, own.dtype)
        if own.op.type != "Sum" and self.totals[original].powers != {1}:
            self.obstacle = self.obstacle or describe(original.op)
        return self._counted(own, depth)

    def _counted(self, own: tf.Tensor, depth: int) -> tf.Tensor:
        total = tf.placeholder(own.dtype, own.shape, name="count")
        self._counts.setdefault(depth, []).append((own, total))
        return total


def _sum_and_size(mean: tf.Operation) -> tuple[tf.Tensor, tf.Tensor]:
    terms, axes = mean.inputs
    terms = terms if terms.dtype == tf.float64 else tf.cast(terms, tf.float32)
    total = tf.reduce_sum(terms, axes, keepdims=mean.get_attr("keep_dims"))
    total.set_shape(mean.outputs[0].shape)
    return total, tf.cast(tf.size(terms) // total.shape.num_elements(), total.dtype)
