"""A task's TensorFlow server, and a parameter server's wait for its workers."""

from __future__ import annotations

import os
import time

from hvp_tf.compat import tf
from hvp_tf.distributed.faults import POLL_SECONDS, ClusterError
from hvp_tf.distributed.link import (
    ABSENT,
    BOARD,
    FINISHED,
    GAVE_UP,
    REFUSED,
    STOPPED,
    Keys,
    board_session,
    signal_entry,
)
from hvp_tf.distributed.pulses import Pulses, is_closed
from hvp_tf.distributed.signals import Signals, Stopped
from hvp_tf.distributed.store import Store
from hvp_tf.distributed.tasks import WORKER_JOB, Tasks, split_address
from hvp_tf.runtime.team import SERVER_JOB

# How long a server outwaits a finished worker's process.
_LINGER_SECONDS = 10.0
_LAST_WORDS = (FINISHED, GAVE_UP, STOPPED, REFUSED)


class _Server(tf.train.Server):
    def __del__(self) -> None:
        """A server cannot be stopped, and 1.15's attempt prints a traceback at exit."""


def start_server(tasks: Tasks, config: tf.ConfigProto | None = None) -> tf.train.Server:
    jobs = {SERVER_JOB: list(tasks.ps_hosts), WORKER_JOB: list(tasks.worker_hosts)}
    if tasks.job_name == SERVER_JOB:  # It would take all the memory of each GPU that it sees.
        config = tf.ConfigProto(device_count={"GPU": 0})
    _bypass_proxy(tasks)
    try:
        return _Server(jobs, tasks.job_name, tasks.task_index, config=config)
    except tf.errors.OpError as error:
        raise ClusterError(
            f"Cannot listen at {jobs[tasks.job_name][tasks.task_index]}: {error.message}. Stop "
            "what holds the port, such as a task left from another job, or choose another in "
            f"--{tasks.job_name}_hosts."
        ) from None


def await_workers(tasks: Tasks, server: tf.train.Server) -> None:
    """Returns when every worker has finished. Raises once the rest have stopped or gone silent."""
    signals = Signals()
    signals.catch()
    try:
        beats = _last_beats(tasks, server, signals)
        hosts = zip(tasks.worker_hosts, beats)
        _outwait([host for host, beat in hosts if beat in (FINISHED, GAVE_UP, STOPPED)])
    finally:
        signals.release()
    unfinished = [worker for worker, beat in enumerate(beats) if beat != FINISHED]
    if signals.came_here or (signals.number and unfinished):
        signals.announce()
        raise Stopped(signals.number)
    for beat in beats:
        if beat.startswith(REFUSED):
            raise ClusterError(beat[len(REFUSED) :].decode())
    if unfinished:
        raise ClusterError(
            f"Workers {unfinished} did not finish: they gave up, crashed or never started. See "
            "their logs, and start the job again to resume from its checkpoint."
        )


def _last_beats(tasks: Tasks, server: tf.train.Server, signals: Signals) -> list[bytes]:
    with tf.Graph().as_default() as graph, tf.device(tasks.device):
        store = Store(BOARD)
    workers, pulses = range(tasks.num_workers), Pulses()
    beats = [b""] * tasks.num_workers
    deadlines = [time.monotonic() + tasks.start_timeout] * tasks.num_workers
    with board_session(server.target, tasks.task_index, graph) as session:
        while True:
            store.put(session, {Keys.HOSTS: tasks.hosts.encode(), **signal_entry(signals)})
            time.sleep(POLL_SECONDS)
            before, now = beats, time.monotonic()
            number, *beats = store.get(session, [Keys.SIGNAL, *map(Keys.beat, workers)])
            signals.hear(int(number or 0))
            for worker in workers:
                if beats[worker] != before[worker]:
                    deadlines[worker] = now + tasks.task_timeout
            # Once the others are gone, one that never came gets no longer than one that crashed.
            last = max((d for d, beat in zip(deadlines, beats) if beat), default=deadlines[0])
            if all(
                beat.startswith(_LAST_WORDS)
                or now > min(deadline, last)
                or (signals.number and (beat in ABSENT or pulses.is_dead(host, beat)))
                for host, beat, deadline in zip(tasks.worker_hosts, beats, deadlines)
            ):
                return beats


def _outwait(hosts: list[str]) -> None:
    """Waits for the ports to close, so that no worker's last call finds the server gone."""
    deadline = time.monotonic() + _LINGER_SECONDS
    for host in hosts:
        while time.monotonic() < deadline and not is_closed(host):
            time.sleep(POLL_SECONDS)


def _bypass_proxy(tasks: Tasks) -> None:
    """gRPC would send even loopback calls to a proxy, and only its environment tells it not to."""
    if any(os.environ.get(f"{kind}_proxy") for kind in ("grpc", "https", "http")):
        ours = [split_address(host)[0] for host in (*tasks.ps_hosts, *tasks.worker_hosts)]
        # Newer releases prefer the second, if it is set.
        for name in ["no_proxy", *({"no_grpc_proxy"} & set(os.environ))]:
            listed = [*os.environ.get(name, "").split(","), "localhost", *ours]
            os.environ[name] = ",".join(dict.fromkeys(filter(None, listed)))
