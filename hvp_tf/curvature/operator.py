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
from hvp_tf.autodiff.derivatives import at_unit_scale, central_difference
from hvp_tf.autodiff.point import DIFFERENCES, Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.autodiff.template import VectorFunction
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import BoundOperator, BoundOps, each_row
from hvp_tf.curvature.product import Product, Result
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_tensor, check_scalar
from hvp_tf.graph.scopes import Once, building, hoisted
from hvp_tf.graph.settings import check_setting, setting_tensor
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params

_Self = TypeVar("_Self", bound="Operator")


@dataclasses.dataclass(frozen=True)
class _Ops:
    point: Point
    product: Product
    damping: tf.Tensor | None


class Form(NamedTuple):
    """What a term of an operator is: `scale` times the Hessian of `loss`, with some tensors on the
    way to it `linearised`."""

    scale: float
    loss: tf.Tensor
    linearised: Sequence[tf.Tensor] = ()


class Operator(abc.ABC):
    """A symmetric matrix over the flat parameters, plus `damping` times the identity."""

    # What the product asks of the loss's ops.
    _need = Need.CURVATURE
    # What to do about an op that cannot meet that need.
    _way_out = DIFFERENCES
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
        (change,) = central_difference(point, [gradient], self._params, v, lambda h: stretch * h)
        return change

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

    def _demands(self) -> list[Demand]:
        return [Demand(self._need, [self._loss])]

    def _forms(self) -> list[Form]:
        return [Form(1.0, self._loss)]

    def _noise(self, point: Point) -> float:
        """The relative error to expect of a product."""
        rounding = point.rounding(point[self._loss])
        return min(512 * rounding, max(4 * rounding, 1e-4))

    def _taps(self) -> Sequence[tf.Tensor]:
        return self._outputs

    def _point(
        self,
        once: Sequence[tf.Tensor] = (),
        way_out: str | None = None,
        beside: Point | None = None,
    ) -> Point:
        """A point for this operator, at which the tensors in `once` have gradients too."""
        return Point(
            self._whole,
            values=[self._users_loss()],
            once=once,
            demands=self._demands(),
            taps=self._taps(),
            way_out=way_out or self._way_out,
            beside=beside,
        )

    def _map(self, point: Point, multiply: VectorFunction) -> VectorFunction:
        return at_unit_scale(point, self._loss, multiply)

    def _use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        ops = self._ops()
        return ops.product.use(consumer, ops.damping)

    def _forget_ops(self) -> None:
        self._ops = Once(self._build_ops)
        self._fed = Once(self._build_fed)
        self._examination: Any = None

    def _build_ops(self) -> _Ops:
        with hoisted(self._params.graph, type(self).__name__.lstrip("_")):
            point = self._point()
            return _Ops(point, self._product(point), setting_tensor(self._damping, self.dtype))

    def _build_fed(self) -> BoundOps:
        ops = self._ops()
        with hoisted(self._params.graph, type(self).__name__.lstrip("_")):
            return BoundOps(ops.point, ops.product, self._params, ops.damping, self._users_loss())


def _combine(*terms: tuple[float, Operator]) -> Operator:
    from hvp_tf.curvature.combination import Combination  # It is a subclass.

    return Combination(terms)
