"""Classifiers for single products and eigenvalues, written once for TensorFlow, JAX and PyTorch.

`ops` supplies each framework's own layers. Images are NHWC and filters HWIO, and a framework that
prefers another layout converts them once.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

CLASSES = 10


def mlp(ops: Any, weights: Sequence[Any], x: Any) -> Any:
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2]):
        x = ops.tanh(ops.dense(x, matrix, bias))
    return ops.dense(x, *weights[-2:])


def conv(ops: Any, weights: Sequence[Any], x: Any) -> Any:
    x = ops.tanh(ops.conv(x, *weights[0:2], 1))
    x = ops.tanh(ops.conv(x, *weights[2:4], 2))
    return mlp(ops, weights[4:], ops.flatten(x))


def lstm(ops: Any, weights: Sequence[Any], x: Any) -> Any:
    """`x` has one row an example, of 16 steps."""
    driven = ops.steps(ops.dense(ops.rows(x), *weights[:2]), 16)

    def step(state: Any, now: Any) -> Any:
        keep, admit, show, proposal = ops.split(now + state[0] @ weights[2], 4)
        cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(admit) * ops.tanh(proposal)
        return ops.sigmoid(show) * ops.tanh(cell), cell

    empty = 0 * ops.split(driven[0], 4)[0]
    return ops.dense(ops.fold(step, (empty, empty), driven)[0], *weights[3:])


# The function, its input's shape and its weights' shapes.
NETWORKS: dict[str, Any] = {
    "mlp": (mlp, (256,), [(256, 256), (256,), (256, 128), (128,), (128, CLASSES), (CLASSES,)]),
    "conv": (
        conv,
        (16, 16, 1),
        [
            (3, 3, 1, 16),
            (16,),
            (3, 3, 16, 32),
            (32,),
            (6 * 6 * 32, 64),
            (64,),
            (64, CLASSES),
            (CLASSES,),
        ],
    ),
    "lstm": (lstm, (16, 16), [(16, 256), (256,), (64, 256), (64, CLASSES), (CLASSES,)]),
}


def initial_weights(name: str) -> list[np.ndarray]:
    random = np.random.RandomState(0)
    shapes = NETWORKS[name][2]
    return [np.float32(random.randn(*s) / np.sqrt(np.prod(s[:-1])) * (len(s) > 1)) for s in shapes]
