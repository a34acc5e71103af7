"""The loops of one copy of a model, opened and closed once for all who differentiate it."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Moving, Repeating
from hvp_tf.compile.loops.closing import closed
from hvp_tf.compile.loops.opening import Opener
from hvp_tf.compile.loops.ties import Ties
from hvp_tf.graph.walk import Key, descendants, key


class Sequences:
    """Differentiate what is `opened` with the `ties`, and run only what has been `closed`."""

    def __init__(self, leaves: Sequence[tf.Tensor]) -> None:
        self._leaves, self.ties = leaves, Ties()
        self._open = Opener(leaves, self.ties)
        self._closed: dict[Key, Any] = {}
        self._answers: dict[tuple[Key, ...], list[tf.Tensor]] = {}

    def opened(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        asked = tuple(map(key, tensors))
        if asked not in self._answers:  # Even a refusal takes a copy of the loop's body.
            self._answers[asked] = self._open(tensors)
        return self._answers[asked]

    def closed(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not self.ties:
            return list(tensors)
        return closed(tensors, self.ties, self._closed, Repeating(), keeps_ports=True)

    def moved(
        self,
        tensors: Sequence[tf.Tensor],
        substitutes: Sequence[tuple[tf.Tensor, tf.Tensor]],
        copier: Moving,
    ) -> list[tf.Tensor]:
        """Closed copies of opened `tensors`, with `substitutes` for the leaves."""
        ops = self.ties.ancestors(tensors) if self.ties else []
        moving = descendants([*(leaf.op for leaf in self._leaves), *self.ties], ops)
        held = [op.outputs[0] for op in ops if op in moving and copier.held_inputs(op)]
        known = {key(old): new for old, new in [*substitutes, *zip(held, self.closed(held))]}
        # A branch that holds something still reads the opened original.
        return self.closed(closed(tensors, self.ties, known, copier))
