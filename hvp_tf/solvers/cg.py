"""Conjugate gradient in the graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import LinearMap, VectorFunction
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_count, check_setting, setting_tensor
from hvp_tf.solvers.kfac import kfac
from hvp_tf.solvers.solution import Solution, Status, Stopping, least_tolerance


def cg(
    operator: Operator | VectorFunction,
    b: Any,
    *,
    max_iterations: Any = 10,
    tolerance: Any = 1e-6,
    preconditioner: Operator | VectorFunction | str | None = None,
) -> Solution:
    """Solves A·x = b from x = 0, for a symmetric positive definite A, in one session run.

    `operator` is an operator or any function from tensor to tensor; all in it that does not depend
    on the vector is computed once. `preconditioner`, of the same kind, applies an approximation of
    A⁻¹; "kfac" makes one from an operator's layers. The solve stops when ‖b − A·x‖ ≤ tolerance·‖b‖.
    """
    check_function(operator, "operator")
    shape: tuple[int | None, ...]
    if isinstance(operator, Operator):
        graph, dtype, shape = operator.params.graph, operator.dtype, operator.shape[:1]
    else:
        graph = b.graph if compat.is_symbolic(b) else tf.get_default_graph()
        dtype, shape = _dtype_of(b), (None,)
    if not compat.is_tensor(max_iterations):
        check_count(max_iterations, "max_iterations")
    check_preconditioner(preconditioner)
    check_setting(tolerance, "tolerance", graph)

    with building(graph, "cg"):
        b = as_tensor(b, "b", shape, dtype)
        stopping = Stopping(max_iterations, tolerance)
        if is_kfac(preconditioner):
            if not isinstance(operator, Curvature):
                raise InputTypeError('"kfac" needs an operator, such as Fisher, not a function.')
            point, _, damping = operator.linearised()
            preconditioner = kfac(point, operator, damping)
        precondition = as_preconditioner(preconditioner, b)
        if isinstance(operator, Operator):
            return operator.use(lambda multiply: solve(multiply, b, stopping, precondition)[0])
        return solve(_traced(operator, "operator", b), b, stopping, precondition)[0]


def as_preconditioner(preconditioner: Any, b: tf.Tensor) -> Any:
    if preconditioner is None:
        return None
    function = preconditioner.matvec if isinstance(preconditioner, Operator) else preconditioner
    return _traced(function, "preconditioner", b)


def is_kfac(preconditioner: Any) -> bool:
    return isinstance(preconditioner, str) and preconditioner == "kfac"


def check_preconditioner(preconditioner: Any) -> None:
    if isinstance(preconditioner, str) and not is_kfac(preconditioner):
        raise InputError(f'The only preconditioner with a name is "kfac", got {preconditioner!r}.')
    if not (preconditioner is None or is_kfac(preconditioner)):
        check_function(preconditioner, "preconditioner")


def check_function(function: Any, name: str) -> None:
    is_operator = isinstance(function, Operator) and function.is_symmetric
    if not (callable(function) or is_operator):
        raise InputTypeError(
            f"{name} must be a symmetric operator or a function of a tensor, got {function!r}."
        )


def _dtype_of(b: Any) -> tf.DType:
    if not hasattr(b, "dtype"):
        return tf.float32  # As TensorFlow reads a list.
    dtype = tf.as_dtype(b.dtype).base_dtype
    if dtype not in (tf.float32, tf.float64):
        raise InputError(f"b must be float32 or float64, but is {dtype.name}.")
    return dtype


def _traced(function: Any, name: str, b: tf.Tensor) -> VectorFunction:
    def checked(v: tf.Tensor) -> tf.Tensor:
        shape = tuple(b.shape.as_list())
        return as_tensor(function(v), f"The {name}'s result", shape, b.dtype.base_dtype)

    # A linear map's placeholder cannot live inside a loop or a function.
    return checked if compat.in_control_flow() else LinearMap(checked, b.dtype.base_dtype, b.shape)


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
