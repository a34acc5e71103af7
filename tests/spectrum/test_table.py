"""The layers' figures and the callback's meter, on matrices that count their products."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import spectrum
from hvp_tf.curvature.symmetric import Symmetric
from hvp_tf.spectrum.hook import Meter
from hvp_tf.spectrum.traces import _top_and_trace, layer_figures
from tests.spectrum.test_estimators import SPECTRA, rotated
from tests.truth import assert_close


class Counted(Symmetric):
    """A vector stands for a diagonal matrix."""

    def __init__(self, matrix, **sizes):
        super().__init__(matrix.dtype, (len(matrix),) * 2)
        self.matrix, self.rows = matrix, []
        if sizes:
            names = {name.replace("_", "/"): size for name, size in sizes.items()}
            self.params = hvp_tf.FlatParams(
                tf.Variable(np.zeros(size), name=name) for name, size in names.items()
            )

    def multiply_rows(self, rows):
        self.rows += list(rows.copy())
        return rows @ self.matrix if self.matrix.ndim == 2 else rows * self.matrix


class Knowing(Counted):
    noise = 0

    def known_diagonal(self, passes, random):
        for _ in range(passes if self.noise else 1):
            yield np.diag(self.matrix) + self.noise * random.standard_normal()


MATRIX = rotated(np.r_[SPECTRA["decaying"], 0.1 / np.arange(1, 101)])
SIZES = {"a_w": 110, "b_w": 150, "a_b": 35, "c_w": 5}
PLACES = {"a": np.r_[:110, 260:295], "b": np.r_[110:260], "c": np.r_[295:300]}
TRACES = [np.diag(MATRIX)[each].sum() for each in PLACES.values()]


def assert_honest(runs, truth):
    scores = np.abs([[(e.value - t) / e.error for e, t in zip(run, truth)] for run in runs])
    assert np.mean(scores < 1, axis=0) == pytest.approx(0.68, abs=0.11)
    assert np.mean(scores < 2, axis=0) == pytest.approx(0.94, abs=0.055)


def test_one_set_of_products_gives_every_layers_trace():
    bound = Counted(MATRIX, **SIZES)
    runs = [spectrum.layer_traces(bound, products=60, seed=seed) for seed in range(150)]
    assert len(bound.rows) == 60 * 150
    assert list(runs[0]) == ["a", "b", "c"]
    assert_honest([run.values() for run in runs], TRACES)
    exact = spectrum.layer_traces(bound, products=300)
    assert list(exact.values()) == [spectrum.Estimate(pytest.approx(each), 0) for each in TRACES]
    with pytest.raises(hvp_tf.HvpError, match="bind returns"):
        spectrum.layer_traces(MATRIX)


def test_a_known_diagonal_takes_the_place_of_products():
    bound = Knowing(MATRIX, **SIZES)
    assert spectrum.trace(bound) == spectrum.Estimate(pytest.approx(np.trace(MATRIX)), 0)
    found = spectrum.diagonal(spectrum.layers(bound)["a"])
    assert_close(found.value, np.diag(MATRIX)[PLACES["a"]])
    assert found.error.tolist() == [0] * 145
    assert_close([each.value for each in spectrum.layer_traces(bound).values()], TRACES)

    bound.noise, draws = 1, np.random.default_rng(3).standard_normal(20)
    found = spectrum.layer_traces(bound, products=20, seed=3)["b"]
    assert_close(found.value, TRACES[1] + 150 * draws.mean())
    assert_close(found.error, 150 * draws.std(ddof=1) / 20**0.5)
    assert not bound.rows
    assert spectrum.trace(spectrum.layers(bound)["c"]).error == 0
    with pytest.raises(hvp_tf.HvpError, match="not finite"):
        spectrum.trace(Knowing(MATRIX * np.nan))


def test_the_table_takes_its_eigenvalues_from_the_traces_products():
    bound = Counted(MATRIX, **SIZES)
    runs = [layer_figures(bound, 100, seed) for seed in range(100)]
    assert len(bound.rows) == 100 * (75 + 75 + 5 + 5)
    tops = [np.linalg.eigvalsh(MATRIX[np.ix_(each, each)])[-1] for each in PLACES.values()]
    np.testing.assert_allclose([[r[1] for r in rows.values()] for rows, _ in runs], [tops] * 100)
    assert_honest([[r["a"][2], r["b"][2], total] for r, total in runs], [*TRACES[:2], sum(TRACES)])
    assert runs[0][0]["c"][2] == spectrum.Estimate(pytest.approx(TRACES[2]), 0)
    assert runs[0][0]["b"][2].error < spectrum.trace(spectrum.layers(bound)["b"], seed=0).error


HARD = {
    **SPECTRA,
    "many copies": np.repeat(np.r_[100, 1 / np.arange(1, 10)], 20),
    "negative": -1 / np.arange(1, 201),
    "zero": np.zeros(200),
}


@pytest.mark.parametrize("name", HARD)
def test_a_block_that_one_krylov_space_does_not_resolve(name):
    matrix, scale = rotated(HARD[name], dtype=np.float32), np.abs(HARD[name]).max()
    for products in (4, 48, 100):
        top, found = _top_and_trace(matrix, products, 0)
        assert top == pytest.approx(HARD[name].max(), rel=1e-3, abs=2e-5 * scale)
        assert abs(found.value - HARD[name].sum()) <= (20 if products == 4 else 4) * found.error
    assert found.error <= 2 * spectrum.trace(matrix, seed=1).error


@pytest.mark.parametrize("lead", [1.02, 1.1, 3])
def test_the_meter_starts_from_its_last_vector_and_sees_a_crossing(lead):
    values = np.r_[np.linspace(1, 0.3, 10), 0.1 / np.arange(1, 5000) ** 0.7]
    for seed in range(10):
        meter, cold, warm = Meter(False, 30, seed), Counted(values), Counted(values)
        for bound in (cold, warm):
            assert meter.measure(bound, "") == {"sharpness": pytest.approx(1, rel=1e-4)}
        assert abs(warm.rows[0][0]) > abs(cold.rows[0][0]) + 3 / len(values) ** 0.5
        assert len(warm.rows) < len(cold.rows)
        crossed = Counted(np.where(np.arange(len(values)) == 500, lead, values))
        assert meter.measure(crossed, "")["sharpness"] == pytest.approx(lead, rel=0.01)
    assert meter.measure(Counted(np.array([1.0, 2])), "") == {"sharpness": pytest.approx(2)}
