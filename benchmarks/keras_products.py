"""Products on other people's Keras models, beside nested tapes, tapes under XLA, and JAX."""

from __future__ import annotations

import collections
import concurrent.futures
import gc
import sys
import time
from typing import Any, Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from scipy.sparse.linalg import eigsh
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import hvp_tf
from benchmarks.architectures import ARCHITECTURES, compiled, data_for
from benchmarks.peer import Peer
from benchmarks.settings import EIGENVALUES, TOLERANCE, gap, print_row, take_turns, timer
from benchmarks.tapes import taped

flags.DEFINE_list("models", list(ARCHITECTURES), "Which models to run.")
flags.DEFINE_list("matrices", ["hessian", "gauss_newton"], "Which matrices.")
flags.DEFINE_list("sizes", ["small", "large"], "Which numbers of rows.")
flags.DEFINE_list("jobs", ["products", "cold"], "Steady products, or answers from a cold start.")
flags.DEFINE_bool("compilers", True, "Whether XLA and JAX take part. They are slow to start.")
FLAGS = flags.FLAGS
# In float32, a relu or a pool may fall on the other side in another library.
_ALLOWED = 2e-2
_SIDES = ("ours", "tapes", "xla", "jax")


def _problem(name: str, size: str) -> tuple[Any, ...]:
    model = compiled(name)
    x, y = data_for(model, ARCHITECTURES[name].rows // (8 if size == "small" else 1))
    count = sum(int(np.prod(variable.shape)) for variable in model.trainable_variables)
    return model, x, y, np.float32(np.random.RandomState(0).randn(count))


def _compiled_peers(name: str, matrix: str, problem: Sequence[Any]) -> tuple[Any, Peer]:
    """Nobody times these two compilers, so they work side by side."""
    model, x, y, v = problem
    arrays, options = [*model.get_weights(), x, y, v], {"KERAS_BACKEND": "jax"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        arguments = "benchmarks.keras_jax_peer", matrix, name, arrays, sys.executable
        jax = pool.submit(Peer, *arguments, **options)
        xla = taped(model, x, y, matrix, xla=True)
        try:
            xla @ v
        except Exception:  # Under XLA, KerasHub slices with an op that has no second derivative.
            xla = None
        return xla, jax.result()


def products(name: str, matrix: str, size: str) -> dict[str, float]:
    model, x, y, v = problem = _problem(name, size)
    ours, tapes = hvp_tf.keras.bind(model, x, y, matrix=matrix), taped(model, x, y, matrix)
    ours.tune()
    expected, sides = (
        tapes @ v,
        {"ours": timer(lambda: ours @ v), "tapes": timer(lambda: tapes @ v)},
    )
    distance = gap(ours @ v, expected, _ALLOWED, "Our product")
    if FLAGS.compilers:
        xla, jax = _compiled_peers(name, matrix, problem)
        if xla:
            gap(xla @ v, expected, _ALLOWED, "XLA's product")
            sides["xla"] = timer(lambda: xla @ v)
        gap(jax.result, expected, _ALLOWED, "JAX's product")
        sides["jax"] = jax.time
    times = take_turns(sides, 2)
    own, *others = times.values()
    if FLAGS.compilers:
        jax.close()
    ratio = float(np.median(min(others, key=np.median) / own))
    cells = [f"{1e3 * np.median(times[s]):.1f}" if s in times else "–" for s in _SIDES]
    print_row(
        _title(name), matrix, len(x), " / ".join(cells), f"**{ratio:.2f}**", f"{distance:.0e}"
    )
    return {matrix: ratio}


def _from_cold(bind: Callable[[], Any], v: np.ndarray, solve: Callable[[Any], Any]) -> list[Any]:
    """The seconds to a first product, those to the eigenvalues without it, and the eigenvalues."""
    gc.collect()
    began = time.perf_counter()
    bound = bind()
    bound @ v
    first = time.perf_counter() - began
    again = timer(lambda: bound @ v)()
    values = solve(bound)
    return [first, time.perf_counter() - began - 2 * again, values]


def cold(name: str, size: str, *, shows: bool = True) -> dict[str, float]:
    model, x, y, v = _problem(name, size)

    def lanczos(bound: Any) -> np.ndarray:
        return hvp_tf.spectrum.eigenpairs(bound, EIGENVALUES, tolerance=TOLERANCE)[0]

    def arpack(bound: Any) -> np.ndarray:
        with threadpool_limits(1, "blas"):
            return eigsh(bound, EIGENVALUES, which="LA", tol=TOLERANCE, v0=v)[0]

    ours = _from_cold(lambda: hvp_tf.keras.bind(model, x, y), v, lanczos)
    tapes = _from_cold(lambda: taped(model, x, y), v, arpack)
    distance = gap(ours[2], tapes[2], _ALLOWED, "Our spectrum")
    ratios = {"first product": ours[0] / tapes[0], "top ten": tapes[1] / ours[1]}
    cells = [f"{a:.2f} / {b:.2f}" for a, b in zip(ours[:2], tapes)]
    bold = [f"**{each:.2f}**" for each in ratios.values()]
    if shows:
        print_row(_title(name), len(x), cells[0], bold[0], cells[1], bold[1], f"{distance:.0e}")
    return ratios


def _title(name: str) -> str:
    return name + " (held out)" * ARCHITECTURES[name].is_held_out


def _summarise(rows: Sequence[dict[str, float]]) -> None:
    ratios = collections.defaultdict(list)
    for name, ratio in (item for row in rows for item in row.items()):
        ratios[name].append(ratio)
    for name, each in ratios.items():
        print(f"{name}: geometric mean {gmean(each):.2f}, from {min(each):.2f} to {max(each):.2f}")


def main(_: Sequence[str]) -> None:
    tf.get_logger().setLevel("ERROR")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}.")
    cases = [(name, size) for name in FLAGS.models for size in FLAGS.sizes]
    if "cold" in FLAGS.jobs:
        cold("mlp", "small", shows=False)  # Neither side should pay for TensorFlow's lazy imports.
        columns = "First product, s", "Times as long", "Top ten, s", "Times faster", "Gap"
        print_row("Model", "Rows", *columns, is_header=True)
        _summarise([cold(*case) for case in cases])
    if "products" in FLAGS.jobs:
        columns = "Ours / tapes / XLA / JAX, ms", "Over the best", "Gap"
        print_row("Model", "Matrix", "Rows", *columns, is_header=True)
        _summarise([products(n, matrix, size) for matrix in FLAGS.matrices for n, size in cases])


if __name__ == "__main__":
    app.run(main)
