"""Conjugate gradient. Given a tensor it builds a loop, and given an array it runs on the host."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import types
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import threadpoolctl

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.settings import setting_tensor
from hvp_tf.rules.rule import epsilon
from hvp_tf.solvers.solution import Solution, Status, Stopping

ArrayFunction = Callable[[np.ndarray], np.ndarray]

_thread_pools = functools.lru_cache(None)(threadpoolctl.ThreadpoolController)  # Slow to find.
_LIMITS: list[Any] = []
_LIMITS_LOCK = threading.Lock()
# TensorFlow's functions, for arrays. Scalars stay Python's, so that they widen no vector.
_HOST = types.SimpleNamespace(
    cast=lambda value, _: int(value),
    equal=np.equal,
    is_finite=np.isfinite,
    maximum=lambda *values: float(max(values)),
    reduce_all=np.all,
    reduce_max=lambda v: float(v.max(initial=0)),
    sqrt=math.sqrt,
    where_v2=lambda is_first, first, second: first if is_first else second,
    zeros_like=np.zeros_like,
)


class _State(NamedTuple):
    iterations: Any
    # MAX_ITERATIONS until something better or worse is known.
    status: Any
    x: Any
    residual: Any
    direction: Any
    previous_fit: Any


def functions_for(v: Any) -> Any:
    return _HOST if isinstance(v, np.ndarray) else tf


def dot(a: Any, b: Any) -> Any:
    """For arrays, in float64 and without BLAS, whose idle threads would slow TensorFlow's."""
    if isinstance(a, np.ndarray):
        return float(np.multiply(a, b, dtype=np.float64).sum())
    return tf.reduce_sum(a * b)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Idle ones spin against TensorFlow's. Only the last thread to leave lifts the limit."""
    with _LIMITS_LOCK:
        _LIMITS.append(_thread_pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _LIMITS_LOCK:
            _LIMITS.pop().restore_original_limits()


def loop(proceed: Callable[[Any], Any], advance: Callable[[Any], Any], state: Any) -> Any:
    """Advances `state`, a named tuple with an `x`, for as long as `proceed(state)`."""

    def keeping_shapes(state: Any) -> list[Any]:
        following = advance(state)
        for new, old in zip(following, state):
            new.set_shape(old.shape)
        return [following]

    if compat.is_tensor(state.x):
        return compat.light_while(proceed, keeping_shapes, [state])[0]
    with np.errstate(all="ignore"):  # The status reports what is not finite.
        while proceed(state):
            state = advance(state)
    return state


def solve(
    multiply: Callable[[Any], Any],
    b: Any,
    stopping: Stopping,
    precondition: Callable[[Any], Any] | None = None,
    observe: Callable[[Any, Any], None] | None = None,
) -> tuple[Solution, Any]:
    """The solution, and the residual b − A·x. `observe(x, residual)` precedes each iteration."""
    ops, dtype = functions_for(b), tf.as_dtype(b.dtype).base_dtype
    is_finite, largest = ops.reduce_all(ops.is_finite(b)), ops.reduce_max(abs(b))
    zero, infinity, scale, relative = ops.zeros_like(b), math.inf, 1.0, stopping.relative
    if ops is tf:  # Solving for b / max|b| keeps every square far from overflow and underflow.
        infinity, relative = tf.constant(math.inf, dtype), setting_tensor(relative, dtype)
        scale = tf.where_v2(is_finite & (largest > 0), largest, 1.0)
    unit_b, absolute = b / scale, stopping.absolute / scale
    # Below that, the squared residual would underflow, and pass for zero curvature.
    relative = ops.maximum(relative, epsilon(dtype) ** 2)
    enough = ops.maximum(relative**2 * dot(unit_b, unit_b), absolute * absolute)

    def status_of(finite: Any, positive: Any, is_close: Any) -> Any:
        done = ops.where_v2(is_close, int(Status.CONVERGED), int(Status.MAX_ITERATIONS))
        sound = ops.where_v2(positive, done, int(Status.NEGATIVE_CURVATURE))
        return ops.where_v2(finite, sound, int(Status.NOT_FINITE))

    def proceed(state: _State) -> Any:
        is_open = ops.equal(state.status, int(Status.MAX_ITERATIONS))
        return is_open & (state.iterations < ops.cast(stopping.max_iterations, tf.int32))

    def iterate(state: _State) -> _State:
        if observe:
            observe(state.x, state.residual)
        guess = precondition(state.residual) if precondition else state.residual
        fit = dot(state.residual, guess)
        direction = guess + fit / state.previous_fit * state.direction
        product = multiply(direction)
        curvature = dot(direction, product)
        positive = (
            (curvature > 0) & (fit > 0) if stopping.at_negative_curvature else abs(curvature) > 0
        )
        length = fit / ops.where_v2(positive, curvature, infinity)
        x, residual = state.x + length * direction, state.residual - length * product
        squared_residual = dot(residual, residual)
        finite = ops.is_finite(curvature + squared_residual + scale * ops.reduce_max(abs(x)))
        moved = finite & positive
        return _State(
            state.iterations + ops.cast(moved, tf.int32),
            status_of(finite, positive, squared_residual <= enough),
            ops.where_v2(moved, x, state.x),
            ops.where_v2(moved, residual, state.residual),
            direction,
            fit,
        )

    # Only b = 0 is solved before the first product: an absolute tolerance must not skip a small b.
    status = status_of(is_finite, True, largest <= 0)
    end = loop(proceed, iterate, _State(0, status, zero, unit_b, zero, infinity))
    norm = scale * ops.sqrt(dot(end.residual, end.residual))
    return Solution(scale * end.x, end.status, end.iterations, norm), scale * end.residual


def solve_from(
    start: Any, multiply: ArrayFunction, b: np.ndarray, stopping: Stopping, precondition: Any
) -> tuple[Solution, np.ndarray]:
    """On the host, from a guess at x, or None. A guess that does not help is dropped."""
    if start is not None and start.any() and b.any():
        rest = Stopping(stopping.max_iterations, absolute=stopping.relative * math.sqrt(dot(b, b)))
        solution, residual = solve(multiply, b - multiply(start), rest, precondition)
        x = start + solution.x
        # xᵀ(b + r) is twice the fall in the quadratic, which a cold start never lets rise.
        if solution.status is not Status.NOT_FINITE and min(dot(x, b + residual), dot(x, b)) > 0:
            return dataclasses.replace(solution, x=x), residual
    return solve(multiply, b, stopping, precondition)
