"""Times a whole TRPO update beside garage, JAX and PyTorch, and checks that the steps agree."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import pathlib
import time
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags, logging
from matplotlib.figure import Figure

import hvp_tf
import legacy_compat.garage
from benchmarks import garage_peer, peer
from benchmarks.settings import BOUND, DAMPING, ITERATIONS, gap, print_row, ratio, take_turns, timer
from benchmarks.workloads import WORKLOADS, Problem

flags.DEFINE_list("workloads", list(WORKLOADS), "Which workloads to run.")
flags.DEFINE_float("seconds", 6, "How long to time each workload, after at least five rounds.")
flags.DEFINE_bool("memory", True, "Whether to measure peak memory, in a process for each side.")
flags.DEFINE_bool("kfac", True, "Whether to find and time a K-FAC step of equal gain.")
flags.DEFINE_integer("scale", 1, "Multiplies the rows.", lower_bound=1)
flags.DEFINE_string("chart", None, "A picture of the Gaussian workloads' ratios.")
FLAGS = flags.FLAGS

# Ten float32 iterations amplify rounding, so that garage does not repeat its own step more closely.
STEP_TOLERANCE = 1e-2
# These also run in JAX and PyTorch.
PLAIN_GAUSSIAN = ("small", "medium", "large")
RECURRENT = ("recurrent", "wide")
SLICES = 8


def _old_style(module: Any, problem: Problem, **options: Any) -> Callable[[], Any]:
    optimizer = module.ConjugateGradientOptimizer(ITERATIONS, DAMPING, **options)
    target = garage_peer.Target(problem.variables)
    optimizer.update_opt(problem.loss, target, (problem.kl, BOUND), list(problem.feed))
    return lambda: optimizer.optimize(list(problem.feed.values()))


def _differences(problem: Problem) -> Callable[[], Any]:
    """What garage's recurrent examples use, since it cannot differentiate a loop twice."""
    garage = garage_peer.load_optimizers()
    return _old_style(garage, problem, hvp_approach=garage.FiniteDifferenceHVP(base_eps=1e-5))


def _trust_region(problem: Problem, feeds: Any = None, **options: Any) -> Any:
    options = {"max_constraint": BOUND, "damping": DAMPING, "cg_iterations": ITERATIONS, **options}
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, **options)
    return lambda: region.step(feeds or problem.feed)


def _sliced(problem: Problem, weights: Any = None) -> Any:
    pieces = zip(*(np.split(array, SLICES) for array in problem.feed.values()))
    feeds = [dict(zip(problem.feed, each)) for each in pieces]
    return _trust_region(problem, feeds=hvp_tf.Batches(feeds, weights=weights))


SIDES: dict[str, Callable[..., Callable[[], Any]]] = {
    "garage": lambda problem: _old_style(garage_peer.load_optimizers(), problem),
    "garage, differences": _differences,
    "TrustRegion": _trust_region,
    "drop-in": lambda problem: _old_style(legacy_compat.garage, problem),
    "sliced": _sliced,
    # Only batches that count by their rows are joined.
    "sliced, apart": lambda problem: _sliced(problem, [1] * SLICES),
}


class Side:
    """One optimizer with its own graph and session. Each update starts from the same parameters."""

    def __init__(self, name: str, workload: str, scale: int, **options: Any) -> None:
        tf.disable_control_flow_v2()  # garage differentiates a loop after it has run.
        self._session = session = tf.Session(graph=tf.Graph())
        scaled = dataclasses.replace(WORKLOADS[workload], rows=scale * WORKLOADS[workload].rows)
        with self._active():
            problem = scaled.build(session, unroll=name == "garage")
            self.arrays = [*session.run(problem.variables), *problem.feed.values()]
            self._target = garage_peer.Target(problem.variables)
            self._start = self._target.get_param_values()
            before, began = session.run(problem.loss, problem.feed), time.perf_counter()
            self._update = SIDES[name](problem, **options)
            self._update()
            self.first_call = time.perf_counter() - began
            self.result = self._target.get_param_values() - self._start
            self.gain = before - session.run(problem.loss, problem.feed)

    def time(self) -> float:
        with self._active():
            self._target.set_param_values(self._start)
            return timer(self._update)()

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with self._session.graph.as_default(), self._session.as_default():
            yield


def _peak_mebibytes(name: str, workload: str, scale: int) -> float:
    Side(name, workload, scale).time()
    return peer.peak_mebibytes()


def _peaks(workload: str, names: Sequence[str]) -> dict[str, float]:
    jobs = [(name, workload, FLAGS.scale) for name in names if FLAGS.memory and name != "drop-in"]
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        return {job[0]: peak for job, peak in zip(jobs, pool.starmap(_peak_mebibytes, jobs, 1))}


