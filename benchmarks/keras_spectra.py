"""The top ten eigenvalues of trained Keras models, beside SciPy over nested gradient tapes."""

from __future__ import annotations

import time
from typing import Any, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from scipy.sparse.linalg import eigsh
from threadpoolctl import threadpool_limits

import hvp_tf
from benchmarks.keras_models import MODELS, trained
from benchmarks.settings import EIGENVALUES, TOLERANCE, gap, print_row, ratio, take_turns, timer
from benchmarks.tapes import taped

flags.DEFINE_list("models", list(MODELS), "Which models to run.")
flags.DEFINE_integer("rows", 1024, "Digits.")


def compare(name: str) -> None:
    """Each side keeps what it has traced, and starts each round from the data and a new vector."""
    model, x, y = trained(name, keras, rows=flags.FLAGS.rows, width=16, epochs=5)

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return model.compute_loss(x, y, model(x))

    hessian = hvp_tf.Hessian(loss, model.trainable_variables)
    peer = taped(model, x, y)
    random = np.random.RandomState(1)

    def top(bound: Any) -> Any:
        seed = random.randint(2**31)
        return hvp_tf.spectrum.eigenpairs(bound, EIGENVALUES, tolerance=TOLERANCE, seed=seed)[0]

    def scipy(threads: int | None) -> Any:
        start = random.randn(peer.shape[0]).astype(np.float32)
        with threadpool_limits(threads, "blas"):
            return eigsh(peer, EIGENVALUES, which="LA", tol=TOLERANCE, v0=start)[0]

    firsts, answers = [], []
    for side in (lambda: top(hvp_tf.keras.bind(model, x, y)), lambda: scipy(1)):
        began = time.perf_counter()
        answers.append(side())
        firsts.append(time.perf_counter() - began)
    distance = max(
        gap(found, answers[1], 1e-4, "Our spectrum")
        for found in (answers[0], top(hessian.bind((x, y))))
    )
    sides = [lambda: top(hessian.bind((x, y))), lambda: scipy(1), lambda: scipy(None)]
    ours, *theirs = take_turns(dict(enumerate(map(timer, sides))), 10).values()
    best = min(theirs, key=np.median)
    print_row(
        name,
        f"{peer.shape[0]:,}",
        f"{np.median(ours):.2f} / {np.median(best):.2f}",
        ratio(best, ours),
        "{:.1f} / {:.1f}".format(*firsts),
        f"{distance:.0e}",
    )


def main(_: Sequence[str]) -> None:
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}. Times are ours / SciPy's.")
    columns = "Model", "Parameters", "Top ten, s", "Times faster", "First answer, s", "Gap"
    print_row(*columns, is_header=True)
    for name in flags.FLAGS.models:
        compare(name)


if __name__ == "__main__":
    app.run(main)
