"""The Gauss-Newton diagonal beside Hutch++, and how far `Kronecker` is from the exact answers."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

import numpy as np
from absl import app
from scipy.stats import spearmanr

import hvp_tf
from benchmarks.layer_table import ProductsOnly
from benchmarks.settings import print_row
from benchmarks.uncertainty import CASES, FLAGS, cached, model_of
from hvp_tf import spectrum


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - began


def loaded(name: str) -> tuple[Any, ...]:
    wrong, x, y, test, _, *weights = cached(name)
    model = model_of(CASES[name])
    model.set_weights(weights)
    return model, x, y, test, wrong


def diagonals(name: str) -> None:
    """Each way has its own operator, whose first call builds all that it needs.

    It is bound again before each call, since a bound one would remember its exact diagonal.
    """
    model, x, y, *_ = loaded(name)
    found, seconds = [], []
    for view in (lambda bound: bound, ProductsOnly):
        operator = hvp_tf.keras.operator(model, matrix="gauss_newton")
        bounds = (view(operator.bind((x[:2000], y[:2000]))) for _ in range(4))
        estimates, times = zip(*(timed(spectrum.diagonal, bound, seed=0) for bound in bounds))
        found.append(estimates[0].value)
        seconds.append(np.array([times[0], np.median(times[1:])]))
    error = np.linalg.norm(found[1] - found[0]) / np.linalg.norm(found[0])
    times = (" / ".join(f"{each:.3f}" for each in pair) for pair in seconds)
    ratios = " / ".join(f"**{each:.1f}**" for each in seconds[1] / seconds[0])
    print_row(name, *times, ratios, f"{error:.0%}")


def errors(name: str) -> None:
    model, x, y, test, wrong = loaded(name)

    def laplace(**options: Any) -> tuple[Any, np.ndarray]:
        fitted = hvp_tf.keras.Laplace(model, x, y, **options)
        return fitted, fitted.predict(test[:100]).variance.ravel()

    def row(figure: str, near: Any, exact: Any, *rest: str) -> None:
        spread = " / ".join(f"{each:.2f}" for each in np.percentile(near / exact, [5, 50, 95]))
        print_row(name, figure, spread, f"{spearmanr(near, exact)[0]:.3f}", *rest)

    near, variance = laplace()
    (exact, true), seconds = timed(laplace, prior=near.prior, exact=True)
    evidence = f"{near.log_evidence:.0f}; {exact.log_evidence:.0f} ± {exact.log_evidence_error:.0f}"
    row("A logit's variance", variance, true, f"{seconds:.1f}", f"Log evidence {evidence}")
    scores = hvp_tf.keras.influence(model, x, y)
    true, seconds = timed(hvp_tf.keras.influence, model, x, y, exact=True)
    shares = (np.isin(wrong, np.argsort(-each)[: len(wrong)]).mean() for each in (scores, true))
    found = "Wrong labels found {:.0%}; {:.0%}".format(*shares)
    row("Self-influence", scores, true, f"{seconds:.1f}", found)


def main(_: Sequence[str]) -> None:
    times = "Exact: first / later call, s", "Hutch++, s", "Speed-up"
    print_row("Model", *times, "Hutch++'s error", is_header=True)
    for name in FLAGS.models:
        diagonals(name)
    columns = "Approximate over exact: 5% / median / 95%", "Rank correlation", "Exact mode, s"
    print_row("Model", "Figure", *columns, "Approximate; exact", is_header=True)
    for name in (name for name in FLAGS.models if "large" not in name):
        errors(name)


if __name__ == "__main__":
    app.run(main)
