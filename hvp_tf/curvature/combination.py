"""Sums and multiples of operators."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Demand
from hvp_tf.autodiff.template import VectorFunction
from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Form, Operator
from hvp_tf.curvature.product import Product, Result, damped
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import same_variables
from hvp_tf.graph.scopes import hoisted
from hvp_tf.graph.settings import setting_tensor


class Combination(Operator):
    """Σ scale·operator, on one copy of the model. The dampings add up likewise."""

    def __init__(self, terms: Sequence[tuple[float, Operator]]) -> None:
        first = terms[0][1]
        if any(not same_variables(term.params, first.params) for _, term in terms):
            raise InputError("Only operators over the same variables, in one order, can be added.")
        self._terms = terms
        super().__init__(first._loss, first.params, 0.0, first._outputs)
        self._whole = first._whole
        if any(term._way_out != self._way_out for _, term in terms):
            self._way_out = PLAIN_OPS
        self._damping = 0.0
        with hoisted(first.params.graph, "Combination"):
            losses = [s * tf.cast(tf.reshape(t._users_loss(), []), self.dtype) for s, t in terms]
            self._total_loss = tf.add_n(losses)
            for scale, term in terms:
                damping: Any = term._damping
                if compat.is_tensor(damping):
                    damping = setting_tensor(damping, self.dtype)
                self._damping += scale * damping

    def block(self, variables: Iterable[Any]) -> Combination:
        params = self._terms[0][1].block(variables).params
        return Combination([(scale, term.block(params)) for scale, term in self._terms])

    def _users_loss(self) -> tf.Tensor:
        return self._total_loss

    def _demands(self) -> list[Demand]:
        return [demand for _, term in self._terms for demand in term._demands()]

    def _forms(self) -> list[Form]:
        forms = [(scale, form) for scale, term in self._terms for form in term._forms()]
        return [form._replace(scale=scale * form.scale) for scale, form in forms]

    def _noise(self, point: Point) -> float:
        return max(term._noise(point) for _, term in self._terms)

    def _taps(self) -> list[tf.Tensor]:
        return [tap for _, term in self._terms for tap in term._taps()]

    def _product(self, point: Point) -> Product:
        return _Sum([(scale, term._product(point)) for scale, term in self._terms])

    def _differenced(self, point: Point, v: tf.Tensor, stretch: tf.Tensor) -> tf.Tensor:
        return tf.add_n([s * term._differenced(point, v, stretch) for s, term in self._terms])


class _Sum(Product):
    def __init__(self, terms: Sequence[tuple[float, Product]]) -> None:
        self._terms = terms
        self.route = terms[0][1].route

    def use(
        self, consumer: Callable[[VectorFunction], Result], damping: tf.Tensor | None
    ) -> Result:
        def gather(found: list[VectorFunction], *latest: VectorFunction) -> Result:
            found = [*found, *latest]
            if len(found) < len(self._terms):
                return self._terms[len(found)][1].use(functools.partial(gather, found), None)
            scaled = [(scale, multiply) for (scale, _), multiply in zip(self._terms, found)]
            return consumer(damped(lambda v: tf.add_n([s * f(v) for s, f in scaled]), damping))

        return gather([])
