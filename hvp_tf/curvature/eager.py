"""The one wrapper that serves any operator from functions and data."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any, Callable, ContextManager, TypeVar, cast

from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.recipe import Recipe, is_function, traced, traced_outputs
from hvp_tf.runtime.params import FlatParams, as_params

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


class EagerOperator(Operator):
    """It has no tensors. For each form of data, its `recipe` builds a `wrapped_class`."""

    wrapped_class: type[Operator]
    recipe: Recipe[Any]

    def build(self) -> Any:
        """There is no graph that the user could finalise."""
        return self

    def on(self, session: Any, feeds: Any) -> ContextManager[tuple[Any, ...]]:
        return self.recipe.on(session, feeds)

    def derived(self, build: Callable[[Any, FlatParams], Any], params: FlatParams) -> Any:
        return wrap(copy.copy(self), params, Recipe(build, self.recipe, params))


def wrap(operator: Any, params: FlatParams, recipe: Recipe[Any], **attributes: Any) -> Any:
    """Makes `operator` an `EagerOperator`, in place. It stays an instance of its own class."""
    operator.__class__ = _eager_class(_kind_of(operator))
    Operator.__init__(operator, params)
    vars(operator).update(attributes, recipe=recipe)
    return operator


def takes_functions(constructor: _Constructor) -> _Constructor:
    """Lets an operator's first argument, and then its `outputs`, be functions of a batch."""
    signature = inspect.signature(constructor)
    first = list(signature.parameters)[1]

    @functools.wraps(constructor)
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        call = signature.bind(self, *arguments, **options)
        call.apply_defaults()
        given = dict(list(call.arguments.items())[1:])
        self.__class__ = kind = _kind_of(self)
        function, params = given.pop(first), as_params(given.pop("params"), call.args[1])
        if not is_function(function, params):
            return constructor(self, function, params, **given)

        def over_tensors(*tensors: Any, **others: Any) -> Operator:
            operator = object.__new__(kind)
            constructor(operator, *tensors, **others)
            return operator

        shown = {**given, "loss": self.loss_function(function)} if kind.is_curvature else given
        loss = traced(function, first)
        if "outputs" in given:
            given["outputs"] = traced_outputs(given["outputs"], loss)
        wrap(self, params, Recipe(over_tensors, loss, params, **given), **shown)

    return cast(_Constructor, construct)


def _kind_of(operator: Operator) -> type[Operator]:
    return operator.wrapped_class if isinstance(operator, EagerOperator) else type(operator)


@functools.lru_cache(maxsize=None)
def _eager_class(kind: type[Operator]) -> type:
    """The wrapper comes after `kind`, so it replaces only what `Operator` itself does."""
    names = {"wrapped_class": kind, "__module__": kind.__module__}
    return type(kind.__name__, (kind, EagerOperator), names)
