"""The base of every matrix whose columns stand for the parameters."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator, TypeVar, cast

from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.linear_map import Result, VectorFunction
from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.runtime import sessions
from hvp_tf.runtime.eager.recipe import Recipe, is_function, traced, traced_outputs
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import Team, binding_team

Self = TypeVar("Self", bound="Operator")
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


class Operator(abc.ABC):
    is_symmetric = True
    # Whether it is a matrix of a loss, as `check` and `Inverse` need.
    is_curvature = False

    def __init__(self, params: Any, recipe: Recipe[Any] | None = None) -> None:
        """One of eager code has a `recipe` for its graph form, which does all the work."""
        self.params: FlatParams = params
        self.recipe = recipe
        self._cache: dict[Any, Lazy[Any]] = {}

    @abc.abstractmethod
    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        """Builds `consumer`, such as a whole solve, on the function v ↦ A·v."""

    @abc.abstractmethod
    def add_ops(self) -> None:
        """`build`, for the graph form."""

    def bound(self, feeds: Feeds, session: Any, team: Team) -> LinearOperator:
        """`bind`, for an operator that `on` gives."""
        raise NotImplementedError

    @contextlib.contextmanager
    def on(self, session: Any, feeds: Any) -> Iterator[tuple[Any, ...]]:
        """This operator over tensors, with its session and its feeds."""
        if not self.recipe:
            yield self, sessions.resolve(session, self.params.graph), feeds
            return
        with self.recipe.on(session, feeds) as made:
            yield made

    def build(self: Self) -> Self:
        """Adds the ops that `bind` needs."""
        if not self.recipe:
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


def takes_functions(constructor: _Constructor) -> _Constructor:
    """Lets an operator's first argument, and then its `outputs`, be functions of a batch."""
    signature = inspect.signature(constructor)
    first = list(signature.parameters)[1]

    @functools.wraps(constructor)
    def construct(self: Operator, *arguments: Any, **options: Any) -> None:
        given, kind = dict(signature.bind(self, *arguments, **options).arguments), type(self)
        del given["self"]
        given["params"] = params = as_params(given["params"], given[first])
        if not is_function(given[first], params):
            return constructor(self, **given)

        def graph_form(**tensors: Any) -> Operator:
            operator = kind.__new__(kind)
            constructor(operator, **tensors)
            return operator

        given[first] = traced(given[first], first)
        if first != "outputs" and "outputs" in given:
            given["outputs"] = traced_outputs(given["outputs"], given[first])
        Operator.__init__(self, params, Recipe(graph_form, **given))

    return cast(_Constructor, construct)
