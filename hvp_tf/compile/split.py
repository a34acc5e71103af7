"""Splits a computation into what moves with some inputs, and what is fixed whatever they are."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import ancestors, descendants, frontier


class Split:
    """Of the `ops` behind `results`, those are `moving` that are a source or wait for one.

    A caller who has those `ops` already may pass them, to spare a walk.
    """

    def __init__(
        self,
        results: Sequence[tf.Tensor],
        sources: Iterable[tf.Operation],
        ops: Sequence[tf.Operation] | None = None,
    ) -> None:
        self._results = results
        self.ops = ancestors(results) if ops is None else ops
        self.moving = descendants(sources, self.ops)

    def residuals(self, can_keep: Callable[[tf.Tensor], bool]) -> list[tf.Tensor]:
        """The last fixed tensors on the way to the results, among those that the caller can keep.

        Once they are known, only the ops after them need to run.
        """
        return frontier(self._results, lambda t: t.op not in self.moving and can_keep(t))
