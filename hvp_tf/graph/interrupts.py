"""Holds Ctrl-C back until it can do no harm.

TensorFlow guards a graph with a lock written in Python. An interrupt in the middle of taking or
freeing it leaves it taken, and every later run or op then waits for ever.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from typing import Any, Callable, Iterator

# Only the main thread gets signals, and only it touches this.
_pending: list[Callable[[], Any]] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A first Ctrl-C waits for `safe_point` or the end. A second does not."""
    handler: Any = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and threading.current_thread() is threading.main_thread()):
        yield
        return

    def note(*arguments: Any) -> None:
        safe_point()
        _pending.append(functools.partial(handler, *arguments))

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        safe_point()


def safe_point() -> None:
    if _pending and threading.current_thread() is threading.main_thread():
        _pending.pop()()
