"""Holds SIGTERM and Ctrl-C back until a task can stop with nothing lost."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from typing import Any

from hvp_tf.distributed.faults import logger
from hvp_tf.waiting import ECHO_SECONDS

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(SystemExit):
    """A task received SIGTERM or Ctrl-C. The exit status is 128 plus the signal's number."""

    def __init__(self, number: int, *, may_save: bool = False) -> None:
        super().__init__(128 + number)
        self.may_save = may_save


class Signals:
    """`number` is the signal that stops the job, whichever task got it, or else 0."""

    def __init__(self) -> None:
        self.number = 0
        self.is_announced = False
        self._own, self._received_at, self._process = 0, 0.0, os.getpid()
        # Those that were replaced, the latest last. A later one may call ours in its turn.
        self._handlers: dict[int, list[Any]] = {number: [] for number in STOP_SIGNALS}
        self._own_handler: Any = None
        self._frame: Any = None

    @property
    def came_here(self) -> bool:
        return bool(self._own)

    def catch(self) -> None:
        """Takes the place of the present handlers. A signal that is ignored stays so."""
        for number in STOP_SIGNALS if _is_main_thread() else ():
            handler = signal.getsignal(number)
            if handler not in (self._receive, signal.SIG_IGN, None):
                self._handlers[number].append(handler)
                signal.signal(number, self._receive)

    def release(self) -> None:
        for number in STOP_SIGNALS if _is_main_thread() else ():
            if signal.getsignal(number) == self._receive:
                self._give_back(number)
        self._process = 0

    def hear(self, number: int) -> None:
        self.number = self.number or number

    def announce(self, detail: str = "") -> None:
        """Says once that this task has stopped, and calls the program's own handler."""
        if not self.is_announced:
            self.is_announced = True
            where = "" if self._own else " to another task"
            logger.warning("Stopped by %s%s.%s", signal.Signals(self.number).name, where, detail)
            handler = self._own_handler
            if callable(handler) and handler is not signal.default_int_handler:
                self._received_at = math.inf  # It may call ours, which is no second signal.
                try:
                    handler(self._own, self._frame)
                finally:
                    self._received_at = -math.inf

    def _give_back(self, number: int) -> None:
        earlier = self._handlers[number]
        signal.signal(number, earlier.pop() if earlier else signal.SIG_DFL)

    def _receive(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # A forked simulator, or a session that has closed.
            self._give_back(number)
            os.kill(os.getpid(), number)
        elif not self._own:
            self.number = self._own = number
            self._frame = frame
            self._received_at, self._own_handler = time.monotonic(), self._handlers[number][-1]
        elif time.monotonic() > self._received_at + ECHO_SECONDS:
            self.announce(" It came twice, so nothing more is saved.")
            raise Stopped(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
