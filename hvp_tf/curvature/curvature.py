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
from hvp_tf.autodiff.linear_map import LinearMap, Result, Trace, VectorFunction, damped
from hvp_tf.autodiff.point import DIFFERENCES, Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import BoundOperator, BoundPrograms
from hvp_tf.curvature.by_rows import Linearised
from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.recipe import Recipe
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_tensor, check_scalar, same_variables
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.scopes import Lazy, building, hoisted
from hvp_tf.graph.settings import check_setting, setting_tensor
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
    def linear_outputs(self) -> Sequence[tf.Tensor]:
        return self.outputs if self.need is Need.JACOBIAN else ()


class Curvature(Operator):
    """A curvature matrix of `loss`, plus `damping` times the identity.

    Operators over the same variables can be added, subtracted and scaled by numbers. In eager code,
    `loss` is a function of a batch, and a sum's `damping` is a number, read when the sum was made.
    """

    is_curvature = True
    # What to do about an op that cannot meet a term's need.
    way_out = DIFFERENCES
    # So that a NumPy number on the left defers to `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, term: Term, params: FlatParams, damping: Any) -> None:
        super().__init__(params)
        check_scalar(term.loss, "The loss", self.params.graph)
        check_setting(damping, "damping", self.params.graph)
        with self.params.graph.as_default():
            self.loss, self.damping = tf.convert_to_tensor(term.loss), damping
        self.terms = [term._replace(loss=self.loss)]
        # A block has fewer `params`.
        self.all_params = self.params

    @abc.abstractmethod
    def trace(self, point: Point) -> Trace:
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
            results = term.linear_outputs or [term.loss]
            demands.append(Demand(term.need, results, is_differenced=term.need is Need.GRADIENT))
        options = {"way_out": self.way_out, **options}
        values = [self.loss, *(term.loss for term in self.terms), *options.pop("values", ())]
        outputs = [tensor for term in self.terms for tensor in term.outputs]
        return Point(self.all_params, values=values, demands=demands, boundaries=outputs, **options)

    def traced(self) -> tuple[Point, Trace, tf.Tensor]:
        """The point, the matrix there and the damping, which all its products share."""
        return self.cached(Curvature._traced)

    def tuned(self) -> LinearMap:
        return self.cached(Curvature._tuned)

    def cut(self, point: Point, **options: bool) -> NetworkAndHead:
        """Of the first term."""
        term = self.terms[0]
        return NetworkAndHead(point, term.loss, term.outputs, self.params, **options)

    def linearised(self, point: Point) -> Linearised | None:
        """None unless this matrix, or at least its diagonal, is that of some Jᵀ·H·J."""
        return None

    def kfac(self, point: Point, damping: tf.Tensor) -> VectorFunction:
        return kfac(self.cut(point, guesses=True), damping)

    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        *_, damping = self.traced()
        return self.tuned().use(lambda multiply: consumer(damped(multiply, damping)))

    def add_ops(self) -> None:
        build_fallbacks(self.programs().product, self.programs().several())

    def programs(self) -> BoundPrograms:
        return self.cached(BoundPrograms)

    def bound(self, feeds: Feeds, session: Any, team: Team) -> LinearOperator:
        return BoundOperator(self, feeds, session, team)

    def matmat(self, vs: Any) -> tf.Tensor:
        """Returns the tensor A·vs, for a matrix `vs` whose columns are the vectors."""
        with building(self.params.graph, "matmat"):
            vs = as_tensor(vs, "vs", (self.shape[0], None), self.dtype)
            products = self.use(lambda multiply: each_row(multiply, tf.transpose(vs), self.dtype))
            return tf.ensure_shape(tf.transpose(products), vs.shape)

    def block(self: _Self, variables: Iterable[Any]) -> _Self:
        """Returns the operator for these variables' diagonal block, in the order given."""
        params = as_params(variables, self.loss)
        known = {id(compat.variable_source(variable)) for variable in self.params}
        for variable in params:
            if id(compat.variable_source(variable)) not in known:
                raise InputError(f"Variable {variable.name!r} is not one of the operator's.")
        return self._block(params)

    def __add__(self, other: Curvature) -> Curvature:
        return Sum((1.0, self), (1.0, other)) if isinstance(other, Curvature) else NotImplemented

    def __sub__(self, other: Curvature) -> Curvature:
        return Sum((1.0, self), (-1.0, other)) if isinstance(other, Curvature) else NotImplemented

    def __mul__(self, scale: float) -> Curvature:
        if not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
            raise InputTypeError(
                f"An operator can be scaled by a finite number, got {scale!r}. For a product with "
                "a vector, call matvec."
            )
        return Sum((float(scale), self))

    __rmul__ = __mul__

    def __neg__(self) -> Curvature:
        return self * -1

    def _block(self: _Self, params: FlatParams) -> _Self:
        block = copy.copy(self)
        recipe = self.recipe and Recipe(Curvature._block, self.recipe, params)
        Operator.__init__(block, params, recipe)
        return block

    def _traced(self) -> tuple[Point, Trace, tf.Tensor]:
        point = self.point()
        return point, self.trace(point), setting_tensor(self.damping, self.dtype)

    def _tuned(self) -> LinearMap:
        return self.traced()[1].tuned()

    def _new_trace(self, point: Point, multiply: VectorFunction, **options: Any) -> Trace:
        loss = self.terms[0].loss
        multiply = point.vouched(at_unit_scale(point, loss, multiply), loss, self.params)
        return Trace(multiply, self.dtype, self.shape[1:], sequences=point.sequences, **options)


