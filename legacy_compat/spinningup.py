"""The flat-vector helpers of Spinning Up's TRPO."""

from __future__ import annotations

from typing import Any, Iterable

import hvp_tf
from hvp_tf.compat import tf
from hvp_tf.graph.scopes import building
from hvp_tf.runtime.params import assignment
from legacy_compat._tensors import flatten_tensor_variables

__all__ = ["assign_params_from_flat", "flat_concat", "flat_grad", "hessian_vector_product"]


def flat_concat(xs: Iterable[Any]) -> tf.Tensor:
    return flatten_tensor_variables(xs)


def flat_grad(f: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """The gradient of the sum of `f`, with zeros for variables that it does not use."""
    return hvp_tf.flat_gradient(tf.reduce_sum(f), params)


def hessian_vector_product(f: tf.Tensor, params: Iterable[Any]) -> tuple[tf.Tensor, tf.Tensor]:
    """A placeholder for a flat vector, and the Hessian of `f` times that vector."""
    operator = hvp_tf.Fisher(tf.reduce_sum(f), params)
    with building(operator.params.graph, "hessian_vector_product"):
        x = tf.placeholder(operator.dtype, operator.shape[:1])
    return x, operator.matvec(x)


def assign_params_from_flat(x: Any, params: Iterable[Any]) -> tf.Operation:
    """An op that writes `x` to the variables. If `x` has the wrong length, nothing is written."""
    return assignment(hvp_tf.FlatParams(params), x)
