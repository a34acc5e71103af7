"""The exact Hessian."""

from __future__ import annotations

import functools
from typing import Any

from hvp_tf.autodiff.derivatives import pearlmutter
from hvp_tf.autodiff.linear_map import Trace
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.compile.tuning import Tuning
from hvp_tf.curvature.by_rows import Linearised
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.curvature.operator import takes_functions
from hvp_tf.curvature.product import Route
from hvp_tf.rules.paths import is_multilinear


class Hessian(Curvature):
    """∇²loss + damping·I, by Pearlmutter's method: H·v is the gradient of ∇loss·v."""

    @takes_functions
    def __init__(self, loss: tf.Tensor, params: Any, *, damping: Any = 0.0) -> None:
        super().__init__(Term(loss), params, damping)

    def trace(self, point: Point) -> Trace:
        multiply = functools.partial(pearlmutter, point, self.loss, self.params, opens=True)
        return self._new_trace(point, multiply, tuning=Tuning.TILES, route=Route.HESSIAN)

    def linearised(self, point: Point) -> Linearised | None:
        """A relu network bends in no single variable, so only the loss adds to the diagonal."""
        parts = self.cut(point, guesses=True)
        is_straight = is_multilinear(parts.leaves, parts.outputs)
        return Linearised(parts, is_whole=False) if is_straight else None
