"""The log-determinant against known spectra, and Laplace's approximation where it is exact."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import stats

import hvp_tf
from hvp_tf import spectrum
from tests.matrices import Counted, Known
from tests.truth import assert_close, initialize, normal, variable

TURN = np.linalg.qr(normal(300, 300))[0]
SPECTRA = {
    "spread": np.logspace(0, 2, 300),
    "damped": np.r_[np.logspace(-1, 3, 20), np.full(280, 0.01)],
    "hard": np.logspace(-7, 0, 300),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_the_error_covers_the_truth(name):
    matrix, expected = TURN * SPECTRA[name] @ TURN.T, np.log(SPECTRA[name]).sum()
    found = [spectrum.logdet(matrix, steps=35, probes=8, seed=seed) for seed in range(20)]
    scores = np.array([(each.value - expected) / each.error for each in found])
    assert np.abs(scores).max() < 3.5
    # Too few steps bias the hard one by more than its spread, and its error is only a bound.
    assert scores.mean() > 0 or name != "hard"
    assert scores.std() > 0.3 or name != "spread"
    assert max(each.error for each in found) < 1e-6 or name != "damped"
    whole = spectrum.logdet(matrix)
    assert abs(whole.value - expected) <= whole.error < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("values", "most"),
    [
        (np.arange(1.0, 301) ** -4 + 1e-6, 3),
        (SPECTRA["damped"], 1),
        (np.r_[np.logspace(-5, -2, 20), np.ones(280)], 1),
    ],
)
def test_outlying_eigenvalues_leave_a_small_and_honest_error(values, most, dtype):
    matrix = dtype(TURN * values @ TURN.T)
    expected = np.linalg.slogdet(np.float64(matrix))[1]
    for seed in range(8):
        found = spectrum.logdet(matrix, steps=18, probes=16, seed=seed)
        assert abs(found.value - expected) < 3.5 * found.error
        assert found.error < most * (5 if dtype is np.float32 else 1)


def test_a_preconditioner_leaves_less_to_estimate():
    values = SPECTRA["hard"]
    bound, near = Counted(TURN * values @ TURN.T), values * np.exp(0.3 * normal(300))
    for seed in range(8):
        options = {"steps": 35, "probes": 8, "seed": seed}
        found = spectrum.logdet(bound, preconditioner=Known(TURN * near @ TURN.T), **options)
        assert abs(found.value - np.log(values).sum()) < 3.5 * found.error < 12
    assert spectrum.logdet(bound, **options).error > 50
    for wrong in (np.eye(300), Known(np.eye(3))):
        with pytest.raises(hvp_tf.HvpError, match="bound Kronecker of 300 rows"):
            spectrum.logdet(bound, preconditioner=wrong)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_low_rank_has_no_logarithm(dtype):
    matrix = dtype(TURN[:, :20] @ TURN[:, :20].T)
    for seed in range(4):
        with pytest.raises(hvp_tf.HvpError, match="not positive definite"):
            spectrum.logdet(matrix, steps=35, probes=8, seed=seed)


def test_the_identity_and_what_has_no_logarithm():
    assert abs(spectrum.logdet(np.eye(50), steps=5, probes=2).value) < 1e-12
    for last in (0, -1):
        for steps in (10, 100):
            with pytest.raises(hvp_tf.HvpError, match="not positive definite"):
                spectrum.logdet(np.diag([*[1.0, 2.0] * 25, last]), steps=steps, probes=2)


def test_laplace_is_bayesian_linear_regression(session):
    (x, new), y, noise, prior = np.split(normal(12, 3), [9]), normal(9, seed=1), 0.5, 2.0
    inputs, w = tf.placeholder(tf.float64, [None, 3]), variable(np.zeros((3, 1)))
    outputs = (inputs @ w)[:, 0]
    likelihood = tf.reduce_sum((outputs - y) ** 2 / noise + np.log(2 * np.pi * noise)) / 2
    loss, feed = likelihood + prior * tf.reduce_sum(w**2) / 2, {inputs: x}
    initialize()
    precision = hvp_tf.GaussNewton(likelihood, [w], outputs=outputs, damping=prior)
    slope = session.run(hvp_tf.flat_gradient(loss, [w]), feed)
    precision.params.set(-precision.bind(feed).solve(slope, tolerance=1e-12).x)

    volume = spectrum.logdet(precision.bind(feed)).value - 3 * np.log(prior)
    marginal = stats.multivariate_normal(cov=noise * np.eye(9) + x @ x.T / prior)
    assert_close(-session.run(loss, feed) - volume / 2, marginal.logpdf(y))
    jacobian = hvp_tf.Jacobian(outputs, [w]).bind({inputs: new})
    covariance = jacobian @ hvp_tf.Inverse(precision).bind(feed) @ jacobian.T @ np.eye(3)
    assert_close(covariance, new @ np.linalg.solve(x.T @ x / noise + prior * np.eye(3), new.T))
