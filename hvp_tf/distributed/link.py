"""A worker's line to one server, beside the user's session: heartbeats and notes."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Callable, Mapping, Sequence

from hvp_tf.compat import tf
from hvp_tf.distributed.faults import POLL_SECONDS
from hvp_tf.distributed.signals import Signals
from hvp_tf.distributed.store import Store
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.runtime.team import SERVER_JOB

BOARD = "hvp_tf_board"
# A worker's last heartbeat, if it ends in good order. The reason follows REFUSED.
FINISHED, GAVE_UP, STOPPED, REFUSED = b"finished", b"gave up", b"stopped", b"refused: "
# After this one it is expected back, as after a kill, unless the job is being stopped.
FAILED = b"failed"
ABSENT = (b"", FAILED, STOPPED)

_BEAT_SECONDS = 0.5
_HOSTS_POLLS = 20


class Keys:
    """Where things stand on the board."""

    GENERATION, COMPLAINT, HOSTS, SIGNAL, FOLDER = -1, -2, -3, -4, -5

    @staticmethod
    def beat(worker: int) -> int:
        return 2 * worker

    @staticmethod
    def note(worker: int) -> int:
        return 2 * worker + 1


def board_session(target: str, server: int, graph: tf.Graph) -> tf.Session:
    config = tf.ConfigProto(device_filters=[f"/job:{SERVER_JOB}/task:{server}"])
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.Session(target, graph, config)


def signal_entry(signals: Signals) -> dict[int, bytes]:
    return {Keys.SIGNAL: b"%d" % signals.number} if signals.number else {}


class Link:
    """It is broken for good once its server has failed or restarted."""

    def __init__(
        self, tasks: Tasks, server: int, signals: Signals, on_beat: Callable[[], None]
    ) -> None:
        self.is_broken, self.refusal = False, ""
        self.is_up = threading.Event()
        self._tasks, self._server, self._signals, self._on_beat = tasks, server, signals, on_beat
        self._closing, self._last_word = threading.Event(), b""
        with tf.Graph().as_default() as graph, tf.device(f"/job:{SERVER_JOB}/task:{server}"):
            self._store = Store(BOARD)
        self._session = board_session(f"grpc://{tasks.ps_hosts[server]}", server, graph)
        self.thread = threading.Thread(target=self._live, daemon=True)
        self.thread.start()

    def get(self, keys: Sequence[int]) -> list[bytes]:
        return self._store.get(self._session, keys)

    def put(self, entries: Mapping[int, bytes]) -> None:
        self._store.put(self._session, entries)

    def close(self, last_word: bytes = b"") -> None:
        self._last_word = last_word
        self._closing.set()

    def _live(self) -> None:
        try:
            self._beat()
        except tf.errors.OpError:
            self.is_broken = True
        with contextlib.suppress(tf.errors.OpError):
            self._session.close()

    def _beat(self) -> None:
        key, ours = Keys.beat(self._tasks.task_index), self._tasks.hosts.encode()
        theirs, last_beat = self._await_hosts(), self.get([key])[0]
        if theirs not in (ours, b""):
            return self._refuse(theirs.decode(), is_place_free=not last_beat)
        self.put({Keys.HOSTS: ours})
        for count in itertools.count():
            self._signals.hear(int(self.get([Keys.SIGNAL])[0] or 0))
            self.put({key: b"%d" % count, **signal_entry(self._signals)})
            self._on_beat()
            self.is_up.set()
            if self._closing.wait(min(_BEAT_SECONDS, self._tasks.task_timeout / 4)):
                break
        if self._last_word:
            stop = signal_entry(self._signals) if self._last_word == STOPPED else {}
            self.put({key: self._last_word, **stop})

    def _await_hosts(self) -> bytes:
        """A server posts them as it starts. One that the user has started never does."""
        for _ in range(_HOSTS_POLLS):
            (hosts,) = self.get([Keys.HOSTS])
            if hosts or self._closing.wait(POLL_SECONDS):
                break
        return hosts

    def _refuse(self, theirs: str, is_place_free: bool) -> None:
        tasks = self._tasks
        reason = (
            f"Worker {tasks.task_index} has {tasks.hosts}, but the parameter server at "
            f"{tasks.ps_hosts[self._server]} has {theirs}. Give every task the same lists. If that "
            "server is left from another job, stop it."
        )
        if is_place_free:  # Otherwise a stray task would end a sound job.
            self.put({Keys.beat(tasks.task_index): REFUSED + reason.encode()})
        self.refusal = reason
