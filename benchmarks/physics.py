"""Fits a physics-informed network by L-BFGS, through our interface and through tf.contrib's."""

from __future__ import annotations

import time
from typing import Any, Dict, List, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags, logging

from benchmarks.settings import print_row, ratio
from legacy_compat.contrib import ScipyOptimizerInterface

flags.DEFINE_integer("iterations", 500, "Of L-BFGS.", lower_bound=1)
flags.DEFINE_integer("rounds", 3, "How often each side starts from nothing.", lower_bound=1)
FLAGS = flags.FLAGS

WIDTHS = [2, 20, 20, 20, 1]
Equation = Tuple[List[tf.Tensor], Dict[tf.Tensor, np.ndarray]]


def first_weights(random: np.random.RandomState) -> list[np.ndarray]:
    """Each layer's matrix and then its bias."""
    pairs = ((random.randn(m, n) / np.sqrt(m), np.zeros(n)) for m, n in zip(WIDTHS, WIDTHS[1:]))
    return [each for pair in pairs for each in pair]


def network(weights: Sequence[Any], x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    hidden = tf.concat([x, t], 1)
    for matrix, bias in zip(weights[:-2:2], weights[1::2]):
        hidden = tf.tanh(tf.matmul(hidden, matrix) + bias)
    return tf.matmul(hidden, weights[-2]) + weights[-1]


def burgers(
    weights: Sequence[Any], random: np.random.RandomState, viscosity: float, points: int
) -> Equation:
    """The residuals of u_t + u·u_x = viscosity·u_xx, with u = −sin(πx) at t = 0 and at x = ±1."""
    x, t, edge_x, edge_t = inputs = [tf.placeholder(tf.float64, [None, 1]) for _ in range(4)]
    u = network(weights, x, t)
    u_x, u_t = tf.gradients(u, [x, t])
    residual = u_t + u * u_x - viscosity * tf.gradients(u_x, x)[0]
    misfit = network(weights, edge_x, edge_t) + tf.sin(np.pi * edge_x)
    values = [
        random.uniform(-1, 1, points),
        random.uniform(0, 1, points),
        np.r_[np.linspace(-1, 1, 100), np.repeat([-1, 1], 50)],
        np.r_[np.zeros(100), random.uniform(0, 1, 100)],
    ]
    return [residual, misfit], {tensor: value[:, None] for tensor, value in zip(inputs, values)}


def poisson(weights: Sequence[Any], random: np.random.RandomState, points: int) -> Equation:
    """The residuals of −Δu = 2π²·sin(πx)·sin(πy) in the unit square, with u = 0 on its edges."""
    x, y, edge_x, edge_y = inputs = [tf.placeholder(tf.float64, [None, 1]) for _ in range(4)]
    u_x, u_y = tf.gradients(network(weights, x, y), [x, y])
    source = 2 * np.pi**2 * tf.sin(np.pi * x) * tf.sin(np.pi * y)
    residual = tf.gradients(u_x, x)[0] + tf.gradients(u_y, y)[0] + source
    along, ends = random.uniform(0, 1, 100), np.repeat([0.0, 1.0], 50)
    values = [*random.uniform(0, 1, (2, points)), np.r_[along, ends], np.r_[ends, along]]
    feed = {tensor: value[:, None] for tensor, value in zip(inputs, values)}
    return [residual, network(weights, edge_x, edge_y)], feed


def fit(interface: Any) -> tuple[float, int, float]:
    """The seconds from the constructor to the write, the evaluations, and the last loss."""
    with tf.Graph().as_default(), tf.Session() as session:
        random, losses = np.random.RandomState(0), []
        terms, feed = burgers(list(map(tf.Variable, first_weights(random))), random, 0.1, 1000)
        loss = tf.add_n([tf.reduce_mean(term**2) for term in terms])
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
