"""Each row's gradient G in one layer, from the layer's inputs and deltas.

This is NumPy, since building it as ops would take longer than a small model's whole job.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf.graph.convolutions import patches_view
from hvp_tf.solvers.layers import Layer

# The numbers that a slice of rows holds, and the uses of shared weights that give K-FAC's factors.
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
    """On `count` rows, in the latest backward pass. All but the `moments` are in its `basis`."""

    def __init__(self, layer: Layer, count: int, dtype: Any) -> None:
        self._layer, self._count, self._dtype, self._basis = layer, count, dtype, Basis()
        self._width, self._depth = layer.terms[0].widths
        # What follows from the left sides and the basis alone.
        self._known: dict[Any, Any] = {}

    def take(self, lefts: Sequence[np.ndarray], rights: Sequence[np.ndarray]) -> None:
        """A side of each term. The left ones may be left out if they have not changed."""
        count, terms = self._count, self._layer.terms
        if lefts:
            views = (patches_view(t.window, a) if t.window else a for t, a in zip(terms, lefts))
            self._lefts = [v.reshape(count, len(v) // count, *v.shape[1:]) for v in views]
            self._uses, self._known = sum(v[0].size for v in self._lefts) // self._width, {}
        if rights:
            sides = [np.asarray(a, self._dtype).reshape(count, -1, self._depth) for a in rights]
            self._right = np.concatenate(sides, 1) if sides[1:] else sides[0]
        # Where the left sides stay, the passes' squares are added up before they meet those.
        self._waits = self._uses == 1 and not lefts

    def turn(self, basis: Basis) -> None:
        if basis is not self._basis:
            self._basis, self._known = basis, {}

    def moments(self, widest: int) -> list[Any]:
        """K-FAC's factors, each times the other's trace. A side that is too wide has none."""
        rows = slice(None, None, 1 + self._count * (self._uses - 1) // _SAMPLE_ROWS)

        def moment(side: np.ndarray) -> tuple[Any, float]:
            flat = side.reshape(-1, side.shape[2])
            return flat.T @ flat if flat.shape[1] <= widest else 0.0, float(np.vdot(flat, flat))

        if "moment" not in self._known:
            self._known["moment"] = moment(self._left(rows))
        (a, a_trace), (g, g_trace) = self._known["moment"], moment(self._right[rows])
        scale = self._count / len(self._right[rows]) ** 2
        return [a * (scale * g_trace), g * (scale * a_trace)]

    def squares(self) -> Any:
        """What `total` turns into Σ G². Several passes' may be added up first."""
        if self._uses != 1:
            return sum(np.einsum("nij,nij->ij", g, g) for g in self._slices())
        right = self._right_squares()
        return right if self._waits else self._left_squares().T @ right

    def total(self, squares: np.ndarray) -> np.ndarray:
        return self._left_squares().T @ _flushed(squares) if self._waits else squares

    def norms(self, scale: np.ndarray) -> np.ndarray:
        """Each row's Σ scale·G²."""
        if self._uses != 1:
            return np.hstack([(g * g).reshape(len(g), -1) @ scale for g in self._slices()])
        if self._known.get("scale") is not scale:
            scaled = self._left_squares() @ scale.reshape(self._layer.shape)
            self._known.update(scale=scale, scaled=scaled)
        return np.einsum("nj,nj->n", self._known["scaled"], self._right_squares())

    def gradients(self, rows: slice, basis: Basis) -> np.ndarray:
        left, right = self._left(rows), self._right[rows]
        if self._uses > min(self._layer.shape):  # Then turning each use costs more than their sum.
            return basis.turn(left.swapaxes(1, 2) @ right)
        return _times(left, basis.left).swapaxes(1, 2) @ _times(right, basis.right)

    def _slices(self) -> Iterator[np.ndarray]:
        step = max(_SLICE_SIZE // (self._width * (self._uses + self._depth)), 1)
        for start in range(0, self._count, step):
            yield self.gradients(slice(start, start + step), self._basis)

    def _right_squares(self) -> np.ndarray:
        return np.square(_times(self._right, self._basis.right)[:, 0])

    def _left_squares(self) -> np.ndarray:
        if "squares" not in self._known:
            left = _times(self._left(slice(None)), self._basis.left)[:, 0]
            self._known["squares"] = _flushed(left * left)
        return self._known["squares"]

    def _left(self, rows: slice) -> np.ndarray:
        """[row, use, input], where the bias's input is 1."""
        views, start = [each[rows] for each in self._lefts], 0
        count, uses, width = len(views[0]), self._uses, self._layer.shape[0]
        left = np.empty((count, uses, width), self._dtype)
        if views[0].ndim > 4 and views[0].shape[-1] == 1:  # One channel is copied line by line.
            left = left.reshape(count, width, uses).swapaxes(1, 2)
        left[..., self._width :] = 1
        for view in views:
            stop = start + view[0].size // self._width
            # This only splits axes, and so copies nothing.
            left[:, start:stop, : self._width].reshape(view.shape)[...], start = view, stop
        return left


def _flushed(squares: np.ndarray) -> np.ndarray:
    """Subnormal numbers, as from the rows that a classifier is sure of, slow a matmul tenfold."""
    squares *= abs(squares) >= np.finfo(squares.dtype).tiny
    return squares


def _times(stack: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    flat = stack if matrix is None else stack.reshape(-1, len(matrix)) @ matrix
    return flat.reshape(stack.shape)
