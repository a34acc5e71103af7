"""A worker's line to one server, beside the user's session: heartbeats, notes and vectors."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Callable, Mapping, Sequence

import numpy as np
from tensorflow.core.framework.tensor_pb2 import TensorProto

from hvp_tf.compat import tf
from hvp_tf.distributed.flags import Tasks
from hvp_tf.distributed.store import Store
from hvp_tf.runtime.team import SERVER_JOB

BOARD = "hvp_tf_board"
# A worker's last heartbeat, if it ends in good order.
FINISHED, GAVE_UP = b"finished", b"gave up"

_BEAT_SECONDS = 0.5


class Keys:
    """Where things stand on the board. Results go under keys of 2³² and more."""

    GENERATION, COMPLAINT = -1, -2

    @staticmethod
    def beat(worker: int) -> int:
        return 3 * worker

    @staticmethod
    def note(worker: int) -> int:
        return 3 * worker + 1

    @staticmethod
    def vector(worker: int) -> int:
        return 3 * worker + 2


def board_session(target: str, server: int, graph: tf.Graph) -> tf.Session:
    config = tf.ConfigProto(device_filters=[f"/job:{SERVER_JOB}/task:{server}"])
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.Session(target, graph, config)


class Link:
    """The board holds the truth. A queue for each worker is only a bell, which may miss a ring.

    The link is broken for good once its server has failed or restarted.
    """

    def __init__(self, tasks: Tasks, server: int, on_beat: Callable[[], None]) -> None:
        self.is_broken = False
        self.is_up = threading.Event()
        self._tasks, self._on_beat = tasks, on_beat
        self._closing, self._last_word = threading.Event(), b""
        with tf.Graph().as_default() as graph, tf.device(f"/job:{SERVER_JOB}/task:{server}"):
            self._add_ops(leads=server == 0 and tasks.task_index == 0)
        self._session = board_session(f"grpc://{tasks.ps_hosts[server]}", server, graph)
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def get(self, keys: Sequence[int], *, wait: bool = False) -> list[bytes]:
        """With `wait`, first sleeps until the bell rings or the next heartbeat."""
        found = self._found_after_ring if wait else self._store.found
        return list(self._session.run(found, {self._store.keys: keys}))

    def put(self, entries: Mapping[int, bytes]) -> None:
        """Writes, and wakes the chief; the chief wakes everyone."""
        self._store.put(self._session, entries, self._announce)

    def publish(self, key: int, shares: Sequence[float], dtype: np.dtype) -> bytes:
        """Has the server put Σ share·vector under `key`, in place of the result before it."""
        return bytes(self._session.run(self._sums[dtype], {self._key: key, self._shares: shares}))

    def close(self, last_word: bytes = b"", *, wait: float = 0.0) -> None:
        self._last_word = last_word
        self._closing.set()
        self._thread.join(wait)

    def _add_ops(self, *, leads: bool) -> None:
        workers, me = range(self._tasks.num_workers), self._tasks.task_index
        self._store = store = Store(BOARD)
        bells = {
            worker: tf.FIFOQueue(-1, tf.bool, shapes=[()], shared_name=f"hvp_tf_bell_{worker}")
            for worker in (workers if leads else {0, me})
        }

        def ring(chosen: Sequence[int], after: tf.Operation) -> tf.Operation:
            with tf.control_dependencies([after]):
                return tf.group([after, *(bells[worker].enqueue(True) for worker in chosen)])

        self._announce = ring(workers[1:] if leads else [0], store.inserted)
        self._pulse = ring([me], store.inserted)
        with tf.control_dependencies([bells[me].dequeue_many(tf.maximum(bells[me].size(), 1))]):
            self._found_after_ring = store.find(store.keys)
        if not leads:
            return
        self._key, self._shares = tf.placeholder(tf.int64, []), tf.placeholder(tf.float64, [None])
        posted = store.find(tf.constant([Keys.vector(worker) for worker in workers], tf.int64))
        self._sums = {}
        for dtype in (tf.float32, tf.float64):
            terms = self._shares[:, None] * tf.cast(tf.io.decode_raw(posted, dtype), tf.float64)
            result = tf.io.serialize_tensor(tf.cast(tf.reduce_sum(terms, axis=0), dtype))
            rung = ring(workers[1:], store.insert([self._key], [result]))
            with tf.control_dependencies([rung, store.remove([self._key - 1])]):
                self._sums[np.dtype(dtype.as_numpy_dtype)] = tf.identity(result)

    def _beat(self) -> None:
        key = Keys.beat(self._tasks.task_index)
        try:
            for count in itertools.count():
                self._store.put(self._session, {key: b"%d" % count}, self._pulse)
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


def decode(result: bytes) -> np.ndarray:
    return np.asarray(tf.make_ndarray(TensorProto.FromString(result)))
