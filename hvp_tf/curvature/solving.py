"""Solves with an operator: `cg` reports how far it came, and `Inverse` converges or raises."""

from __future__ import annotations

import dataclasses
import threading
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import Result, VectorFunction, linear_map
from hvp_tf.autodiff.survey import Need
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import Binding
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.kronecker import Kronecker
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.symmetric import Factored, FactoredInverse, Symmetric
from hvp_tf.eager.recipe import Recipe
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_count, check_number, check_setting
from hvp_tf.rules.rule import one
from hvp_tf.solvers.cg import dot, functions_for, loop, solve
from hvp_tf.solvers.kfac import is_kfac
from hvp_tf.solvers.solution import Solution, Status, Stopping
from hvp_tf.solvers.subspace import WIDEST, Subspace

_WAY_OUT = (
    "Raise the damping or max_iterations. A Hessian may be indefinite; GaussNewton and Fisher are "
    "not. If rounding keeps the residual up, raise the tolerance or use float64."
)


def cg(
    operator: Operator | VectorFunction,
    b: Any,
    *,
    max_iterations: Any = 10,
    tolerance: Any = 1e-6,
    preconditioner: Operator | VectorFunction | str | None = None,
) -> Solution:
    """Solves A·x = b by conjugate gradient, for a symmetric positive definite A, in one run.

    `operator` is an operator, or a function from the tensor v to A·v. It starts at x = 0, and
    stops when ‖b − A·x‖ ≤ tolerance·‖b‖ or after `max_iterations`. `preconditioner` approximates
    A⁻¹: it is an operator, a function, or "kfac", which builds one from the model's layers.
    """
    _check_function(operator, "operator")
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
        precondition = as_preconditioner(_with_kfac(preconditioner, operator), b)
        if isinstance(operator, Operator):
            return operator.use(lambda multiply: solve(multiply, b, stopping, precondition)[0])
        return solve(_traced(operator, "operator", b), b, stopping, precondition)[0]


def _with_kfac(preconditioner: Any, operator: Any, extra_damping: float = 0.0) -> Any:
    if not is_kfac(preconditioner):
        return preconditioner
    if not isinstance(operator, Curvature):
        raise InputTypeError('"kfac" needs an operator, such as Fisher, not a function.')
    point, _, damping = operator.traced()
    return operator.kfac(point, damping + float(extra_damping))


def as_preconditioner(preconditioner: Any, b: tf.Tensor) -> Any:
    function = preconditioner.matvec if isinstance(preconditioner, Operator) else preconditioner
    return None if function is None else _traced(function, "preconditioner", b)


def check_preconditioner(preconditioner: Any) -> None:
    if not (preconditioner is None or is_kfac(preconditioner)):
        _check_function(preconditioner, "preconditioner")


def _check_function(function: Any, name: str) -> None:
    if isinstance(function, LinearOperator):
        raise InputTypeError(
            f"{name} is bound, so it works on arrays and not in a graph. Call its solve(b) method, "
            "or pass the operator itself."
        )
    if not (callable(function) or (isinstance(function, Operator) and function.is_symmetric)):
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


class _Progress(NamedTuple):
    x: Any
    residual: Any
    status: Any
    iterations: Any
    # The residual's norm over b's: now, and before the last solve.
    error: Any
    previous_error: Any


