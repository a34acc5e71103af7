"""What is remembered of one batch between runs: its draws, its route and its residuals."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.walk import distinct, key
from hvp_tf.runtime import callables, sessions
from hvp_tf.runtime.callables import aligned
from hvp_tf.runtime.draws import Noise, compact
from hvp_tf.runtime.feeds import Feed
from hvp_tf.runtime.holding import mark_of, own_copy
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.store import Entry, Store, StoredProgram, keys_of


@dataclasses.dataclass
class Shared:
    """What the caches of one runner's batches have in common. `Runner` describes the first few."""

    session: Any
    # A wrapper around a session could change it unseen, so nothing is stored in that.
    is_plain: bool
    programs: Sequence[Program]
    ahead: Sequence[Program]
    common: Feed
    frozen: dict[tf.Operation, np.ndarray]
    # Whether residuals are kept at all, and how many more bytes of them. One batch has no limit.
    keeps: bool
    room: int | None
    # A stream may shuffle its rows, and use its arrays again.
    is_stream: bool
    # Whether anybody reads the bytes of what is stored.
    measures: bool
    # By the batch's number.
    draws: dict[int, Feed] = dataclasses.field(default_factory=dict)

    def freeze(self, batch: Feed) -> None:
        """It is a run of its own, or a stored residual might be a variable's very memory."""
        pairs = (pair for each in self.programs for pair in each.reads.items())
        reads = {variable: read for read, variable in pairs if read not in batch}
        values = sessions.run(self.session, [*reads.values()], {**self.common, **batch})
        self.frozen.update(aligned(dict(zip(reads, map(np.array, values)))))


class _Ready(NamedTuple):
    """A program on one batch, whose `outputs` need only its inputs, `feed` and the `entries`."""

    program: Program
    outputs: Sequence[tf.Tensor]
    feed: Feed
    entries: Sequence[Entry] = ()


