"""Conjugate gradient in the graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import VectorFunction
from hvp_tf.compat import tf
from hvp_tf.graph.settings import setting_tensor
from hvp_tf.solvers.solution import Solution, Status, Stopping, least_tolerance


class _State(NamedTuple):
    iterations: tf.Tensor
    # MAX_ITERATIONS until something better or worse is known.
    status: tf.Tensor
    x: tf.Tensor
    residual: tf.Tensor
    direction: tf.Tensor
    previous_fit: tf.Tensor


def dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b)


def solve(
    multiply: VectorFunction,
    b: tf.Tensor,
    stopping: Stopping,
    precondition: VectorFunction | None = None,
) -> tuple[Solution, tf.Tensor]:
    """The solution, and the residual b − A·x."""
    dtype, zero = b.dtype.base_dtype, tf.zeros_like(b)
    # Solving for b / max|b| keeps every square far from overflow and underflow.
    is_finite = tf.reduce_all(tf.is_finite(b))
    largest = tf.reduce_max(tf.abs(b))
    scale = tf.where_v2(is_finite & (largest > 0), largest, tf.ones([], dtype))
    unit_b = b / scale
    relative = tf.maximum(
        setting_tensor(stopping.relative, dtype), least_tolerance(dtype.as_numpy_dtype)
    )
    enough = tf.maximum(relative**2 * dot(unit_b, unit_b), tf.square(stopping.absolute / scale))

    def status_of(finite: tf.Tensor, positive: Any, squared_residual: tf.Tensor) -> tf.Tensor:
        done = tf.where_v2(squared_residual <= enough, *_codes("CONVERGED", "MAX_ITERATIONS"))
        sound = tf.where_v2(positive, done, *_codes("NEGATIVE_CURVATURE"))
        return tf.where_v2(finite, sound, *_codes("NOT_FINITE"))

    def proceed(state: _State) -> tf.Tensor:
        is_open = tf.equal(state.status, int(Status.MAX_ITERATIONS))
        return is_open & (state.iterations < tf.cast(stopping.max_iterations, tf.int32))

    def iterate(state: _State) -> list[_State]:
        guess = precondition(state.residual) if precondition else state.residual
        fit = dot(state.residual, guess)
        direction = guess + fit / state.previous_fit * state.direction
        product = multiply(direction)
        curvature = dot(direction, product)
        positive = (
            (curvature > 0) & (fit > 0) if stopping.at_negative_curvature else tf.abs(curvature) > 0
        )
        length = tf.where_v2(positive, fit / curvature, tf.zeros([], dtype))
        x, residual = state.x + length * direction, state.residual - length * product
        squared_residual = dot(residual, residual)
        finite = tf.is_finite(curvature + squared_residual + scale * tf.reduce_max(tf.abs(x)))
        moved = finite & positive
        following = _State(
            state.iterations + tf.cast(moved, tf.int32),
            status_of(finite, positive, squared_residual),
            tf.where_v2(moved, x, state.x),
            tf.where_v2(moved, residual, state.residual),
            direction,
            fit,
        )
        for new, old in zip(following, state):
            new.set_shape(old.shape)
        return [following]

    # Only b = 0 is solved before the first product: an absolute tolerance must not skip a small b.
    status = status_of(
        is_finite, True, tf.where_v2(largest > 0, tf.constant(np.inf, dtype), largest)
    )
    start = _State(tf.constant(0), status, zero, unit_b, zero, tf.ones([], dtype))
    (end,) = compat.light_while(proceed, iterate, [start])
    norm = scale * tf.sqrt(dot(end.residual, end.residual))
    return Solution(scale * end.x, end.status, end.iterations, norm), scale * end.residual


def _codes(*names: str) -> list[int]:
    return [int(Status[name]) for name in names]
