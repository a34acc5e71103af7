"""A loss as the functions that `scipy.optimize.minimize` takes."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import snapshot
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.errors import InputError, UnsupportedOpError
from hvp_tf.graph.layout import as_array, check_scalar
from hvp_tf.graph.scopes import hoisted
from hvp_tf.graph.settings import check_number
from hvp_tf.runtime.feeds import Feed, Feeds
from hvp_tf.runtime.params import as_params
from hvp_tf.runtime.passes import Passes
from hvp_tf.runtime.pins import draws, fixed_part, variable_reads, with_whole_reads


class Objective:
    """The loss at any flat vector. No variable is written.

    With a `constraint`, the value is infinite where that is over `max_constraint`. The constraint
    sees results of `stop_gradient` as they were at `bind`, so it can measure the way from there.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        params: Iterable[Any],
        *,
        constraint: tf.Tensor | None = None,
        max_constraint: float | None = None,
    ) -> None:
        self.params = params = as_params(params)
        hessian = Hessian(loss, params)
        if (constraint is None) != (max_constraint is None):
            raise InputError("Give constraint and max_constraint together.")
        if constraint is not None:
            check_scalar(constraint, "The constraint", params.graph)
            check_number(max_constraint, "max_constraint")
        self._max_constraint = np.inf if max_constraint is None else max_constraint
        with hoisted(params.graph, "Objective"):
            self._point = point = Point(params, once=[hessian._loss])
            self._x = tf.placeholder(params.dtype, [params.size], name="x")
            values = [point.scalar(hessian._loss)]
            if constraint is not None:
                start = Point(params, values=[constraint])
                values += start.moved(params, self._x, [start.scalar(constraint)])
            self._v = tf.placeholder(params.dtype, [params.size], name="v")
            self._refusal, products = "", []
            try:
                curved = hessian._point(way_out=PLAIN_OPS, beside=point)
                products.append(hessian._product(curved).template(self._v))
            except UnsupportedOpError as error:  # Many methods never ask for a product.
                self._refusal = str(error)
            gradient = point.gradient(hessian._loss, params)
            everything = with_whole_reads([gradient, *values, *products])
        self._gradient, *self._values = everything[: 1 + len(values)]
        self._products = everything[1 + len(values) :]
        self._fixed = fixed_part(self._products, [self._v])
        self._draws, self._reads = draws(point, everything), variable_reads(everything)

    def bind(self, feeds: Feeds = None, session: Any = None) -> BoundObjective:
        """On this data, with one set of random draws."""
        return BoundObjective(self, feeds, session)


class BoundObjective:
    """Has `value`, `gradient` and `hessp`, for SciPy's `fun`, `jac` and `hessp`."""

    def __init__(self, objective: Objective, feeds: Feeds, session: Any) -> None:
        self._ops = objective
        self._passes = Passes(objective._point, feeds, session, objective._draws)
        snapshot(self._passes, objective._reads)
        self._kept: tuple[np.ndarray, Feed] | None = None

    def value(self, x: Any) -> float:
        loss, *constraint = self._passes.combined(self._ops._values, self._at(x))
        return float(loss) if all(c <= self._ops._max_constraint for c in constraint) else np.inf

    def gradient(self, x: Any) -> np.ndarray:
        return self._passes.combined([self._ops._gradient], self._at(x))[0].astype(np.float64)

    def hessp(self, x: Any, v: Any) -> np.ndarray:
        """On one batch, products at the same `x` share a forward and a backward pass."""
        ops, params = self._ops, self._ops.params
        if ops._refusal:
            raise UnsupportedOpError(ops._refusal)
        if self._kept is None or not np.array_equal(self._kept[0], x):
            feed = self._at(x)
            if self._passes.is_single:
                feed.update(zip(ops._fixed, self._passes.first(ops._fixed, feed)))
            self._kept = np.array(x), feed
        feed = {**self._kept[1], ops._v: as_array(v, "v", (params.size,), params.dtype)}
        return self._passes.combined(ops._products, feed)[0].astype(np.float64)

    def _at(self, x: Any) -> Feed:
        params = self._ops.params
        x = as_array(x, "x", (params.size,), params.dtype)
        return {self._ops._x: x, **dict(zip(self._ops._point.leaves, params.unflatten(x)))}
