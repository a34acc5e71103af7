"""Loops that almost have the form for which they are opened, against differences."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.autodiff.point import Point
from hvp_tf.graph.walk import ancestors
from tests import truth
from tests.autodiff.test_sequences import (
    assert_gauss_newton,
    has_loop_of_ours,
    problem,
    scanned,
)
from tests.truth import assert_close, initialize, normal, weights

thorough = pytest.mark.thorough
v1_and_v2 = pytest.mark.parametrize(
    "control_flow", ["v1", pytest.param("v2", marks=thorough)], indirect=True
)


def assert_step_is_the_dense_one(loss, kl, variables, feed, held=None):
    """One step, against differences. `held` is the loss with constants for what it stops."""
    start, options = truth.values_of(variables), {"max_constraint": 1e-4, "damping": 0.1}
    values = truth.as_function(loss if held is None else held, variables, feed)
    gradient = truth.jacobian(values, start)[0]
    matrix = truth.hessian(truth.as_function(kl, variables, feed), start) + 0.1 * np.eye(len(start))
    x = np.linalg.solve(matrix, gradient)
    region = hvp_tf.TrustRegion(loss, kl, variables, cg_iterations=2 * len(start), **options)
    report = region.step(feed)
    expected = 0.8**report.backtracks * np.sqrt(2e-4 / (x @ gradient)) * x
    assert_close(start - truth.values_of(variables), expected, 1e-4)


def recurrent(cell, x):
    return tf.scan(cell, x, tf.ones_like(x[0]) / 2)


def spectrally_normalised(w):
    def iterate(count, u):
        return count + 1, tf.nn.l2_normalize(w @ tf.matmul(w, u, True))

    u = tf.while_loop(lambda count, _: count < 2, iterate, [0, tf.ones([2, 1], w.dtype)])[1]
    return w / tf.norm(tf.matmul(w, u, True))


def flag():
    return tf.placeholder_with_default(True, [])


OF_THE_WEIGHTS = {
    "cond": lambda w, flag: tf.cond(flag, lambda: w * [[1, 0], [1, 1]], lambda: w),
    "switch_case": lambda w, flag: tf.switch_case(
        tf.cast(flag, tf.int32), [lambda: w, lambda: tf.sin(w)]
    ),
    "spectral norm": lambda w, flag: spectrally_normalised(w),
    "expm": lambda w, flag: tf.linalg.expm(w / 2),
}


@v1_and_v2
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=thorough(n != "cond")) for n in OF_THE_WEIGHTS]
)
@pytest.mark.parametrize("use", ["bind", pytest.param("step", marks=thorough)])
def test_control_flow_on_the_weights_in_a_cell(session, control_flow, name, use):
    def model(x):
        w, is_on = weights(2, 2), flag()
        return recurrent(lambda h, x: tf.tanh(h @ OF_THE_WEIGHTS[name](w, is_on) + x), x)

    x, outputs, loss, variables = problem(model)
    feed = {x: normal(4, 3, 2)}
    if use == "bind":
        bound = hvp_tf.Hessian(loss, variables).bind(feed)
        truth.assert_is_hessian_product(bound.dot, loss, variables, feed)
    else:
        kl = tf.reduce_mean((outputs - session.run(outputs, feed)) ** 2)
        assert_step_is_the_dense_one(loss, kl, variables, feed)


@v1_and_v2
def test_a_branch_between_constants_leaves_a_loop_opened(session, control_flow):
    def model(x):
        is_on = flag()

        def step(h, z):
            return tf.tanh(z * tf.cast(tf.cond(is_on, lambda: 0.5, lambda: 1.0), z.dtype))

        return scanned(step, x)

    x, _, loss, variables = problem(model)
    hessian, feed = hvp_tf.Hessian(loss, variables), {x: normal(4, 3, 2)}
    truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed)
    ops = hessian.programs().product.ops
    assert any(op.type == "XlaLaunch" for op in ops)


@pytest.mark.parametrize("keeps_steps", [False, pytest.param(True, marks=thorough)])
def test_a_loop_that_only_the_constraint_differentiates(session, keeps_steps):
    x, w, u = tf.placeholder(tf.float64, [None, None, 2]), weights(2, 2), weights(2, 2)
    first = recurrent(lambda h, x: tf.tanh(h @ w + x), x)
    if keeps_steps:
        second = recurrent(lambda h, x: tf.tanh(h @ u + x), first)
    else:
        step = lambda t, h: (t + 1, tf.tanh(h @ u + first[t]))  # noqa: E731
        second = tf.while_loop(lambda t, _: t < tf.shape(x)[0], step, [0, x[0]])[1]
    initialize()
    feed = {x: normal(4, 3, 2)}
    old = session.run(second, feed)
    kl = tf.reduce_mean((second - old) ** 2)
    live, held = (tf.reduce_mean(tf.sin(first) * y) for y in (tf.stop_gradient(second), old))
    assert_step_is_the_dense_one(live, kl, [w, u], feed, held)


def test_a_loop_that_one_result_left_closed_is_opened_for_the_next(session):
    x, w = tf.placeholder(tf.float64, [None, None, 2]), weights(2, 2)
    first = recurrent(lambda h, x: tf.tanh(h @ w + x), x)
    second = recurrent(lambda h, x: tf.tanh(h @ w + x), first)
    point = Point(hvp_tf.FlatParams([w]), once=[first, second])
    point.sequences.opened([point[first] * tf.stop_gradient(point[second])])
    (opened,) = point.sequences.opened([point[second]])
    assert not any(op.type.endswith("While") for op in ancestors([opened]))


def with_a_flat_variable(x):
    flat, start = weights(28), tf.placeholder_with_default(24, [])
    w, u, bias = tf.reshape(flat[:8], [2, 4]), tf.reshape(flat[8:24], [4, 4]), flat[start:]
    bias.set_shape([4])
    first = tf.zeros([tf.shape(x)[1], 4], x.dtype)
    return tf.scan(lambda h, x: tf.tanh(h @ u + x @ w + bias), x, first)


def test_a_size_that_only_the_user_knew_is_not_taken_for_rows(session):
    x, outputs, loss, variables = problem(with_a_flat_variable)
    gauss_newton = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    for steps, rows in [(4, 1), (2, 2), (3, 2)]:
        feed = {x: normal(steps, rows, 2)}
        assert_gauss_newton(gauss_newton.bind(feed).dot, outputs, variables, feed)
    assert has_loop_of_ours(gauss_newton)


@pytest.mark.parametrize("steps", [False, pytest.param(True, marks=thorough)])
def test_a_recurrent_fisher_with_a_free_size_that_is_fed_one_row(session, steps):
    x, scale = tf.placeholder(tf.float64, [None, None, 2]), tf.placeholder(tf.float64, [None, 2])
    w, u = weights(2, 2), weights(2, 2)
    means = recurrent(lambda h, x: tf.tanh(h @ w + x) * tf.sigmoid(h), x)[-1] * (scale @ u)
    old = tf.placeholder(tf.float64, [None, 2])
    loss, kl = tf.reduce_mean(tf.sin(means)), tf.reduce_mean((means - old) ** 2)
    initialize()
    fisher = hvp_tf.Fisher(kl, [w, u], outputs=means)
    for rows in (3, 1):
        feed = {x: normal(4, 3, 2), scale: normal(rows, 2, seed=1)}
        feed[old] = session.run(means, feed)
        truth.assert_is_hessian_product(fisher.bind(feed).dot, kl, [w, u], feed)
    assert has_loop_of_ours(fisher)
    if steps:
        assert_step_is_the_dense_one(loss, kl, [w, u], feed)


CUBES = {
    "sum": lambda h, z: tf.reduce_sum(tf.sin(z[:, :, None] * tf.cos(h)[:, None, :]), 1) / 4,
    "mean": lambda h, z: tf.reduce_mean(tf.sin(z[:, :, None] * normal(4, 4)), 1),
    "stack": lambda h, z: tf.reduce_sum(tf.tanh(tf.stack([z, h], 1)), 1),
}


@pytest.mark.parametrize(
    "shape", [(None, None, 2), pytest.param((1, 1, 2), marks=thorough)], ids=str
)
@pytest.mark.parametrize("name", [pytest.param(n, marks=thorough(n != "mean")) for n in CUBES])
def test_three_axes_in_a_cell_on_one_step_and_one_row(session, name, shape):
    x, outputs, loss, variables = problem(lambda x: scanned(CUBES[name], x), shape)
    hessian, feed = hvp_tf.Hessian(loss, variables), {x: normal(1, 1, 2)}
    truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed)
    gauss_newton = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    assert_gauss_newton(gauss_newton.dot, outputs, variables, feed)
    assert has_loop_of_ours(hessian)


@v1_and_v2
@pytest.mark.slow
def test_a_failing_check_names_the_loop_at_fault(session, control_flow):
    def model(x):
        scaled = x * weights(2)
        with tf.name_scope("rooted"):
            return recurrent(lambda h, x: tf.sqrt(x), scaled)

    x, _, loss, variables = problem(model)
    report = hvp_tf.check(hvp_tf.Hessian(loss, variables), {x: np.zeros([2, 1, 2])})
    assert not report.ok
    assert "op 'rooted/scan/" in str(report)
