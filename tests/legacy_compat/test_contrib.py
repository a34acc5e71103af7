"""`ScipyOptimizerInterface`, against closed forms and, on 1.15, against tf.contrib's."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from legacy_compat.contrib import ScipyOptimizerInterface
from tests import truth
from tests.truth import assert_close, initialize, variable


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_feeds_fetches_and_callbacks(dtype, variable_kind, session):
    w, held = variable([7, 7], dtype), variable(1, dtype, trainable=False)
    target = tf.placeholder(dtype, [2])
    loss = tf.reduce_sum((w - target * held) ** 2 * np.array([1, 10], dtype))
    optimizer, seen, steps = ScipyOptimizerInterface(loss), [], []
    fetches = [loss, w, {"twice": 2 * w}]
    initialize()
    session.graph.finalize()

    def note(*values):
        assert session.run(w).tolist() == [7, 7]
        seen.append(values)

    optimizer.minimize(None, {target: [1, 2]}, fetches, steps.append, note)
    assert_close(session.run(w), [1, 2], 1e-4)
    assert_close(steps[-1], [1, 2], 1e-4)
    assert len(seen) > len(steps) > 1
    for value, point, nested in seen:
        assert value == pytest.approx((point - [1, 2]) ** 2 @ [1, 10], rel=1e-5)
        assert (nested["twice"] == 2 * point).all()
    size = session.graph.version
    optimizer.minimize(session, {target: [3, 4]}, fetches)
    assert_close(session.run(w), [3, 4], 1e-4)
    assert session.graph.version == size


def test_bounds(session):
    a, b, free = variable([[5.0, 5.0]]), variable(5.0), variable(5.0)
    loss = tf.reduce_sum(a**2) + (b - 9) ** 2 + (free + 3) ** 2
    initialize()
    bounds = {a: ([1, 2], np.inf), b: (None, 6)}
    ScipyOptimizerInterface(loss, var_to_bounds=bounds).minimize()
    assert_close(truth.values_of([a, b, free]), [1, 2, 6, -3], 1e-5)
    with pytest.raises(ValueError, match="must fit its shape"):
        ScipyOptimizerInterface(loss, var_to_bounds={a: ([1, 2, 3], 9)})


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_equalities_and_inequalities(method, session):
    w = variable([7.0, 7.0, 7.0])
    initialize()
    ScipyOptimizerInterface(
        tf.reduce_sum(w**2),
        equalities=[w[0] * w[1] - 4],
        inequalities=[w[2:] - 1, 9 - w[0]],
        method=method,
    ).minimize()
    assert_close(session.run(w), [2, 2, 1], 1e-3)


@pytest.mark.parametrize("method", ["Newton-CG", "trust-ncg", "trust-krylov"])
def test_newtons_methods_get_exact_products(method, session):
    """With anything but the Hessian, a quadratic would take more than these iterations."""
    w, scales = variable([0.1, 0.1]), np.array([1.0, 3.0])
    initialize()
    options = {"method": method, "options": {"maxiter": 3}}
    ScipyOptimizerInterface(tf.reduce_sum(scales * w**2 + w / 10), **options).minimize()
    assert_close(session.run(w), -0.05 / scales, 1e-6)


def test_a_failure_leaves_the_variables(session):
    w = variable([1.0])
    loss = tf.reduce_sum(w**2)
    initialize()
    for options, fetches, message in (
        ({"bounds": [(0, 1)]}, None, "give var_to_bounds"),
        ({}, [tf.no_op()], "Cannot fetch the op"),
        ({"equalities": [tf.tile(w, [2])]}, None, "must be one number"),
    ):
        with pytest.raises(hvp_tf.HvpError, match=message):
            ScipyOptimizerInterface(loss, **options).minimize(fetches=fetches)
    with pytest.raises(ZeroDivisionError):
        ScipyOptimizerInterface(loss).minimize(step_callback=lambda x: 1 / 0)
    assert session.run(w) == [1]


@pytest.mark.skipif(not truth.IS_TF1, reason="TensorFlow 2 has no tf.contrib to compare with.")
def test_it_takes_the_steps_of_tf_contrib(session):
    from tensorflow.contrib import opt

    x, w = tf.constant(np.linspace(0, 1, 9)), variable([0.3, 0.5, 1.5])
    u = w[0] * tf.tanh(w[1] * x) + w[2]
    loss = tf.reduce_mean((tf.gradients(u, x)[0] + u) ** 2) + (u[0] - 1) ** 2
    paths = []
    for kind in (opt.ScipyOptimizerInterface, ScipyOptimizerInterface):
        initialize()
        paths.append([])
        optimizer = kind(loss, options={"maxiter": 8})
        optimizer.minimize(session, fetches=[loss], loss_callback=paths[-1].append)
    assert_close(*paths, 1e-8)


def test_fetching_the_loss_or_its_terms_copies_nothing_again(session):
    w, seen = variable([1.0, 2.0]), []
    term = tf.reduce_sum(tf.cosh(w))
    loss = 2 * term
    optimizer = ScipyOptimizerInterface(loss)
    initialize()
    optimizer.minimize(fetches=[loss, term], loss_callback=lambda *values: seen.append(values))
    assert_close(seen[0], np.cosh([1, 2]).sum() * np.array([2, 1]))
    assert_close(seen[-1], [4, 2])
    assert [op.type for op in session.graph.get_operations()].count("Cosh") == 2
