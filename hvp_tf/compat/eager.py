"""Eager mode, and its state."""

from __future__ import annotations

import contextlib
import random
import types
from typing import Any, Callable, Iterator, Mapping, TypeVar

import tensorflow.compat.v1 as tf
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

_Result = TypeVar("_Result")


eager_mode = context.eager_mode
is_eager_outside_functions = ops.executing_eagerly_outside_functions


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Its `__dict__`. With a recent wrapt, an older TensorFlow's tracked dicts raise for that."""
    try:
        return getattr(value, "__dict__", {})
    except TypeError:
        return {}


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves any strategy's scope, in this thread, so that variables and losses are plain ones."""
    graph = tf.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


@contextlib.contextmanager
def draws_apart() -> Iterator[None]:
    """Eager draws in here leave the sequence that follows from `set_seed` where it was."""
    eager = context.context()
    before = getattr(eager, "_rng", None)
    eager._rng = random.Random(0)
    try:
        yield
    finally:
        eager._rng = before


def hide_from_autograph(namespace: Mapping[str, Any]) -> None:
    """A `tf.function` would rewrite each of our functions that it reaches, which is slow."""
    for member in namespace.values():
        owners = member.__mro__ if isinstance(member, type) else ()
        for each in (member, *(value for owner in owners for value in vars(owner).values())):
            if isinstance(each, types.FunctionType) and each.__module__.startswith("hvp_tf"):
                each.autograph_info__ = None  # type: ignore[attr-defined]


def autographed(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function`, with Python's loops and branches over tensors traced as by `tf.function`."""
    plain = getattr(function, "python_function", function)
    return autograph.convert(recursive=True, optional_features=None, user_requested=True)(plain)
