"""The copy means what the user's graph means, whatever its ops are called."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import assert_close, initialize, normal, variable


@pytest.mark.parametrize("name", ["variance_penalty", "variance", "moments/variance", "other"])
def test_names_decide_nothing(name, variable_kind, session):
    w = variable([1.0, 2.0])
    target = tf.stop_gradient(tf.reduce_mean(w**2, keepdims=True))
    loss = tf.reduce_mean(tf.squared_difference(w, target), name=name)
    initialize()
    assert_close(session.run(hvp_tf.flat_gradient(loss, [w])), [-1.5, -0.5])


NEAR_VARIANCES = {
    "sum": lambda d, mean: tf.reduce_sum(d) / 4,
    "other_axis": lambda d, mean: tf.reduce_sum(tf.reduce_mean(d, 1)) / 2,
    "mean_used_again": lambda d, mean: tf.reduce_sum(tf.reduce_mean(d, 0) + mean) / 2,
}


@pytest.mark.parametrize("name", NEAR_VARIANCES)
def test_a_stopped_mean_outside_a_variance_is_constant(name, session):
    x = tf.identity(variable(normal(2, 2)))
    mean = tf.stop_gradient(tf.reduce_mean(x, 0, keepdims=True))
    loss = NEAR_VARIANCES[name](tf.squared_difference(x, mean), mean)
    initialize()
    assert_close(hvp_tf.Hessian(loss, tf.trainable_variables()).bind() @ np.eye(4), np.eye(4) / 2)


@pytest.mark.parametrize("wrap", [lambda op: op, tf.group, lambda op: tf.group(tf.group(op))])
def test_a_read_after_a_write_is_refused(wrap, variable_kind, session):
    w, u = variable(1.0), variable(2.0, name="u")
    with tf.control_dependencies([wrap(u.assign(5))]):
        loss = u * w**2
    with pytest.raises(hvp_tf.UnsupportedOpError, match="update op writes"):
        hvp_tf.hvp(loss, [w], [1])


def test_a_write_to_another_variable_is_dropped(variable_kind, session):
    w, u, count = variable(1.0), variable(2.0, name="u"), variable(0.0, name="count")
    with tf.control_dependencies([tf.group(count.assign_add(1))]):
        loss = u * w**2
    initialize()
    assert session.run(hvp_tf.hvp(loss, [w], [1])).tolist() == [4]
    assert session.run(count) == 0


def rows(h):
    return tf.shape(h)[0]


DRAWS = {
    "mixup": lambda h: tf.gather(h, tf.random.shuffle(tf.range(rows(h)))),
    "shuffled_rows": tf.random.shuffle,
    "integers": lambda h: tf.gather(h, tf.random.uniform([rows(h)], 0, rows(h), tf.int32)),
    "gamma": lambda h: h * tf.random.gamma(tf.shape(h), np.float64(2), dtype=h.dtype),
    "poisson": lambda h: h * tf.random.poisson(np.float64(2), tf.shape(h), h.dtype),
    "in_a_loop": lambda h: tf.map_fn(lambda row: tf.nn.dropout(row, rate=0.5), h),
}


@pytest.mark.parametrize("name", DRAWS)
def test_one_draw_serves_a_whole_solve_and_step(name, session):
    x, w = tf.placeholder(tf.float64, [None, 3]), variable(normal(3, 2))
    h, feed = tf.tanh(tf.matmul(x, w)), {x: normal(12, 3, seed=1)}
    loss = tf.reduce_mean(tf.square(h - 2 * DRAWS[name](h) + 1))
    initialize()
    gap = (hvp_tf.Hessian(loss, [w]) - hvp_tf.FiniteDifference(loss, [w])).bind(feed)
    assert np.abs(gap @ np.eye(6)).max() < 1e-7
    # So short a step can change the loss only by as little, unless the draw changes.
    kl = tf.reduce_mean(tf.square(h - tf.stop_gradient(h)))
    step = hvp_tf.TrustRegion(loss, kl, [w], max_constraint=1e-12)
    for _ in range(3):
        report = step.step(feed)
        assert report.accepted
        assert 0 < report.loss_before - report.loss_after < 1e-4


def test_a_draw_that_cannot_be_repeated_is_refused(session):
    w = variable([1.0, 2.0])
    noisy = tf.map_fn(lambda x: x * tf.random.gamma([], np.float64(2), dtype=x.dtype), 1 * w)
    with pytest.raises(hvp_tf.UnsupportedOpError, match="repeat the draw of RandomGamma"):
        hvp_tf.FiniteDifference(tf.reduce_sum(noisy**2), [w]).build()
