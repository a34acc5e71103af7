"""A task's TensorFlow server, and a parameter server's wait for its workers."""

from __future__ import annotations

import socket
import time

from hvp_tf.compat import tf
from hvp_tf.distributed.faults import POLL_SECONDS, ClusterError
from hvp_tf.distributed.flags import WORKER_JOB, Tasks
from hvp_tf.distributed.link import BOARD, FINISHED, GAVE_UP, Keys, board_session
from hvp_tf.distributed.store import Store
from hvp_tf.runtime.team import SERVER_JOB

# How long a server outwaits a finished worker's process.
_LINGER_SECONDS = 10.0


class _Server(tf.train.Server):
    def __del__(self) -> None:
        """A server cannot be stopped, and 1.15's attempt prints a traceback at exit."""


def start_server(tasks: Tasks, config: tf.ConfigProto | None = None) -> tf.train.Server:
    jobs = {SERVER_JOB: list(tasks.ps_hosts), WORKER_JOB: list(tasks.worker_hosts)}
    try:
        return _Server(jobs, tasks.job_name, tasks.task_index, config=config)
    except tf.errors.OpError as error:
        raise ClusterError(
            f"Cannot listen at {jobs[tasks.job_name][tasks.task_index]}: {error.message}. Stop "
            f"what holds the port, or choose another in --{tasks.job_name}_hosts."
        ) from None


def await_workers(tasks: Tasks, server: tf.train.Server) -> None:
    """Returns when every worker has finished. Raises once the rest have gone silent."""
    with tf.Graph().as_default() as graph, tf.device(tasks.device):
        store = Store(BOARD)
    workers = range(tasks.num_workers)
    beats = [b""] * tasks.num_workers
    deadlines = [time.monotonic() + tasks.start_timeout] * tasks.num_workers
    with board_session(server.target, tasks.task_index, graph) as session:
        while True:
            time.sleep(POLL_SECONDS)
            before, beats = beats, store.get(session, [Keys.beat(worker) for worker in workers])
            now = time.monotonic()
            for worker in workers:
                if beats[worker] != before[worker]:
                    deadlines[worker] = now + tasks.task_timeout
            ended = [beat in (FINISHED, GAVE_UP) for beat in beats]
            # Once the others are gone, one that never came gets no longer than one that crashed.
            last = max((d for d, beat in zip(deadlines, beats) if beat), default=deadlines[0])
            if all(ended[w] or now > min(deadlines[w], last) for w in workers):
                break
    _outwait([host for host, has_ended in zip(tasks.worker_hosts, ended) if has_ended])
    unfinished = [worker for worker in workers if beats[worker] != FINISHED]
    if unfinished:
        raise ClusterError(
            f"Workers {unfinished} did not finish: they gave up, crashed or never started. See "
            "their logs, and start the job again to resume from its checkpoint."
        )


def _outwait(hosts: list[str]) -> None:
    """Waits for the ports to close, so that no worker's last call finds the server gone."""
    deadline = time.monotonic() + _LINGER_SECONDS
    for host in hosts:
        name, _, port = host.rpartition(":")
        try:
            while time.monotonic() < deadline:
                socket.create_connection((name.strip("[]"), int(port)), timeout=1).close()
                time.sleep(POLL_SECONDS)
        except OSError:
            continue
