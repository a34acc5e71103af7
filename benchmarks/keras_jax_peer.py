"""A model on Keras's JAX back end, with `jax.linearize` under `jit` and its residuals kept."""

from __future__ import annotations

from typing import Any, Callable

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.architectures import compiled


def _parts(name: str, arrays: list[np.ndarray]) -> tuple[Any, ...]:
    model, (*weights, x, y, v) = compiled(name), arrays
    model.set_weights(weights)
    theta, unravel = ravel_pytree([each.value for each in model.trainable_variables])
    state = [each.value for each in model.non_trainable_variables]

    def predict(theta: Any, x: Any) -> Any:
        return model.stateless_call(unravel(theta), state, x)[0]

    return predict, model.loss, theta, x, y, v


def hessian(name: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    predict, loss, theta, x, y, v = _parts(name, arrays)

    @jax.jit
    def linearize(theta: Any, x: Any, y: Any) -> Any:
        return jax.linearize(jax.grad(lambda t: loss(y, predict(t, x))), theta)[1]

    kept, apply = linearize(theta, x, y), jax.jit(lambda function, v: function(v))
    return lambda: apply(kept, v).block_until_ready()


def gauss_newton(name: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    predict, loss, theta, x, y, v = _parts(name, arrays)

    @jax.jit
    def linearize(theta: Any, x: Any, y: Any) -> Any:
        outputs, network = jax.linearize(lambda t: predict(t, x), theta)
        return network, jax.linearize(jax.grad(lambda o: loss(y, o)), outputs)[1]

    @jax.jit
    def apply(network: Any, head: Any, v: Any) -> Any:
        return jax.linear_transpose(network, v)(head(network(v)))[0]

    kept = linearize(theta, x, y)
    return lambda: apply(*kept, v).block_until_ready()
