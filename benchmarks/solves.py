"""Forty solves with one damped Gauss-Newton matrix, shared and apart, and its log-determinant."""

from __future__ import annotations

import inspect
import time
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
import threadpoolctl
from absl import app
from scipy.sparse import linalg
from sklearn.datasets import load_digits

import hvp_tf
from benchmarks.settings import print_row
from hvp_tf import spectrum
from legacy_compat import slim

COLUMNS, MOST_ITERATIONS = 40, 5000
# Solves that share nothing cost about the same each, so fewer are run, and their cost is scaled.
APART = 10


class Case(NamedTuple):
    widths: Sequence[int]
    rows: int
    damping: float
    tolerance: float
    columns: str = "output gradients"
    dtype: Any = np.float32


CASES = [
    Case([64, 32], 1500, 1e-3, 1e-3),
    Case([64, 32], 1500, 1e-3, 1e-3, "random"),
    Case([64, 32], 1500, 1e-2, 1e-3),
    Case([64, 32], 1500, 1e-4, 1e-3),
    Case([24], 1500, 1e-3, 1e-8, dtype=np.float64),
    # Little to gain: few iterations; then cheap products and room for few directions.
    Case([64, 32], 1500, 1, 1e-3),
    Case([1000, 1000], 32, 1e-1, 1e-3),
]


def trained(case: Case) -> tuple[Any, np.ndarray]:
    """The bound matrix of a tanh network on digits, which counts its products, and the columns."""
    digits, session = load_digits(), tf.get_default_session()
    tf.set_random_seed(0)
    hidden = x = tf.placeholder(case.dtype, [None, 64])
    for width in case.widths:
        hidden = slim.fully_connected(hidden, width, tf.tanh)
    logits, feed = slim.linear(hidden, 10), {x: digits.data[: case.rows] / 16}
    loss = tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=digits.target[: case.rows], logits=logits
        )
    )
    params, step = tf.trainable_variables(), tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    hvp_tf.initialize_uninitialized()
    for _ in range(200):
        session.run(step, feed)
    bound: Any = hvp_tf.GaussNewton(loss, params, outputs=logits, damping=case.damping).bind(feed)
    jacobian = hvp_tf.Jacobian(logits, params).bind({x: digits.data[-COLUMNS:] / 16})
    # One output of each new row.
    b = jacobian.T @ np.eye(10 * COLUMNS)[:, 10 * np.arange(COLUMNS) + np.arange(COLUMNS) % 10]
    if case.columns == "random":
        b = np.random.default_rng(0).standard_normal(b.shape)
    bound.tune()
    bound @ b[:, :2], bound @ b[:, 0]
    multiply = bound.multiply_rows

    def counting(rows: np.ndarray) -> np.ndarray:
        bound.count += len(rows)
        return multiply(rows)

    bound.count, bound.multiply_rows = 0, counting
    return bound, b.astype(case.dtype)


def solves(case: Case) -> None:
    bound, b = trained(case)
    options: Any = {"tolerance": case.tolerance, "max_iterations": MOST_ITERATIONS}
    relative = "rtol" if "rtol" in inspect.signature(linalg.cg).parameters else "tol"

    def measure(solve: Callable[[np.ndarray], Any], count: int = COLUMNS) -> np.ndarray:
        bound.count, began = 0, time.perf_counter()
        x = solve(b[:, :count])
        cost = np.array([bound.count, time.perf_counter() - began]) * COLUMNS / count
        errors = np.linalg.norm(bound @ x - b[:, :count], axis=0)
        if not (errors < 2 * case.tolerance * np.linalg.norm(b[:, :count], axis=0)).all():
            raise SystemExit(f"A solve did not converge for {case}.")
        return cost

    def each(solve: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
        return lambda columns: np.transpose([solve(column) for column in columns.T])

    def scipy_solve(column: np.ndarray) -> np.ndarray:
        return linalg.cg(bound, column, atol=0, **{relative: case.tolerance})[0]

    inverse: Any = hvp_tf.Inverse(bound, **options)
    together = measure(lambda columns: bound.solve(columns, **options).x)
    in_turn = measure(each(inverse.matvec))
    apart = measure(each(lambda column: bound.solve(column, **options).x), APART)
    with threadpoolctl.threadpool_limits(1, "blas"):  # As ours: idle threads slow the products.
        scipy = measure(each(scipy_solve), APART)
    print_row(
        f"{bound.shape[0]:,}, {case.rows}, {bound.dtype}",
        f"{case.damping:g}, {case.tolerance:g}, {case.columns}",
        *(f"{n:,.0f} in {time:.2f} s" for n, time in (together, in_turn, apart, scipy)),
        f"**{apart[0] / together[0]:.1f}**, {apart[0] / in_turn[0]:.1f}",
        f"**{scipy[1] / together[1]:.1f}**, {scipy[1] / in_turn[1]:.1f}",
    )


def logdet(damping: float) -> None:
    bound, _ = trained(Case([40], 1500, damping, 0))
    truth = np.linalg.slogdet(spectrum.dense(bound).astype(np.float64))[1]
    bound.count = 0
    found = [spectrum.logdet(bound, seed=seed) for seed in range(3)]
    errors = ", ".join(f"{each.value - truth:+.1f} ± {each.error:.1f}" for each in found)
    print_row(f"{bound.shape[0]:,}", damping, f"{truth:,.1f}", errors, bound.count // len(found))


def main(_: Any) -> None:
    print_row(
        "Parameters, rows, dtype",
        "Damping, tolerance, columns",
        "Products for a matrix",
        "`Inverse`, one at a time",
        f"Separate (from {APART})",
        f"SciPy (from {APART})",
        "Times fewer than separate",
        "Times faster than SciPy",
        is_header=True,
    )
    for case in CASES:
        with tf.Graph().as_default(), tf.Session():
            solves(case)
    titles = "Parameters", "Damping", "Dense logdet", "True ± reported error", "Products"
    print_row(*titles, is_header=True)
    for damping in (1e-2, 1e-4, 1e-6):
        with tf.Graph().as_default(), tf.Session():
            logdet(damping)


if __name__ == "__main__":
    app.run(main)
