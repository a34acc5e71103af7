"""The products that a Keras user would write with gradient tapes."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf
from scipy.sparse.linalg import LinearOperator

Parts = Sequence[tf.Tensor]


def _gradient(tape: tf.GradientTape, *arguments: Any) -> list[tf.Tensor]:
    found = tape.gradient(*arguments, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, found))


def _hessian(function: Callable[[], tf.Tensor], at: Parts, direction: Parts) -> Parts:
    with tf.GradientTape() as outer:
        outer.watch(at)
        with tf.GradientTape() as inner:
            inner.watch(at)
            value = function()
        slopes = _gradient(inner, value, at)
    return _gradient(outer, slopes, at, direction)


def hessian(model: Any, weights: Parts, x: tf.Tensor, y: tf.Tensor, direction: Parts) -> Parts:
    return _hessian(lambda: model.loss(y, model(x)), weights, direction)


def gauss_newton(model: Any, weights: Parts, x: tf.Tensor, y: tf.Tensor, direction: Parts) -> Parts:
    """J·v is the transpose of a backward pass, which unlike forward mode works through loops."""
    with tf.GradientTape(persistent=True) as tape:
        outputs = model(x)
    seed = tf.zeros_like(outputs)
    with tf.GradientTape() as transposing:
        transposing.watch(seed)
        slopes = _gradient(tape, outputs, weights, seed)
    moved = _gradient(transposing, slopes, [seed], direction)
    (bent,) = _hessian(lambda: model.loss(y, outputs), [outputs], moved)
    return _gradient(tape, outputs, weights, bent)


def taped(model: Any, x: Any, y: Any, matrix: str = "hessian", *, xla: bool = False) -> Any:
    """A SciPy operator over one `tf.function`, whose shapes are all known."""
    weights = [variable.value for variable in model.trainable_variables]
    sizes = [int(np.prod(each.shape)) for each in weights]
    multiply = hessian if matrix == "hessian" else gauss_newton

    @tf.function(jit_compile=xla)
    def product(x: tf.Tensor, y: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        direction = [tf.reshape(p, w.shape) for p, w in zip(tf.split(v, sizes), weights)]
        return tf.concat(
            [tf.reshape(p, [-1]) for p in multiply(model, weights, x, y, direction)], 0
        )

    x, y, shape = tf.constant(x), tf.constant(y), (sum(sizes),) * 2
    return LinearOperator(shape, lambda v: product(x, y, v).numpy(), dtype=np.float32)
