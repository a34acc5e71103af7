"""The empirical Fisher keeps its rows in one batch wherever their parts of the loss can be told."""

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from tests.keras.support import batch_count
from tests.truth import assert_close, jacobian, normal

X, Y, W = normal(6, 2), normal(6, 3, seed=1), normal(2, 3, seed=2)
SCALES, KEPT = np.float32([1, 2, 3]), Y > 0


def picked(y, p):
    return tf.reduce_mean((y[y > 0] - p[y > 0]) ** 2)


def put_back(y, p):
    squares = (y - p)[y > 0] ** 2
    return tf.reduce_mean(tf.scatter_nd(tf.where(y > 0), squares, tf.shape(y, tf.int64)))


# The loss, the weight of each squared error in its row's loss, and the number of batches.
LOSSES = {
    "by columns": (lambda y, p: tf.reduce_sum(tf.reduce_mean((y - p) ** 2, 0) * SCALES), SCALES, 1),
    "picked": (picked, KEPT * 6 / KEPT.sum(), 1),
    "put back": (put_back, KEPT / 3, 1),
    "rows last": (lambda y, p: picked(tf.transpose(y), tf.transpose(p)), KEPT * 6 / KEPT.sum(), 6),
    "picked twice": (
        lambda y, p: picked(y[y < 1], p[y < 1]),
        (KEPT & (Y < 1)) * 6 / (KEPT & (Y < 1)).sum(),
        6,
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        "picked",
        *(pytest.param(name, marks=pytest.mark.slow) for name in LOSSES if name != "picked"),
    ],
)
def test_each_rows_part_of_masks_and_penalties(keras, name):
    loss, weights, batches = LOSSES[name]
    dense = keras.layers.Dense(3, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.1))
    model = keras.Sequential([keras.Input((2,)), dense])
    model.set_weights([np.float32(W)])
    bound = hvp_tf.keras.bind(
        model, np.float32(X), np.float32(Y), loss=loss, matrix="empirical_fisher"
    )

    def losses(w):
        return np.sum(weights * (X @ w.reshape(2, 3) - Y) ** 2, 1) + 0.1 * w @ w

    rows = jacobian(losses, W.ravel())
    assert_close(bound @ np.eye(6), rows.T @ rows / 6, 1e-5)
    assert batch_count(bound) == batches


MOVES = {
    "stacked": lambda terms: tf.stack([terms, terms]),
    "joined": lambda terms: tf.concat([terms, terms], 0),
    "transposed": lambda terms: tf.reshape(tf.transpose(terms), [-1]),
    "tiled": lambda terms: tf.tile(terms, [2, 1]),
    "gathered": lambda terms: tf.gather(
        terms, tf.range(2 * tf.shape(terms)[0]) % tf.shape(terms)[0]
    ),
    "by an op with no rule": lambda terms: tf.pad(
        terms, [[0, tf.shape(terms)[0]], [0, 0]], "SYMMETRIC"
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_moved_terms_that_are_zero_in_most_rows(keras, name):
    x, y = normal(12, 2), np.zeros((12, 3))
    y[5] = 1, 2, 3
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, use_bias=False)])
    model.set_weights([np.float32(W)])

    def loss(y, p):
        return tf.reduce_mean(MOVES[name](y * p**2))

    bound = hvp_tf.keras.bind(
        model, np.float32(x), np.float32(y), loss=loss, matrix="empirical_fisher"
    )
    rows = jacobian(lambda w: np.mean(y * (x @ w.reshape(2, 3)) ** 2, 1), W.ravel())
    assert_close(bound @ np.eye(6), rows.T @ rows / 12, 1e-5)
