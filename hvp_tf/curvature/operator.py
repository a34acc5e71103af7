"""The base of every curvature matrix. A subclass supplies one product."""

from __future__ import annotations

import abc
import copy
import dataclasses
import math
import numbers
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypeVar

from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import BoundOperator, BoundOps, each_row
from hvp_tf.curvature.product import Product, Result
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.derivatives import central_difference
from hvp_tf.graph.layout import as_tensor, check_scalar
from hvp_tf.graph.point import Point
from hvp_tf.graph.scopes import Once, building, hoisted
from hvp_tf.graph.settings import check_setting, setting_tensor
from hvp_tf.graph.template import VectorFunction
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params

_Self = TypeVar("_Self", bound="Operator")


class Needs(NamedTuple):
    """What an operator differentiates once, twice, and cuts the model at."""

    once: Sequence[tf.Tensor] = ()
    twice: Sequence[tf.Tensor] = ()
    taps: Sequence[tf.Tensor] = ()


@dataclasses.dataclass(frozen=True)
class _Ops:
    point: Point
    product: Product
    damping: tf.Tensor | None


class Operator(abc.ABC):
    """A symmetric matrix over the flat parameters, plus `damping` times the identity."""

    # How many times the product differentiates the loss.
    _order = 2
    # So that a NumPy number on the left defers to `__rmul__`.
    __array_ufunc__ = None

    def __init__(
        self,
        loss: tf.Tensor,
        params: Iterable[Any],
        damping: Any,
        outputs: Sequence[tf.Tensor] = (),
    ) -> None:
        self._params = self._whole = as_params(params)
        check_scalar(loss, "The loss", self._params.graph)
        check_setting(damping, "damping", self._params.graph)
        with self._params.graph.as_default():
            self._loss = tf.convert_to_tensor(loss)
        self._damping = damping
        self._outputs = outputs
        self._forget_ops()

    @abc.abstractmethod
    def _product(self, point: Point) -> Product:
        """The undamped matrix at `point`."""

    def _differenced(self, point: Point, v: tf.Tensor, stretch: tf.Tensor) -> tf.Tensor:
        """What the undamped product should be, by central differences, for `check`."""
        gradient = point.gradient(self._loss, self._params)
        return central_difference(point, [gradient], self._params, v, lambda step: stretch * step)[
            0
        ]

    @property
    def params(self) -> FlatParams:
        return self._params

    @property
    def shape(self) -> tuple[int, int]:
        return self._params.size, self._params.size

    @property
    def dtype(self) -> tf.DType:
        return self._params.dtype

    def build(self: _Self) -> _Self:
        """Adds the ops that `bind` needs."""
        self._fed()
        return self

    def matvec(self, v: Any) -> tf.Tensor:
        """The product with the flat vector `v`."""
        with building(self._params.graph, "matvec"):
            v = as_tensor(v, "v", self.shape[:1], self.dtype)
            return self._use(lambda multiply: multiply(v))

    def matmat(self, vs: Any) -> tf.Tensor:
        """The product with a matrix that has one vector a column."""
        with building(self._params.graph, "matmat"):
            vs = as_tensor(vs, "vs", (self.shape[0], None), self.dtype)
            products = self._use(lambda multiply: each_row(multiply, tf.transpose(vs)))
            return tf.ensure_shape(tf.transpose(products), vs.shape)

    def block(self: _Self, variables: Iterable[Any]) -> _Self:
        """The diagonal block of these variables, in the order given."""
        params = as_params(variables)
        known = {id(compat.variable_source(variable)) for variable in self._params}
        for variable in params:
            if id(compat.variable_source(variable)) not in known:
                raise InputError(f"Variable {variable.name!r} is not one of the operator's.")
        block = copy.copy(self)
        block._params = params
        block._forget_ops()
        return block

    def bind(self, feeds: Feeds = None, session: Any = None) -> LinearOperator:
        """One fixed matrix, as a SciPy operator: on this data, with the variables as they are."""
        return BoundOperator(self._fed(), feeds, session)

    def __add__(self, other: Operator) -> Operator:
        return (
            _combine((1.0, self), (1.0, other)) if isinstance(other, Operator) else NotImplemented
        )

    def __sub__(self, other: Operator) -> Operator:
        return (
            _combine((1.0, self), (-1.0, other)) if isinstance(other, Operator) else NotImplemented
        )

    def __mul__(self, scale: float) -> Operator:
        if not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
            raise InputTypeError(
                f"An operator can be scaled by a finite number, got {scale!r}. For a product with "
                "a vector, call matvec."
            )
        return _combine((float(scale), self))

    __rmul__ = __mul__

    def __neg__(self) -> Operator:
        return self * -1

    def _users_loss(self) -> tf.Tensor:
        return self._loss

    def _needs(self) -> Needs:
        own = [self._loss, *self._outputs]
        return Needs(once=own) if self._order == 1 else Needs(twice=own, taps=self._outputs)

    def _point(self, once: Sequence[tf.Tensor] = ()) -> Point:
        """A point for this operator, at which the tensors in `once` have gradients too."""
        needs, values = self._needs(), [self._users_loss()]
        return Point(
            self._whole,
            values=values,
            once=[*once, *needs.once],
            twice=needs.twice,
            taps=needs.taps,
        )

    def _use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        ops = self._ops()
        return ops.product.use(consumer, ops.damping)

    def _forget_ops(self) -> None:
        self._ops = Once(self._build_ops)
        self._fed = Once(self._build_fed)
        self._check_ops: Once[Any] | None = None

    def _build_ops(self) -> _Ops:
        with hoisted(self._params.graph, type(self).__name__):
            point = self._point()
            return _Ops(point, self._product(point), setting_tensor(self._damping, self.dtype))

    def _build_fed(self) -> BoundOps:
        ops = self._ops()
        with hoisted(self._params.graph, type(self).__name__):
            return BoundOps(ops.point, ops.product, self._params, ops.damping, self._users_loss())


def _combine(*terms: tuple[float, Operator]) -> Operator:
    from hvp_tf.curvature.combination import Combination  # It is a subclass.

    return Combination(terms)
