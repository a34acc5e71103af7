"""A policy learns to hit targets on a budget of effort, which plain TRPO overspends."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import hvp_tf

flags.DEFINE_integer("iterations", 40, "Steps of each policy.", lower_bound=1)
flags.DEFINE_float("budget", 1.0, "The bound on the mean effort.")
ROWS = 4000


def train(session: tf.Session, budget: float | None) -> None:
    """An episode is one push at a target. It earns minus the squared miss, and costs its square."""
    targets, pushes = (tf.placeholder(tf.float32, [None, 2]) for _ in range(2))
    gain, log_std = tf.Variable(tf.zeros([2, 2])), tf.Variable([-1.0, -1.0])
    mean, std = targets @ gain, tf.exp(log_std)
    log_p = -tf.reduce_sum(tf.square((pushes - mean) / std) / 2 + log_std, axis=1)
    ratios = tf.exp(log_p - tf.stop_gradient(log_p))
    old_mean, old_std = map(tf.stop_gradient, (mean, std))
    spread = (tf.square(mean - old_mean) + old_std**2) / (2 * std**2)
    kl = tf.reduce_mean(tf.reduce_sum(spread - 0.5 + tf.log(std / old_std), axis=1))

    def expected(outcomes: tf.Tensor) -> tf.Tensor:
        baseline = tf.reduce_mean(outcomes)
        return baseline + tf.reduce_mean(ratios * (outcomes - baseline))

    miss, effort = (expected(tf.reduce_sum(x**2, axis=1)) for x in (pushes - targets, pushes))
    limit = {} if budget is None else {"cost": effort, "max_cost": budget}
    region = hvp_tf.TrustRegion(miss, kl, [gain, log_std], max_constraint=0.05, **limit)
    hvp_tf.initialize_uninitialized(session)
    random, name = np.random.RandomState(0), "TRPO" if budget is None else "CPO"
    for iteration in range(1, flags.FLAGS.iterations + 1):
        feed = {targets: random.randn(ROWS, 2)}
        feed[pushes] = random.normal(*session.run([mean, std], feed))
        missed, spent = session.run([miss, effort], feed)
        print(f"{name} {iteration}: miss {missed:.3f}, effort {spent:.3f}")
        region.step(feed, session)


def main(_: Sequence[str]) -> None:
    for budget in (None, flags.FLAGS.budget):
        with tf.Graph().as_default(), tf.Session() as session:
            train(session, budget)


if __name__ == "__main__":
    app.run(main)
