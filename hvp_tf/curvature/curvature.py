"""The base of every curvature matrix, and their sums. A subclass supplies one product."""

from __future__ import annotations

import abc
import copy
import math
import numbers
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypeVar

from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.autodiff.derivatives import at_unit_scale
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.heads import NetworkAndHead
from hvp_tf.autodiff.linear_map import LinearMap, Result, VectorFunction, damped
from hvp_tf.autodiff.point import DIFFERENCES, Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import BoundOperator, BoundPrograms
from hvp_tf.curvature.eager import EagerOperator, wrap
from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.recipe import Recipe
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_tensor, check_scalar, same_variables
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.scopes import Lazy, building, hoisted
from hvp_tf.graph.settings import check_setting, setting_tensor
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.program import build_fallbacks
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.kfac import kfac

_Self = TypeVar("_Self", bound="Curvature")


class Term(NamedTuple):
    """`scale` times the Hessian of `loss`, whose network ends at `outputs` if the user said so.

    `need` is what the product asks of the network. With JACOBIAN, the outputs are linearised.
    """

    loss: tf.Tensor
    need: Need = Need.CURVATURE
    outputs: Sequence[tf.Tensor] = ()
    scale: float = 1.0

    @property
    def linearised(self) -> Sequence[tf.Tensor]:
        return self.outputs if self.need is Need.JACOBIAN else ()


class Curvature(Operator):
    """The sum of its `terms`, plus `damping` times the identity. `loss` is the user's.

    In eager code, `loss` is a function of a batch, and a sum shows its `damping` as it first was.
    """

    is_curvature = True
    # What to do about an op that cannot meet a term's need.
    way_out = DIFFERENCES
    # So that a NumPy number on the left defers to `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, term: Term, params: Iterable[Any], damping: Any) -> None:
        super().__init__(params)
        check_scalar(term.loss, "The loss", self.params.graph)
        check_setting(damping, "damping", self.params.graph)
        with self.params.graph.as_default():
            self.loss, self.damping = tf.convert_to_tensor(term.loss), damping
        self.terms = [term._replace(loss=self.loss)]
        # A block has fewer `params`.
        self.all_params = self.params

    @abc.abstractmethod
    def linearise(self, point: Point) -> LinearMap:
        """The undamped matrix at `point`."""

    @staticmethod
    def loss_function(given: Callable[..., Any]) -> Callable[..., Any]:
        """`loss`, for the function that the constructor is given."""
        return given

    def point(self, **options: Any) -> Point:
        """A copy of the model that suits this operator. `options` ask `Point` for more."""
        demands = []
        for term in self.terms:
            if term.need is Need.JACOBIAN:
                demands.append(Demand(Need.CURVATURE, [term.loss], term.outputs))
            results = term.linearised or [term.loss]
            demands.append(Demand(term.need, results, is_differenced=term.need is Need.GRADIENT))
        options = {"way_out": self.way_out, **options}
        values = [self.loss, *(term.loss for term in self.terms), *options.pop("values", ())]
        outputs = [tensor for term in self.terms for tensor in term.outputs]
        return Point(self.all_params, values=values, demands=demands, boundaries=outputs, **options)

    def linearised(self) -> tuple[Point, LinearMap, tf.Tensor]:
        """The point, the matrix there and the damping, which all its products share."""
        return self.cached(Curvature._linearised)

    def cut(self, point: Point, **options: bool) -> NetworkAndHead:
        """Of the first term."""
        term = self.terms[0]
        return NetworkAndHead(point, term.loss, term.outputs, self.params, **options)

    def kfac(self, point: Point, damping: tf.Tensor) -> VectorFunction:
        return kfac(self.cut(point, guesses=True), damping)

    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        _, matrix, damping = self.linearised()
        return matrix.use(lambda multiply: consumer(damped(multiply, damping)))

    def add_ops(self) -> None:
        build_fallbacks(self.programs().product, self.programs().by_rows())

    def programs(self) -> BoundPrograms:
        return self.cached(Curvature._programs)

    def bound(self, feeds: Feeds, session: Any, team: Team) -> LinearOperator:
        return BoundOperator(self, feeds, session, team)

    def matmat(self, vs: Any) -> tf.Tensor:
        """The product with a matrix that has one vector a column."""
        with building(self.params.graph, "matmat"):
            vs = as_tensor(vs, "vs", (self.shape[0], None), self.dtype)
            products = self.use(lambda multiply: each_row(multiply, tf.transpose(vs), self.dtype))
            return tf.ensure_shape(tf.transpose(products), vs.shape)

    def block(self: _Self, variables: Iterable[Any]) -> _Self:
        """The diagonal block of these variables, in the order given."""
        params = as_params(variables, self.loss)
        known = {id(compat.variable_source(variable)) for variable in self.params}
        for variable in params:
            if id(compat.variable_source(variable)) not in known:
                raise InputError(f"Variable {variable.name!r} is not one of the operator's.")
        return self.derived(type(self)._block, params)

    def __add__(self, other: Curvature) -> Curvature:
        return _sum((1.0, self), (1.0, other)) if isinstance(other, Curvature) else NotImplemented

    def __sub__(self, other: Curvature) -> Curvature:
        return _sum((1.0, self), (-1.0, other)) if isinstance(other, Curvature) else NotImplemented

    def __mul__(self, scale: float) -> Curvature:
        if not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
            raise InputTypeError(
                f"An operator can be scaled by a finite number, got {scale!r}. For a product with "
                "a vector, call matvec."
            )
        return _sum((float(scale), self))

    __rmul__ = __mul__

    def __neg__(self) -> Curvature:
        return self * -1

    def _block(self: _Self, params: FlatParams) -> _Self:
        block = copy.copy(self)
        Operator.__init__(block, params)
        return block

    def _linearised(self) -> tuple[Point, LinearMap, tf.Tensor]:
        point = self.point()
        return point, self.linearise(point), setting_tensor(self.damping, self.dtype)

    def _programs(self) -> BoundPrograms:
        averaging = Averaging(self.linearised()[0], [term.loss for term in self.terms])
        return BoundPrograms(*self.linearised(), self.params, self.loss, self.kfac, averaging)

    def _traced(self, point: Point, multiply: VectorFunction, **options: Any) -> LinearMap:
        loss = self.terms[0].loss
        multiply = point.vouched(at_unit_scale(point, loss, multiply), loss, self.params)
        return LinearMap(multiply, self.dtype, self.shape[1:], sequences=point.sequences, **options)


