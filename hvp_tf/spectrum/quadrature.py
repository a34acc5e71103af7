"""The spectral density and the log-determinant, by stochastic Lanczos quadrature."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal, qr

from hvp_tf.curvature.symmetric import Factored
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.solvers.subspace import Subspace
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


def logdet(
    bound: Any,
    *,
    steps: int = 100,
    probes: int = 16,
    seed: int | None = None,
    preconditioner: Any = None,
) -> Estimate:
    """Estimates the logarithm of the determinant of a positive definite matrix.

    Dominant directions are measured exactly, after a `preconditioner` (a bound `Kronecker`) if any.
    The error is the probes' standard error, plus bounds on rounding and on the bias from too few
    `steps`. The result is exact up to rounding if the number of parameters is at most steps ×
    probes and at most 2,048.
    """
    products = Products(bound, seed)
    check_count(steps, "steps", least=1)
    check_count(probes, "probes", least=2)
    size, epsilon, given = products.size, products.epsilon, preconditioner
    if not (given is None or (isinstance(given, Factored) and given.shape[0] == size)):
        raise InputTypeError(f"preconditioner must be a bound Kronecker of {size} rows: {given!r}.")
    if size <= min(steps * probes, _MOST_DENSE):
        values = np.linalg.eigvalsh(dense(bound).astype(np.float64))
        return Estimate(*_log_sum(values, np.ones(size), epsilon * np.abs(values).max()))

    def whitened(rows: np.ndarray) -> np.ndarray:
        return preconditioner.power_rows(products(preconditioner.power_rows(rows, -0.5)), -0.5)

    multiply, known = (products, 0.0) if given is None else (whitened, given.logdet())
    with products.working("logdet", 3 * steps * probes // 2):
        # Scaling a vector changes nothing but the rounding, and so measures that.
        v = products.random.standard_normal((1, size)) / np.sqrt(size)
        noise = float(np.linalg.norm(multiply(v) - multiply(0.7 * v) / 0.7))
        multiply, exact, reach = _deflated(products, multiply, v, min(steps * probes, size) // 2)
        # A squared residual of conjugate gradient that biases the sum by at most 0.01.
        enough, batches = 0.01 / (-size * np.log(epsilon)), products.signs(probes)
        rules = [r for signs in batches for r in _rules(products, signs, steps, enough, multiply)]
    noise += (epsilon + 1e-14) * max(np.abs(values).max() for values, *_ in rules)
    sums, roundings = np.transpose([_log_sum(v, size * w, noise) for v, w, _ in rules])
    bias = np.mean(sums - [size * _least_log_mean(*rule, noise) for rule in rules])
    error = sums.std(ddof=1) / np.sqrt(probes) + roundings.mean() + noise * reach + abs(bias)
    return Estimate(float(known + exact + sums.mean()), float(error))


def _deflated(products: Products, multiply: Any, v: np.ndarray, most: int) -> tuple[Any, ...]:
    """The Schur complement outside some directions, what logdet A loses, and their Σ 1/λ."""
    space, dtype = Subspace(multiply, products.size, products.dtype), products.dtype
    start = next(products.signs(min(8, most)))
    limits = np.full(len(start), min(most, space.room) // len(start))
    space.search(start, limits, np.full(len(start), 1e-4 * np.sqrt(products.size)))
    directions, images = space.pairs[:, : space.count]
    if not (space.count and np.allclose(directions @ images.T, np.eye(space.count), atol=1e-2)):
        return multiply, 0.0, 0.0
    basis, triangle = qr(directions.T, overwrite_a=True, mode="economic")

    def deflated(rows: np.ndarray, level: float = 0.0) -> np.ndarray:
        inside = rows.astype(dtype) @ basis
        rest = rows.astype(dtype) - inside @ basis.T
        found = multiply(rest) - rest @ images.T @ images
        return found + (level * inside - found @ basis) @ basis.T

    # Inside, it is a multiple of I. One near the other eigenvalues adds little to the spread.
    level = abs(float(np.vdot(v, deflated(v)) / (np.sum(v**2) - np.sum((v @ basis) ** 2))))
    pivots = np.diag(triangle).astype(np.float64) ** -2
    return lambda rows: deflated(rows, level), np.log(pivots / level).sum(), np.sum(triangle**2)


def _least_log_mean(values: Any, weights: Any, links: Any, floor: float) -> float:
    """The Gauss-Radau rule with a node at `floor`: a lower bound, if no eigenvalue is below it."""
    matrix = np.diag([*values, floor + np.sum(links**2 / (values - floor))])
    matrix[-1, :-1] = links
    nodes, mixes = np.linalg.eigh(matrix)
    return (np.sqrt(weights) @ mixes[:-1]) ** 2 @ np.log(np.maximum(nodes, floor))


def _log_sum(values: np.ndarray, counts: np.ndarray, noise: float) -> tuple[float, float]:
    """Σ count·log(value), and what an error of `noise` in each value may have done to it."""
    if values.min() <= 4 * noise:
        raise InputError(
            f"The matrix is not positive definite beyond rounding: it has an eigenvalue of "
            f"{values.min():.3g} or less. Add damping, and use GaussNewton in place of a Hessian."
        )
    return float(counts @ np.log(values)), float(counts @ (noise / values))


def _rules(
    products: Products, signs: np.ndarray, steps: int, enough: Any = None, multiply: Any = None
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each probe's nodes and weights, and each node's coupling to the next Lanczos vector.

    They advance together, until conjugate gradient's squared residual would be small `enough`.
    Quadrature needs no reorthogonalisation. `multiply` stands in for `products`.
    """
    pivots, residuals = np.full(len(signs), np.inf), np.ones(len(signs))
    vectors = signs.astype(np.float64) / np.sqrt(products.size)
    previous = np.zeros_like(vectors)
    centres, couplings = np.zeros((2, steps + 1, len(signs)))
    lengths, going = np.zeros(len(signs), int), np.arange(len(signs))
    for step in range(steps):
        rest = (multiply or products)(vectors) - couplings[step, going, None] * previous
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
        links = couplings[length, probe] * mixes[-1] * np.copysign(1, mixes[0])
        rules.append((values, mixes[0] ** 2, links))
    return rules
