"""Solves with an operator, or with any function of a tensor, in the graph."""

from __future__ import annotations

from typing import Any

from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import VectorFunction, linear_map
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_count, check_setting
from hvp_tf.solvers.cg import solve
from hvp_tf.solvers.kfac import is_kfac
from hvp_tf.solvers.solution import Solution, Stopping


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
            point, _, damping = operator.traced()
            preconditioner = operator.kfac(point, damping)
        precondition = as_preconditioner(preconditioner, b)
        if isinstance(operator, Operator):
            return operator.use(lambda multiply: solve(multiply, b, stopping, precondition)[0])
        return solve(_traced(operator, "operator", b), b, stopping, precondition)[0]


def as_preconditioner(preconditioner: Any, b: tf.Tensor) -> Any:
    if preconditioner is None:
        return None
    function = preconditioner.matvec if isinstance(preconditioner, Operator) else preconditioner
    return _traced(function, "preconditioner", b)


def check_preconditioner(preconditioner: Any) -> None:
    if not (preconditioner is None or is_kfac(preconditioner)):
        check_function(preconditioner, "preconditioner")


def check_function(function: Any, name: str) -> None:
    if isinstance(function, LinearOperator):
        raise InputTypeError(
            f"{name} is bound, so it works on arrays and not in a graph. Call its solve(b) method, "
            "or pass the operator itself."
        )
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
    return checked if compat.in_control_flow() else linear_map(checked, b.dtype.base_dtype, b.shape)