def _sum(*parts: tuple[float, Curvature]) -> Curvature:
    scales, operators = zip(*parts)
    params = operators[0].params
    recipes = [each.recipe for each in operators if isinstance(each, EagerOperator)]
    if any(not same_variables(each.params, params) for each in operators):
        raise InputError("Only operators over the same variables, in one order, can be added.")
    if not recipes:
        return Sum(*parts)
    if len(recipes) < len(operators):
        raise InputError("Make the operators of a sum all from functions, or all from tensors.")

    def loss(*batch: Any) -> Any:
        return sum(scale * each.loss(*batch) for scale, each in parts)

    recipe = Recipe(lambda *made: Sum(*zip(scales, made)), *recipes)
    damping = sum(scale * float(each.damping) for scale, each in parts)
    return wrap(Sum.__new__(Sum), params, recipe, loss=loss, damping=damping)


class Sum(Curvature):
    """Σ scale·operator, on one copy of the model. The dampings add up likewise."""

    def __init__(self, *parts: tuple[float, Curvature]) -> None:
        first = parts[0][1]
        with hoisted(first.params.graph, "Sum"):
            loss = tf.add_n([s * setting_tensor(part.loss, first.dtype) for s, part in parts])
            super().__init__(Term(loss), first.params, 0.0)
            for scale, part in parts:
                own, is_tensor = part.damping, compat.is_tensor(part.damping)
                self.damping += scale * (setting_tensor(own, loss.dtype) if is_tensor else own)
        self.terms = [t._replace(scale=s * t.scale) for s, part in parts for t in part.terms]
        self.all_params = first.all_params
        if any(part.way_out != self.way_out for _, part in parts):
            self.way_out = PLAIN_OPS
        # One for each term.
        self._parts: list[Curvature] = [p for _, a in parts for p in getattr(a, "_parts", [a])]

    def _block(self, params: FlatParams) -> Sum:
        block = super()._block(params)
        block._parts = [part.block(params) for part in self._parts]
        return block

    def linearise(self, point: Point) -> LinearMap:
        return self._added([part.linearise(point) for part in self._parts])

    def _added(self, maps: Sequence[LinearMap]) -> LinearMap:
        """All fall back if one must. A choice for each would double the solver's loops."""
        conditions = [each.is_valid for each in maps if each.fallback]

        def total(products: Iterable[tf.Tensor]) -> tf.Tensor:
            return tf.add_n([term.scale * each for term, each in zip(self.terms, products)])

        def build_fallback() -> LinearMap:
            return self._added([each.fallback() if each.fallback else each for each in maps])

        fallback = Lazy(self.params.graph, "Sum", build_fallback, late=True)
        return LinearMap(
            lambda v: total(each(v) for each in maps),
            self.dtype,
            self.shape[1:],
            compiled=lambda v: total(each.compiled(v) for each in maps),
            is_valid=tf.reduce_all(conditions) if conditions else True,
            fallback=fallback if conditions else None,
            seeds=[seed for each in maps for seed in each.seeds],
            route=maps[0].route,
        )
