"""Runs programs in a session, on one feed or on batches, alone or in a team."""

from __future__ import annotations

import copy
import dataclasses
import threading
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.runtime import sessions
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.cache import BatchCache, Shared
from hvp_tf.runtime.callables import aligned
from hvp_tf.runtime.draws import require_repeated
from hvp_tf.runtime.feeds import CHANGED, Feed, Feeds, as_batches, is_empty, is_single, weighted
from hvp_tf.runtime.holding import held
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.team import Team


class Setting(NamedTuple):
    """What a runner runs on. `frozen` has values that stand for the variables' own."""

    feeds: Feeds
    session: Any
    team: Team
    frozen: Mapping[tf.Operation, np.ndarray] | None = None


class Visit(NamedTuple):
    """Runs programs on one batch. What is added to `feed` spares later runs its computation."""

    cache: BatchCache
    feed: Feed

    def __call__(self, program: Program, *inputs: np.ndarray) -> list[Any]:
        return self.cache.run(self.feed, program, inputs)


class Runner:
    """All its runs on one batch see the same draws. `common` is fed to each, unless its batch is.

    The first run on a batch fetches the draws of all the `programs`, and the residuals of those in
    `ahead`. Other residuals are kept at their first use, unless nothing is `ahead`. On several
    batches they are kept only while they fit in the batches' budget. A product's stay in
    TensorFlow's memory, until the runner is dropped.

    `averaging` vouches for the way in which the batches are combined. A `lasting` runner outlives
    the user's call, so it takes its own copy of their arrays.
    """

    def __init__(
        self,
        point: Point,
        feeds: Feeds,
        session: Any,
        programs: Sequence[Program] = (),
        ahead: Sequence[Program] = (),
        *,
        team: Team | None = None,
        common: Feed | None = None,
        averaging: Averaging | None = None,
        lasting: bool = False,
        measures: bool = False,
        frozen: Mapping[tf.Operation, np.ndarray] | None = None,
    ) -> None:
        self._point, self._graph = point, point.layout.graph
        self._session = sessions.resolve(session, self._graph)
        self._team = team or Team()
        self._weight = self._team.weight(feeds, self._graph)
        # A worker with no rows only takes part in exchanges.
        self.is_idle = self._weight == 0 or (self._weight is None and is_empty(feeds))
        batches = as_batches({} if self.is_idle and is_empty(feeds) else feeds, self._graph)
        may_shuffle = False
        if averaging and not self.is_idle:
            averaging.check(feeds, self._session, self._team)
            is_stream = not isinstance(batches.feeds, Sequence)
            has_draws = any(each.draws for each in programs)
            may_shuffle = is_stream and not has_draws and averaging.ignores_order(batches)
        self._batches = held(batches, self._graph, lasting=lasting, any_order=may_shuffle)
        self.is_single = is_single(self._batches)
        self._only: list[tuple[Feed, float]] = []
        self._weights: list[float] = []
        self._count: int | None = None
        self._shared = Shared(
            self._session,
            is_plain=sessions.is_plain(self._session),
            programs=() if self.is_idle else programs,
            ahead=() if self.is_idle else ahead,
            common=aligned(common or {}),
            frozen=dict(frozen or {}),
            keeps=bool(ahead) and not self.is_idle,
            room=None if self.is_single else self._batches.keep_bytes,
            is_stream=not isinstance(self._batches.feeds, Sequence),
            measures=measures or not self.is_single,
        )
        self._caches: dict[int, BatchCache] = {}
        self._repeated: set[Program] = set()
        self._lock = threading.RLock()
        # A session goes through its whole graph again whenever that has grown.
        for program in self._shared.ahead:
            if program.stored:
                program.stored()

    @property
    def setting(self) -> Setting:
        return Setting(self._batches, self._session, self._team, self._shared.frozen)

    @property
    def kept_bytes(self) -> int:
        """Of the first batch and its residuals, if the runner `measures` them."""
        return self._cache(0).bytes

    def given(self, values: Feed) -> Runner:
        """A runner with the same draws, that feeds `values` too and keeps its own residuals."""
        other, common = copy.copy(self), {**self._shared.common, **values}
        other._shared = dataclasses.replace(self._shared, common=common, keeps=True, ahead=())
        other._caches = {}
        return other

    def forget(self) -> None:
        """Drops the residuals, and keeps the draws."""
        self._caches = {}

    def together(self, *programs: Program, freeze: bool = False) -> list[list[Any]]:
        """The outputs of several programs, in one run on the first batch. No input is fed.

        With `freeze`, this run and all later ones see the variables as they are now.
        """
        with self._lock:
            batch = self._first_batch()
            if freeze:
                self._shared.freeze(batch)
            return self._cache(0).together(batch, programs)

    def first(self, program: Program, *inputs: Any) -> list[Any]:
        """The outputs on the first batch alone."""
        with self._lock:
            return self._cache(0).run(self._first_batch(), program, inputs)

    def is_valid(self, program: Program) -> bool:
        """On the first batch."""
        with self._lock:
            return self.is_idle or self._cache(0).chosen(self._first_batch(), program) is program

    def each(
        self, program: Program, inputs: Callable[[int], Sequence[Any]], take: Callable[..., Any]
    ) -> None:
        """Calls `take(outputs, weight)` for one batch after another. `inputs` gets its number."""
        with self._lock:
            count = self._count or 0
            is_kept = count and all(self._cache(index).holds(program) for index in range(count))
            batches = [({}, weight) for weight in self._weights] if is_kept else self._each_batch()
            for index, (batch, weight) in enumerate(batches):
                take(self._cache(index).run(batch, program, inputs(index)), weight)

    def visits(self, *ahead: Program, keeps: bool = True) -> Iterator[tuple[Visit, float]]:
        """Each batch with its weight, for several runs. Their residuals are dropped afterwards."""
        shared = dataclasses.replace(self._shared, keeps=keeps, ahead=ahead, room=None)
        for index, (batch, weight) in enumerate(self._each_batch()):
            yield Visit(BatchCache(shared, index), aligned(batch)), weight

    @property
    def divisor(self) -> float:
        """Of the batches' weighted sum, once all have been read."""
        return sum(self._weights) if self._batches.reduction == "mean" else 1.0

    def total(self, program: Program, *inputs: Any, name: str = "") -> list[np.ndarray]:
        """The weighted mean or sum of each output, over every batch of every process."""
        if self.is_idle:
            values = [_zeros(tensor, inputs) for tensor in program.outputs]
        else:
            values = self._own_total(program, inputs)
            if program.doubtful and program not in self._repeated and any(map(np.any, inputs)):
                require_repeated(values, self._own_total(program, inputs), program.doubtful[0])
                self._repeated.add(program)
        return self.combined(values, inputs, name)

    def combined(self, values: list[Any], inputs: Sequence[Any], name: str) -> list[np.ndarray]:
        """The weighted mean or sum over the processes, of what each has made of `inputs`."""
        if self._team.is_alone:
            return values
        packed = np.concatenate([np.ravel(value) for value in values])
        common = inputs or list(self._shared.common.values())
        packed = self._team.combine(packed, self._weight, f"combine {name}", common)
        pieces = np.split(packed, np.cumsum([np.size(value) for value in values[:-1]]))
        return [piece.reshape(np.shape(v)).astype(v.dtype) for piece, v in zip(pieces, values)]

    def consensus(self, function: Callable[[np.ndarray], Any], argument: np.ndarray) -> np.ndarray:
        """The mean of what each process makes of one vector, so that all go on alike."""
        weight = float(not self.is_idle) if self._weight is None else self._weight
        result = np.asarray(function(argument) if weight else argument, argument.dtype)
        return self._team.combine(result, weight, "average a result", [argument])

    def _own_total(self, program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
        return self.first(program, *inputs) if self.is_single else self._sum(program, inputs)

    def _sum(self, program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
        totals: list[Any] = [0.0] * len(program.outputs)

        def add(values: Sequence[Any], weight: float) -> None:
            totals[:] = [t + weight * np.asarray(v, np.float64) for t, v in zip(totals, values)]

        self.each(program, lambda _: inputs, add)
        dtypes = [tensor.dtype.as_numpy_dtype for tensor in program.outputs]
        return [np.asarray(total / self.divisor, dtype) for total, dtype in zip(totals, dtypes)]

    def _cache(self, index: int) -> BatchCache:
        if index not in self._caches:
            self._caches[index] = BatchCache(self._shared, index)
        return self._caches[index]

    def _first_batch(self) -> Feed:
        return next(self._each_batch())[0]

    def _each_batch(self) -> Iterator[tuple[Feed, float]]:
        if self._only:
            yield self._only[0]
            return
        for index, (batch, weight) in enumerate(weighted(self._batches, self._graph)):
            for tensor in batch:
                if isinstance(tensor, tf.Tensor) and self._point.replaces(tensor):
                    raise InputError(
                        f"Cannot feed {tensor.name!r}: it is computed from the parameters, so it "
                        "has no one value as they move. Write the loss against a placeholder."
                    )
            if index == len(self._weights) and index != self._count:
                self._weights.append(weight)
            if self._weights[index : index + 1] != [weight]:
                raise InputError(CHANGED)
            if self.is_single:  # It is held anyway, so later runs need not check it again.
                self._only.append((aligned(batch), weight))
            yield self._only[0] if self._only else (batch, weight)
        if index + 1 != len(self._weights):
            raise InputError(CHANGED)
        self._count = index + 1


def _zeros(output: tf.Tensor, inputs: Sequence[Any]) -> np.ndarray:
    """An output of a free size holds products, one for each vector."""
    shape = output.shape.as_list() if output.shape.is_fully_defined() else np.shape(inputs[0])
    return np.zeros(shape, output.dtype.as_numpy_dtype)
