"""A loss as the functions that `scipy.optimize.minimize` takes."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import Binding
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.eager.recipe import Recipe, is_function, traced
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import as_array, check_scalar
from hvp_tf.graph.scopes import Lazy, hoisted
from hvp_tf.graph.settings import check_number
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import as_params
from hvp_tf.runtime.program import Program, products
from hvp_tf.runtime.runner import Runner


class Objective:
    """The loss as a function of a flat parameter vector, for SciPy. No variable is written.

    With a `constraint`, the value is infinite wherever the constraint exceeds `max_constraint`. In
    the constraint, results of `stop_gradient` keep their values from the time of `bind`, so the
    constraint can measure the distance from that starting point.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        params: Iterable[Any],
        *,
        constraint: tf.Tensor | None = None,
        max_constraint: float | None = None,
    ) -> None:
        self.params = params = as_params(params, loss)
        if (constraint is None) != (max_constraint is None):
            raise InputError("Give constraint and max_constraint together.")
        self._recipe: Recipe[Objective] | None = None
        if is_function(loss, params):
            limit = {
                "constraint": traced(constraint, "constraint"),
                "max_constraint": max_constraint,
            }
            self._recipe = Recipe(Objective, traced(loss, "loss"), params, **limit)
            return
        self._hessian = hessian = Hessian(loss, params)
        if constraint is not None:
            check_scalar(constraint, "The constraint", params.graph)
            check_number(max_constraint, "max_constraint")
        self._max_constraint = np.inf if max_constraint is None else max_constraint
        with hoisted(params.graph, "Objective"):
            self._point = point = Point(params, once=[hessian.loss])
            x = tf.placeholder(params.dtype, [params.size], name="x")
            values, inputs = [point.scalar(hessian.loss)], [x, *point.leaves]
            self._averagings = [Averaging(point, [hessian.loss])]
            if constraint is not None:
                start = Point(params, values=[constraint])
                self._averagings.append(Averaging(start, [constraint]))
                values += start.moved(params, x, [start.scalar(constraint)])
            self._value = Program(point, values, inputs, frozen=True)
            self._gradient = Program(
                point, [point.gradient(hessian.loss, params)], inputs, frozen=True
            )

        def build_product() -> Program:
            curved = hessian.point(way_out=PLAIN_OPS, beside=point)
            return products(curved, hessian.trace(curved).tuned(), frozen=True)

        # Many methods never ask for a product, and so need no second derivatives.
        self._product = Lazy(params.graph, "Objective", build_product, late=True)

    def bind(self, feeds: Feeds = None, session: Any = None) -> BoundObjective:
        """Fixes the data and any random values, and returns the functions that SciPy needs."""
        if not self._recipe:
            return BoundObjective(self, feeds, session)
        with self._recipe.on(session, feeds) as (objective, session, feeds):
            return BoundObjective(objective, feeds, session)


class BoundObjective:
    """Pass its `value`, `gradient` and `hessp` to SciPy as `fun`, `jac` and `hessp`."""

    def __init__(self, objective: Objective, feeds: Feeds, session: Any) -> None:
        self._objective, known = objective, [objective._value, objective._gradient]
        averaging, *others = objective._averagings
        for other in others:
            other.check(feeds, session)
        self._runner = Runner(
            objective._point, feeds, session, known, averaging=averaging, lasting=True
        )
        self._runner.together(freeze=True)
        # `unflatten` would check and copy x again, which a small model's evaluation notices.
        shapes = [variable.shape for variable in objective.params]
        sizes = [shape.num_elements() for shape in shapes]
        self._places = list(zip(np.cumsum(sizes).tolist(), sizes, (s.as_list() for s in shapes)))
        # The last x of a product, and a runner that keeps the residuals there.
        self._last: tuple[np.ndarray, Runner] | None = None

    @property
    def binding(self) -> Binding:
        setting, params = self._runner.setting, self._objective.params
        frozen: Any = setting.frozen
        # A variable that nothing reads has no frozen value, and needs none.
        values = [frozen.get(compat.variable_source(v).op, np.zeros(v.shape)) for v in params]
        start = params.flatten(values)
        return Binding(self._objective._hessian, setting, functools.partial(self.hessp, start))

    def value(self, x: Any) -> float:
        """The loss at `x`, or infinity if `x` violates the constraint."""
        loss, *constraint = evaluate(self, self._objective._value, x)
        is_inside = all(each <= self._objective._max_constraint for each in constraint)
        return float(loss) if is_inside else np.inf

    def gradient(self, x: Any) -> np.ndarray:
        """The loss's gradient at `x`, in float64."""
        return evaluate(self, self._objective._gradient, x)[0].astype(np.float64)

    def hessp(self, x: Any, v: Any) -> np.ndarray:
        """The Hessian at `x` times `v`.

        On one batch, consecutive products at the same `x` share the forward and backward passes.
        """
        objective, (x, *parts), last = self._objective, self._inputs(x), self._last
        if last is None or not np.array_equal(last[0], x):
            self._last = last = x, self._runner.given(dict(zip(objective._point.leaves, parts)))
        v = as_array(v, "v", x.shape, objective.params.dtype)
        return last[1].total(objective._product(), v)[0].astype(np.float64)

    def _inputs(self, x: Any) -> list[np.ndarray]:
        params = self._objective.params
        x = as_array(x, "x", (params.size,), params.dtype)
        return [x, *(x[end - size : end].reshape(shape) for end, size, shape in self._places)]


def with_gradient(
    objective: Objective, scalar: tf.Tensor | None, others: Sequence[tf.Tensor] = ()
) -> Program:
    """`scalar`, or else the loss; its gradient; and the `others`. It is for `evaluate`."""
    params, base = objective.params, objective._gradient
    once = [] if scalar is None else [scalar]
    # A second copy of the loss, or of one of its terms, would be built and run for nothing.
    known = [objective._point[each] if objective._point.replaces(each) else None for each in others]
    new = [each for each, copy in zip(others, known) if copy is None]
    point = Point(params, once=once, values=new, beside=objective._point)
    copies = [point[each] if copy is None else copy for each, copy in zip(others, known)]
    pair = [objective._value.outputs[0], *base.outputs]
    if scalar is not None:
        pair = [point.scalar(scalar), point.gradient(scalar, params)]
    return Program(point, [*pair, *copies], base.inputs, frozen=True)


def evaluate(bound: BoundObjective, program: Program, x: Any) -> list[Any]:
    return bound._runner.total(program, *bound._inputs(x))
