"""Fits a physics-informed network by L-BFGS, through our interface and through tf.contrib's."""

from __future__ import annotations

import time
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags, logging

from benchmarks.settings import print_row, ratio
from legacy_compat.contrib import ScipyOptimizerInterface

flags.DEFINE_integer("iterations", 500, "Of L-BFGS.", lower_bound=1)
flags.DEFINE_integer("rounds", 3, "How often each side starts from nothing.", lower_bound=1)
FLAGS = flags.FLAGS


def burgers() -> tuple[tf.Tensor, dict[tf.Tensor, np.ndarray]]:
    """The loss for u_t + u·u_x = 0.1·u_xx, with u = −sin(πx) at t = 0 and u = 0 at x = ±1."""
    random, widths = np.random.RandomState(0), [2, 20, 20, 20, 1]
    layers = [
        (tf.Variable(random.randn(m, n) / np.sqrt(m)), tf.Variable(np.zeros(n)))
        for m, n in zip(widths, widths[1:])
    ]

    def network(x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        hidden = tf.concat([x, t], 1)
        for matrix, bias in layers[:-1]:
            hidden = tf.tanh(tf.matmul(hidden, matrix) + bias)
        return tf.matmul(hidden, layers[-1][0]) + layers[-1][1]

    x, t, edge_x, edge_t = inputs = [tf.placeholder(tf.float64, [None, 1]) for _ in range(4)]
    u = network(x, t)
    u_x, u_t = tf.gradients(u, [x, t])
    residual = u_t + u * u_x - 0.1 * tf.gradients(u_x, x)[0]
    misfit = network(edge_x, edge_t) + tf.sin(np.pi * edge_x)
    values = [
        random.uniform(-1, 1, 1000),
        random.uniform(0, 1, 1000),
        np.r_[np.linspace(-1, 1, 100), np.repeat([-1, 1], 50)],
        np.r_[np.zeros(100), random.uniform(0, 1, 100)],
    ]
    loss = tf.reduce_mean(residual**2) + tf.reduce_mean(misfit**2)
    return loss, {tensor: value[:, None] for tensor, value in zip(inputs, values)}


def fit(interface: Any) -> tuple[float, int, float]:
    """The seconds from the constructor to the write, the evaluations, and the last loss."""
    with tf.Graph().as_default(), tf.Session() as session:
        (loss, feed), losses = burgers(), []
        session.run(tf.global_variables_initializer())
        began = time.perf_counter()
        optimizer = interface(loss, options={"maxiter": FLAGS.iterations, "ftol": 0, "gtol": 0})
        optimizer.minimize(session, feed, [loss], loss_callback=losses.append)
        return time.perf_counter() - began, len(losses), session.run(loss, feed)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    sides = {"ours": ScipyOptimizerInterface}
    if tf.__version__.startswith("1."):
        from tensorflow.contrib import opt

        sides["tf.contrib"] = opt.ScipyOptimizerInterface
    rounds = np.array([list(map(fit, sides.values())) for _ in range(FLAGS.rounds)])
    print(f"TensorFlow {tf.__version__}.")
    print_row("Side", "Seconds", "Evaluations", "Loss", "Ours is faster by", is_header=True)
    for index, name in enumerate(sides):
        seconds, count, loss = np.median(rounds[:, index], axis=0)
        speed = ratio(rounds[:, index, 0], rounds[:, 0, 0]) if index else ""
        print_row(name, f"{seconds:.1f}", f"{count:.0f}", f"{loss:.3e}", speed)


if __name__ == "__main__":
    app.run(main)
