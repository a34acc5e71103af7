"""How the workers exchange vectors in lockstep, and start again together after a fault.

The time between two faults is a *generation*. The chief identifies it by a random number, which it
publishes once the shared variables are ready. In an exchange, each server sums one part of the
workers' vectors. Each worker also records that it has arrived, and the others read that record only
when they are kept waiting. A restarted worker waits for the next generation if it had joined this
one.
"""

from __future__ import annotations

import concurrent.futures
import functools
import json
import secrets
import time
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf.distributed.faults import ClusterError, aborted
from hvp_tf.distributed.link import ABSENT, FINISHED, REFUSED, Keys
from hvp_tf.distributed.links import Links
from hvp_tf.distributed.reducer import Parcel, Reducer
from hvp_tf.distributed.signals import Stopped
from hvp_tf.distributed.tasks import Tasks

_FIRST_GENERATION = 2**32
# What a worker that has not posted yet leaves.
_NO_GENERATION = 1
# In a complaint, in the place of an exchange.
_AT_START = 0
_PAUSE_SECONDS = 0.02


class _Note(NamedTuple):
    # Negated once the worker has left it, and writes nothing more.
    generation: int = 0
    number: int = 0

    @classmethod
    def read(cls, text: bytes) -> _Note:
        return cls(*json.loads(text or b"[]"))

    def write(self) -> bytes:
        return json.dumps(self).encode()

    def has_reached(self, other: _Note) -> bool:
        return self.generation == other.generation and self.number >= other.number


