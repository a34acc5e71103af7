"""Long, thin loops, which XLA compiles. Each test also counts the compiled calls that ran."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.autodiff.test_sequences import OPENED, assert_gauss_newton, problem, scanned
from tests.truth import assert_close, normal

STEPS = 33


@pytest.fixture
def session():
    with tf.Graph().as_default(), truth.TracingSession() as session:
        yield session


def launches(multiply, *vector):
    """Of a second call, since the first may run more."""
    multiply(*vector)
    session = tf.get_default_session()
    session.ran.clear()
    multiply(*vector)
    return session.ran["XlaLaunch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.thorough(n not in ("gru", "resets"))) for n in OPENED],
)
def test_products(session, name):
    x, outputs, loss, variables = problem(OPENED[name])
    # Some models take their lengths from the rows. On many rows, differences would cross a kink.
    feed = {x: normal(STEPS, 2 if name == "kinks" else STEPS, 2)}
    hessian = hvp_tf.Hessian(loss, variables).bind(feed)
    truth.assert_is_hessian_product(hessian.dot, loss, variables, feed, step=2e-4, tolerance=1e-4)
    assert launches(hessian.dot, normal(hessian.shape[0])) >= 2
    gauss_newton = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    assert_gauss_newton(gauss_newton.dot, outputs, variables, feed, step=1e-6)


@pytest.mark.slow
def test_padding_changes_nothing(session):
    """A quotient of its zeros is NaN."""
    x, _, loss, variables = problem(OPENED["quotients"])
    hessian = hvp_tf.Hessian(loss, variables)
    v = normal(hessian.shape[0])
    plain = hessian.matvec(v)
    sizes = {(32, 8): 2, (33, 1): 2, (49, 9): 2, (31, 8): 0, (32, 0): 0, (32, 1025): 0}
    sizes.update({(32, 1024): 2, (32, 6144): 0})
    for shape, count in sizes.items():
        feed = {x: normal(*shape, 2)}
        bound = hessian.bind(feed)
        assert_close(bound @ v, session.run(plain, feed), 1e-12)
        assert launches(bound.dot, v) == count


def test_what_is_not_finite_shows(session):
    x, _, loss, variables = problem(OPENED["resets"])
    data = normal(STEPS, 3, 2)
    data[-1, -1, 1] = np.nan
    bound = hvp_tf.Hessian(loss, variables).bind({x: data})
    assert np.isnan(bound @ normal(bound.shape[0])).any()
    assert session.ran["XlaLaunch"]


@pytest.mark.slow
def test_sums_batches_and_several_vectors(session):
    x, outputs, loss, variables = problem(OPENED["resets"])
    total = hvp_tf.Hessian(loss, variables) + 2 * hvp_tf.GaussNewton(
        loss, variables, outputs=outputs
    )
    feeds, vectors = [{x: normal(STEPS, n, 2)} for n in (2, 3)], normal(total.shape[0], 3)
    plain = [total.matvec(v) for v in vectors.T]
    bound = total.bind(hvp_tf.Batches(feeds, reduction="sum"))
    assert_close(bound @ vectors, sum(np.transpose(session.run(plain, f)) for f in feeds), 1e-12)
    assert session.ran["XlaLaunch"]


@pytest.mark.slow
def test_a_step_is_the_same_with_it_switched_off(session, monkeypatch):
    x, outputs, loss, variables = problem(OPENED["resets"])
    kl = tf.reduce_mean((outputs - tf.stop_gradient(outputs)) ** 2)
    feed, options = {x: normal(STEPS, 3, 2)}, {"damping": 1.0, "cg_iterations": 4}
    compiled = hvp_tf.TrustRegion(loss, kl, variables, **options).propose(feed)
    assert session.ran.pop("XlaLaunch")
    monkeypatch.setenv("HVP_TF_XLA", "0")
    assert_close(compiled, hvp_tf.TrustRegion(loss, kl, variables, **options).propose(feed), 1e-10)
    assert not session.ran["XlaLaunch"]


def test_an_op_that_xla_may_compute_otherwise_is_left(session):
    def step(h, z):
        return tf.tanh(z) * tf.cast(tf.cast(h, tf.float16), z.dtype)

    x, _, loss, variables = problem(lambda x: scanned(step, x))
    bound = hvp_tf.Hessian(loss, variables).bind({x: normal(STEPS, 3, 2)})
    assert not launches(bound.dot, normal(bound.shape[0]))
