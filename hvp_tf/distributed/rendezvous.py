"""How the workers exchange vectors in lockstep, and start afresh together after a fault.

The time between two faults is a *generation*, a random number that the chief posts once the shared
variables are sound. In an exchange each worker posts a note and a vector, the chief has the server
add them up, and all read the sum. Nobody rejoins a generation in which they have posted before.
"""

from __future__ import annotations

import json
import secrets
import time
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf.distributed.faults import ClusterError, aborted
from hvp_tf.distributed.flags import Tasks
from hvp_tf.distributed.link import FINISHED, Keys, decode
from hvp_tf.distributed.links import Links

_FIRST_GENERATION = 2**32
# What a worker that has not posted yet leaves.
_NO_GENERATION = 1
# In a complaint, in the place of an exchange.
_AT_START = 0


class _Note(NamedTuple):
    # Negated once the worker has left it, and writes nothing more.
    generation: int = 0
    number: int = 0
    purpose: str = ""
    checksum: int = 0
    weight: float | None = None

    @classmethod
    def read(cls, text: bytes) -> _Note:
        return cls(*json.loads(text or b"[]"))


class Rendezvous:
    def __init__(self, tasks: Tasks, links: Links) -> None:
        self._tasks, self._links = tasks, links
        self._me = tasks.task_index
        self._others = [worker for worker in range(tasks.num_workers) if worker != self._me]
        self._generation = self._number = 0
        # Whether this process has taken part in an exchange.
        self._in_step = False
        self._has_met = False

    def gather(self) -> bool:
        """The chief waits until no worker in lockstep can still write.

        Returns whether an earlier chief was lost while in lockstep.
        """
        self._links.put({Keys.GENERATION: b"", Keys.COMPLAINT: b""})
        notes = self._links.get([Keys.note(worker) for worker in range(self._tasks.num_workers)])
        posted = [_Note.read(note).generation > 0 for note in notes]
        late = self._others if self._in_step or any(posted) else []
        for wait in self._attempts():
            states = self._states(late, wait)
            late = [w for w, (note, done) in states.items() if note.generation >= 0 and not done]
            if not late:
                return posted[0] and not self._in_step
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
        self._post(_Note(-left))
        for wait in self._attempts():
            keys = [Keys.GENERATION, Keys.beat(0), Keys.COMPLAINT]
            current, chief, complaint = self._links.get(keys, wait=wait)
            if complaint and json.loads(complaint)[0] == _AT_START:
                raise ClusterError(f"The chief cannot start. {json.loads(complaint)[1]}")
            if current and (int(current) != left or chief == FINISHED):
                return self._join(int(current))
        states = self._states(self._others, wait=False)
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
        note = _Note(self._generation, self._number, purpose, checksum, weight)
        # A mean of no rows is NaN, and must count for nothing.
        self._post(note, np.zeros_like(vector) if weight == 0 else vector)
        result = self._follow(note) if self._me else self._lead(note, vector.dtype)
        self._has_met = True
        return decode(result)

    def _lead(self, mine: _Note, dtype: np.dtype) -> bytes:
        try:
            shares = _shares(self._collect(mine))
        except ClusterError as error:
            self._links.put({Keys.COMPLAINT: json.dumps([_key(mine), str(error)]).encode()})
            raise
        return self._links.ask(lambda link: link.publish(_key(mine), shares, dtype))

    def _collect(self, mine: _Note) -> list[_Note]:
        notes, late = {0: mine}, self._others
        for wait in self._attempts():
            for worker, (note, done) in self._states(late, wait).items():
                if _key(note) == _key(mine):
                    notes[worker] = note
                elif note.generation == -mine.generation:
                    raise aborted(f"Worker {worker} was lost.")
                elif done:
                    raise ClusterError(_has_finished(f"Worker {worker}", mine))
            late = [worker for worker in late if worker not in notes]
            if not late:
                return [notes[worker] for worker in sorted(notes)]
        raise ClusterError(self._overdue(late, f"come to {mine.purpose}"))

    def _follow(self, mine: _Note) -> bytes:
        keys = [_key(mine), Keys.COMPLAINT, Keys.GENERATION, Keys.beat(0)]
        for _ in self._attempts():
            result, complaint, current, chief = self._links.get(keys, wait=True)
            if result:
                return result
            if complaint and json.loads(complaint)[0] == _key(mine):
                raise ClusterError(json.loads(complaint)[1])
            if int(current or 0) != mine.generation:
                raise aborted("The chief has started afresh.")
            if chief == FINISHED:
                raise ClusterError(_has_finished("The chief", mine))
        states = self._states(self._others, wait=False)
        late = [worker for worker, (note, _) in states.items() if _key(note) != _key(mine)]
        raise ClusterError(self._overdue(late or [0], f"come to {mine.purpose}"))

    def _join(self, generation: int) -> None:
        self._generation, self._number = generation, 0

    def _post(self, note: _Note, vector: np.ndarray | None = None) -> None:
        entries = {Keys.note(self._me): json.dumps(note).encode()}
        if vector is not None:
            entries[Keys.vector(self._me)] = vector.tobytes()
        self._links.put(entries)

    def _states(self, workers: Sequence[int], wait: bool) -> dict[int, tuple[_Note, bool]]:
        """Each worker's note, and whether it has finished."""
        keys = [key(worker) for worker in workers for key in (Keys.note, Keys.beat)]
        found = self._links.get(keys, wait=wait)
        pairs = zip(workers, found[::2], found[1::2])
        return {worker: (_Note.read(note), beat == FINISHED) for worker, note, beat in pairs}

    @property
    def _flag(self) -> str:
        return "task_timeout" if self._has_met else "start_timeout"

    def _attempts(self) -> Iterator[bool]:
        """Whether to wait before each look at the board, until the time is up."""
        deadline = time.monotonic() + getattr(self._tasks, self._flag)
        yield False
        while time.monotonic() < deadline:
            yield True

    def _overdue(self, workers: Iterable[int], what: str) -> str:
        who = " and ".join(f"worker {w}" if w else "the chief" for w in workers).capitalize()
        return (
            f"{who} did not {what} within {getattr(self._tasks, self._flag):g} s. If a task has "
            f"crashed, start it again; if it is only slow, raise --{self._flag}."
        )


def _key(note: _Note) -> int:
    return note.generation + note.number


def _has_finished(who: str, note: _Note) -> str:
    return (
        f"{who} has finished, but is needed to {note.purpose}. Every worker must make the same "
        "calls: let session.repeat count the steps."
    )


def _shares(notes: Sequence[_Note]) -> list[float]:
    chief = notes[0]
    for worker, note in enumerate(notes):
        if note.purpose != chief.purpose:
            raise ClusterError(
                f"The chief came to {chief.purpose}, but worker {worker} to {note.purpose}. Every "
                "worker must make the same calls in the same order; session.repeat keeps them in "
                "step through faults."
            )
        if note.checksum != chief.checksum:
            raise ClusterError(
                f"Worker {worker} and the chief came to {chief.purpose} at different points. Give "
                "all the same settings, and let nothing write the shared variables during a step."
            )
    weights: list[Any] = [note.weight for note in notes]
    if chief.weight is None:
        return [1.0] * len(notes)
    if not sum(weights):
        raise ClusterError(f"No worker has any rows or weight to {chief.purpose}.")
    return [weight / sum(weights) for weight in weights]
