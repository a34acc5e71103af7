"""The base of every matrix whose columns stand for the parameters."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
from typing import Any, Callable, ContextManager, TypeVar, cast

from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.linear_map import Result, VectorFunction
from hvp_tf.compat import tf
from hvp_tf.eager.recipe import Recipe, is_function, traced, traced_outputs
from hvp_tf.graph.layout import as_tensor
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import Team, binding_team

Self = TypeVar("Self", bound="Operator")
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


class Operator(abc.ABC):
    """One that is made from functions has no tensors. Its `recipe` builds one that has them."""

    is_symmetric = True
    # Whether it is a matrix of a loss, as `check` and `Inverse` need.
    is_curvature = False
    # Of one that is not symmetric, where that is known.
    rows: int | None = None

    def __init__(self, params: FlatParams, recipe: Recipe[Any] | None = None) -> None:
        self.params, self.recipe = params, recipe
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
        if self.recipe:
            return self.recipe.on(session, feeds)
        return contextlib.nullcontext((self, sessions.resolve(session, self.params.graph), feeds))

    def build(self: Self) -> Self:
        """Adds the ops that `bind` needs, so that the graph can be finalised. Returns `self`."""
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
        """Returns the matrix on this data as a SciPy `LinearOperator`.

        It keeps the variables' present values and one set of random draws, so it never changes.

        To include other processes' data, pass `all_reduce`, a function that averages an array over
        them; or, in a cluster's session, `joint=True`. All must then make the same calls.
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
        """Returns the tensor A·v, for a vector `v` that is laid out as `params`."""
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
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        call = signature.bind(self, *arguments, **options)
        call.apply_defaults()
        given = dict(list(call.arguments.items())[1:])
        function, params = given.pop(first), as_params(given.pop("params"), call.args[1])
        if not is_function(function, params):
            return constructor(self, function, params, **given)

        def over_tensors(*tensors: Any, **others: Any) -> Operator:
            operator = object.__new__(type(self))
            constructor(operator, *tensors, **others)
            return operator

        vars(self).update(given)
        if self.is_curvature:
            self.loss = self.loss_function(function)
        loss = traced(function, first)
        if "outputs" in given:
            given["outputs"] = traced_outputs(given["outputs"], loss)
        Operator.__init__(self, params, Recipe(over_tensors, loss, params, **given))

    return cast(_Constructor, construct)
