"""Times `LevenbergMarquardt` to the loss that another optimizer reaches from the same weights.

Both sides' times include building and the first call.
"""

from __future__ import annotations

import functools
import importlib.util
import time
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import scipy.optimize
import tensorflow.compat.v1 as tf
import threadpoolctl
from absl import app, flags, logging

import hvp_tf
from benchmarks import physics
from benchmarks.settings import print_row

flags.DEFINE_list("problems", ["burgers", "poisson", "curve"], "Which to run.")
flags.DEFINE_integer("seeds", 1, "For each problem.", lower_bound=1)
flags.DEFINE_integer("lbfgs_iterations", 3000, "They set the PDEs' target.", lower_bound=1)
flags.DEFINE_integer("points", 2540, "Inside a PDE's domain.", lower_bound=1)
flags.DEFINE_integer("epochs", 100, "The package's, which set the curve's target.", lower_bound=1)
flags.DEFINE_integer("most_steps", 2000, "After which ours gives up.", lower_bound=1)
FLAGS = flags.FLAGS

EQUATIONS = {
    "burgers": functools.partial(physics.burgers, viscosity=0.01 / np.pi),
    "poisson": physics.poisson,
}


class Result(NamedTuple):
    seconds: float
    steps: int
    loss: float


def descend(build: Callable[[], Any], data: Any, target: float, scale: float = 1.0) -> Result:
    began, optimizer = time.perf_counter(), build()
    for steps in range(1, FLAGS.most_steps + 1):  # noqa: B007
        report = optimizer.step(data)
        if scale * report.loss_after <= target or not report.accepted:
            break
    return Result(time.perf_counter() - began, steps, scale * report.loss_after)


def equation(name: str, seed: int, make: Callable[[list[np.ndarray]], Any]) -> tuple[Any, ...]:
    """The weights, residuals whose squares add up to the terms' mean squares, and the feed."""
    random = np.random.RandomState(seed)
    weights = make(physics.first_weights(random))
    terms, feed = EQUATIONS[name](weights, random, points=FLAGS.points)
    counts = [len(values) for values in feed.values()][::2]
    return weights, [term / np.sqrt(count) for term, count in zip(terms, counts)], feed


def by_lbfgs(name: str, seed: int) -> Result:
    """One run gives the loss and the gradient at a fed vector. The options are Raissi's."""
    start = physics.first_weights(np.random.RandomState(seed))
    with tf.Graph().as_default(), tf.Session() as session:
        flat = tf.placeholder(tf.float64, [sum(each.size for each in start)])
        parts = tf.split(flat, [each.size for each in start])
        weights = [tf.reshape(part, each.shape) for part, each in zip(parts, start)]
        _, terms, feed = equation(name, seed, lambda _: weights)
        began, loss = time.perf_counter(), tf.add_n([tf.reduce_sum(term**2) for term in terms])
        call = session.make_callable([loss, *tf.gradients(loss, flat)], [flat, *feed])
        options = {"maxiter": FLAGS.lbfgs_iterations, "maxfun": 10**6, "maxcor": 50, "maxls": 50}
        with threadpoolctl.threadpool_limits(1):  # Idle BLAS threads would slow its runs.
            found = scipy.optimize.minimize(
                lambda x: call(x, *feed.values()),
                np.concatenate([each.ravel() for each in start]),
                jac=True,
                method="L-BFGS-B",
                options={**options, "ftol": 0, "gtol": 0},
            )
        return Result(time.perf_counter() - began, found.nit, found.fun)


def pde(name: str, seed: int) -> tuple[Result, Result]:
    other = by_lbfgs(name, seed)
    with tf.Graph().as_default(), tf.Session() as session:
        weights, terms, feed = equation(name, seed, lambda start: list(map(tf.Variable, start)))
        session.run(tf.global_variables_initializer())
        build = functools.partial(hvp_tf.LevenbergMarquardt, terms, weights)
        return other, descend(build, feed, other.loss, scale=2)


def curve(seed: int) -> tuple[Result, Result]:
    """The package's own example: sinc(10x) at 20,000 points, which it takes 1,000 at a time."""
    import keras
    import tf_levenberg_marquardt as package

    keras.utils.set_random_seed(seed)
    x = np.linspace(-1, 1, 20_000, dtype=np.float32)[:, None]
    y, layers = np.sinc(10 * x), [keras.layers.Dense(20, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([1]), *layers])
    start, seen = model.get_weights(), []

    def note(epoch: int, _: Any) -> None:
        seconds = time.perf_counter() - began
        seen.append(Result(seconds, 20 * (epoch + 1), float(np.mean((model(x) - y) ** 2))))

    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(1000).cache()
    began, wrapper = time.perf_counter(), package.model.ModelWrapper(model)
    wrapper.compile(keras.optimizers.SGD(1.0), package.loss.MeanSquaredError())
    callback = keras.callbacks.LambdaCallback(on_epoch_end=note)
    wrapper.fit(batches, epochs=FLAGS.epochs, verbose=0, callbacks=[callback], shuffle=False)
    other = min(seen, key=lambda result: result.loss)

    def build() -> Any:
        return hvp_tf.LevenbergMarquardt(lambda x, y: model(x) - y, model.trainable_variables)

    model.set_weights(start)
    return other, descend(build, (x, y), other.loss, scale=2 / len(x))


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    print(f"TensorFlow {tf.__version__}. Losses are mean squares.")
    sides = [f"{side} {what}" for side in ("Its", "Our") for what in ("seconds", "steps", "loss")]
    print_row("Problem", "Seed", "The other", *sides, "Ours is faster by", is_header=True)
    for name in FLAGS.problems:
        if name == "curve" and not importlib.util.find_spec("tf_levenberg_marquardt"):
            print("\nThe curve needs the package tf-levenberg-marquardt.")
            continue
        for seed in range(FLAGS.seeds):
            other, ours = curve(seed) if name == "curve" else pde(name, seed)
            cells = [
                c for r in (other, ours) for c in (f"{r.seconds:.1f}", r.steps, f"{r.loss:.1e}")
            ]
            speed = f"**{other.seconds / ours.seconds:.1f}**"
            peer = "tf-levenberg-marquardt" if name == "curve" else "L-BFGS-B"
            print_row(name, seed, peer, *cells, speed if ours.loss <= other.loss else "not there")


if __name__ == "__main__":
    app.run(main)
