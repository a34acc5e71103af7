"""On matrices whose spectra are known. No session is needed."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import diags
from scipy.sparse.linalg import aslinearoperator

import hvp_tf
from hvp_tf import spectrum
from hvp_tf.spectrum import eigen
from tests.truth import assert_close, normal


def rotated(values, seed=0, dtype=np.float64):
    basis = np.linalg.qr(normal(len(values), len(values), seed=seed))[0]
    return ((basis * values) @ basis.T).astype(dtype)


def expected(values, k, which):
    values = np.sort(values)
    return {
        "LA": values[-k:],
        "SA": values[:k],
        "LM": np.sort(values[np.argsort(np.abs(values))[-k:]]),
        "BE": np.r_[values[: k // 2], values[len(values) - (k + 1) // 2 :]],
    }[which]


def test_the_small_cases():
    assert spectrum.trace(np.diag([1.0, 2, 3])) == spectrum.Estimate(6, 0)
    assert spectrum.diagonal(np.diag([1.0, 2, 3])).value.tolist() == [1, 2, 3]
    assert_close(spectrum.eigenpairs(np.diag([-5.0, 1, 3]))[0], [3])
    assert_close(spectrum.eigenpairs(np.diag([-5.0, 1, 3]), which="LM")[0], [-5])
    assert_close(spectrum.eigenpairs(np.eye(1))[0], [1])
    for scale in (1.0, 0.0):
        values, vectors = spectrum.eigenpairs(scale * np.eye(50), 3)
        assert_close(values, [scale] * 3)
        assert_close(vectors.T @ vectors, np.eye(3))
        found = spectrum.density(scale * np.eye(50), seed=0)
        assert_close(found.nodes, np.full(found.nodes.shape, scale))
        assert np.isfinite(found.curve()).all()


SPECTRA = {
    "decaying": 10 / np.arange(1, 201) * (-1) ** (np.arange(200) % 3 == 1),
    "flat": np.linspace(-1.02, 1, 200),
    "repeated": np.r_[[9] * 3, [7] * 2, [-8] * 2, np.linspace(-3, 4, 193)],
    "low rank": np.r_[5, 5, 2, -1, np.zeros(196)],
    "tiny": 1e-15 * np.r_[3, 2, 2, -4, np.linspace(-0.9, 1, 196)],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SPECTRA)
def test_eigenpairs_at_either_end(name, dtype):
    matrix = rotated(SPECTRA[name], dtype=dtype)
    for which in ("LA", "SA", "LM", "BE"):
        for k in (1, 5):
            values, vectors = spectrum.eigenpairs(matrix, k, which=which, seed=k)
            size = np.abs(SPECTRA[name]).max()
            np.testing.assert_allclose(values, expected(SPECTRA[name], k, which), atol=1e-5 * size)
            assert np.linalg.norm((matrix @ vectors - vectors * values) / size, axis=0).max() < 2e-4
            assert_close(vectors.T @ vectors, np.eye(k), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_copy_of_a_repeated_eigenvalue_is_found(dtype):
    groups = np.r_[[9] * 4, [5] * 3, np.random.RandomState(0).rand(100), [-7] * 3]
    outputs_alike = np.repeat(15 / np.arange(1, 31) ** 0.7, 10)
    for values, k in ((groups, 6), (groups[2:], 2), (groups[1:], 3), (outputs_alike, 10)):
        for seed in range(20):
            found, _ = spectrum.eigenpairs(np.diag(values).astype(dtype), k, seed=seed)
            assert_close(found, np.sort(values)[-k:], 1e-4)


def test_restarts_and_an_outlier_among_very_many(monkeypatch):
    monkeypatch.setattr(eigen, "_BASIS_BYTES", 1)
    assert_close(spectrum.eigenpairs(rotated(SPECTRA["flat"]), 2)[0], SPECTRA["flat"][-2:], 1e-5)
    needle = diags(np.r_[1.01, np.ones(200_000)])
    assert_close(spectrum.eigenpairs(needle)[0], [1.01], 1e-5)


def test_error_bars_cover_the_truth_as_often_as_they_claim():
    matrix = rotated(SPECTRA["decaying"])
    traces, diagonals = (
        [estimate(matrix, products=80, seed=seed) for seed in range(count)]
        for estimate, count in ((spectrum.trace, 400), (spectrum.diagonal, 20))
    )
    for found, truth in ((traces, np.trace(matrix)), (diagonals, np.diag(matrix))):
        scores = np.abs([(each.value - truth) / each.error for each in found])
        assert np.mean(scores < 1) == pytest.approx(0.68, abs=0.06)
        assert np.mean(scores < 2) == pytest.approx(0.95, abs=0.03)
    plain_error = np.sqrt(2 * (np.sum(matrix**2) - np.sum(np.diag(matrix) ** 2)) / 80)
    assert traces[0].error < plain_error / 2
    assert spectrum.trace(matrix, products=80, seed=0) == traces[0] != traces[1]


def test_the_density_has_the_moments_and_the_mass_of_the_eigenvalues():
    values = np.r_[np.linspace(-1, 1, 150), np.linspace(5, 6, 50)]
    found = spectrum.density(rotated(values), steps=30, probes=60, seed=0)
    for order in (1, 2):
        moment = found.moment(order)
        assert abs(moment.value - np.mean(values**order)) < 3 * moment.error < 0.1 * moment.value
    grid, heights = found.curve()
    assert heights.sum() * (grid[1] - grid[0]) == pytest.approx(1)
    assert heights[grid > 3].sum() / heights.sum() == pytest.approx(0.25, abs=0.02)


def test_what_cannot_be_answered_raises():
    flat = rotated(SPECTRA["flat"])
    for message, call in (
        ("did not converge in 20", lambda: spectrum.eigenpairs(flat, max_products=20)),
        ("only 200 eigenvalues", lambda: spectrum.eigenpairs(flat, 201)),
        ("which must be", lambda: spectrum.eigenpairs(flat, which="SM")),
        ("not finite", lambda: spectrum.trace(flat * np.nan)),
        ("symmetric", lambda: spectrum.density(np.ones((2, 3)))),
        ("symmetric", lambda: spectrum.eigenpairs(np.triu(flat))),
        ("bound operator", lambda: spectrum.trace("H")),
        ("1,000,000 rows takes 7.45e.03 GiB", lambda: spectrum.dense(diags(np.ones(10**6)))),
    ):
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()
    assert_close(spectrum.dense(aslinearoperator(flat)), flat)


HERMITIAN, LOPSIDED = np.array([[2, 1j], [-1j, 2]]), np.array([[2.0, 1], [0, 2]])


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix, aslinearoperator])
def test_only_real_symmetric_matrices_are_taken(kind):
    for matrix, message in ((HERMITIAN, "must be real"), (LOPSIDED, "must be symmetric")):
        with pytest.raises(hvp_tf.HvpError, match=message):
            spectrum.trace(kind(matrix))
    doubled = np.block([[HERMITIAN.real, -HERMITIAN.imag], [HERMITIAN.imag, HERMITIAN.real]])
    assert spectrum.trace(kind(doubled)).value == pytest.approx(8)
