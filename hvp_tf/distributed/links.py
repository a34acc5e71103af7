"""A worker's view of whether the servers live."""

from __future__ import annotations

import functools
import time
from typing import Callable, Mapping, Sequence

from hvp_tf.compat import tf
from hvp_tf.distributed import faults
from hvp_tf.distributed.faults import ClusterError, Result
from hvp_tf.distributed.link import Link
from hvp_tf.distributed.pulses import Pulses
from hvp_tf.distributed.signals import Signals, Stopped
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.errors import cause
from hvp_tf.waiting import in_background


class Links:
    """One link to each server. The first one's board is where the workers meet."""

    def __init__(self, tasks: Tasks, signals: Signals) -> None:
        self._tasks, self.signals = tasks, signals
        # While the session is being opened, a stop has nothing to wait for.
        self.is_opening = False
        self._links: list[Link] = []
        self.pulses = Pulses()
        self._started = time.monotonic()
        self._heard: dict[int, float] = {}

    def connect(self) -> None:
        self.close()
        servers = range(len(self._tasks.ps_hosts))
        self._links = [
            Link(self._tasks, s, self.signals, functools.partial(self._hear, s)) for s in servers
        ]
        for link in self._links:
            while not link.is_up.wait(faults.POLL_SECONDS):
                self.check()

    @property
    def refusal(self) -> str:
        """Why this worker does not belong with its servers, if it does not."""
        return next((link.refusal for link in self._links if link.refusal), "")

    def check(self) -> None:
        """Raises a recoverable error if a server has failed, and a final one if it stays away."""
        if self.is_opening and self.signals.number:
            raise Stopped(self.signals.number)
        if self.refusal:
            raise ClusterError(self.refusal)
        for server, link in enumerate(self._links):
            host = self._tasks.ps_hosts[server]
            if self.signals.number and self.pulses.is_dead(host, self._heard.get(server, 0)):
                raise Stopped(self.signals.number)
            name = f"Parameter server {server} ({host})"
            flag = "task_timeout" if server in self._heard else "start_timeout"
            limit = getattr(self._tasks, flag)
            if time.monotonic() > self._heard.get(server, self._started) + limit:
                raise ClusterError(
                    f"{name} has not answered for {limit:g} s. Start it, or raise --{flag}."
                )
            if link.is_broken:
                raise faults.aborted(f"{name} was lost.")

    def get(self, keys: Sequence[int]) -> list[bytes]:
        return self.ask([lambda: self._links[0].get(keys)])[0]

    def put(self, entries: Mapping[int, bytes]) -> None:
        self.ask([lambda: self._links[0].put(entries)])

    def ask(
        self, calls: Sequence[Callable[[], Result]], watch: Callable[[], None] = lambda: None
    ) -> list[Result]:
        """Makes calls to servers, all at once. While they last, `watch` may end them by raising."""

        def check() -> None:
            self.check()
            watch()

        def reach(call: Callable[[], Result]) -> Result:
            try:
                return call()
            except tf.errors.OpError as error:
                raise faults.aborted(f"A parameter server was lost: {cause(error)}.") from None

        self.check()
        futures = [in_background(functools.partial(reach, call)) for call in calls]
        return [faults.await_while_alive(future, check) for future in futures]

    def close(self, last_word: bytes = b"", *, wait: float = 0.0) -> None:
        deadline = time.monotonic() + wait
        for link in self._links:
            link.close(last_word)
        for link in self._links:
            link.thread.join(max(deadline - time.monotonic(), 0))

    def _hear(self, server: int) -> None:
        self._heard[server] = time.monotonic()
