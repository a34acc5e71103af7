"""Gradient functions, and those that replace them."""

from __future__ import annotations

import contextlib
import traceback
import uuid
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops

from hvp_tf.compat.graphs import set_text_attribute, text_attribute

GRADIENT_OVERRIDE = "_gradient_op_type"


def gradient_function(op: tf.Operation) -> Callable[..., Any] | None:
    """None where the op is declared not differentiable; LookupError where nothing is declared."""
    return ops.get_gradient_function(op)


@contextlib.contextmanager
def with_gradient_functions(functions: Mapping[tf.Operation, Any]) -> Iterator[None]:
    """`tf.gradients` uses them in here. None keeps an op's own, and so do releases before 2.1."""
    own = {op: op._gradient_function for op in functions if hasattr(op, "_gradient_function")}
    try:
        for op, function in own.items():
            op._gradient_function = function or functions[op]
        yield
    finally:
        for op, function in own.items():
            op._gradient_function = function


def op_being_differentiated(error: BaseException) -> tf.Operation | None:
    """Where `tf.gradients` was when it raised `error`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    found = [f.f_locals.get("op") for f in frames if f.f_code.co_name == "_GradientsHelper"]
    return found[-1] if found else None


def gradient_override(op: tf.Operation) -> str | None:
    """The name under which `custom_gradient` or an override map replaced the op's gradient."""
    return text_attribute(op, GRADIENT_OVERRIDE)


def custom_gradient_parts(op: tf.Operation) -> tuple[Callable[..., Any], int] | None:
    """The function that was given to `custom_gradient`, and how many results `op` passes on.

    None for an override of another kind, and in an imported graph, which has lost the function.
    """

    def closure(function: Any) -> dict[str, Any]:
        cells = getattr(function, "__closure__", None)
        return dict(zip(function.__code__.co_freevars, cells)) if cells else {}

    try:
        wrapper = closure(gradient_function(op))["tape_grad_fn"].cell_contents
        return tuple(
            closure(wrapper)[name].cell_contents for name in ("grad_fn", "flat_result_len")
        )
    except LookupError:
        return None


def is_tensorflows_own_gradient(op: tf.Operation) -> bool:
    """Whether an override is one of TensorFlow's rewordings of a true gradient."""
    function, _ = custom_gradient_parts(op) or (None, 0)
    module = getattr(function, "__module__", "")
    if module == "tensorflow.python.ops.custom_gradient":
        return getattr(function, "__qualname__", "").startswith("recompute_grad")
    return module in ("tensorflow.python.ops.math_ops", "tensorflow.python.ops.nn_impl")


def with_gradient(tensors: Sequence[tf.Tensor], gradient: Callable[..., Any]) -> list[tf.Tensor]:
    """`tensors`, through one op whose gradient, in copies too, is `gradient(op, *seeds)`."""
    name = f"HvpTfGradient-{uuid.uuid4().hex}"
    tf.RegisterGradient(name)(gradient)
    results = tf.raw_ops.IdentityN(input=list(tensors))
    set_text_attribute(results[0].op, GRADIENT_OVERRIDE, name)
    return results
