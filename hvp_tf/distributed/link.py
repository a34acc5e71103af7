"""A worker's line to one server, beside the user's session: heartbeats and notes."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Callable, Mapping, Sequence

from hvp_tf.compat import tf
from hvp_tf.distributed.flags import Tasks
from hvp_tf.distributed.store import Store
from hvp_tf.runtime.team import SERVER_JOB

BOARD = "hvp_tf_board"
# A worker's last heartbeat, if it ends in good order.
FINISHED, GAVE_UP = b"finished", b"gave up"

_BEAT_SECONDS = 0.5


class Keys:
    """Where things stand on the board."""

    GENERATION, COMPLAINT = -1, -2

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


class Link:
    """It is broken for good once its server has failed or restarted."""

    def __init__(self, tasks: Tasks, server: int, on_beat: Callable[[], None]) -> None:
        self.is_broken = False
        self.is_up = threading.Event()
        self._tasks, self._on_beat = tasks, on_beat
        self._closing, self._last_word = threading.Event(), b""
        with tf.Graph().as_default() as graph, tf.device(f"/job:{SERVER_JOB}/task:{server}"):
            self._store = Store(BOARD)
        self._session = board_session(f"grpc://{tasks.ps_hosts[server]}", server, graph)
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def get(self, keys: Sequence[int]) -> list[bytes]:
        return self._store.get(self._session, keys)

    def put(self, entries: Mapping[int, bytes]) -> None:
        self._store.put(self._session, entries)

    def close(self, last_word: bytes = b"", *, wait: float = 0.0) -> None:
        self._last_word = last_word
        self._closing.set()
        self._thread.join(wait)

    def _beat(self) -> None:
        key = Keys.beat(self._tasks.task_index)
        try:
            for count in itertools.count():
                self._store.put(self._session, {key: b"%d" % count})
                self._on_beat()
                self.is_up.set()
                if self._closing.wait(min(_BEAT_SECONDS, self._tasks.task_timeout / 4)):
                    break
            if self._last_word:
                self.put({key: self._last_word})
        except tf.errors.OpError:
            self.is_broken = True
        with contextlib.suppress(tf.errors.OpError):
            self._session.close()
