"""The base of every symmetric matrix that multiplies arrays."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any, Iterable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.layout import as_array
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.cg import ArrayFunction, solve
from hvp_tf.solvers.kfac import is_kfac
from hvp_tf.solvers.solution import Solution, Status, Stopping
from hvp_tf.solvers.subspace import Subspace, norms

# Of the vectors that go into one run.
_MOST_BYTES = 2**26


class Symmetric(LinearOperator):
    """A subclass supplies `multiply_rows`, which takes and gives one vector a row."""

    # The processes that make each call together.
    team = Team()

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def known_diagonal(self, passes: int, random: Any) -> Iterable[np.ndarray] | None:
        """Independent unbiased estimates from `passes` in all, or one if exact. Or None."""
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
        `b` may be a matrix, whose columns share their work. `preconditioner` approximates A⁻¹, as
        a matrix, a function of an array or "kfac"; or A itself, as a bound `Kronecker`. With
        several processes, their preconditioners' results are averaged.
        """
        check_count(max_iterations, "max_iterations")
        check_number(tolerance, "tolerance")
        precondition = None if preconditioner is None else self._preconditioning(preconditioner)
        alone = partial(self._solve_one, Stopping(max_iterations, tolerance), precondition)
        if np.ndim(b) != 2:
            return alone(self._vector(b, "b"))
        rows, enough = self._rows(b, "b"), max(tolerance, 512 * np.finfo(self.dtype).eps)
        x, errors, steps = np.zeros_like(rows), np.full(len(rows), np.nan), np.zeros(len(rows), int)
        # BLAS rounds differently on each kind of CPU, and a team must agree on every vector.
        if self.team.is_alone and not isinstance(self, Factored):
            space = Subspace(self.multiply_rows, self.shape[0], self.dtype, precondition)
            x, errors, steps = space.solve(rows, max_iterations, tolerance, enough)
        worst = Status.MAX_ITERATIONS if any(e > enough for e in errors) else Status.CONVERGED
        sizes = errors * norms(rows)
        for i in np.flatnonzero(np.isnan(errors)):  # Alone, a column gets the status that says why.
            x[i], status, steps[i], sizes[i] = dataclasses.astuple(alone(rows[i]))
            if steps[i]:  # The recurrence's residual may be far below the true one.
                sizes[i], whole = norms(np.array([rows[i] - self._matvec(x[i]), rows[i]]))
                status = max(status, Status(not sizes[i] <= enough * whole))
            worst = max(worst, status)
        return Solution(x.T, worst, int(steps.max(initial=0)), sizes)

    def _solve_one(self, stopping: Stopping, precondition: Any, b: np.ndarray) -> Solution:
        return solve(self._matvec, b, stopping, precondition)[0]

    def _preconditioning(self, given: Any, damping: float = 0.0) -> ArrayFunction:
        """For this matrix plus damping·I."""
        if isinstance(given, Factored):
            given = FactoredInverse(given, damping)
        if is_kfac(given) or not (callable(given) or hasattr(given, "__matmul__")):
            raise InputTypeError(
                f"The preconditioner must be a function of an array, or a matrix; got {given!r}. "
                'Bind an operator first. "kfac" is for a whole curvature matrix.'
            )
        if getattr(given, "shape", self.shape) != self.shape:
            raise InputError(f"The preconditioner must have shape {self.shape}, not {given.shape}.")
        apply = given if callable(given) else given.__matmul__
        return lambda v: self._vector(apply(v), "The preconditioner's result")

    def _vector(self, value: Any, name: str) -> np.ndarray:
        return as_array(value, name, self.shape[:1], tf.as_dtype(self.dtype))

    def _rows(self, columns: Any, name: str) -> np.ndarray:
        array = as_array(columns, name, (self.shape[1], None), tf.as_dtype(self.dtype))
        return np.ascontiguousarray(array.T)

    def _matmat(self, x: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(x):
            return self._matmat(x.real) + 1j * self._matmat(x.imag)
        rows = self._rows(x, "The vectors")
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

    def damped(self, extra: float) -> Factored:
        """This matrix plus extra·I."""
        raise NotImplementedError

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.power_rows(rows, 1)

    def _solve_one(self, stopping: Stopping, precondition: Any, b: np.ndarray) -> Solution:
        x = self.power_rows(b[None], -1)[0]
        size = float(norms(b - self.multiply_rows(x[None]))[0])
        return Solution(x, Status.CONVERGED if np.isfinite(size) else Status.NOT_FINITE, 0, size)


class FactoredInverse(Symmetric):
    def __init__(self, matrix: Any, damping: float = 0.0) -> None:
        super().__init__(matrix.dtype, matrix.shape)
        self._matrix = matrix.damped(damping) if damping else matrix
        self.params, self.team = getattr(matrix, "params", None), matrix.team

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = self._matrix.power_rows(rows, -1)
        if not np.isfinite(found).all():
            raise HvpError("Inverse is NOT_FINITE. Pass finite vectors, or raise the damping.")
        return found
