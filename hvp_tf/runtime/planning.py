"""Decides whether rows may be cut into batches, so that the loss stays that of them all."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import Once
from hvp_tf.runtime.agreement import nudged
from hvp_tf.runtime.feeds import Feed
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.shares import Shares, Tensors


class Cut(NamedTuple):
    """Batches of at `most` so many rows."""

    most: int
    # Whether they take the loss of `Shares`, or else the user's own.
    is_shared: bool = False
    # Whether any other cut would give the same loss.
    is_free: bool = False


class CannotCutError(InputError):
    """Its text is the reason, which the caller puts into a sentence."""


class Planner:
    """For a `loss` whose `inputs` hold the rows. The session is ours, so it may write `params`."""

    def __init__(
        self, loss: tf.Tensor, inputs: Tensors, params: FlatParams, session: Any, outputs: Any = ()
    ) -> None:
        self._params, self._session = params, session
        self.shares = Once(lambda: Shares(loss, inputs, params, outputs))
        self._passed: set[int] = set()

    def plan(
        self, rows: int, asked: int, wanted: int, can_cut: Callable[[], bool], *, training: bool
    ) -> Cut:
        """The user has `asked` for batches of so many of the `rows`, and memory for `wanted`.

        In `training`, batch norm takes each batch's own statistics, so only the user may cut.
        """
        shares = self.shares()
        if not shares.obstacle:
            if training and shares.totals.has_statistics:
                return Cut(asked, is_shared=True)
            if can_cut():
                return Cut(wanted, is_shared=True, is_free=True)
        if asked < rows:
            raise CannotCutError(
                f"because of {shares.obstacle}" if shares.obstacle else "since its rows interact"
            )
        return Cut(asked)

    def agrees_in_parts(
        self, feed: Callable[[int, int], Feed], rows: Sequence[int], each: tf.Tensor | None = None
    ) -> bool:
        """`Shares.is_true_to`, for parts with so many `rows`. `feed` takes a start and a stop.

        It is tested at nearby weights, since zeros can hide how rows interact. Until it has passed
        once, it is also tested at the present ones.
        """
        ends, present = np.cumsum([0, *rows]).tolist(), self._params.get(self._session)
        arguments = feed(0, ends[-1]), list(map(feed, ends, ends[1:])), rows, self._session, each
        moved = self._params.flatten(list(map(nudged, self._params.unflatten(present))))
        self._params.set(moved, self._session)
        try:
            holds = self.shares().is_true_to(*arguments)
        finally:
            self._params.set(present, self._session)
        if holds and (id(each) in self._passed or self.shares().is_true_to(*arguments)):
            self._passed.add(id(each))
            return True
        return False


def some_places(rows: int, count: int) -> np.ndarray:
    """Of `count` rows from all over the data, which may be sorted."""
    return np.sort(np.random.RandomState(0).choice(rows, count, replace=False))


def unequal_parts(rows: int) -> list[int]:
    """Equal ones would hide a wrong weighting."""
    first = max(rows // 3, 1)
    return [first, rows - first]
