"""The base of every symmetric matrix that multiplies arrays."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.compat import tf
from hvp_tf.errors import InputTypeError
from hvp_tf.graph.layout import as_array
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.cg import ArrayFunction, solve
from hvp_tf.solvers.kfac import is_kfac
from hvp_tf.solvers.solution import Solution, Stopping

# Of the vectors that go into one run.
_MOST_BYTES = 2**26


class Symmetric(LinearOperator):
    """A subclass supplies `multiply_rows`, which takes and gives one vector a row."""

    # The processes that make each call together.
    team = Team()

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def known_diagonal(self, passes: int, random: Any) -> Iterable[np.ndarray] | None:
        """`passes` independent unbiased estimates of the diagonal, or one if exact. Or None."""
        return None

    def solve(
        self,
        b: Any,
        *,
        max_iterations: int = 10,
        tolerance: float = 1e-6,
        preconditioner: Any = None,
    ) -> Solution:
        """Solves A·x = b by conjugate gradient, until ‖b − A·x‖ ≤ tolerance·‖b‖.

        It does not raise if it stops sooner: the result's `status` says why it stopped.
        `preconditioner` approximates A⁻¹, and is a matrix, a function of an array, or "kfac". With
        several processes, their preconditioners' results are averaged.
        """
        check_count(max_iterations, "max_iterations")
        check_number(tolerance, "tolerance")
        b, stopping = self._vector(b, "b"), Stopping(max_iterations, tolerance)
        precondition = None if preconditioner is None else self._preconditioning(preconditioner)
        return solve(self._matvec, b, stopping, precondition)[0]

    def _preconditioning(self, given: Any) -> ArrayFunction:
        if is_kfac(given) or not (callable(given) or hasattr(given, "__matmul__")):
            raise InputTypeError(
                f"The preconditioner must be a function of an array, or a matrix; got {given!r}. "
                'Bind an operator first. "kfac" is for a whole curvature matrix.'
            )
        apply = given if callable(given) else given.__matmul__
        return lambda v: self._vector(apply(v), "The preconditioner's result")

    def _vector(self, value: Any, name: str) -> np.ndarray:
        return as_array(value, name, self.shape[:1], tf.as_dtype(self.dtype))

    def _matmat(self, x: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(x):
            return self._matmat(x.real) + 1j * self._matmat(x.imag)
        columns = as_array(x, "The vectors", (self.shape[1], None), tf.as_dtype(self.dtype))
        rows = np.ascontiguousarray(columns.T)
        if len(rows) == 1:
            return self.multiply_rows(rows).T
        runs = np.array_split(rows, min(len(rows), 1 + rows.nbytes // _MOST_BYTES) or 1)
        return np.concatenate([self.multiply_rows(run) if len(run) else run for run in runs]).T

    def _matvec(self, x: np.ndarray) -> np.ndarray:
        return self._matmat(np.reshape(np.asarray(x), (-1, 1)))[:, 0]

    def _adjoint(self) -> Symmetric:
        return self

    _transpose = _adjoint


class Factored(Symmetric):
    """A positive definite matrix whose eigenvectors are known, so that all its powers are cheap."""

    def power_rows(self, rows: np.ndarray, exponent: float) -> np.ndarray:
        """Multiplies each row by this power of the matrix."""
        raise NotImplementedError

    def logdet(self) -> float:
        raise NotImplementedError

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.power_rows(rows, 1)
