"""Times a whole TRPO update beside garage's real optimizer, and checks that the steps agree."""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import statistics
import time
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import hvp_tf
import legacy_compat.garage
from benchmarks import garage_peer
from benchmarks.workloads import WORKLOADS, Problem

flags.DEFINE_list("workloads", list(WORKLOADS), "Which workloads to run.")
flags.DEFINE_float("seconds", 20, "How long to time each workload, after at least five rounds.")
flags.DEFINE_bool("memory", True, "Whether to measure peak memory, in a process for each side.")

BOUND, DAMPING, ITERATIONS = 0.01, 0.01, 10
# Ten float32 iterations amplify rounding, so that garage does not repeat its own step more closely.
STEP_TOLERANCE = 1e-2


def _old_style(module: Any, problem: Problem) -> Callable[[], Any]:
    optimizer = module.ConjugateGradientOptimizer(ITERATIONS, DAMPING)
    target = garage_peer.Target(problem.variables)
    optimizer.update_opt(problem.loss, target, (problem.kl, BOUND), list(problem.feed))
    return lambda: optimizer.optimize(list(problem.feed.values()))


def _trust_region(problem: Problem) -> Callable[[], Any]:
    region = hvp_tf.TrustRegion(
        problem.loss,
        problem.kl,
        problem.variables,
        max_constraint=BOUND,
        damping=DAMPING,
        cg_iterations=ITERATIONS,
    )
    return lambda: region.step(problem.feed)


SIDES: dict[str, Callable[[Problem], Callable[[], Any]]] = {
    "garage": lambda problem: _old_style(garage_peer.load_optimizers(), problem),
    "TrustRegion": _trust_region,
    "drop-in": lambda problem: _old_style(legacy_compat.garage, problem),
}


class Side:
    """One optimizer with its own graph and session. Each update starts from the same parameters."""

    def __init__(self, name: str, workload: str) -> None:
        self._session = tf.Session(graph=tf.Graph())
        with self._active():
            problem = WORKLOADS[workload].build(self._session, unroll=name == "garage")
            self._target = garage_peer.Target(problem.variables)
            self._start = self._target.get_param_values()
            began = time.perf_counter()
            self._update = SIDES[name](problem)
            self._update()
            self.first_call = time.perf_counter() - began
            self.step = self._target.get_param_values() - self._start

    def time_update(self) -> float:
        with self._active():
            self._target.set_param_values(self._start)
            began = time.perf_counter()
            self._update()
            return time.perf_counter() - began

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with self._session.graph.as_default(), self._session.as_default():
            yield


def _peak_mebibytes(name: str, workload: str) -> float:
    side = Side(name, workload)
    for _ in range(3):
        side.time_update()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def peak_memory(workloads: Sequence[str]) -> dict[tuple[str, str], float]:
    """Call this first: a child process starts from its parent's peak."""
    cases = [(name, workload) for workload in workloads for name in SIDES]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return dict(zip(cases, pool.starmap(_peak_mebibytes, cases, chunksize=1)))


def compare(workload: str, seconds: float, peaks: dict[tuple[str, str], float]) -> Iterator[str]:
    """A table row for each of our sides."""
    sides = {name: Side(name, workload) for name in SIDES}
    times: dict[str, list[float]] = {name: [] for name in SIDES}
    deadline = time.monotonic() + seconds
    while len(times["garage"]) < 5 or time.monotonic() < deadline:
        for name, side in sides.items():
            times[name].append(side.time_update())

    peer = sides.pop("garage")
    for name, side in sides.items():
        gap = np.linalg.norm(side.step - peer.step) / np.linalg.norm(peer.step)
        if not gap < STEP_TOLERANCE:
            raise SystemExit(f"On {workload}, {name}'s step differs from garage's by {gap:.1e}.")
        low, ratio, high = np.percentile(np.divide(times["garage"], times[name]), [25, 50, 75])
        milliseconds = [1000 * statistics.median(times[each]) for each in ("garage", name)]
        memory = [f"{peaks[each, workload]:.0f}" for each in ("garage", name) if peaks]
        yield (
            f"| {workload} | {name} | {milliseconds[0]:.0f} / {milliseconds[1]:.0f} "
            f"| **{ratio:.2f}** ({low:.2f}–{high:.2f}) | {gap:.0e} "
            f"| {peer.first_call:.1f} / {side.first_call:.1f} | {' / '.join(memory)} |"
        )


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    unknown = set(options.workloads).difference(WORKLOADS)
    if unknown:
        raise app.UsageError(f"Unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}.")
    peaks = peak_memory(options.workloads) if options.memory else {}
    print(f"TensorFlow {tf.__version__}. Pairs are garage / ours.\n")
    print("| Workload | Ours | Update, ms | Times faster | Step gap | First call, s | Peak MiB |")
    print("|---" * 7 + "|")
    for workload in options.workloads:
        for row in compare(workload, options.seconds, peaks):
            print(row, flush=True)


if __name__ == "__main__":
    app.run(main)