@dataclasses.dataclass(frozen=True)
class _Solver:
    damping: float = 0.0
    max_iterations: int = 1000
    tolerance: float = 1e-6
    preconditioner: Any = None

    def __post_init__(self) -> None:
        check_number(self.damping, "damping")
        check_count(self.max_iterations, "max_iterations", least=1)
        check_number(self.tolerance, "tolerance", positive=True)
        if not is_kfac(self.preconditioner) and not hasattr(self.preconditioner, "__matmul__"):
            check_preconditioner(self.preconditioner)

    def enough(self, operator: Any) -> float:
        """The tolerance, or the relative error to expect of a product if that is more."""
        point, errors = operator.traced()[0], [self.tolerance]
        for term in operator.terms:
            differenced = term.need is Need.GRADIENT
            rounding = point.rounding(point[term.loss], differenced=differenced)
            exact = min(512 * rounding, max(4 * rounding, 1e-4))
            errors.append(32 * rounding ** (2 / 3) if differenced else exact)
        return float(max(errors))

    def solve(self, multiply: Any, enough: float, precondition: Any, b: Any) -> Any:
        """x and the iterations, for a tensor or an array. It restarts while the residual halves."""
        ops = functions_for(b)
        largest = ops.reduce_max(abs(b))

        def damped(v: Any) -> Any:
            return multiply(v) + float(self.damping) * v

        def proceed(state: _Progress) -> Any:
            is_sound, error = state.status <= int(Status.CONVERGED), state.error
            return is_sound & (error > enough) & (2 * error < state.previous_error)

        def restart(state: _Progress) -> _Progress:
            # A residual just over the tolerance must fall by enough to count as progress.
            spent, ratio = state.iterations, error_of(state.residual) / self.tolerance
            tolerance = 1 / ops.maximum(ratio, 4.0)
            stopping = Stopping(self.max_iterations - spent, tolerance)
            more, _ = solve(damped, state.residual, stopping, precondition)
            x, spent = state.x + more.x, spent + more.iterations
            residual = b - damped(x)
            return _Progress(x, residual, more.status, spent, error_of(residual), state.error)

        def error_of(r: Any) -> Any:
            return ops.sqrt(dot(r / largest, r / largest) / dot(b / largest, b / largest))

        # A b that is not finite must fail, and one of zeros is solved already.
        high = 2 * enough + (one(b) if ops is tf else 1)
        error = ops.where_v2(ops.reduce_all(ops.equal(b, 0)), 0 * high, high)
        start = _Progress(ops.zeros_like(b), b, int(Status.CONVERGED), 0, error, 3 * error)
        x, _, status, iterations, error, _ = loop(proceed, restart, start)
        if ops is tf:
            words = f"Inverse did not converge. {_WAY_OUT} Its hvp_tf.Status and residual:"
            return x * checked_one(error <= enough, [words, status, error], x.dtype), iterations
        if not error <= enough:
            cause = "rounding" if status is Status.CONVERGED else status.name
            raise HvpError(
                f"Inverse did not converge: {cause} after {iterations} iterations, with a relative "
                f"residual of {error:.1e}. {_WAY_OUT}"
            )
        return x, iterations


class Inverse(Operator):
    """(A + damping·I)⁻¹, by conjugate gradient. Each product with it is a solve.

    A solve raises unless the true residual b − A·x, measured by one more product, is at most
    tolerance·‖b‖. A tolerance below the rounding error of A's products is raised to that error.

    Given a bound operator, this returns a bound inverse, which multiplies arrays, and keeps search
    directions for later solves. `preconditioner` is as for `cg`, or once bound as for `solve`.
    """

    def __new__(cls, operator: Any = None, *_: Any, **options: Any) -> Any:
        if isinstance(operator, Factored):
            return FactoredInverse(operator, _Solver(**options).damping)
        if hasattr(type(operator), "binding"):
            return _BoundInverse(operator, _Solver(**options))
        return super().__new__(cls)

    def __init__(
        self,
        operator: Any,
        *,
        damping: float = 0.0,
        max_iterations: int = 1000,
        tolerance: float = 1e-6,
        preconditioner: Any = None,
    ) -> None:
        is_curvature = isinstance(operator, Operator) and operator.is_curvature
        if not (is_curvature or isinstance(operator, Kronecker)):
            raise InputTypeError(
                f"Inverse takes an operator, such as Hessian, bound or not; got {operator!r}."
            )
        self._operator = operator
        self._solver = _Solver(damping, max_iterations, tolerance, preconditioner)
        # A step may take it as a preconditioner.
        inner = getattr(preconditioner, "recipe", None) or preconditioner
        options = dict(vars(self._solver), preconditioner=inner)
        recipe = operator.recipe and Recipe(Inverse, operator.recipe, **options)
        super().__init__(operator.params, recipe)

    def add_ops(self) -> None:
        self._operator.build()
        if isinstance(self._solver.preconditioner, Operator):
            self._solver.preconditioner.build()

    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        if isinstance(self._operator, Kronecker):
            return self._operator.use(consumer)  # That raises.
        solver, like = self._solver, tf.TensorSpec(self.shape[:1], self.dtype)
        given = _with_kfac(solver.preconditioner, self._operator, solver.damping)
        if isinstance(given, np.ndarray) or compat.is_tensor(given):
            matrix = as_tensor(given, "The preconditioner", self.shape, self.dtype)
            given = partial(tf.linalg.matvec, matrix)
        check_preconditioner(given)
        settings = solver.enough(self._operator), as_preconditioner(given, like)
        return self._operator.use(lambda a: consumer(lambda b: solver.solve(a, *settings, b)[0]))

    def bind(self, *arguments: Any, **options: Any) -> LinearOperator:
        """Binds the operator, and a preconditioner that is one, and returns the inverse."""
        bound, given = self._operator.bind(*arguments, **options), self._solver.preconditioner
        if isinstance(given, Kronecker) and given.operator is self._operator:
            given = given.beside(bound)
        elif isinstance(given, Operator):
            given = given.bind(*arguments, **options)
        return Inverse(bound, **dict(vars(self._solver), preconditioner=given))


