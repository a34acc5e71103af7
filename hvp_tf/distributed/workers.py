"""The workers as a team: they step together, and recover together."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import os
import re
import time
import zlib
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed import faults
from hvp_tf.distributed.chief_creator import ChiefSessionCreator
from hvp_tf.distributed.faults import ClusterError, GuardedSession, Interrupted, Result, logger
from hvp_tf.distributed.links import Links
from hvp_tf.distributed.pulses import is_closed
from hvp_tf.distributed.rendezvous import Rendezvous
from hvp_tf.distributed.signals import STOP_SIGNALS, Signals, Stopped
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.distributed.worker_creator import WorkerSessionCreator
from hvp_tf.errors import HvpError, InputError, cause
from hvp_tf.graph.layout import Layout
from hvp_tf.runtime import initialize
from hvp_tf.runtime.feeds import Feeds, total_weight
from hvp_tf.runtime.holding import checksum
from hvp_tf.runtime.store import is_of_a_store
from hvp_tf.runtime.team import Team, is_on_server

_BLOCKING = re.compile(r"Queue(En|De)queue|Stage|Unstage|BarrierTake|AccumulatorTake")
_QUEUE_SECONDS = 3.0


class Workers(Team, tf.train.SessionCreator):
    """Also opens this worker's session, since each new one starts a generation.

    `recover` has the monitored session do that. The other two are called around each piece of work.
    """

    is_cluster = True

    def __init__(
        self,
        tasks: Tasks,
        creator: ChiefSessionCreator | WorkerSessionCreator,
        signals: Signals,
        *,
        recover: Callable[[], None],
        before_work: Callable[[], None],
        after_work: Callable[[], None],
    ) -> None:
        self.is_alone = tasks.num_workers == 1
        self.is_busy = self.has_refused = False
        self._tasks, self._creator = tasks, creator
        self._recover, self._before_work, self._after_work = recover, before_work, after_work
        self._links = Links(tasks, signals)
        self._rendezvous = Rendezvous(tasks, self._links)
        self._fault: str | None = None
        self._placed_version, self._has_queues = 0, False
        self.is_saving = False
        self.session: GuardedSession

    def create_session(self) -> tf.Session:
        self._links.is_opening = True
        try:
            return self._create_session()
        except HvpError as error:
            if self._tasks.is_chief and not (self.is_alone or self._links.refusal):
                self._tell_the_others(error)
            raise
        finally:
            self._links.is_opening = False

    def _tell_the_others(self, error: HvpError) -> None:
        """Or else they would wait for the chief until their time is up."""
        logger.error("%s Telling the other workers.", error)
        with contextlib.suppress(ClusterError, tf.errors.OpError):
            self._links.connect()
            self._rendezvous.refuse(str(error))
            self.has_refused = True

    def _create_session(self) -> tf.Session:
        self._creator._built()
        deadline = None
        while True:
            try:
                self.session = self._open()
            except faults.RECOVERABLE as error:
                deadline = deadline or time.monotonic() + self._tasks.start_timeout
                if time.monotonic() > deadline:
                    raise ClusterError(
                        "No session could be opened. See that the servers can reach this worker "
                        f"at its address in --worker_hosts. The last error: {cause(error)}."
                    ) from None
                time.sleep(faults.POLL_SECONDS)
            else:
                self.session.join(self, self._guard)
                self._fault = None
                return self.session

    def leave(self, last_word: bytes, *, wait: float) -> None:
        """A thread that comes back from TensorFlow while Python exits would abort the process."""
        if self._fault or any(map(is_closed, self._tasks.ps_hosts)):  # They may never come back.
            wait = min(wait, 1.0)
        closing = self.session.closing if hasattr(self, "session") else []
        concurrent.futures.wait([*closing, *self._rendezvous.close()], wait)
        self._links.close(last_word, wait=wait)

    def takes_steps_of(self, params: Layout, all_reduce: Any) -> bool:
        """The workers step shared variables together. Any others are a process's own."""
        shared = [v.name for v in params if is_on_server(compat.variable_source(v).op)]
        if shared and len(shared) < len(params.variables):
            raise InputError(
                f"Of these variables only {shared} are shared. One step moves shared variables, or "
                "local ones: create them all in the same scope."
            )
        if shared and all_reduce is not None:
            raise InputError("The cluster combines its workers' rows itself. Leave all_reduce out.")
        return all_reduce is None and (bool(shared) or self.is_alone)

    def weight(self, feeds: Feeds, graph: tf.Graph) -> float | None:
        return 1.0 if self.is_alone else total_weight(feeds, graph)

    def combine(
        self, vector: np.ndarray, weight: float | None, purpose: str, common: Sequence[Any] = ()
    ) -> np.ndarray:
        if self.is_alone:
            return vector
        if vector.size > 1 or weight is not None:
            how = "summing" if weight is None else "averaging"
            purpose += f" ({how} {vector.size} {vector.dtype} values)"
        with self._noticing_faults():
            return self._rendezvous.exchange(vector, weight, purpose, checksum(common))

    def meet(self, purpose: str) -> None:
        self.anyone(False, purpose)

    def meet_over(self, params: Layout) -> None:
        names = [variable.name for variable in params]
        self.meet(f"step {names[0]} and the rest (list {zlib.crc32(repr(names).encode()):x})")

    def anyone(self, vote: bool, purpose: str) -> bool:
        """Waits for the others, and tells whether any of them votes for it."""
        return bool(self.combine(np.array([vote], np.float32), None, purpose)[0])

    def share_signal(self, purpose: str) -> int:
        """Waits for the others, and gives the signal that any of them knows of, or 0."""
        votes = np.array(np.equal(STOP_SIGNALS, self._links.signals.number), np.float32)
        return int(max(np.where(self.combine(votes, None, purpose), STOP_SIGNALS, 0)))

    def anyone_finished(self) -> bool:
        with self._noticing_faults():
            return not self.is_alone and self._rendezvous.anyone_finished()

    def write(self, write: Callable[[], Any]) -> None:
        if self._tasks.task_index == 0:
            write()
        self.meet("see the step written")

    def retry_after_faults(self, work: Callable[[], Result]) -> Result:
        if self.is_busy:
            return work()
        while True:
            with contextlib.suppress(Interrupted):
                result = self.attempt(work)
                break
        self._after_work()
        return result

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Calls `work`. A fault ends it, and raises `Interrupted` once all is sound again."""
        if self.is_busy:
            return work()
        self._before_work()
        self.is_busy = True
        try:
            try:
                return work()
            finally:
                self.is_busy = False
        except Interrupted:
            self._recover()
            raise

    def _open(self) -> GuardedSession:
        creator, links = self._creator, self._links
        if not self._tasks.ps_hosts:
            return creator._open(links.check)
        links.connect()
        if isinstance(creator, ChiefSessionCreator):
            self._rendezvous.claim(_full_name(creator._checkpoint_dir))
            self._rendezvous.gather()
            session = creator._open(links.check)
            self._rendezvous.release()
            return session
        self._rendezvous.await_chief(self._describe_missing)
        in_time = creator._deadline(self._tasks.task_timeout)

        def check() -> None:
            links.check()
            in_time()

        return creator._open(check)

    def _describe_missing(self) -> str:
        with contextlib.closing(self._creator._connect(self._links.check)) as session:
            names = [
                variable.op.name for variable in initialize.missing(self._creator._shared, session)
            ]
        return f" These shared variables have no value: {', '.join(names)}." if names else ""

    def _guard(self, run: Callable[[], Any]) -> Any:
        graph = self._creator._graph
        if graph.version != self._placed_version:  # Some ops are added at their first use.
            self._placed_version = graph.version
            self._creator._place_ops()
            self._has_queues = any(map(_may_block, graph.get_operations()))
        with self._noticing_faults():
            if self._has_queues and not (self.is_busy or self.is_saving):
                return faults.call_while_alive(run, self._giving_up())
            if self._tasks.ps_hosts:
                return faults.call_while_alive(run, self._links.check)
            return run()

    def _giving_up(self) -> Callable[[], None]:
        """A check for a run that may wait on a queue, whose other end stops at a signal."""
        signals, deadline = self._links.signals, math.inf

        def check() -> None:
            nonlocal deadline
            self._links.check()
            if signals.number:
                deadline = min(deadline, time.monotonic() + _QUEUE_SECONDS)
            if time.monotonic() > deadline:
                raise Stopped(signals.number, may_save=True)

        return check

    @contextlib.contextmanager
    def _noticing_faults(self) -> Iterator[None]:
        """Keeps a monitored session from recovering in the middle of a piece of work."""
        try:
            if self._fault:
                raise faults.aborted(self._fault)
            yield
        except faults.RECOVERABLE as error:
            if not self._fault:
                self._fault = f"{cause(error)}."
                logger.warning("%s Recovering.", self._fault)
            if not self.is_busy:
                raise
            raise Interrupted(
                f"{self._fault} Do each iteration inside session.repeat, which starts it again."
            ) from None


def _may_block(op: tf.Operation) -> bool:
    return bool(_BLOCKING.search(op.type)) and not is_of_a_store(op)


def _full_name(folder: Any) -> str:
    name = os.fspath(folder or "")
    return str(name.rstrip("/") if "://" in name or not name else os.path.realpath(name))
