"""Work on each example, in multiples of the like work on the whole batch."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app

import hvp_tf
from benchmarks.methods import Digits
from benchmarks.settings import print_row, ratio, take_turns, timer
from hvp_tf import methods

POINTS, ROWS = 1200, 10_000

# Its name, the work, and the work to compare it with.
_Job = Tuple[str, Callable[[], Any], Callable[[], Any]]


def by_gradients(function: Any, x: tf.Tensor) -> tf.Tensor:
    return tf.gradients(function(x), x)[0]


def by_tapes(function: Any, x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def poisson(u: Any, points: tf.Tensor, slope: Any) -> tf.Tensor:
    bends = [slope(lambda p, i=i: slope(u, p)[:, i], points)[:, i] for i in (0, 1)]
    return bends[0] + bends[1] - tf.sin(np.pi * points[:, 0])


def burgers(u: Any, points: tf.Tensor, slope: Any) -> tf.Tensor:
    x, t = points[:, :1], points[:, 1:]
    u_x = functools.partial(slope, lambda x: u(tf.concat([x, t], 1)))
    return slope(lambda t: u(tf.concat([x, t], 1)), t) + u(points) * u_x(x) - 0.1 * slope(u_x, x)


def residuals(session: tf.Session) -> Iterator[_Job]:
    random, widths = np.random.RandomState(0), [2, 20, 20, 20, 1]
    matrices = [tf.Variable(random.randn(m, n) / np.sqrt(m)) for m, n in zip(widths, widths[1:])]
    biases = [tf.Variable(np.zeros(n)) for n in widths[1:]]

    def network(hidden: tf.Tensor) -> tf.Tensor:
        for matrix, bias in zip(matrices[:-1], biases):
            hidden = tf.tanh(tf.matmul(hidden, matrix) + bias)
        return tf.matmul(hidden, matrices[-1]) + biases[-1]

    points, params = tf.placeholder(tf.float64, [None, 2]), matrices + biases
    feed = {points: random.rand(POINTS, 2)}
    session.run(tf.variables_initializer(params))
    for name, equation in (("Poisson's", poisson), ("Burgers'", burgers)):
        for way, slope in (("`tf.gradients`", by_gradients), ("tapes", by_tapes)):
            residual = equation(network, points, slope)
            rows = hvp_tf.per_example_gradients(residual, params)
            whole = hvp_tf.flat_gradient(tf.reduce_mean(residual**2), params)
            work, other = (functools.partial(session.run, each, feed) for each in (rows, whole))
            yield f"`per_example_gradients` of {name} residual by {way} / a gradient", work, other


def predictions(session: tf.Session) -> Iterator[_Job]:
    model = Digits(ROWS // 10)
    feed = {tensor: np.concatenate([array] * 10) for tensor, array in model.feed.items()}
    variance = methods.linearised_predictions(model.logits, model.params, 1.0).variance
    diagonal = methods.diagonal_fisher(model.losses, model.params)
    hvp_tf.initialize_uninitialized()
    work, other = (functools.partial(session.run, each, feed) for each in (variance, diagonal))
    yield "`linearised_predictions`, 10 outputs / `diagonal_fisher`", work, other


def keras_matrices() -> Iterator[_Job]:
    keras, random = tf.keras, np.random.RandomState(0)
    x, y = np.float32(random.rand(ROWS, 64)), random.randint(10, size=ROWS)
    weighted = {"sample_weight": np.float32(random.rand(ROWS))}
    for name, penalty, options in (("", None, {}), (", weights and a penalty", "l2", weighted)):
        hidden = keras.layers.Dense(32, "tanh", kernel_regularizer=penalty)
        model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        v = np.float32(random.randn(model.count_params()))
        matrices = "empirical_fisher", "gauss_newton"
        bounds = [hvp_tf.keras.bind(model, x, y, matrix=each, **options) for each in matrices]
        for bound in bounds:
            bound.tune()
        work, other = (functools.partial(bound.dot, v) for bound in bounds)
        yield f"Keras's empirical Fisher / Gauss-Newton{name}", work, other


def compare(jobs: Iterator[_Job]) -> None:
    for name, *works in jobs:
        sides = dict(zip("ab", map(timer, works)))
        take_turns(sides, 0, rounds=2)
        times = take_turns(sides, 2).values()
        print_row(name, " / ".join(f"{1e3 * np.median(t):.1f}" for t in times), ratio(*times))


def main(_: Sequence[str]) -> None:
    print(f"TensorFlow {tf.__version__}.")
    print_row("Work", "ms", "Times as long", is_header=True)
    for jobs in (residuals, predictions):
        with tf.Graph().as_default(), tf.Session() as session:
            compare(jobs(session))
    if tf.executing_eagerly():
        compare(keras_matrices())


if __name__ == "__main__":
    app.run(main)
