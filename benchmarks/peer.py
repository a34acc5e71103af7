"""Runs JAX or PyTorch in a process of their own environment, and times them on request.

Turns alternate with ours, so all meet the same noise, and no side's idle threads are in our way.
"""

from __future__ import annotations

import importlib
import json
import os
import pathlib
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from typing import Any, Callable, Sequence

import numpy as np

ROOT = pathlib.Path(__file__).parents[1]
PYTHON = ROOT / ".venv-peers" / "bin" / "python"
OUT_OF_TIME = "out of time"


class Peer:
    """`task`, a function of `module`, takes arrays and gives what to time, which gives an array."""

    def __init__(
        self,
        module: str,
        task: str,
        name: str,
        arrays: Sequence[Any],
        python: Any = PYTHON,
        **env: str,
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:
            file = os.path.join(folder, "arrays.npz")
            np.savez(file, *arrays)
            self._process = subprocess.Popen(
                [str(python), "-m", "benchmarks.peer", module, task, name, file],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=ROOT,
                env={**os.environ, **env},
            )
            self.first_call, self.peak_mebibytes = json.loads(self._process.stdout.readline())
            self.result = np.load(f"{file}.npy")

    def time(self) -> float:
        print(file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def peak_mebibytes() -> float:
    """Of this program alone. The system's own figure starts from the parent's."""
    status = pathlib.Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


def twice(job: Callable[[], Any], limit: int) -> np.ndarray:
    """The seconds of a first and a second call, and then the result. Or else why it has none."""

    def give_up(*_: Any) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    times = []
    try:
        for _ in range(2):
            signal.alarm(limit)
            began = time.perf_counter()
            result = job()
            times.append(time.perf_counter() - began)
    except TimeoutError:
        return np.array(OUT_OF_TIME)
    except Exception as error:
        traceback.print_exc()
        is_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
        return np.array("out of memory" if is_memory else f"failed: {type(error).__name__}")
    finally:
        signal.alarm(0)
    return np.r_[times, np.ravel(result)]


def _serve(module: str, task: str, name: str, file: str) -> None:
    make, arrays = getattr(importlib.import_module(module), task), list(np.load(file).values())
    began = time.perf_counter()
    work = make(name, arrays)
    result = np.asarray(work())
    first_call = time.perf_counter() - began
    np.save(f"{file}.npy", result)
    print(json.dumps([first_call, peak_mebibytes()]), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        time.sleep(0.01)  # Lets its threads stop spinning.
        print(seconds, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
