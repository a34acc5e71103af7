"""Tuned products are the same products."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import assert_close, initialize, normal, variable, weights


def dense(x, width, bias=True):
    product = tf.matmul(x, weights(int(x.shape[-1]), width))
    return product + weights(width) if bias else product


def shapeless(x):
    """The same tensor, of which only the rank is known."""
    return tf.reshape(x, tf.placeholder_with_default(0, []) + tf.shape(x))


def unknown_widths(x):
    images = tf.reshape(tf.tile(x, [1, 2]), [-1, 2, 2, 2])
    maps = tf.tanh(shapeless(tf.nn.conv2d(images, weights(1, 2, 2, 8), 1, "SAME")))
    hidden = tf.matmul(shapeless(tf.reshape(maps, [-1, 32])), weights(32, 32))
    return tf.matmul(tf.tanh(shapeless(hidden)) + weights(32), weights(32, 2))


def convolved(x, size, stride, padding, **options):
    images = tf.reshape(tf.tile(x, [1, 12]) * normal(48), [-1, 4, 6, 2])
    maps = tf.nn.conv2d(images, weights(*size, 2, 3), stride, padding, **options)
    maps = tf.tanh(tf.nn.bias_add(maps, weights(3)))
    maps = tf.nn.conv2d(maps, weights(2, 2, 3, 2), 1, "SAME")
    return dense(tf.reshape(maps, [-1, maps.shape[1:].num_elements()]), 2)


def through_time(x):
    steps = tf.reshape(tf.tile(x, [1, 3]) * normal(12), [tf.shape(x)[0], -1, 4])
    steps.set_shape([None, None, 4])
    hidden = tf.tanh(tf.reshape(dense(tf.reshape(steps, [-1, 4]), 5), [tf.shape(x)[0], -1, 5]))
    return tf.reduce_sum(hidden + weights(5), 1)


def gated(x):
    hidden = dense(x, 3)
    return dense(hidden * tf.sigmoid(hidden) - 2 * hidden / (1 + x[:, :1] ** 2), 2)


def with_positions(x):
    steps = tf.reshape(dense(x, 12, bias=False), [tf.shape(x)[0], -1, 3, 4])
    return tf.tanh(tf.matmul(normal(3, 2), weights(2, 4)) + steps)


NETWORKS = {
    "features_first": lambda x: tf.nn.bias_add(
        tf.matmul(normal(3, 10), weights(3, 4), transpose_a=True), weights(4)
    ),
    "with_positions": with_positions,
    "wide": lambda x: dense(tf.tanh(dense(tf.tanh(dense(x, 33)), 40)), 2),
    "gated": gated,
    "unknown_widths": unknown_widths,
    "centred": lambda x: dense((lambda h: h - tf.reduce_mean(h, 0))(tf.tanh(dense(x, 3))), 2),
    "column": lambda x: tf.tanh(dense(x, 3)) * dense(x, 1) + weights(1),
    "through_time": through_time,
    "strided": lambda x: convolved(x, (3, 2), [2, 1], "SAME"),
    "dilated": lambda x: convolved(x, (2, 2), 1, "VALID", dilations=[1, 2]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name, session):
    x = tf.placeholder(tf.float64, [None, 4])
    outputs = NETWORKS[name](x)
    variables, feed = tf.trainable_variables(), {x: normal(7, 4)}
    initialize()
    # At its minimum, this loss's Hessian is its Gauss-Newton matrix.
    loss = tf.reduce_sum(tf.cosh(outputs - session.run(outputs, feed)))
    tuned = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    truth.assert_is_hessian_product(tuned.matvec, loss, variables, feed)
    loss = tf.reduce_sum(tf.sin(outputs))
    truth.assert_is_hessian_product(hvp_tf.Hessian(loss, variables).matvec, loss, variables, feed)


def test_an_unknown_size_that_turns_out_to_be_broadcast(session):
    x, scale = (tf.placeholder(tf.float64, [None, 2]) for _ in range(2))
    w = weights(2, 2)
    z = tf.matmul(x, w)
    kl = tf.reduce_sum(tf.square(scale * (z - tf.stop_gradient(z)))) / 2
    fisher = hvp_tf.Fisher(kl, [w], outputs=z)
    initialize()
    for rows, scales in [(5, 5), (1, 5), (5, 1)]:
        a, s = normal(rows, 2), normal(scales, 2, seed=1)
        whole, squares = np.broadcast_arrays(a, s**2)
        expected = np.einsum("ni,nk,nj,jl->ijkl", whole, whole, squares, np.eye(2))
        assert_close(fisher.bind({x: a, scale: s}) @ np.eye(4), expected.reshape(4, 4))


def test_one_row_that_is_broadcast_to_two_batches(session):
    x, a, b = (tf.placeholder(tf.float64, [None, 1]) for _ in range(3))
    w = weights(1, 1)
    z = tf.matmul(x, w)
    move = z - tf.stop_gradient(z)
    wide = tf.broadcast_to(move, tf.shape(b, out_type=tf.int32 if truth.IS_TF1 else tf.int64))
    kl = tf.reduce_sum((move * a) ** 2) + tf.reduce_sum(tf.square(wide * b))
    initialize()
    feed = {x: [[3]], a: np.ones((5, 1)), b: np.ones((7, 1))}
    assert_close(hvp_tf.Fisher(kl, [w], outputs=z).bind(feed) @ [1], [2 * 9 * 12])


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_a_quotient_that_would_leave_the_range_if_taken_first(size, session):
    w, scale = variable([[1.0]], np.float32), tf.placeholder(tf.float32, [])
    z = tf.matmul([[size]], w)
    kl = tf.reduce_sum(tf.square((z - tf.stop_gradient(z)) / scale)) / 2
    initialize()
    assert_close(hvp_tf.Fisher(kl, [w], outputs=z).bind({scale: size / 2}) @ [1], [4], 1e-5)


def test_a_product_on_empty_tiles_can_be_differentiated(session):
    x = tf.placeholder(tf.float64, [None, 4])
    outputs, variables = NETWORKS["strided"](x), tf.trainable_variables()
    operator = hvp_tf.GaussNewton(tf.reduce_sum(outputs**2), variables, outputs=outputs)
    u, v = normal(2, operator.shape[0])
    form, feed = tf.reduce_sum(u * operator.matvec(v)), {x: normal(3, 4)}
    initialize()
    expected = truth.slope(truth.as_function(form, variables, feed), operator.params.get(), u, 1e-4)
    assert_close(session.run(hvp_tf.flat_gradient(form, variables), feed) @ u, expected)


@pytest.mark.parametrize("rows", [0, 1, 3, 10])
def test_tiles_of_any_batch(rows, session):
    images = tf.placeholder(tf.float64, [None, 2, 2, 1])
    kernel, matrix = variable(normal(1, 1, 1, 2)), variable(normal(8, 1))
    maps = tf.nn.conv2d(images, kernel, [1, 1, 1, 1], "VALID")
    outputs = tf.matmul(tf.reshape(maps, [-1, 8]), matrix)
    operator = hvp_tf.GaussNewton(tf.reduce_sum(outputs**2) / 2, [kernel, matrix], outputs=outputs)
    initialize()
    x, (k, m) = normal(rows, 4, seed=5), session.run([kernel, matrix])
    jacobian = np.hstack([x @ m.reshape(4, 2), (x[:, :, None] * k.ravel()).reshape(-1, 8)])
    assert_close(
        operator.bind({images: x.reshape(-1, 2, 2, 1)}) @ np.eye(10), jacobian.T @ jacobian
    )


def test_rows_that_interact_are_not_tiled(session):
    x, w = normal(8, 1), variable([[2.0]])
    hidden = tf.matmul(x, w)
    outputs = tf.matmul(hidden, hidden, transpose_a=True) + hidden
    operator = hvp_tf.GaussNewton(tf.reduce_sum(outputs**2) / 2, [w], outputs=outputs)
    initialize()
    assert_close(operator.bind() @ [1], [np.sum((4 * np.sum(x**2) + x) ** 2)])
