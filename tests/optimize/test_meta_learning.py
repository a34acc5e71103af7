"""MAML-TRPO: the loss and the KL are those of a policy that has taken a gradient step."""

import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Route, compat
from hvp_tf.curvature.fisher import _is_stationary
from hvp_tf.optimize import direction
from tests import truth
from tests.truth import assert_close, initialize, normal, variable

# Enough for a sum in float32 to be off by hundreds of roundings.
ROWS = 3000


def meta_problem(dtype, feeds=None, *, tasks=1, steps=1, tiles=False, old_rows=ROWS):
    """Without `feeds`, which are those of another such problem, it samples its own policies."""
    shapes = [(2, 3), (3,), (3, 2), (2,), (1, 2)]
    starts = [np.float32(normal(*shape, seed=i) / 2) for i, shape in enumerate(shapes)]
    variables = [variable(each, dtype) for each in (*starts[:-1], starts[-1] / 64)]
    initialize()
    feed, outputs, old_log_stds, given = {}, [], [], iter(feeds or ())

    def fed(make):
        value = next(given) if feeds else np.float32(make())
        tensor = tf.placeholder(dtype, [1 if len(value) == 1 else None, *value.shape[1:]])
        feed[tensor] = value
        return tensor

    def noise(*shape):
        return normal(*shape, seed=len(feed))

    def value_of(tensor):
        return tf.get_default_session().run(tensor, feed)

    def rollout(weights):
        x = fed(lambda: noise(ROWS, 2))
        mean = tf.matmul(tf.tanh(tf.matmul(x, weights[0]) + weights[1]), weights[2]) + weights[3]
        log_std = tf.tile(weights[4], [tf.shape(x)[0], 1]) if tiles else weights[4]
        actions = fed(lambda: value_of(mean) + noise(ROWS, 2))
        squares = tf.reduce_sum(tf.square((actions - mean) / tf.exp(log_std)), -1)
        log_likelihood = -squares / 2 - tf.reduce_sum(log_std, -1)
        gains = fed(lambda: np.sin(value_of(actions)[:, 0]) + noise(ROWS))
        return -tf.reduce_mean(log_likelihood * gains), mean, log_std

    def task():
        weights = variables
        for _ in range(steps):
            slopes = tf.gradients(rollout(weights)[0], weights)
            weights = [w - 0.1 * slope for w, slope in zip(weights, slopes)]
        loss, mean, log_std = rollout(weights)
        old_mean = fed(lambda: value_of(mean))
        old_log_std = fed(lambda: np.tile(value_of(weights[4]), [old_rows, 1]))
        outputs.extend([mean, weights[4]])
        old_log_stds.append(old_log_std)
        variance, old_variance = (tf.square(tf.exp(each)) for each in (log_std, old_log_std))
        spread = (tf.square(old_mean - mean) + old_variance - variance) / (2 * variance)
        return loss, tf.reduce_mean(tf.reduce_sum(spread + log_std - old_log_std, -1))

    loss, kl = (tf.reduce_mean(tf.stack(each)) for each in zip(*(task() for _ in range(tasks))))
    return types.SimpleNamespace(**locals())


def test_a_step_takes_the_fast_route_and_is_the_natural_one(session):
    problem = meta_problem(np.float32)
    exact = meta_problem(np.float64, list(problem.feed.values()))
    options = {"damping": 0.1, "cg_iterations": 30}
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, **options)
    initialize()
    start = truth.values_of(exact.variables)
    report = region.step(problem.feed)
    assert (report.accepted, report.route) == (True, Route.GAUSS_NEWTON)

    # (F + damping)·x is a multiple of the gradient, and x reaches the edge of the region.
    x = (start - region.params.get()) / 0.8**report.backtracks
    loss, kl = (truth.as_function(t, exact.variables, exact.feed) for t in (exact.loss, exact.kl))
    probes = [x, *normal(4, len(x)) * np.std(x)]
    products = np.array([truth.bend(kl, start, u, x, 0.01) + 0.1 * u @ x for u in probes])
    slopes = np.array([truth.slope(loss, start, u) for u in probes])
    assert_close(products, 0.02 * slopes / slopes[0], 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"tasks": 2},
        {"old_rows": 1},
        pytest.param({"tiles": True}, marks=pytest.mark.thorough),
        pytest.param({"steps": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_an_adapted_log_std_is_an_output_that_must_be_the_old_one(options, session):
    problem = meta_problem(np.float32, **options)
    fisher = hvp_tf.Fisher(problem.kl, problem.variables)
    point = fisher.point()
    parts = fisher.cut(point, guesses=True)
    assert {t.name for t in parts.outputs} == {point[t].name for t in problem.outputs}
    verdict, old = _is_stationary(parts), problem.old_log_stds[-1]
    for shift, expected in ((0, True), (1e-5, False), (-1e-5, False)):
        feed = {**problem.feed, old: problem.feed[old] + np.float32([0, shift])}
        assert session.run(verdict, feed) == expected


@pytest.mark.parametrize("is_subsampled", [False, True])
def test_a_second_step_on_the_exact_route_prepares_nothing(is_subsampled, session, monkeypatch):
    old, w = tf.placeholder(tf.float64, []), variable(1.0)
    z = w**2
    kl = (z - 2 * old) ** 2 / 2
    curvature = hvp_tf.Fisher(kl, [w], outputs=z)
    region = hvp_tf.TrustRegion(-w * tf.exp(old), kl, [w], curvature=curvature, max_constraint=9)
    initialize()
    feed = {old: 0}
    sample = feed if is_subsampled else None
    assert region.step(feed, curvature_feeds=sample).route is Route.HESSIAN
    size = session.graph.version
    monkeypatch.setattr(compat, "prepare_run", None)
    assert region.step(feed, curvature_feeds=sample).route is Route.HESSIAN
    assert session.graph.version == size


@pytest.mark.parametrize("is_large", [True, False])
def test_a_large_step_skips_grappler_where_it_can(is_large, session, monkeypatch):
    monkeypatch.setattr(direction, "_MOST_OPTIMISED_OPS", 0 if is_large else 10**6)
    x, w = tf.placeholder(tf.float64, []), variable(1.0)
    kl = (w - 1) ** 2 / 2
    loss = -tf.exp(tf.reciprocal(tf.reciprocal(x))) * w  # Only Grappler would drop the pair.
    region = hvp_tf.TrustRegion(loss, kl, [w], max_constraint=2.0, damping=0)
    with truth.TracingSession() as tracing:
        initialize()
        assert_close(region.propose({x: 1}), [-2])
    assert bool(tracing.ran["Reciprocal"]) == (is_large and truth.IS_TF1)
