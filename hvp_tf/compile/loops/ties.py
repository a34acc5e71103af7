"""Placeholders that stand for tensors which come after them, and derivatives through those."""

from __future__ import annotations

import collections
from typing import Callable, Container, Dict, Mapping, NamedTuple, Optional, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, key, post_order, producers
from hvp_tf.rules.paths import smooth_sources

Parts = Sequence[Optional[tf.Tensor]]
# `tf.gradients` or `push_forward`: takes results, sources, and the seeds or the direction.
Derive = Callable[[Parts, Sequence[tf.Tensor], Parts], Parts]


class Tie(NamedTuple):
    """The placeholder `port` is `source`, `lag` steps ago, and zero where there is no such step.

    Both hold `steps` steps of `rows` rows each. With a lag of 0 they are simply equal.
    """

    port: tf.Tensor
    source: tf.Tensor
    lag: int = 0
    steps: tf.Tensor | None = None
    rows: tf.Tensor | None = None

    @property
    def needs(self) -> list[tf.Tensor]:
        return [self.source, self.steps, self.rows] if self.lag else [self.source]

    def new_port(self) -> tf.Tensor:
        return tf.placeholder(self.port.dtype, self.port.shape, name="port")


class Ties(Dict[tf.Operation, Tie]):
    """By the port's op. `heights` has a loop's `rows`, for each tensor known to hold all of it."""

    def __init__(self) -> None:
        super().__init__()
        self.heights: dict[Key, Key] = {}

    def add(self, tie: Tie) -> None:
        self[tie.port.op] = tie
        if tie.lag:
            self.heights[key(tie.port)] = key(tie.rows)

    def extend(self, other: Ties) -> None:
        self.update(other)
        self.heights.update(other.heights)

    def add_copies(self, ties: Sequence[Tie], copies: Mapping[Key, tf.Tensor]) -> None:
        """Ties the `copies` of these ports as the originals are tied."""
        for tie in ties:
            source = copies.get(key(tie.source), tie.source)
            self.add(tie._replace(port=copies[key(tie.port)], source=source))
        self.heights.update({key(copies[k]): h for k, h in self.heights.items() if k in copies})

    def inputs(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        return self[op].needs if op in self else list(op.inputs)

    def ancestors(
        self, tensors: Sequence[tf.Tensor], given: Container[Key] = ()
    ) -> list[tf.Operation]:
        """The ops that `tensors` need, through the ties too."""
        return post_order(
            producers(tensors, given),
            lambda op: [*producers(self.inputs(op), given), *op.control_inputs],
        )

    def fed_by(self, vector: tf.Tensor, result: tf.Tensor) -> list[Tie]:
        """The ties that lie between the two."""
        ops = self.ancestors([result]) if self else []
        readers: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        for op in ops:
            for tensor in self.inputs(op):
                readers[tensor.op].append(op)
        return [self[op] for op in post_order([vector.op], readers.__getitem__) if op in self]

    def backward(self, derive: Derive, ys: Parts, xs: Sequence[tf.Tensor], seeds: Parts) -> Parts:
        """A source's seed is its port's gradient, moved the other way in time."""
        ties = self.between(xs, ys)
        ports = [tie.new_port() for tie in ties]
        sources, olds = [tie.source for tie in ties], [tie.port for tie in ties]
        found = derive([*ys, *sources], [*xs, *olds], [*seeds, *ports])
        self._tie(ties, ports, found[len(xs) :], -1)
        return found[: len(xs)]

    def forward(self, derive: Derive, ys: Parts, xs: Sequence[tf.Tensor], moves: Parts) -> Parts:
        """A port's tangent is its source's, moved as the source is."""
        ties = self.between(xs, ys)
        ports = [tie.new_port() for tie in ties]
        sources, olds = [tie.source for tie in ties], [tie.port for tie in ties]
        found = derive([*ys, *sources], [*xs, *olds], [*moves, *ports])
        self._tie(ties, ports, found[len(ys) :], 1)
        return found[: len(ys)]

    def _tie(self, ties: Sequence[Tie], ports: Parts, sources: Parts, sign: int) -> None:
        for tie, port, source in zip(ties, ports, sources):
            source = tf.zeros_like(tie.port) if source is None else source
            self.add(tie._replace(port=port, source=source, lag=sign * tie.lag))

    def between(self, xs: Sequence[tf.Tensor], ys: Sequence[tf.Tensor]) -> list[Tie]:
        """The ties through which `ys` change smoothly with `xs`."""
        lagging = [tie for tie in self.values() if tie.lag]
        if not lagging:
            return []
        starts = [*xs, *(tie.port for tie in lagging)]
        parents: dict[Key, list[Key]] = {key(x): [] for x in xs}

        def parents_of(start: Key) -> list[Key]:
            if start not in parents:
                parents[start] = smooth_sources(starts, [self[start[0]].source])
            return parents[start]

        own, needed = set(parents), post_order(smooth_sources(starts, ys), parents_of)
        moving = {each for each in needed if own.intersection(post_order([each], parents_of))}
        return [tie for tie in lagging if key(tie.port) in moving]
