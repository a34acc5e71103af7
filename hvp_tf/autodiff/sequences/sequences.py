"""The loops of one copy of a model, opened and closed once for all who differentiate it."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.autodiff.copiers import Repeating
from hvp_tf.autodiff.sequences.closing import closed
from hvp_tf.autodiff.sequences.opening import opened
from hvp_tf.autodiff.sequences.ties import Ties
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key


class Sequences:
    """Differentiate what is `opened` with the `ties`, and run only what has been `closed`."""

    def __init__(self, leaves: Sequence[tf.Tensor]) -> None:
        self._leaves, self.ties = leaves, Ties()
        self._opened: dict[Key, Any] = {}
        self._closed: dict[Key, Any] = {}

    def opened(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return opened(tensors, self._leaves, self.ties, self._opened)

    def closed(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return closed(tensors, self.ties, self._closed, Repeating()) if self.ties else list(tensors)
