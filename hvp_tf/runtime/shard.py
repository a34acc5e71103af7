"""One process's part of the rows of a step."""

from __future__ import annotations

import zlib
from typing import Any, Sequence

import numpy as np

from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.graph.walk import key
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feed, Feeds
from hvp_tf.runtime.passes import Passes
from hvp_tf.runtime.team import Team


def pull(point: Point, remote: Sequence[tf.Tensor], session: Any, team: Team) -> Feed:
    """The `remote` tensors' values, fetched from the servers once all have come to the step."""
    names = [variable.name for variable in point.layout]
    team.meet(f"step {names[0]} and the rest (list {zlib.crc32(repr(names).encode()):x})")
    remote = list({key(tensor): tensor for tensor in remote}.values())
    return dict(zip(remote, sessions.run(session, remote) if remote else ()))


class Shard(Passes):
    """Passes whose results are combined over a team, at one copy of the shared variables."""

    def __init__(self, point: Point, feeds: Feeds, session: Any, team: Team, pulled: Feed) -> None:
        super().__init__(point, feeds, session)
        self.hold(pulled)
        self._team = team
        self._weight = team.weight(feeds, self._graph)
        # Whether one run sees every row.
        self.is_whole = self.is_single and team.is_alone

    def with_feeds(self, feeds: Feeds) -> Shard:
        return Shard(self._point, feeds, self._session, self._team, self._held)

    def total(
        self, name: str, tensors: Sequence[tf.Tensor], extra: Feed | None = None
    ) -> list[np.ndarray]:
        """Each tensor over every batch of every process, in one exchange."""
        values = self.combined(tensors, extra)
        if self._team.is_alone:
            return values
        packed = np.concatenate([np.ravel(value) for value in values])
        common = list((extra or self._held).values())
        packed = self._team.combine(packed, self._weight, f"combine {name}", common)
        pieces = np.split(packed, np.cumsum([np.size(value) for value in values[:-1]]))
        return [piece.reshape(np.shape(v)).astype(v.dtype) for piece, v in zip(pieces, values)]

    def consensus(self, result: Any, argument: np.ndarray) -> np.ndarray:
        """The mean of what each process made of one vector, so that all go on alike."""
        weight = 1.0 if self._weight is None else self._weight
        result = np.asarray(result, argument.dtype)
        return self._team.combine(result, weight, "average a result", [argument])
