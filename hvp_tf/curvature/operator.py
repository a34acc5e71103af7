"""The base of every matrix whose columns stand for the parameters."""

from __future__ import annotations

import abc
from typing import Any, Callable, Iterable, TypeVar

from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.linear_map import Result, VectorFunction
from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import as_params

Self = TypeVar("Self", bound="Operator")


class Operator(abc.ABC):
    is_symmetric = True

    def __init__(self, params: Iterable[Any]) -> None:
        self.params = as_params(params)
        self._cache: dict[Any, Lazy[Any]] = {}

    @abc.abstractmethod
    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        """Builds `consumer`, such as a whole solve, on the function v ↦ A·v."""

    @abc.abstractmethod
    def build(self: Self) -> Self:
        """Adds the ops that `bind` needs."""

    @abc.abstractmethod
    def bind(self, feeds: Feeds = None, session: Any = None) -> LinearOperator:
        """One fixed matrix, as a SciPy operator: on this data, with the variables as they are."""

    @property
    def shape(self) -> tuple[Any, int]:
        return self.params.size, self.params.size

    @property
    def dtype(self) -> tf.DType:
        return self.params.dtype

    def matvec(self, v: Any) -> tf.Tensor:
        """The product with the flat vector `v`."""
        with building(self.params.graph, "matvec"):
            v = as_tensor(v, "v", self.shape[1:], self.dtype)
            return self.use(lambda multiply: multiply(v))

    def cached(self: Self, build: Callable[[Self], Result]) -> Result:
        """`build(self)`, which adds its ops the first time."""
        lazy = Lazy(self.params.graph, type(self).__name__.lstrip("_"), lambda: build(self))
        return self._cache.setdefault(build, lazy)()
