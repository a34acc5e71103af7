"""The damped inverse of an operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.compat import tf
from hvp_tf.curvature.bound import Symmetric
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import HvpError, InputTypeError
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams
from hvp_tf.solvers.cg import solve
from hvp_tf.solvers.host_cg import solve_on_host
from hvp_tf.solvers.solution import Status, Stopping

_WAY_OUT = (
    "Raise the damping or max_iterations. A Hessian may be indefinite; GaussNewton and Fisher are "
    "not."
)


class Inverse:
    """(A + damping·I)⁻¹, by conjugate gradient. A solve that does not reach `tolerance` raises."""

    def __init__(
        self,
        operator: Operator,
        *,
        damping: float = 0.0,
        max_iterations: int = 1000,
        tolerance: float = 1e-6,
    ) -> None:
        if not isinstance(operator, Operator):
            raise InputTypeError(f"Inverse takes an operator, such as Hessian, got {operator!r}.")
        check_number(damping, "damping")
        check_count(max_iterations, "max_iterations", least=1)
        check_number(tolerance, "tolerance", positive=True)
        self._operator, self._damping = operator, float(damping)
        self._stopping = Stopping(max_iterations, tolerance)

    @property
    def params(self) -> FlatParams:
        return self._operator.params

    def build(self) -> Inverse:
        """Adds the ops that `bind` needs."""
        self._operator.build()
        return self

    def matvec(self, v: Any) -> tf.Tensor:
        """The product with the flat vector `v`."""
        with building(self.params.graph, "Inverse"):
            b = as_tensor(v, "v", (self.params.size,), self.params.dtype)
            solution = self._operator._use(
                lambda A: solve(lambda x: A(x) + self._damping * x, b, self._stopping)[0]
            )
            converged = tf.equal(solution.status, int(Status.CONVERGED))
            words = [f"Inverse did not converge. {_WAY_OUT} Its hvp_tf.Status:", solution.status]
            with tf.control_dependencies([tf.Assert(converged, words)]):
                return tf.identity(solution.x)

    def bind(self, feeds: Feeds = None, session: Any = None) -> LinearOperator:
        """As a SciPy operator: the inverse of the matrix over all the batches."""
        return _BoundInverse(self._operator.bind(feeds, session), self._damping, self._stopping)


class _BoundInverse(Symmetric):
    def __init__(self, bound: Any, damping: float, stopping: Stopping) -> None:
        super().__init__(bound.dtype, bound.shape)
        self.params = bound.params
        self._bound, self._damping, self._stopping = bound, damping, stopping

    def _multiply(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._solve(row) for row in rows])

    def _solve(self, b: np.ndarray) -> np.ndarray:
        solution, _ = solve_on_host(
            lambda x: self._bound @ x + self._damping * x, b, self._stopping
        )
        if solution.status is not Status.CONVERGED:
            raise HvpError(
                f"Inverse did not converge: {solution.status.name} after {solution.iterations} "
                f"iterations. {_WAY_OUT}"
            )
        return np.asarray(solution.x)
