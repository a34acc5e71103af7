"""JAX: one jit for a whole update, with `jax.linearize` outside the solver's loop."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from benchmarks import networks
from benchmarks.settings import BOUND, DAMPING, ITERATIONS

_OPS = SimpleNamespace(
    tanh=jnp.tanh,
    sigmoid=jax.nn.sigmoid,
    dense=lambda x, matrix, bias: x @ matrix + bias,
    conv=lambda x, filters, bias, stride: (
        lax.conv_general_dilated(
            x, filters, (stride, stride), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
        )
        + bias
    ),
    flatten=lambda x: x.reshape(len(x), -1),
    rows=lambda x: x.swapaxes(0, 1).reshape(-1, x.shape[-1]),
    steps=lambda x, count: x.reshape(count, -1, x.shape[-1]),
    split=lambda x, count: jnp.split(x, count, axis=1),
    fold=lambda step, state, xs: lax.scan(lambda s, x: (step(s, x), None), state, xs)[0],
)


def update(_: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    start, unravel = ravel_pytree(arrays[:-5])

    @jax.jit
    def step(theta: Any, x: Any, old_mean: Any, old_log_std: Any, actions: Any, gains: Any) -> Any:
        def measure(theta: Any) -> tuple[Any, Any]:
            *weights, log_std = unravel(theta)
            mean, std, old_std = (
                networks.mlp(_OPS, weights, x),
                jnp.exp(log_std),
                jnp.exp(old_log_std),
            )
            scores = ((actions - old_mean) / old_std) ** 2 - ((actions - mean) / std) ** 2
            ratio = jnp.exp((scores / 2 + old_log_std - log_std).sum(axis=1))
            kl = ((old_mean - mean) ** 2 + old_std**2) / (2 * std**2) - 0.5 + log_std - old_log_std
            return -(ratio * gains).mean(), kl.sum(axis=1).mean()

        before, gradient = jax.value_and_grad(lambda t: measure(t)[0])(theta)
        _, product = jax.linearize(jax.grad(lambda t: measure(t)[1]), theta)

        def iterate(_: int, state: Any) -> Any:
            x, residual, direction = state
            image = product(direction) + DAMPING * direction
            length = residual @ residual / (direction @ image)
            following = residual - length * image
            ratio = following @ following / (residual @ residual)
            return x + length * direction, following, following + ratio * direction

        solved, residual, _ = lax.fori_loop(0, ITERATIONS, iterate, (0 * theta, gradient, gradient))
        full = solved * jnp.sqrt(2 * BOUND / (solved @ (gradient - residual)))

        def is_refused(tries: Any) -> Any:
            loss, kl = measure(theta - 0.8**tries * full)
            return (tries < 15) & ~((loss < before) & (kl <= BOUND))

        return -(0.8 ** lax.while_loop(is_refused, lambda tries: tries + 1, 0)) * full

    return lambda: step(start, *arrays[-5:]).block_until_ready()


def product(name: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    """With the forward and backward passes kept, as a bound operator keeps them."""
    *weights, x, labels, v = arrays
    theta, unravel = ravel_pytree(weights)

    def loss(theta: Any) -> Any:
        log_p = jax.nn.log_softmax(networks.NETWORKS[name][0](_OPS, unravel(theta), x))
        return -jnp.take_along_axis(log_p, labels[:, None], axis=1).mean()

    _, linear = jax.linearize(jax.grad(loss), theta)
    apply = jax.jit(lambda function, v: function(v))
    return lambda: apply(linear, v).block_until_ready()
