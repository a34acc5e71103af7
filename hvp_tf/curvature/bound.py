"""A curvature matrix on fixed data and parameters, as a SciPy operator."""

from __future__ import annotations

import functools
from typing import Any, Iterable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.linear_map import LinearMap
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.graph.layout import Layout, as_array
from hvp_tf.graph.scopes import Lazy
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.program import Program, products
from hvp_tf.runtime.runner import Runner

# Of the vectors that go into one run.
_MOST_BYTES = 2**26


class BoundPrograms:
    """Damping stays apart from the products, to be added once for all the batches."""

    def __init__(
        self, point: Point, matrix: LinearMap, damping: tf.Tensor, layout: Layout, loss: tf.Tensor
    ) -> None:
        self.point, self.layout, leaves = point, layout, point.leaves_of(layout)
        self.product = products(point, matrix, frozen=True)
        by_rows = functools.partial(products, point, matrix, by_rows=True, frozen=True)
        self.by_rows = Lazy(layout.graph, "matmat", by_rows, late=True)
        self.loss = Program(point, [point.scalar(loss)], leaves, frozen=True)
        self.leaves, self.damping = Program(point, leaves), Program(point, [damping])


class Symmetric(LinearOperator):
    """A subclass supplies `multiply_rows`, which takes and gives one vector a row."""

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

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


class BoundOperator(Symmetric):
    def __init__(self, programs: BoundPrograms, feeds: Feeds, session: Any) -> None:
        self._programs, self.params = programs, programs.layout
        super().__init__(np.dtype(self.params.dtype.as_numpy_dtype), (self.params.size,) * 2)
        known = [programs.product, programs.loss, programs.leaves]
        self._runner = Runner(programs.point, feeds, session, known, [programs.product])
        ((self._damping,),) = self._runner.together(programs.damping, freeze=True)

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) == 1:  # One vector goes past the loop, which would cost it a tenth more.
            found = self._runner.total(self._programs.product, rows[0])[0][None]
        else:
            (found,) = self._runner.total(self._programs.by_rows(), rows)
        return found + self._damping * rows if self._damping else found

    def losses_after(self, moves: Iterable[np.ndarray]) -> np.ndarray:
        """The loss at the bound parameters plus each move, with the same random draws."""
        start = self.params.flatten(self._runner.first(self._programs.leaves))
        points = (self.params.unflatten(start + move) for move in moves)
        return np.array([self._runner.total(self._programs.loss, *each)[0] for each in points])