class Rendezvous:
    def __init__(self, tasks: Tasks, links: Links) -> None:
        self._tasks, self._links = tasks, links
        self._me = tasks.task_index
        self._others = [worker for worker in range(tasks.num_workers) if worker != self._me]
        self._generation = self._number = 0
        # Whether this process has taken part in an exchange.
        self._in_step = False
        self._has_met = False
        self._reducers: list[Reducer] = []

    def claim(self, folder: str) -> None:
        """The chief ends any generation, and names its folder, by which a server's job is known."""
        self._links.put({Keys.GENERATION: b"", Keys.COMPLAINT: b""})  # Nobody joins meanwhile.
        (theirs,) = self._links.get([Keys.FOLDER])
        if theirs and json.loads(theirs) != folder:
            raise ClusterError(
                f"The parameter server at {self._tasks.ps_hosts[0]} is left from another job, "
                f"whose checkpoint_dir is {json.loads(theirs) or None}. Stop it, and start this "
                "job's own."
            )
        self._links.put({Keys.FOLDER: json.dumps(folder).encode()})

    def gather(self) -> None:
        """The chief waits until no worker in lockstep can still write."""
        notes = self._links.get([Keys.note(worker) for worker in range(self._tasks.num_workers)])
        posted = [_Note.read(note).generation > 0 for note in notes]
        late = self._others if self._in_step or any(posted) else []
        for _ in self._attempts():
            states = self._states(late)
            late = [
                w for w, (note, beat) in states.items() if note.generation >= 0 and beat != FINISHED
            ]
            if not late:
                return
        raise ClusterError(self._overdue(late, "come back"))

    def release(self) -> None:
        """The chief starts a generation."""
        self._join(_FIRST_GENERATION + secrets.randbelow(2**61))
        self._links.put({Keys.GENERATION: b"%d" % self._generation, Keys.note(0): b""})

    def refuse(self, reason: str) -> None:
        """The chief says why it will start no generation."""
        self._links.put({Keys.COMPLAINT: json.dumps([_AT_START, reason]).encode()})

    def await_chief(self, explain: Callable[[], str]) -> None:
        """Any other worker leaves what it, or the process before it, took part in."""
        (note,) = self._links.get([Keys.note(self._me)])
        left = abs(_Note.read(note).generation) or _NO_GENERATION
        self._links.put({Keys.note(self._me): _Note(-left).write()})
        keys = [Keys.GENERATION, Keys.beat(0), Keys.COMPLAINT]
        found, before = self._links.get(keys[:2])
        for _ in self._attempts():
            current, chief, complaint = self._links.get(keys)
            if chief.startswith(REFUSED):
                raise ClusterError(chief[len(REFUSED) :].decode())
            if complaint and json.loads(complaint)[0] == _AT_START:
                raise ClusterError(f"The chief cannot start. {json.loads(complaint)[1]}")
            # A generation whose chief is dead may be another job's.
            is_led = current != found or (
                (chief + before).isdigit() and int(chief or 0) > int(before or 0)
            )
            if current and ((int(current) != left and is_led) or chief == FINISHED):
                return self._join(int(current))
            before = chief
        states = self._states(self._others)
        late = [
            w for w, (note, _) in states.items() if w and self._in_step and note.generation >= 0
        ]
        raise ClusterError(self._overdue(late or [0], "get ready") + explain())

    def anyone_finished(self) -> bool:
        return FINISHED in self._links.get([Keys.beat(worker) for worker in self._others])

    def exchange(
        self, vector: np.ndarray, weight: float | None, purpose: str, checksum: int
    ) -> np.ndarray:
        """The weighted mean of all the workers' vectors, or with no weight their sum."""
        self._in_step = True
        self._number += 1
        note = _Note(self._generation, self._number)
        claim = json.dumps([purpose, checksum, self._number]).encode()
        sent = np.array(vector, np.promote_types(vector.dtype, np.float32))
        if weight == 0:  # A mean of no rows is NaN, and must count for nothing.
            sent[:] = 0
        servers = range(len(self._tasks.ps_hosts))
        if not self._reducers:
            self._reducers = [Reducer(self._tasks, s, self._generation) for s in servers]
        calls = [
            functools.partial(
                reducer.reduce,
                note.write(),
                Parcel(claim, 1.0 if weight is None else weight, part),
                is_mean=weight is not None,
            )
            for reducer, part in zip(self._reducers, np.array_split(sent, len(servers)))
        ]
        watch = self._watch_chief if self._me else self._watch_others
        replies = self._links.ask(calls, functools.partial(watch, note, purpose, self._deadline()))
        self._has_met = True
        if replies[0].claim:
            raise ClusterError(_disagreement(replies[0].claim))
        if not replies[0].weight:
            raise ClusterError(f"No worker has any rows or weight to {purpose}.")
        return np.concatenate([reply.data for reply in replies]).astype(vector.dtype, copy=False)

    def close(self) -> list[concurrent.futures.Future[None]]:
        reducers, self._reducers = self._reducers, []
        return [reducer.close() for reducer in reducers]

    def _watch_others(self, mine: _Note, purpose: str, deadline: float) -> None:
        late = {w: s for w, s in self._states(self._others).items() if not s[0].has_reached(mine)}
        for worker, (note, _) in late.items():
            if note.generation == -mine.generation:
                raise aborted(f"Worker {worker} was lost.")
        beats = [beat for _, beat in late.values()]
        for worker, beat in zip(late, beats):
            self._stop_without(worker, beat)
        finished = [worker for worker, (_, beat) in late.items() if beat == FINISHED]
        refusals = [beat[len(REFUSED) :].decode() for beat in beats if beat.startswith(REFUSED)]
        if refusals:
            complaint = refusals[0]
        elif finished:
            complaint = _has_finished(f"Worker {finished[0]}", purpose)
        elif time.monotonic() > deadline:
            complaint = self._overdue(late or self._others, f"come to {purpose}")
        else:
            return
        self._links.put({Keys.COMPLAINT: json.dumps([_key(mine), complaint]).encode()})
        raise ClusterError(complaint)

    def _watch_chief(self, mine: _Note, purpose: str, deadline: float) -> None:
        keys = [Keys.COMPLAINT, Keys.GENERATION, Keys.note(0), Keys.beat(0)]
        complaint, current, chief, beat = self._links.get(keys)
        if complaint and json.loads(complaint)[0] == _key(mine):
            raise ClusterError(json.loads(complaint)[1])
        if int(current or 0) != mine.generation:
            raise aborted("The chief has started afresh.")
        self._stop_without(0, beat)
        if beat == FINISHED and not _Note.read(chief).has_reached(mine):
            raise ClusterError(_has_finished("The chief", purpose))
        if time.monotonic() > deadline:
            states = self._states(self._others)
            late = [worker for worker, (note, _) in states.items() if not note.has_reached(mine)]
            raise ClusterError(self._overdue(late or [0], f"come to {purpose}"))

    def _stop_without(self, worker: int, beat: bytes) -> None:
        """After a signal, nobody waits for a worker that has left, died or never come."""
        number, host = self._links.signals.number, self._tasks.worker_hosts[worker]
        if number and (beat in ABSENT or self._links.pulses.is_dead(host, beat)):
            raise Stopped(number, may_save=True)

    def _join(self, generation: int) -> None:
        self.close()
        self._generation, self._number = generation, 0

    def _states(self, workers: Sequence[int]) -> dict[int, tuple[_Note, bytes]]:
        """Each worker's note and heartbeat."""
        keys = [key(worker) for worker in workers for key in (Keys.note, Keys.beat)]
        found = self._links.get(keys)
        pairs = zip(workers, found[::2], found[1::2])
        return {worker: (_Note.read(note), beat) for worker, note, beat in pairs}

    @property
    def _flag(self) -> str:
        return "task_timeout" if self._has_met else "start_timeout"

    def _deadline(self) -> float:
        return time.monotonic() + float(getattr(self._tasks, self._flag))

    def _attempts(self) -> Iterator[None]:
        """One for each look at the board, until the time is up."""
        deadline = self._deadline()
        yield
        while time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            yield

    def _overdue(self, workers: Iterable[int], what: str) -> str:
        who = " and ".join(f"worker {w}" if w else "the chief" for w in workers).capitalize()
        return (
            f"{who} did not {what} within {getattr(self._tasks, self._flag):g} s. If a task has "
            f"crashed, start it again; if it is only slow, raise --{self._flag}."
        )


def _key(note: _Note) -> int:
    return note.generation + note.number


def _has_finished(who: str, purpose: str) -> str:
    return (
        f"{who} has finished, but is needed to {purpose}. Every worker must make the same "
        "calls: let session.repeat count the steps."
    )


def _disagreement(claims: bytes) -> str:
    (chief, *_), *_ = read = list(map(json.loads, claims.splitlines()))
    worker, (purpose, *_) = next((w, claim) for w, claim in enumerate(read) if claim != read[0])
    if purpose != chief:
        return (
            f"The chief came to {chief}, but worker {worker} to {purpose}. Every worker must make "
            "the same calls in the same order; session.repeat keeps them in step through faults."
        )
    return (
        f"Worker {worker} and the chief came to {chief} at different points. Give all the same "
        "settings and vectors, and let nothing write the shared variables during a step."
    )