class BatchCache:
    """Runs programs on one batch. Each call is given the batch, unless this `holds` the program."""

    def __init__(self, shared: Shared, index: int) -> None:
        self._shared, self._draws = shared, shared.draws.setdefault(index, {})
        self._mark: int | None = None
        self._forget()

    def _forget(self) -> None:
        # Residuals and tests of validity on the host, and residuals in TensorFlow's memory.
        self._values: Feed = {}
        self._entries: dict[Store, Entry] = {}
        self._ready: dict[Program, _Ready] = {}
        # The rows to which those belong.
        self._batch: Feed = {}
        self.bytes = 0

    def holds(self, program: Program) -> bool:
        return program in self._ready

    def run(self, batch: Feed, asked: Program, inputs: Sequence[Any]) -> list[Any]:
        if self._is_shuffled(batch):  # The old rows would count twice, and others not at all.
            self._forget()
        if asked not in self._ready:
            program = self.chosen(batch, asked)
            if not self._has_all(batch, program):
                return self._run_and_keep(batch, asked, program, dict(zip(program.inputs, inputs)))
            self._make_ready(self._batch or batch, asked, program)
        ready = self._ready[asked]
        return sessions.call(self._shared.session, lambda inner: self._repeat(inner, ready, inputs))

    def together(self, batch: Feed, programs: Sequence[Program]) -> list[list[Any]]:
        return self._fetch(batch, [each.outputs for each in programs], programs, {})[0]

    def chosen(self, batch: Feed, program: Program) -> Program:
        """`program`, or its fallback if it is not valid for this batch."""
        if program.fallback is None:
            return program
        if self._shared.is_stream and not self._ready:  # Its rows may be others in this pass.
            before, self._mark = self._mark, mark_of(batch)
            if before != self._mark:
                self._values.clear()
        if program.is_valid not in self._values:
            self._values[program.is_valid] = self._fetch(batch, program.is_valid, [program], {})[0]
        return program if self._values[program.is_valid] else program.fallback()

    def _is_shuffled(self, batch: Feed) -> bool:
        if self._shared.room is None or not self._ready:
            return False
        return not all(np.array_equal(value, self._batch.get(t, ())) for t, value in batch.items())

    def _has_all(self, batch: Feed, program: Program) -> bool:
        """Whether all that `program` needs is in the stores already."""
        stored = self._stored(batch, program) if self._entries else None
        if not stored or any(t not in self._draws for t in program.draws_beside(batch)):
            return False
        return bool(stored.stores) and all(store in self._entries for store in stored.stores)

    def _run_and_keep(self, batch: Feed, asked: Program, program: Program, given: Feed) -> Any:
        """Keeps the batch and the residuals, if they fit in the budget."""
        shared, before = self._shared, (dict(self._values), dict(self._entries))
        if shared.room is not None and not (shared.keeps and shared.room > 0):
            return self._fetch(batch, program.outputs, [program], given)[0]
        if shared.is_stream:
            batch = self._batch or {name: own_copy(value) for name, value in batch.items()}
        outputs, size = self._fetch(batch, program.outputs, [program], given, shared.keeps)
        if shared.room is not None:
            shared.room -= size
        if shared.room is None or shared.room >= 0:
            self._make_ready(batch, asked, program)
        else:
            self._values, self._entries = before
        return outputs

    def _make_ready(self, batch: Feed, asked: Program, program: Program) -> None:
        feed, stored = self._feed(batch, [program]), self._stored(batch, program)
        if stored:
            entries = [self._entries[store] for store in stored.stores]
            ready = _Ready(program, stored.outputs, stored.lean(feed, entries), entries)
        else:
            ready = _Ready(program, program.outputs, aligned({**feed, **self._residuals(program)}))
        self._batch, self._ready[asked] = batch, ready

    def _repeat(self, session: Any, ready: _Ready, inputs: Sequence[Any]) -> list[Any]:
        lost = [entry for entry in ready.entries if not entry.is_in(session)]
        if lost:  # A monitored session has recovered.
            _run_and_fill(session, [], self._feed(self._batch, [ready.program]), lost)
        feed = {**ready.feed, **dict(zip(ready.program.inputs, inputs))}
        return callables.run(session, ready.outputs, feed)

    def _stored(self, batch: Feed, program: Program) -> StoredProgram | None:
        """None where the residuals come to the host."""
        shared = self._shared
        if not (program.stored and shared.keeps and shared.is_plain):
            return None
        stored = program.stored()
        is_seen = stored.honours([*shared.common, *batch, *program.reads, *program.draws])
        return stored if is_seen else None

    def _fetch(
        self,
        batch: Feed,
        fetches: Any,
        programs: Sequence[Program],
        given: Feed,
        keeps: bool = False,
    ) -> tuple[Any, int]:
        """Also records new draws, and residuals if it `keeps` them. Gives their bytes too."""
        shared, draws = self._shared, self._new_draws(batch, programs)
        feed, keeping = self._feed(batch, programs), list(programs) if keeps else []
        for program in keeping:
            feed.update(self._residuals(program))
        tests = []
        if not given:  # Inputs may move the point.
            tests = [each.is_valid for each in shared.ahead if each.fallback]
            keeping += shared.ahead if shared.room is None else ()
        new, entries = self._missing(batch, keeping, tests)
        # A tensor that is fed and stored counts once.
        stores = [each.store for each in entries if shared.measures]
        shapes = {t: s for store in stores for t, s in store.shapes.items() if t not in feed}
        wanted, fed = (fetches, draws, new, [*shapes.values()]), {**feed, **given}
        outputs, drawn, values, sizes = sessions.call(
            shared.session, lambda inner: _run_and_fill(inner, wanted, fed, entries)
        )
        self._draws.update(aligned(dict(zip(draws, drawn))))
        self._values.update(aligned(dict(zip(new, values))))
        self._entries.update((entry.store, entry) for entry in entries)
        on_host = sum(getattr(value, "nbytes", 0) for value in (*feed.values(), *values))
        in_stores = sum(t.dtype.size * int(size.prod()) for t, size in zip(shapes, sizes))
        self.bytes = max(self.bytes, on_host + in_stores)
        return outputs, on_host + in_stores

    def _missing(
        self, batch: Feed, programs: Sequence[Program], tests: Sequence[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[Entry]]:
        """What to fetch and what to fill, to have the programs' residuals and the `tests`."""
        tensors, stores = list(tests), []
        for program in programs:
            stored = self._stored(batch, program)
            stores += stored.stores if stored else []
            tensors += [] if stored else program.residuals
        entries = [Entry(store) for store in dict.fromkeys(stores) if store not in self._entries]
        return distinct(tensor for tensor in tensors if tensor not in self._values), entries

    def _new_draws(self, batch: Feed, programs: Sequence[Program]) -> list[tf.Tensor]:
        """Those that the next run must fetch."""
        known = (*self._shared.programs, *programs)
        draws = distinct(t for p in known for t in p.draws_beside(batch) if t not in self._draws)
        if not draws or self._shared.room is None:
            return draws
        # Of several batches only seeds are kept, so even the next run must use those.
        values = sessions.run(self._shared.session, draws, self._feed(batch, programs))
        for tensor, value in zip(draws, values):
            is_read = any(key(tensor) in each.behind_draws for each in known)
            self._draws.update(aligned({tensor: value if is_read else compact(tensor, value)}))
        return []

    def _feed(self, batch: Feed, programs: Sequence[Program]) -> Feed:
        shared = self._shared
        known = (*shared.programs, *programs) if shared.frozen else ()
        reads = (pair for each in known for pair in each.reads.items())
        frozen = {read: shared.frozen[v] for read, v in reads if v in shared.frozen}
        drawn = {t: v.draw() if isinstance(v, Noise) else v for t, v in self._draws.items()}
        return {**frozen, **shared.common, **batch, **drawn}

    def _residuals(self, program: Program) -> Feed:
        """Those that are on the host."""
        return {t: self._values[t] for t in program.residuals if t in self._values}


def _run_and_fill(session: Any, fetches: Any, feed: Feed, entries: Sequence[Entry]) -> Any:
    for entry in entries:
        entry.expect(session)
    fills = [entry.store.fill for entry in entries]
    outputs, _ = callables.run(session, (fetches, fills), {**feed, **keys_of(entries)})
    for entry in entries:
        entry.confirm(session)
    return outputs
