"""Sums the workers' vectors on a server, through a queue from each and a queue back."""

from __future__ import annotations

import concurrent.futures
import functools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed.link import BOARD, Keys, board_session
from hvp_tf.distributed.store import Store
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.runtime.team import SERVER_JOB
from hvp_tf.waiting import in_background


class Parcel(NamedTuple):
    """From a worker: what it is doing, its weight, and its vector's bytes.

    In reply: each worker's claim on a line if they differ, the total weight, and the result.
    """

    claim: Any
    weight: Any
    data: Any


_TYPES = Parcel(tf.string, tf.float64, tf.uint8)


class Reducer:
    """One worker's end. Each generation has its own queues, so a fault leaves nothing in them."""

    def __init__(self, tasks: Tasks, server: int, generation: int) -> None:
        self._name, me = f"hvp_tf_{generation}", tasks.task_index
        with tf.Graph().as_default() as graph, tf.device(f"/job:{SERVER_JOB}/task:{server}"):
            mine = Parcel(*map(tf.placeholder, _TYPES, ([], [], [None])))
            note, self._is_mean = tf.placeholder(tf.string, []), tf.placeholder(tf.bool, [])
            noted = Store(BOARD).insert(tf.constant([Keys.note(me)], tf.int64), [note])
            with tf.control_dependencies([noted]):
                self._replies = {
                    dtype: self._follow(me, mine) if me else self._lead(tasks, mine, dtype)
                    for dtype in (np.float32, np.float64)
                }
        self._inputs = [self._is_mean, note, *mine]
        self._runs: dict[Any, Callable[..., Any]] = {}
        self._session = board_session(f"grpc://{tasks.ps_hosts[server]}", server, graph)

    def reduce(self, note: bytes, mine: Parcel, *, is_mean: bool) -> Parcel:
        """Posts `note` on the board, and blocks until every worker has sent its parcel."""
        dtype = mine.data.dtype.type
        if dtype not in self._runs:  # Session.run would take twice as long.
            ends = [[t.name for t in each] for each in (self._inputs, self._replies[dtype])]
            self._runs[dtype] = compat.prepare_run(self._session, ends[0], ends[1], [])
        texts = np.array(note, object), np.array(mine.claim, object)
        fed = [np.array(is_mean), *texts, np.array(mine.weight, float), mine.data.view(np.uint8)]
        claims, weight, data = self._runs[dtype](self._session, fed)
        return Parcel(np.asarray(claims).item(), weight, data.view(dtype))

    def close(self) -> concurrent.futures.Future[None]:
        return in_background(self._session.close)  # The server may be gone.

    def _queue(self, way: str, worker: int) -> tf.FIFOQueue:
        return tf.FIFOQueue(-1, list(_TYPES), shared_name=f"{self._name}_{way}_{worker}")

    def _follow(self, me: int, mine: Parcel) -> list[tf.Tensor]:
        with tf.control_dependencies([self._queue("from", me).enqueue(mine)]):
            return list(self._queue("to", me).dequeue())

    def _lead(self, tasks: Tasks, mine: Parcel, dtype: Any) -> list[tf.Tensor]:
        others = range(1, tasks.num_workers)
        parcels = [mine, *(Parcel(*self._queue("from", w).dequeue()) for w in others)]
        reply = _reply(parcels, self._is_mean, tf.as_dtype(dtype))
        with tf.control_dependencies([self._queue("to", w).enqueue(reply) for w in others]):
            return list(map(tf.identity, reply))


def _reply(parcels: Sequence[Parcel], is_mean: tf.Tensor, dtype: tf.DType) -> Parcel:
    claims = tf.stack([parcel.claim for parcel in parcels])
    agree = tf.reduce_all(tf.equal(claims, parcels[0].claim))
    total = tf.reduce_sum([parcel.weight for parcel in parcels])
    divisor = tf.where_v2(is_mean, total, 1)
    # Workers that disagree may have sent vectors of any size, so none of their bytes is read.
    size = tf.cast(agree, tf.int64) * tf.size(parcels[0].data, out_type=tf.int64)

    def term(parcel: Parcel) -> tf.Tensor:
        vector = tf.bitcast(tf.reshape(parcel.data[:size], [-1, dtype.size]), dtype)
        return parcel.weight / divisor * tf.cast(vector, tf.float64)

    result = tf.cast(functools.reduce(tf.add, map(term, parcels)), dtype)
    dissent = tf.where_v2(agree, "", tf.strings.reduce_join(claims, separator="\n"))
    return Parcel(dissent, total, tf.reshape(tf.bitcast(result, tf.uint8), [-1]))
