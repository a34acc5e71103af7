"""The spectral density and the log-determinant, by stochastic Lanczos quadrature."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal

from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.spectrum.blocks import dense
from hvp_tf.spectrum.products import Products
from hvp_tf.spectrum.traces import Estimate

_MOST_DENSE = 2048


@dataclasses.dataclass(frozen=True)
class Density:
    """An estimate of the eigenvalues' distribution.

    Each row of `nodes` and `weights` is one probe's quadrature rule, whose weights sum to 1.
    """

    nodes: np.ndarray
    weights: np.ndarray

    def moment(self, order: int) -> Estimate:
        """The mean of the eigenvalues to this power."""
        samples = (self.weights * self.nodes**order).sum(axis=1)
        error = samples.std(ddof=1) / np.sqrt(len(samples)) if len(samples) > 1 else np.nan
        return Estimate(float(samples.mean()), float(error))

    def curve(
        self, *, points: int = 1000, width: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues, and the density there, smoothed by a Gaussian of deviation `width`.

        By default that is a two-hundredth of the spectrum's range.
        """
        check_count(points, "points", least=2)
        low, high = self.nodes.min(), self.nodes.max()
        if width is None:
            width = max(high - low, 1e-3 * abs(high)) / 200 or 1.0
        check_number(width, "width", positive=True)
        grid = np.linspace(low - 6 * width, high + 6 * width, points)
        bells = np.exp(-np.square((grid[:, None] - self.nodes.ravel()) / width) / 2)
        return grid, bells @ self.weights.ravel() / (len(self.nodes) * width * np.sqrt(2 * np.pi))


def density(bound: Any, *, steps: int = 60, probes: int = 8, seed: int | None = None) -> Density:
    """Estimates the eigenvalues' distribution, with `steps` products for each random probe.

    Each probe's moments of order below 2·steps are exact.
    """
    products = Products(bound, seed)
    check_count(steps, "steps", least=1)
    check_count(probes, "probes", least=1)
    steps = min(steps, products.size)
    nodes, weights = np.zeros((2, probes, steps))
    with products.working("density", steps * probes):
        rules = (r for signs in products.signs(probes) for r in _rules(products, signs, steps))
        for index, (values, shares, _) in enumerate(rules):
            nodes[index] = np.pad(values, (0, steps - len(values)), "edge")
            weights[index, : len(values)] = shares
    return Density(nodes, weights)


def logdet(bound: Any, *, steps: int = 100, probes: int = 16, seed: int | None = None) -> Estimate:
    """Estimates the logarithm of the determinant of a positive definite matrix.

    The error is the probes' standard error, plus bounds on rounding and on the bias from too few
    `steps`. The result is exact up to rounding if the number of parameters is at most steps ×
    probes and at most 2,048.
    """
    products = Products(bound, seed)
    check_count(steps, "steps", least=1)
    check_count(probes, "probes", least=2)
    size = products.size
    if size <= min(steps * probes, _MOST_DENSE):
        values = np.linalg.eigvalsh(dense(bound).astype(np.float64))
        return Estimate(*_log_sum(values, np.ones(size), products.epsilon))
    # Where conjugate gradient's squared residual is r, a probe's sum is at most r·reach too large.
    reach = -size * np.log(products.epsilon)
    with products.working("logdet", steps * probes):
        rules = [
            r for s in products.signs(probes) for r in _rules(products, s, steps, 0.01 / reach)
        ]
    sums, roundings = np.transpose([_log_sum(v, size * w, products.epsilon) for v, w, _ in rules])
    bias = reach * np.mean([residual for *_, residual in rules])
    error = sums.std(ddof=1) / np.sqrt(probes) + roundings.mean() + bias
    return Estimate(float(sums.mean()), float(error))


def _log_sum(values: np.ndarray, counts: np.ndarray, epsilon: float) -> tuple[float, float]:
    """Σ count·log(value), and what rounding may have done to it."""
    noise = epsilon * np.abs(values).max()
    if values.min() <= 4 * noise:
        raise InputError(
            f"The matrix is not positive definite beyond rounding: it has an eigenvalue of "
            f"{values.min():.3g} or less. Add damping, and use GaussNewton in place of a Hessian."
        )
    return float(counts @ np.log(values)), float(counts @ (noise / values))


def _rules(
    products: Products, signs: np.ndarray, steps: int, enough: float | None = None
) -> list[tuple[np.ndarray, np.ndarray, float]]:
    """Each probe's nodes and weights, and the squared residual of conjugate gradient on it.

    They advance together, until that is small `enough`. Quadrature needs no reorthogonalisation.
    """
    pivots, residuals = np.full(len(signs), np.inf), np.ones(len(signs))
    vectors = signs.astype(np.float64) / np.sqrt(products.size)
    previous = np.zeros_like(vectors)
    centres, couplings = np.zeros((2, steps + 1, len(signs)))
    lengths, going = np.zeros(len(signs), int), np.arange(len(signs))
    for step in range(steps):
        rest = products(vectors) - couplings[step, going, None] * previous
        centres[step, going] = np.einsum("ij,ij->i", rest, vectors)
        rest -= centres[step, going, None] * vectors
        couplings[step + 1, going] = norms = np.sqrt(np.einsum("ij,ij->i", rest, rest))
        lengths[going] += 1
        # A probe that has met all its eigenvalues ends early.
        scale = max(np.abs(centres).max(), couplings.max())
        alive = norms > 10 * products.epsilon * scale
        if enough is not None:
            pivots[going] = centres[step, going] - couplings[step, going] ** 2 / pivots[going]
            alive &= pivots[going] > 0
            residuals[going] *= (norms / np.where(alive, pivots[going], np.inf)) ** 2
            alive &= residuals[going] > enough
        previous, vectors, going = vectors[alive], rest[alive] / norms[alive, None], going[alive]
        if not len(going):
            break
    rules = []
    for probe, length in enumerate(lengths):
        values, mixes = centres[:1, probe], np.ones((1, 1))
        if length > 1:
            tridiagonal = centres[:length, probe], couplings[1:length, probe]
            values, mixes = eigh_tridiagonal(*tridiagonal, lapack_driver="stev")
        rules.append((values, mixes[0] ** 2, residuals[probe]))
    return rules
