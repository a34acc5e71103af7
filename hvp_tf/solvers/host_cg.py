"""Conjugate gradient on the host, for products that take several runs or processes."""

from __future__ import annotations

from typing import Callable

import numpy as np

from hvp_tf.solvers.solution import Solution, Status, Stopping, least_tolerance

ArrayFunction = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")  # The status reports what is not finite.
def solve_on_host(
    multiply: ArrayFunction,
    b: np.ndarray,
    stopping: Stopping,
    precondition: ArrayFunction | None = None,
    observe: Callable[[np.ndarray, np.ndarray], None] | None = None,
    start: np.ndarray | None = None,
) -> tuple[Solution, np.ndarray]:
    """The solution, and the residual b − A·x.

    `observe(x, residual)` precedes each iteration. A `start` that does not help is dropped.
    """
    x, residual, direction = np.zeros_like(b), b.copy(), np.zeros_like(b)
    is_warm = start is not None and start.any() and b.any()
    if start is not None and is_warm:
        x, residual = start, b - np.asarray(multiply(start), b.dtype)
    relative = max(stopping.relative, least_tolerance(b.dtype))
    enough = max(relative**2 * dot(b, b), stopping.absolute**2)
    status = Status.MAX_ITERATIONS if residual.any() else Status.CONVERGED
    if not np.isfinite(b).all():
        status = Status.NOT_FINITE
    iterations, previous_fit = 0, np.inf
    while status is Status.MAX_ITERATIONS and iterations < stopping.max_iterations:
        if observe:
            observe(x, residual)
        guess = precondition(residual) if precondition else residual
        fit = dot(residual, guess)
        direction = guess + fit / previous_fit * direction
        product = np.asarray(multiply(direction), b.dtype)
        curvature = dot(direction, product)
        if curvature == 0 or (stopping.at_negative_curvature and min(curvature, fit) <= 0):
            status = Status.NEGATIVE_CURVATURE
            break
        following = x + fit / curvature * direction
        if not (np.isfinite(curvature) and np.isfinite(following).all()):
            status = Status.NOT_FINITE
            break
        x, residual = following, residual - fit / curvature * product
        iterations, previous_fit = iterations + 1, fit
        if dot(residual, residual) <= enough:
            status = Status.CONVERGED
    # xᵀ(b + r) is twice the fall in the quadratic, which a cold start never lets rise.
    if is_warm and not (
        status is not Status.NOT_FINITE and min(dot(x, b + residual), dot(x, b)) > 0
    ):
        return solve_on_host(multiply, b, stopping, precondition, observe)
    return Solution(x, status, iterations, np.sqrt(dot(residual, residual))), residual


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """In float64, and without BLAS, whose idle threads would spin against TensorFlow's."""
    return float(np.multiply(a, b, dtype=np.float64).sum())
