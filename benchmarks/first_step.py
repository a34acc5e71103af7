"""Times building and taking a first step, beside building and running plain derivatives."""

from __future__ import annotations

import functools
import gc
import time
from typing import Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags, logging

import hvp_tf
from benchmarks.settings import BOUND, DAMPING, ITERATIONS, print_row, ratio
from benchmarks.workloads import WORKLOADS, Problem, deep, maml

MODELS: dict[str, Callable[[tf.Session], Problem]] = {
    "small": WORKLOADS["small"].build,
    "MAML": maml,
    **{f"{count} layers": deep(count).build for count in (10, 100, 1000)},
}

flags.DEFINE_list("models", list(MODELS), "Which models to run.")
flags.DEFINE_integer("rounds", 3, "How often each side starts from nothing.", lower_bound=1)
FLAGS = flags.FLAGS


def plain(problem: Problem, session: tf.Session) -> None:
    """The loss's gradient, and the product of the KL's Hessian with it."""
    variables = problem.variables
    gradient = tf.gradients(problem.loss, variables)
    vector = [tf.placeholder(v.dtype.base_dtype, v.shape) for v in variables]
    slopes = tf.gradients(problem.kl, variables)
    slope = tf.add_n([tf.reduce_sum(g * v) for g, v in zip(slopes, vector)])
    product = tf.gradients(slope, variables)
    values = session.run(gradient, problem.feed)
    session.run(product, {**problem.feed, **dict(zip(vector, values))})


def step(problem: Problem, session: tf.Session) -> None:
    options = {"max_constraint": BOUND, "damping": DAMPING, "cg_iterations": ITERATIONS}
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, **options)
    report = region.step(problem.feed, session)
    if not report.accepted:
        raise RuntimeError(f"A refused step is no measure. {report}")


def from_nothing(model: str, side: Callable[[Problem, tf.Session], None]) -> tuple[float, int, int]:
    """The seconds that `side` takes on a new graph, the model's ops, and the ops that it adds."""
    with tf.Graph().as_default() as graph, tf.Session() as session:
        problem = MODELS[model](session)
        before = len(graph.get_operations())
        gc.collect()
        began = time.perf_counter()
        side(problem, session)
        return time.perf_counter() - began, before, len(graph.get_operations()) - before


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    print(f"TensorFlow {tf.__version__}.")
    columns = "Model", "Its ops", "Plain: ops, s", "Step: ops, s", "Times as long", "ms a model op"
    print_row(*columns, is_header=True)
    for model in FLAGS.models:
        measure = functools.partial(from_nothing, model)
        rounds = np.array([[measure(plain), measure(step)] for _ in range(FLAGS.rounds)])
        (theirs, size, their_ops), (ours, _, our_ops) = np.median(rounds, axis=0)
        print_row(
            model,
            f"{size:,.0f}",
            f"{their_ops:,.0f}, {theirs:.2f}",
            f"{our_ops:,.0f}, {ours:.2f}",
            ratio(rounds[:, 1, 0], rounds[:, 0, 0]),
            f"{1e3 * ours / size:.1f}",
        )


if __name__ == "__main__":
    app.run(main)
