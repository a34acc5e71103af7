"""garage's and rllab's `hvp_approach` objects."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import numpy as np

import hvp_tf
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.operator import Operator
from hvp_tf.graph.scopes import Lazy, hoisted
from hvp_tf.graph.settings import check_count, check_number
from legacy_compat._shared import Reusable, alias, call_target
from legacy_compat._tensors import LazyDict, sliced_fun

_DEFAULT_EPS = 1e-8
WAY_OUT = (
    "Use FiniteDifferenceHVP() as the hvp_approach, which needs only first derivatives, or write "
    "this part of the model with plain ops."
)


class HessianVectorProduct(Reusable):
    """The base class of `hvp_approach` objects.

    A subclass's `update_hvp` must set `_target`, `_reg_coeff` and the lazy dict `_hvp_fun`. That
    dict's entry "f_hx_plain" is a function that returns the flat, undamped product. Its arguments
    are the inputs, followed by the vector as one array for each parameter.
    """

    _GRAPH_STATE = ("_target", "_hvp_fun", "_set_up")
    # The functions and the damping, as our own `update_hvp` left them.
    _set_up: Any = None
    # How many of the last inputs are an optimizer's extra inputs, which have no rows to slice.
    _extra_count = 0

    opt_fun = _opt_fun = alias("_hvp_fun")
    target = alias("_target")
    reg_coeff = alias("_reg_coeff")

    def __init__(self, num_slices: int = 1) -> None:
        check_count(num_slices, "num_slices", least=1)
        self._num_slices = num_slices
        self._target: Any = None
        self._reg_coeff: Any = None
        self._hvp_fun: LazyDict | None = None

    def update_hvp(
        self,
        f: tf.Tensor,
        target: Any,
        inputs: Iterable[Any],
        reg_coeff: float,
        name: str | None = None,
    ) -> None:
        """Prepares products with the Hessian of `f`. The first product adds the ops."""
        inputs, variables = tuple(inputs), list(call_target(target, "get_params"))
        with hoisted(f.graph, name or type(self).__name__):
            operator = self._operator(tf.reduce_sum(f), variables)

        def compile_product() -> Any:
            parts = [tf.placeholder(operator.dtype, v.shape) for v in operator.params]
            product = operator.matvec(operator.params.flatten(parts))
            return hvp_tf.compile_function([*inputs, *parts], product)

        product = Lazy(f.graph, name or type(self).__name__, compile_product)
        self._target, self._reg_coeff = target, reg_coeff
        self._hvp_fun = LazyDict(f_hx_plain=product, f_Hx_plain=product)
        self._set_up = self._hvp_fun, reg_coeff

    def update_opt(
        self,
        f: tf.Tensor,
        target: Any,
        inputs: Iterable[Any],
        reg_coeff: float,
        name: str | None = None,
    ) -> None:
        """The older name of `update_hvp`."""
        self.update_hvp(f, target, inputs, reg_coeff, **({"name": name} if name else {}))

    def build_eval(self, inputs: Iterable[Any]) -> Callable[[np.ndarray], np.ndarray]:
        """Returns the function v ↦ H·v + reg_coeff·v, on these inputs."""
        functions = self._require(self._hvp_fun, "update_hvp")
        key = "f_hx_plain" if functions.get("f_hx_plain") else "f_Hx_plain"
        product, inputs = sliced_fun(functions[key], self._num_slices), tuple(inputs)
        target, damping, end = self._target, self._reg_coeff, len(inputs) - self._extra_count

        def evaluate(v: np.ndarray) -> np.ndarray:
            v = np.asarray(v)
            parts = call_target(target, "flat_to_params", v)
            return product(inputs[:end], [*inputs[end:], *parts]) + damping * v

        return evaluate

    def _operator(self, f: tf.Tensor, variables: list[tf.Variable]) -> Operator:
        raise NotImplementedError(f"{type(self).__name__} must define update_hvp.")


class PearlmutterHVP(HessianVectorProduct):
    """The exact Hessian-vector product, which also works through loops."""

    def _operator(self, f: tf.Tensor, variables: list[tf.Variable]) -> Operator:
        return _Fisher(f, variables)


def is_plain(approach: Any) -> bool:
    """Whether it is the exact product as it was set up. Anything else may compute another."""
    if type(approach) is not PearlmutterHVP or "build_eval" in vars(approach):
        return False
    functions = approach._hvp_fun
    is_same = approach._set_up == (functions, approach._reg_coeff)
    return is_same and functions is not None and not functions.replaced


class _Fisher(hvp_tf.Fisher):
    way_out = WAY_OUT


class FiniteDifferenceHVP(HessianVectorProduct):
    """The product from central differences on a copy of the graph. `symmetric` is ignored.

    If you pass your own `base_eps`, the parameters move by base_eps·v/‖θ‖, but never by less than
    the step that `hvp_tf.FiniteDifference` chooses for their dtype.
    """

    def __init__(
        self, base_eps: float = _DEFAULT_EPS, symmetric: bool = True, num_slices: int = 1
    ) -> None:
        super().__init__(num_slices)
        check_number(base_eps, "base_eps", positive=True)
        self.base_eps = base_eps
        self.symmetric = symmetric

    def _operator(self, f: tf.Tensor, variables: list[tf.Variable]) -> Operator:
        if self.base_eps == _DEFAULT_EPS:
            return hvp_tf.FiniteDifference(f, variables)
        return _RelativeDifference(f, variables, step=self.base_eps)


class _RelativeDifference(hvp_tf.FiniteDifference):
    def choose_step(self, point: Point, v: tf.Tensor, default: tf.Tensor) -> tf.Tensor:
        size = tf.norm(self.params.flatten(point.leaves))
        return tf.maximum(default, self.step * tf.div_no_nan(tf.norm(v), size))
