"""HessianFree beside Adam, two methods beside a loop, and per-example work against the rows."""

from __future__ import annotations

import functools
import time
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app
from sklearn.datasets import load_digits

import hvp_tf
from benchmarks.settings import print_row, ratio, take_turns, timer
from hvp_tf import methods
from legacy_compat import slim

ADAM_STEPS = 1000


class Digits:
    """A 64-32-10 tanh network in the default graph."""

    def __init__(self, rows: int | None = None) -> None:
        tf.set_random_seed(0)
        digits = load_digits()
        x, labels = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.int64, [None])
        self.logits = slim.linear(slim.fully_connected(x, 32, tf.tanh), 10)
        self.losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=labels, logits=self.logits
        )
        self.loss = tf.reduce_mean(self.losses)
        self.params = hvp_tf.FlatParams(tf.trainable_variables())
        self.feed = {x: np.float32(digits.data[:rows] / 16), labels: digits.target[:rows]}


def hessian_free_beside_adam(session: tf.Session) -> None:
    """Both see all the rows in each update. Adam gets the best of its rates."""
    model, rate = Digits(), tf.placeholder(tf.float32, [])
    # Without the decay there is no minimum, and the race is only to large weights.
    loss = model.loss + 1e-4 * tf.add_n([tf.nn.l2_loss(variable) for variable in model.params])
    adam, initialize = (
        tf.train.AdamOptimizer(rate).minimize(loss),
        tf.global_variables_initializer(),
    )
    session.run(initialize)
    start, runs = model.params.get(), []
    for value in (0.001, 0.003, 0.01, 0.03, 0.1):
        session.run(initialize)
        model.params.set(start)
        began = time.perf_counter()
        for _ in range(ADAM_STEPS):
            session.run(adam, {**model.feed, rate: value})
        runs.append((session.run(loss, model.feed), value, time.perf_counter() - began))
    goal, best_rate, seconds = min(runs)
    print_row("Optimizer", "Updates", "Final loss", "Seconds", "First call, s", is_header=True)
    print_row(f"Adam, rate {best_rate}", ADAM_STEPS, f"{goal:.5f}", f"{seconds:.1f}", "")
    for name, outputs in (("Hessian", None), ("Gauss-Newton", model.logits)):
        optimizer = hvp_tf.HessianFree(loss, model.params, outputs=outputs)
        model.params.set(start)
        first_call = timer(lambda optimizer=optimizer: optimizer.step(model.feed))()
        began, updates, reached = time.perf_counter(), 1, np.inf
        while reached > goal and updates < ADAM_STEPS:
            updates, reached = updates + 1, optimizer.step(model.feed).loss_after
        name = f"HessianFree, {name}"
        print_row(
            name,
            updates,
            f"{reached:.5f}",
            f"{time.perf_counter() - began:.1f}",
            f"{first_call:.1f}",
        )


def one_run_beside_a_loop(session: tf.Session) -> None:
    model, random = Digits(64), np.random.RandomState(0)
    params, gradient = model.params, hvp_tf.flat_gradient(model.loss, model.params)
    step = methods.BayesianGradientDescent(model.loss, params, std_init=0.05).train_op(64)
    rows = tf.placeholder(tf.float32, [None, params.size])
    fitness = methods.evaluate_population(model.loss, params, rows)
    hvp_tf.initialize_uninitialized()
    population, std = np.float32(random.randn(50, params.size)), np.full(params.size, 0.05)

    def at_each(vectors: Any, tensor: tf.Tensor) -> np.ndarray:
        start, found = params.get(), []
        for vector in vectors(start):
            params.set(vector)
            found.append(session.run(tensor, model.feed))
        params.set(start)
        return np.array(found)

    def step_by_hand() -> None:
        noise = random.randn(10, params.size)
        slopes = 64 * at_each(lambda mean: mean + std * noise, gradient)
        half = std * np.mean(slopes * noise, axis=0) / 2
        params.set(params.get() - std**2 * slopes.mean(axis=0))
        std[:] *= np.sqrt(1 + half**2) - half

    pairs = {
        "Bayesian gradient descent, 10 samples": (
            lambda: session.run(step, model.feed),
            step_by_hand,
        ),
        "Fitness of 50 members": (
            lambda: session.run(fitness, {**model.feed, rows: population}),
            lambda: at_each(lambda _: population, model.loss),
        ),
    }
    print_row("Work", "Loop / one run, ms", "Times faster", is_header=True)
    for name, (ours, loop) in pairs.items():
        times = take_turns({"loop": timer(loop), "ours": timer(ours)}, 3)
        print_row(
            name,
            " / ".join(f"{1e3 * np.median(t):.1f}" for t in times.values()),
            ratio(*times.values()),
        )


def ten_times_the_rows(session: tf.Session) -> None:
    model = Digits(1000)
    many = {tensor: np.concatenate([array] * 10) for tensor, array in model.feed.items()}
    predictions = methods.linearised_predictions(model.logits, model.params, 1.0)
    works = {
        "`diagonal_fisher`": methods.diagonal_fisher(model.losses, model.params),
        "`per_example_gradients`": hvp_tf.per_example_gradients(model.losses, model.params),
        "`linearised_predictions`, 10 outputs": predictions.variance,
        "Only filling a matrix of that size": tf.fill(
            [tf.size(model.losses), model.params.size], 1.0
        ),
    }
    hvp_tf.initialize_uninitialized()
    print_row("Work", "10,000 / 1,000 rows, ms", "Times as long", is_header=True)
    for name, tensor in works.items():
        runs = [timer(functools.partial(session.run, tensor, f)) for f in (many, model.feed)]
        runs[1]()
        times = take_turns(dict(enumerate(runs)), 3).values()
        print_row(name, " / ".join(f"{1e3 * np.median(t):.1f}" for t in times), ratio(*times))


def main(_: Sequence[str]) -> None:
    print(f"TensorFlow {tf.__version__}.")
    for compare in (hessian_free_beside_adam, one_run_beside_a_loop, ten_times_the_rows):
        with tf.Graph().as_default(), tf.Session() as session:
            compare(session)


if __name__ == "__main__":
    app.run(main)
