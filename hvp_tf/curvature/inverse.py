"""The damped inverse of an operator."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import Result, VectorFunction
from hvp_tf.autodiff.survey import Need
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import Binding, Symmetric
from hvp_tf.curvature.eager import EagerOperator, wrap
from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.recipe import Recipe
from hvp_tf.errors import HvpError, InputTypeError
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.rules.rule import one, zero
from hvp_tf.solvers.cg import dot, solve
from hvp_tf.solvers.host_cg import dot as host_dot
from hvp_tf.solvers.host_cg import solve_on_host
from hvp_tf.solvers.solution import Status, Stopping

_WAY_OUT = (
    "Raise the damping or max_iterations. A Hessian may be indefinite; GaussNewton and Fisher are "
    "not. If rounding keeps the residual up, raise the tolerance or use float64."
)


@dataclasses.dataclass(frozen=True)
class _Settings:
    damping: float = 0.0
    max_iterations: int = 1000
    tolerance: float = 1e-6

    def __post_init__(self) -> None:
        check_number(self.damping, "damping")
        check_count(self.max_iterations, "max_iterations", least=1)
        check_number(self.tolerance, "tolerance", positive=True)

    def enough(self, operator: Any) -> float:
        """The tolerance, or the relative error to expect of a product if that is more."""
        point, errors = operator.linearised()[0], [self.tolerance]
        for term in operator.terms:
            differenced = term.need is Need.GRADIENT
            rounding = point.rounding(point[term.loss], differenced=differenced)
            exact = min(512 * rounding, max(4 * rounding, 1e-4))
            errors.append(32 * rounding ** (2 / 3) if differenced else exact)
        return float(max(errors))

    def restarts(
        self, multiply: Any, b: Any, enough: float, solve: Any, size: Any
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The test and the body of the loop of solves, for tensors or for arrays.

        `size` is a residual's, relative to b. The state has that size as it is `left`, and as it
        was `before` the last solve.
        """

        def damped(v: Any) -> Any:
            return multiply(v) + float(self.damping) * v

        def proceed(x: Any, status: Any, left: Any, before: Any, residual: Any, spent: Any) -> Any:
            return (status <= int(Status.CONVERGED)) & (left > enough) & (2 * left < before)

        def restart(x: Any, status: Any, left: Any, before: Any, residual: Any, spent: Any) -> Any:
            rest = Stopping(self.max_iterations - spent, self.tolerance / size(residual))
            solution, _ = solve(damped, residual, rest)
            x = x + solution.x
            residual = b - damped(x)
            return [x, solution.status, size(residual), left, residual, spent + solution.iterations]

        return proceed, restart


class Inverse(Operator):
    """(A + damping·I)⁻¹, by conjugate gradient. A solve that does not reach `tolerance` raises.

    The residual that the recurrence tracks drifts from b − A·x. So one more product measures the
    true one, and the solve starts again from there for as long as that halves it. A tolerance
    below a product's own rounding counts as that rounding.

    The inverse of what a `bind` has returned is bound too.
    """

    def __new__(cls, operator: Any = None, *_: Any, **options: Any) -> Any:
        if hasattr(type(operator), "binding"):
            return _BoundInverse(operator, _Settings(**options))
        return super().__new__(cls)

    def __init__(
        self,
        operator: Any,
        *,
        damping: float = 0.0,
        max_iterations: int = 1000,
        tolerance: float = 1e-6,
    ) -> None:
        if not (isinstance(operator, Operator) and operator.is_curvature):
            raise InputTypeError(
                f"Inverse takes an operator, such as Hessian, bound or not; got {operator!r}."
            )
        self._operator, self._settings = operator, _Settings(damping, max_iterations, tolerance)
        super().__init__(operator.params)
        if isinstance(operator, EagerOperator):  # For a step, which takes it as a preconditioner.
            wrap(self, self.params, Recipe(Inverse, operator.recipe, **vars(self._settings)))

    def add_ops(self) -> None:
        self._operator.build()

    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        return self._operator.use(lambda multiply: consumer(lambda b: self._solve(multiply, b)))

    def bind(self, *arguments: Any, **options: Any) -> LinearOperator:
        """The inverse of the matrix over all the batches. It takes what the operator's takes."""
        return _BoundInverse(self._operator.bind(*arguments, **options), self._settings)

    def _solve(self, multiply: VectorFunction, b: tf.Tensor) -> tf.Tensor:
        largest, enough = tf.reduce_max(tf.abs(b)), self._settings.enough(self._operator)

        def size(r: tf.Tensor) -> tf.Tensor:
            r, unit = (tf.div_no_nan(each, largest) for each in (r, b))
            return tf.sqrt(tf.div_no_nan(dot(r, r), dot(unit, unit)))

        def shaped(v: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(multiply(v), b.shape)

        # A b that is not finite must fail, and one of zeros is solved already.
        left = tf.where_v2(tf.reduce_all(tf.equal(b, 0)), zero(b), 2 * enough + one(b))
        start = [tf.zeros_like(b), int(Status.CONVERGED), left, 3 * left, b, 0]
        loop = self._settings.restarts(shaped, b, enough, solve, size)
        x, status, left, *_ = compat.light_while(*loop, start)
        words = f"Inverse did not converge. {_WAY_OUT} Its hvp_tf.Status and residual:"
        return x * checked_one(left <= enough, [words, status, left], x.dtype)


class _BoundInverse(Symmetric):
    def __init__(self, bound: Any, settings: _Settings) -> None:
        self._bound, self._settings = bound, settings
        # An objective's matrix is its Hessian, at the weights of its `bind`.
        operator, setting, self._multiply = bound.binding
        if isinstance(bound, Symmetric):
            self._multiply = bound.matvec
        elif isinstance(bound, LinearOperator):
            raise InputTypeError(
                "Inverse needs a symmetric matrix from bind, which a Jacobian is not. For JᵀJ, "
                "bind the GaussNewton of half the outputs' sum of squares."
            )
        super().__init__(np.dtype(operator.dtype.as_numpy_dtype), operator.shape)
        self.params, self.team = getattr(bound, "params", operator.params), setting.team
        self._enough = settings.enough(operator)

    @property
    def binding(self) -> Binding:
        """Each solve tests its own residual, so what is left to check is the matrix."""
        return self._bound.binding

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._solve(row) for row in rows])

    def _solve(self, b: np.ndarray) -> np.ndarray:
        def size(r: np.ndarray) -> float:
            return math.sqrt(host_dot(r, r) / host_dot(b, b))

        enough = self._enough
        proceed, restart = self._settings.restarts(self._multiply, b, enough, solve_on_host, size)
        left = 2 * enough + 1 if b.any() else 0.0
        state: list[Any] = [np.zeros_like(b), Status.CONVERGED, left, 3 * left, b, 0]
        while proceed(*state):
            state = restart(*state)
        x, status, left, _, _, spent = state
        if not left <= enough:
            cause = "rounding" if status is Status.CONVERGED else status.name
            raise HvpError(
                f"Inverse did not converge: {cause} after {spent} iterations, with a relative "
                f"residual of {left:.1e}. {_WAY_OUT}"
            )
        return x
