"""The base of every matrix whose columns stand for the parameters."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Callable, ContextManager, TypeVar

from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.linear_map import Result, VectorFunction
from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.team import Team, binding_team

Self = TypeVar("Self", bound="Operator")


class Operator(abc.ABC):
    is_symmetric = True
    # Whether it is a matrix of a loss, as `check` and `Inverse` need.
    is_curvature = False
    # Of one that is not symmetric, where that is known.
    rows: int | None = None

    def __init__(self, params: Any) -> None:
        self.params: FlatParams = params
        self._cache: dict[Any, Lazy[Any]] = {}

    @abc.abstractmethod
    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        """Builds `consumer`, such as a whole solve, on the function v ↦ A·v."""

    @abc.abstractmethod
    def add_ops(self) -> None:
        """What `build` does."""

    def bound(self, feeds: Feeds, session: Any, team: Team) -> LinearOperator:
        """`bind`, for an operator that `on` gives."""
        raise NotImplementedError

    def on(self, session: Any, feeds: Any) -> ContextManager[tuple[Any, ...]]:
        """This operator over tensors, with its session and its feeds."""
        return contextlib.nullcontext((self, sessions.resolve(session, self.params.graph), feeds))

    def derived(self: Self, build: Callable[[Self, FlatParams], Self], params: FlatParams) -> Self:
        """`build(self, params)`, where `build` needs an operator over tensors."""
        return build(self, params)

    def build(self: Self) -> Self:
        """Adds the ops that `bind` needs."""
        self.add_ops()
        return self

    def bind(
        self,
        feeds: Feeds = None,
        session: Any = None,
        *,
        all_reduce: Any = None,
        joint: bool = False,
    ) -> LinearOperator:
        """One fixed matrix, as a SciPy operator: on this data, with the variables as they are.

        It covers other processes' data too with `all_reduce`, which averages an array over them, or
        if it is `joint`, in a cluster's session. They must then all make the same calls.
        """
        with self.on(session, feeds) as (operator, session, feeds):
            bound = operator.bound(feeds, session, binding_team(session, all_reduce, joint))
            bound.params = self.params
        return bound

    @property
    def shape(self) -> tuple[Any, int]:
        return self.params.size if self.is_symmetric else self.rows, self.params.size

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