class Sum(Curvature):
    """Σ scale·operator, on one copy of the model. The dampings add up likewise."""

    def __init__(self, *parts: tuple[float, Curvature]) -> None:
        (scales, operators), first = zip(*parts), parts[0][1]
        if not all(same_variables(each.params, first.params) for each in operators):
            raise InputError("Only operators over the same variables, in one order, can be added.")
        if len({each.recipe is None for each in operators}) > 1:
            raise InputError("Make the operators of a sum all from functions, or all from tensors.")
        # One for each term.
        self._parts: list[Curvature] = [p for a in operators for p in getattr(a, "_parts", [a])]
        if first.recipe:
            recipe = Recipe(lambda *made: Sum(*zip(scales, made)), *(a.recipe for a in operators))
            Operator.__init__(self, first.params, recipe)
            self.loss = lambda *batch: sum(scale * part.loss(*batch) for scale, part in parts)
            self.damping = sum(scale * float(part.damping) for scale, part in parts)
            return
        with hoisted(first.params.graph, "Sum"):
            loss = tf.add_n([s * setting_tensor(part.loss, first.dtype) for s, part in parts])
            super().__init__(Term(loss), first.params, 0.0)
            for scale, part in parts:
                own, is_tensor = part.damping, compat.is_tensor(part.damping)
                self.damping += scale * (setting_tensor(own, loss.dtype) if is_tensor else own)
        self.terms = [t._replace(scale=s * t.scale) for s, part in parts for t in part.terms]
        self.all_params = first.all_params
        if any(each.way_out != self.way_out for each in operators):
            self.way_out = PLAIN_OPS

    def trace(self, point: Point) -> Trace:
        return self._added([part._block(self.params).trace(point).tuned() for part in self._parts])

    def linearised(self, point: Point) -> Linearised | None:
        (term, *others), part = self.terms, self._parts[0]._block(self.params)
        found = None if others or term.scale <= 0 else part.linearised(point)
        return found and found._replace(scale=term.scale)

    def _added(self, maps: Sequence[LinearMap]) -> Trace:
        """All fall back if one must. A choice for each would double the solver's loops."""
        conditions = [each.is_valid for each in maps if each.fallback]

        def total(products: Iterable[tf.Tensor]) -> tf.Tensor:
            return tf.add_n([term.scale * each for term, each in zip(self.terms, products)])

        def build_fallback() -> LinearMap:
            exact = [each.fallback() if each.fallback else each for each in maps]
            return self._added(exact).tuned()

        fallback = Lazy(self.params.graph, "Sum", build_fallback, late=True)
        return Trace(
            lambda v: total(each(v) for each in maps),
            self.dtype,
            self.shape[1:],
            compiled=lambda v: total(each.compiled(v) for each in maps),
            is_valid=tf.reduce_all(conditions) if conditions else True,
            fallback=fallback if conditions else None,
            seeds=[seed for each in maps for seed in each.seeds],
            route=maps[0].route,
        )
