"""Calls into a runtime that can block for ever, and the errors that come of a lost task."""

from __future__ import annotations

import concurrent.futures
import functools
import logging
import sys
from typing import Any, Callable, Sequence, TypeVar

from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, cause
from hvp_tf.runtime.team import Team, TeamSession
from hvp_tf.waiting import in_background

Result = TypeVar("Result")

logger = logging.getLogger("hvp_tf")

# What a MonitoredSession answers by opening a new session.
RECOVERABLE = (tf.errors.AbortedError, tf.errors.UnavailableError)
POLL_SECONDS = 0.1


class ClusterError(HvpError):
    """A task did not respond in time, the workers disagree, or the shared state is lost."""


class Interrupted(HvpError):
    """A task was lost. The session has recovered, but shared variables may have older values."""


def aborted(reason: str) -> tf.errors.AbortedError:
    return tf.errors.AbortedError(None, None, reason)


def call_while_alive(call: Callable[[], Result], check: Callable[[], None]) -> Result:
    """Waits for `call` for as long as `check` does not raise.

    TensorFlow's own timeout would cut long computations short, and does not end every wait.
    """
    check()
    return await_while_alive(in_background(call), check)


def await_while_alive(
    future: concurrent.futures.Future[Result], check: Callable[[], None]
) -> Result:
    while True:
        try:
            future.exception(POLL_SECONDS)
        except concurrent.futures.TimeoutError:
            pass
        else:
            return future.result()
        check()


class GuardedSession(tf.Session, TeamSession):
    """Waits for a run only until `check` raises. Any error of a lost server is recoverable."""

    def __init__(
        self,
        master: str,
        graph: tf.Graph,
        config: tf.ConfigProto,
        probes: Sequence[tf.Tensor],
        check: Callable[[], None],
    ) -> None:
        self._is_open = False
        self.closing: list[concurrent.futures.Future[None]] = []
        super().__init__(master, graph, config)
        self._is_open = True
        self._guard: Callable[..., Any] = functools.partial(call_while_alive, check=check)
        self._probes = list(probes) if master else []

    def join(self, team: Team | None, guard: Callable[[Callable[[], Any]], Any]) -> None:
        """From now on, each run goes through `guard` instead."""
        self.team, self._guard = team, guard

    def run(self, *arguments: Any, **options: Any) -> Any:
        return self._guard(functools.partial(self._run_and_diagnose, *arguments, **options))

    def close(self) -> None:
        # Closing talks to the servers, which may be gone.
        if self._is_open and not sys.is_finalizing():  # Then no thread can start.
            self._is_open = False
            self.closing.append(in_background(super().close))
            concurrent.futures.wait(self.closing, timeout=2)

    def _run_and_diagnose(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().run(*arguments, **options)
        except tf.errors.OpError as error:
            if self._probes and not isinstance(error, RECOVERABLE):
                try:
                    super().run(self._probes)
                except tf.errors.OpError:
                    raise aborted(f"A parameter server was lost: {cause(error)}.") from error
            raise
