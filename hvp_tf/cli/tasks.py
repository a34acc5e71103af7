"""The processes of a local cluster."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Callable, Sequence

_SET_PARENT_DEATH_SIGNAL = 1
_GRACE_SECONDS = 5.0
_printing = threading.Lock()


def say(name: str, line: bytes, stream: IO[str] | None = None) -> None:
    # The reader may have gone, as with `| head` or a closed terminal. The tasks go on.
    with _printing, contextlib.suppress(OSError):
        print(f"[{name}] {line.decode(errors='replace')}", file=stream or sys.stderr, flush=True)


class Task:
    """A process in a group of its own, so that its children end with it."""

    def __init__(self, name: str, command: Sequence[str], threads: int) -> None:
        self.name, self._command, self._threads = name, list(command), threads
        self.start()

    def start(self) -> None:
        # gRPC would send even loopback calls to a proxy.
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", "no_grpc_proxy": "127.0.0.1"}
        environment.setdefault("TF_NUM_INTRAOP_THREADS", str(self._threads))
        self._process = process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            preexec_fn=_ending_with_parent(),
        )
        say("launch", f"Started {self.name} as process {process.pid}.".encode())
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        ]
        for relay in self._relays:
            relay.start()
        self._is_cleared = False

    @property
    def status(self) -> int | None:
        """None while it runs; minus the signal if one ended it."""
        return self._process.poll()

    def ask_to_stop(self, number: int) -> None:
        """Its children are spared, since it needs its simulators to finish the iteration."""
        self._process.send_signal(number)

    def send(self, number: int) -> None:
        if not self._is_cleared:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def clear(self) -> None:
        """Ends whatever is left of it, and prints the rest of its log."""
        self.send(signal.SIGKILL)
        self._is_cleared = True  # Its number may now be given to a stranger.
        self._process.wait()
        for relay in self._relays:
            relay.join(1)

    def _relay(self, source: IO[bytes], stream: IO[str]) -> None:
        with source:
            for line in source:
                # Of a progress bar's redrawings, the last.
                say(self.name, line.rstrip().rpartition(b"\r")[2], stream)


def threads_each(workers: int) -> int:
    """Workers compute at the same moments, so with all the cores each they would only jostle."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(cores // workers, 1)


def stop(tasks: Sequence[Task]) -> None:
    """Signals the tasks, and kills those that are not gone soon after."""
    for task in tasks:
        task.send(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(task.status is None for task in tasks) and time.monotonic() < deadline:
        time.sleep(0.05)
    for task in tasks:
        task.clear()


def _ending_with_parent() -> Callable[[], int] | None:
    """Covers the one signal that the launcher cannot pass on: its own SIGKILL."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
