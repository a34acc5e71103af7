import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Route
from tests import truth
from tests.policies import divergence, trpo_problem
from tests.truth import assert_close, initialize, normal, variable


def route_finder(kl, variables, **options):
    """A function from a feed to the route that products take, by a step that tries no candidate."""
    curvature = hvp_tf.Fisher(kl, variables, **options)
    region = hvp_tf.TrustRegion(kl, kl, variables, curvature=curvature, max_backtracks=0)
    return lambda feed: region.step(feed).route


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gaussian", "name_outputs"), [(True, True), (True, False), (False, False)]
)
def test_is_the_hessian_on_both_routes(gaussian, name_outputs, session):
    problem = trpo_problem(gaussian=gaussian)
    # Naming only the mean leaves the log standard deviation for the operator to account for.
    options = {"outputs": problem.outputs[0]} if name_outputs else {}
    bind = hvp_tf.Fisher(problem.kl, problem.variables, **options).bind
    route, params = (
        route_finder(problem.kl, problem.variables, **options),
        hvp_tf.FlatParams(problem.variables),
    )
    for expected in (Route.GAUSS_NEWTON, Route.HESSIAN):
        assert route(problem.feed) is expected
        truth.assert_is_hessian_product(
            bind(problem.feed).matvec, problem.kl, problem.variables, problem.feed
        )
        params.set(params.get() + 1e-3 * normal(params.size))


@pytest.mark.slow
@pytest.mark.parametrize("gaussian", [True, False])
def test_float32_rounding_passes_and_a_small_move_does_not(gaussian, session):
    problem, scale = (
        trpo_problem(dtype=np.float32, gaussian=gaussian),
        tf.placeholder(tf.float32, []),
    )
    route, old = route_finder(scale * problem.kl, problem.variables), list(problem.feed)[3]
    signs = np.sign(normal(*problem.feed[old].shape))
    for error, expected in [(2e-6, Route.GAUSS_NEWTON), (3e-4, Route.HESSIAN)]:
        for factor in (1e-4, 1, 1e3):
            assert (
                route({**problem.feed, old: problem.feed[old] + error * signs, scale: factor})
                is expected
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "options"),
    [("copy", {}), ("stopped", {"layer_norm": True}), ("stopped", {"recurrent": True})],
)
def test_every_way_of_writing_the_old_policy(old, options, session):
    reference, problem = trpo_problem("fed", **options), trpo_problem(old, **options)
    fisher = hvp_tf.Fisher(problem.kl, problem.variables)
    feed = {**reference.feed, **problem.feed}
    truth.assert_is_hessian_product(fisher.matvec, reference.kl, reference.variables, feed)
    assert route_finder(problem.kl, problem.variables)(feed) is Route.GAUSS_NEWTON


def test_narrow_gaussian_a_tenth_of_a_deviation_away(session):
    w = variable([0.5], np.float32)
    mean = 1e-4 * tf.tanh(w)[None]
    log_std = tf.log(tf.constant([[1e-4]]))
    kl = divergence([tf.stop_gradient(mean) + 1e-5, log_std], [mean, log_std])
    initialize()
    t = np.tanh(0.5)
    expected = (1 - t**2) ** 2 + 0.1 * 2 * t * (1 - t**2)
    assert_close(hvp_tf.Fisher(kl, [w], outputs=mean).bind() @ [1.0], [expected], 1e-4)


def test_zero_logits_and_a_softmax_head(session):
    x, w = tf.placeholder(tf.float32, [None, 1]), variable(np.zeros((1, 3)), np.float32)
    p = tf.nn.softmax(tf.matmul(x, w))
    old = tf.stop_gradient(p)
    kl = tf.reduce_sum(old * (tf.log(old + 1e-8) - tf.log(p + 1e-8)))
    initialize()
    assert route_finder(kl, [w])({x: [[1.0]]}) is Route.GAUSS_NEWTON
    dense = hvp_tf.Fisher(kl, [w]).bind({x: [[1.0]]}) @ np.eye(3)
    assert_close(dense, np.eye(3) / 3 - 1 / 9, 1e-5)


def test_tiny_outputs_away_from_the_minimum(session):
    a, b = (variable([[1.0]], np.float32) for _ in "ab")
    z = tf.matmul(tf.matmul([[1e-6]], a), b)
    initialize()
    dense = hvp_tf.Fisher(tf.reduce_sum((z - 3e-6) ** 2) / 2, [a, b]).bind() @ np.eye(2)
    assert_close(dense, 1e-12 * np.array([[1, -1], [-1, 1]]), 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_narrow_output_does_not_hide_a_wide_one(dtype, session):
    w, spreads = variable([0.1, 0.5], dtype), dtype([1e-3, 1])
    z, means = tf.tanh(w), dtype(np.tanh([0.1, 0.5]) + np.array([6e-8, 0.1]))
    kl = tf.reduce_sum(((z - means) / spreads) ** 2) / 2
    initialize()
    assert_close(hvp_tf.Fisher(kl, [w], outputs=z).bind() @ [0, 1], [0, 0.6912], 1e-4)


def test_a_stream_that_shuffles_takes_the_route_of_its_present_rows(session):
    rows, start, v = normal(8, 3), normal(3, seed=1), normal(3, seed=2)
    x, old = tf.placeholder(tf.float64, [None, 3]), tf.placeholder(tf.float64, [None])
    w = variable(start)
    outputs, now = tf.tanh(tf.linalg.matvec(x, w)), np.tanh(rows @ start)
    initialize()
    olds, slopes, random = now + 3 * np.eye(8)[0], 1 - now**2, np.random.RandomState(0)

    class Loader:
        def __iter__(self):
            return ({x: rows[i], old: olds[i]} for i in random.permutation(8).reshape(4, 2))

    fisher = hvp_tf.Fisher(tf.reduce_mean((outputs - old) ** 2) / 2, [w], outputs=outputs)
    bound = fisher.bind(hvp_tf.Batches(Loader(), keep_bytes=0))
    expected = rows.T @ (slopes * (slopes - 2 * now * (now - olds)) * (rows @ v)) / 8
    for _ in range(5):
        assert_close(bound @ v, expected, 1e-12)