def _of_equal_gain(workload: str, gain: float) -> tuple[Side, int]:
    """K-FAC with the fewest iterations that lower the loss as much."""
    for count in range(1, ITERATIONS + 1):
        options = {"preconditioner": "kfac", "cg_iterations": count}
        side = Side("TrustRegion", workload, FLAGS.scale, **options)
        if side.gain >= gain:
            break
    return side, count


def _matmul_limit(arrays: Sequence[np.ndarray]) -> Callable[[], float]:
    """The time that an update's matmuls would take at TensorFlow's rate on one ideal matmul."""
    first, *others = (array.size for array in arrays[:-5] if array.ndim == 2)
    # A product moves tangents forwards and cotangents back. The data itself has neither.
    forward, product = first + sum(others), 2 * first + 4 * sum(others)
    needed = len(arrays[-1]) * (2 * forward + (first + 2 * sum(others)) + ITERATIONS * product)
    with tf.Graph().as_default():
        left, right = (tf.Variable(tf.random.normal([rows, 256])) for rows in (8192, 256))
        result, session = tf.matmul(left, right)[0, 0], tf.Session()
        session.run(tf.global_variables_initializer())
    once = timer(lambda: session.run(result))
    return lambda: min(once() for _ in range(5)) * needed / (8192 * 256 * 256)


def compare(workload: str) -> dict[str, float]:
    """Prints a row for each side, and returns how many times faster than garage each is."""
    # A slice of a recurrent policy's rows would cut through its sequences.
    only: dict[str, Sequence[str]] = dict.fromkeys(["sliced", "sliced, apart"], PLAIN_GAUSSIAN)
    only["garage, differences"] = RECURRENT
    names = [name for name in SIDES if workload in only.get(name, [workload])]
    peaks = _peaks(workload, names)
    sides: dict[str, Any] = {name: Side(name, workload, FLAGS.scale) for name in names}
    garage, timers = sides["garage"], {}
    baseline = "garage, differences" if workload in RECURRENT else "garage"
    if FLAGS.kfac:
        sides["K-FAC"], iterations = _of_equal_gain(workload, garage.gain)
    if workload in PLAIN_GAUSSIAN:
        for name, module in (("JAX", "jax_peer"), ("PyTorch", "torch_peer")):
            sides[name] = peer.Peer(f"benchmarks.{module}", "update", workload, garage.arrays)
            peaks[name] = sides[name].peak_mebibytes
        timers["matmul limit"] = _matmul_limit(garage.arrays)
    times = take_turns(
        {**{name: side.time for name, side in sides.items()}, **timers}, FLAGS.seconds
    )

    for name, seconds in times.items():
        side, step, first_call = sides.get(name), "", ""
        if name == "K-FAC":
            step = f"gain × {side.gain / garage.gain:.3f} in {iterations}"
        elif side and side is not garage:
            allowed = np.inf if name == baseline else STEP_TOLERANCE
            step = f"{gap(side.result, garage.result, allowed, f'On {workload}, {name}'):.0e}"
        if side:
            first_call = f"{side.first_call:.1f}"
        speed = "" if name == baseline else ratio(times[baseline], seconds)
        memory = f"{peaks[name]:.0f}" if name in peaks else ""
        print_row(
            workload, name, f"{1e3 * np.median(seconds):.0f}", speed, step, first_call, memory
        )
        if isinstance(side, peer.Peer):
            side.close()
    return {name: float(np.median(times["garage"] / times[name])) for name in sides}


def draw(speeds: dict[str, dict[str, float]], path: str) -> None:
    figure = Figure(figsize=(8, 2.3), tight_layout=True)
    bars = {"garage": "garage", "PyTorch": "PyTorch", "JAX": "JAX", "TrustRegion": "hvp_tf"}
    panels = figure.subplots(1, len(speeds), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (workload, found) in zip(panels, speeds.items()):
        colours = ["0.7", "0.7", "0.7", "C0"]
        axes.bar_label(
            axes.barh(list(bars.values()), [found[n] for n in bars], color=colours), fmt=" %.1f"
        )
        axes.set(title=workload, xticks=[], frame_on=False)
    figure.supxlabel("Times faster than garage, for the same step", size=9)
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(_: Sequence[str]) -> None:
    unknown = set(FLAGS.workloads).difference(WORKLOADS)
    if unknown:
        raise app.UsageError(f"Unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}.")
    logging.set_verbosity(logging.WARNING)
    print(f"TensorFlow {tf.__version__}, rows × {FLAGS.scale}.")
    columns = (
        "Workload",
        "Side",
        "Update, ms",
        "Times faster",
        "Step gap",
        "First call, s",
        "Peak MiB",
    )
    print_row(*columns, is_header=True)
    speeds = {workload: compare(workload) for workload in FLAGS.workloads}
    if FLAGS.chart:
        draw({name: speeds[name] for name in speeds if name in PLAIN_GAUSSIAN}, FLAGS.chart)


if __name__ == "__main__":
    app.run(main)
