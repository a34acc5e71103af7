"""Each row's gradient G in one layer, from the layer's inputs and deltas.

This is NumPy, since building it as ops would take longer than a small model's whole job.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf.graph.convolutions import patches_view
from hvp_tf.solvers.layers import Layer

# The numbers that a slice of rows holds, and those of a layer's rows that give K-FAC's factors.
_SLICE_SIZE = 2**19
_SAMPLE_ROWS = 2**15


class Basis(NamedTuple):
    """Turns G into leftᵀ·G·right. None stands for I."""

    left: Any = None
    right: Any = None

    def turn(self, stack: np.ndarray) -> np.ndarray:
        stack = _times(stack, self.right)
        return stack if self.left is None else self.left.T @ stack


class LayerRows:
    """On `count` rows. `inputs` and `deltas` have one array for each of the layer's terms."""

    def __init__(self, layer: Layer, inputs: Sequence[np.ndarray], count: int, dtype: Any) -> None:
        self._layer, self._count, self._dtype = layer, count, dtype
        views = (patches_view(t.window, a) if t.window else a for t, a in zip(layer.terms, inputs))
        self._inputs = [v.reshape(count, len(v) // count, *v.shape[1:]) for v in views]
        self._width, self._depth = layer.terms[0].widths
        self._uses = sum(each[0].size for each in self._inputs) // self._width
        self._basis = Basis()
        # The inputs' squares in that basis; and the last scale, with its product with those.
        self._squared: Any = None
        self._scaled: Any = None, None

    def turn(self, basis: Basis) -> None:
        """Sets the basis of all but the `moment`."""
        if basis is not self._basis:
            self._basis, self._squared, self._scaled = basis, None, (None, None)

    def moment(self, deltas: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Σ input·inputᵀ, or else Σ delta·deltaᵀ, from some of the rows if they are many."""
        rows = slice(None, None, 1 + self._count * self._uses // _SAMPLE_ROWS)
        side = self._left(rows) if deltas is None else self._right(deltas)[rows]
        flat = side.reshape(-1, side.shape[2])
        return flat.T @ flat * (self._count / len(side))

    def squares(self, deltas: Sequence[np.ndarray]) -> Any:
        """What `total` turns into Σ G². Several passes' may be added up first."""
        if self._uses == 1:
            return _times(self._right(deltas), self._basis.right)[:, 0] ** 2
        return sum(np.einsum("nij,nij->ij", g, g) for g in self._slices(deltas))

    def total(self, squares: np.ndarray) -> np.ndarray:
        return self._squared_inputs().T @ squares if self._uses == 1 else squares

    def norms(self, deltas: Sequence[np.ndarray], scale: np.ndarray) -> np.ndarray:
        """Each row's Σ scale·G²."""
        if self._uses != 1:
            return np.hstack([(g * g).reshape(len(g), -1) @ scale for g in self._slices(deltas)])
        if self._scaled[0] is not scale:
            self._scaled = scale, self._squared_inputs() @ scale.reshape(self._layer.shape)
        return np.einsum("nj,nj->n", self._scaled[1], self.squares(deltas))

    def gradients(self, deltas: Sequence[np.ndarray], rows: slice, basis: Basis) -> np.ndarray:
        left, right = self._left(rows), self._right(deltas, rows)
        if self._uses > min(self._layer.shape):  # Then turning each use costs more than their sum.
            return basis.turn(left.swapaxes(1, 2) @ right)
        return _times(left, basis.left).swapaxes(1, 2) @ _times(right, basis.right)

    def _slices(self, deltas: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        step = max(_SLICE_SIZE // (self._width * (self._uses + self._depth)), 1)
        for start in range(0, self._count, step):
            yield self.gradients(deltas, slice(start, start + step), self._basis)

    def _squared_inputs(self) -> np.ndarray:
        if self._squared is None:
            self._squared = _times(self._left(slice(None)), self._basis.left)[:, 0] ** 2
        return self._squared

    def _left(self, rows: slice) -> np.ndarray:
        """[row, use, input], where the bias's input is 1."""
        views, start = [each[rows] for each in self._inputs], 0
        left = np.empty((len(views[0]), self._uses, self._layer.shape[0]), self._dtype)
        left[..., self._width :] = 1
        for view in views:
            stop = start + view[0].size // self._width
            part = left[:, start:stop, : self._width]
            part.shape, start = view.shape, stop  # This raises where a reshape would copy.
            part[...] = view
        return left

    def _right(self, deltas: Sequence[np.ndarray], rows: slice = slice(None)) -> np.ndarray:
        sides = [each.reshape(self._count, -1, self._depth)[rows] for each in deltas]
        return np.asarray(np.concatenate(sides, 1) if sides[1:] else sides[0], self._dtype)


def _times(stack: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    flat = stack if matrix is None else stack.reshape(-1, len(matrix)) @ matrix
    return flat.reshape(stack.shape)