class _BoundInverse(Symmetric):
    def __init__(self, bound: Any, solver: _Solver) -> None:
        self._bound = bound
        # An objective's matrix is its Hessian, at the weights of its `bind`.
        operator, setting, multiply = bound.binding
        if isinstance(bound, Symmetric):
            multiply = bound.matvec
        elif isinstance(bound, LinearOperator):
            raise InputTypeError(
                "Inverse needs a symmetric matrix from bind, which a Jacobian is not. For JᵀJ, "
                "bind the GaussNewton of half the outputs' sum of squares."
            )
        super().__init__(np.dtype(operator.dtype.as_numpy_dtype), operator.shape)
        self.params, self.team = getattr(bound, "params", operator.params), setting.team
        self._solver, self._enough, given = solver, solver.enough(operator), solver.preconditioner
        owner = bound if isinstance(bound, Symmetric) else self
        precondition = None if given is None else owner._preconditioning(given, solver.damping)
        self._solve = partial(solver.solve, multiply, self._enough, precondition)
        each = getattr(bound, "multiply_rows", lambda rows: [*map(multiply, rows)])

        def damped(rows: np.ndarray) -> np.ndarray:
            return np.asarray(each(rows), rows.dtype) + float(solver.damping) * rows

        self._space = Subspace(damped, self.shape[0], self.dtype, precondition)
        # What one vector has cost, in products: at most without the subspace, and lately with it.
        self._plain_cost, self._shared_cost, self._lock = 0, 0.0, threading.Lock()

    @property
    def binding(self) -> Binding:
        """Each solve tests its own residual, so what is left to check is the matrix."""
        return self._bound.binding

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) > WIDEST:  # A failure then shows before the other rows are tried.
            runs = np.split(rows, range(WIDEST, len(rows), WIDEST))
            return np.concatenate([self.multiply_rows(run) for run in runs])
        space, most, aim = self._space, self._solver.max_iterations, self._solver.tolerance
        with self._lock:
            found, errors = np.empty_like(rows), np.full(len(rows), np.nan)
            if self.team.is_alone and (len(rows) > 1 or self._shared_cost < self._plain_cost):
                found, errors, steps = space.solve(rows, most, aim, self._enough)
                # One vector reads all the directions at each step, so many of them must repay it.
                if len(rows) == 1 and space.count >= min(space.room, 128 + 2 * self._plain_cost):
                    cost = steps[0] * (1.25 + space.count / 1024)
                    self._shared_cost = (self._shared_cost + cost) / 2
            for index in np.flatnonzero([not error <= self._enough for error in errors]):
                found[index], iterations = self._solve(rows[index])
                self._plain_cost = max(self._plain_cost, iterations)
        return found
