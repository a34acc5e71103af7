"""Work that may take long shows its progress on a terminal, and Ctrl-C ends it cleanly.

TensorFlow guards a graph with a lock written in Python. An interrupt in the middle of taking or
freeing it leaves it taken, and every later run then waits for ever. So Ctrl-C is held back until
a safe point. A second one is not.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import signal
import sys
import threading
from typing import Any, Callable, Iterator, TypeVar

from tqdm import tqdm

_Result = TypeVar("_Result")

_QUIET_SECONDS = 2.0
# Signals this close are one: it often comes from a scheduler, and again from a launcher.
ECHO_SECONDS = 0.5


class _Thread(threading.local):
    is_busy = False
    interrupt: Callable[[], Any] | None = None


_thread = _Thread()


@contextlib.contextmanager
def lengthy(task: str, count_ops: Callable[[], int]) -> Iterator[None]:
    """Inside other such work, this does nothing."""
    if _thread.is_busy:
        yield
        return
    with _deferring_interrupts(), _progress(task, count_ops):
        try:
            _thread.is_busy = True
            yield
        finally:
            _thread.is_busy = False


def progress(task: str, total: int | None, unit: str) -> tqdm:
    return tqdm(desc=task, total=total, unit=unit, delay=_QUIET_SECONDS, leave=False, disable=None)


def safe_point() -> None:
    interrupt, _thread.interrupt = _thread.interrupt, None
    if interrupt:
        interrupt()


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    handler: Any = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and threading.current_thread() is threading.main_thread()):
        yield  # Only the main thread gets signals.
        return

    def note(*arguments: Any) -> None:
        safe_point()
        _thread.interrupt = functools.partial(handler, *arguments)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        safe_point()


@contextlib.contextmanager
def _progress(task: str, count_ops: Callable[[], int]) -> Iterator[None]:
    """A thread draws it, since much of the time passes inside TensorFlow."""
    is_terminal = False
    with contextlib.suppress(AttributeError, ValueError):  # It may be a logger, or closed.
        is_terminal = sys.stderr.isatty()
    if not is_terminal:
        yield
        return
    done = threading.Event()

    def draw() -> None:
        if not done.wait(_QUIET_SECONDS):
            with tqdm(bar_format=f"hvp_tf: {task}, {{n:,}} ops in the graph", leave=False) as bar:
                while not done.wait(0.2):
                    bar.n = count_ops()
                    bar.refresh()

    drawing = in_background(draw)
    try:
        yield
    finally:
        done.set()
        concurrent.futures.wait([drawing])


def in_background(call: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    """For a call that may never return: unlike an executor's, its thread holds up no exit."""
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
