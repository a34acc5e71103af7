"""Products with known answers."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import assert_close, assert_is_hessian_product, initialize, variable, weights

pytestmark = pytest.mark.usefixtures("variable_kind")


def product(loss, variables, v):
    initialize()
    return tf.get_default_session().run(hvp_tf.hvp(loss, variables, v))


def test_linear_and_unused_variables_give_zeros(session):
    x, y, z = (variable([1.0, 2.0]) for _ in range(3))
    loss = tf.reduce_sum(x**2) + 3 * tf.reduce_sum(y)
    assert product(loss, [x, y, z], np.ones(6)).tolist() == [2, 2, 0, 0, 0, 0]
    assert session.run(hvp_tf.flat_gradient(loss, [x, y, z])).tolist() == [2, 4, 3, 3, 0, 0]
    for flat in (tf.reduce_sum(y), tf.constant(1.0, tf.float64)):
        assert product(flat, [x, y], np.ones(4)).tolist() == [0, 0, 0, 0]
        assert (hvp_tf.Fisher(flat, [x, y]).bind() @ np.ones(4)).tolist() == [0, 0, 0, 0]


def test_gather_is_dense():
    theta = variable([1.0, 2.0, 3.0, 4.0])
    loss = tf.reduce_sum(tf.gather(theta, [1, 1, 3]) ** 2)
    assert product(loss, [theta], [1, 2, 3, 4]).tolist() == [0, 8, 0, 8]


def test_sparse_cross_entropy():
    logits = variable([0.0, 0.0], np.float32)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[0], logits=logits[None])
    assert_close(product(loss, [logits], [1, 0]), [0.25, -0.25])


def test_partitioned_variable():
    table = tf.get_variable("table", [5, 2], tf.float64, partitioner=tf.fixed_size_partitioner(2))
    loss = tf.reduce_sum(tf.sin(tf.nn.embedding_lookup(table, [0, 4, 4]))) * tf.reduce_sum(table)
    initialize()
    assert_is_hessian_product(lambda v: hvp_tf.hvp(loss, table, v), loss, list(table))


def test_stop_gradient_means_constant():
    w = variable(2.0)
    loss = tf.stop_gradient(w**2) * w**2
    assert product(loss, [w], [1]).tolist() == [8]
    assert_close(hvp_tf.FiniteDifference(loss, [w]).bind() @ [1], [8])


def test_loss_that_holds_a_gradient():
    w, x = weights(3), tf.constant([0.3, -0.2, 0.5], tf.float64)
    (slope,) = tf.gradients(tf.tanh(tf.reduce_sum(w * x)), x)
    penalty = tf.square(tf.norm(slope) - 1)
    initialize()
    assert_is_hessian_product(lambda v: hvp_tf.hvp(penalty, [w], v), penalty, [w])


def test_variable_as_the_loss_and_shape_known_late(session):
    w, scale = variable(3.0), tf.placeholder(tf.float64)
    gradient = hvp_tf.flat_gradient(scale * w, [w])
    initialize()
    assert session.run(hvp_tf.flat_gradient(w, [w])).tolist() == [1]
    assert session.run(gradient, {scale: [2.0]}).tolist() == [2]
    with pytest.raises(tf.errors.InvalidArgumentError):  # Never a silent sum.
        session.run(gradient, {scale: [2.0, 3.0]})


@pytest.mark.slow
def test_very_deep_graph():
    w = variable(1.0)
    total = w
    for _ in range(1100):
        total = total + w
    assert product(total**2, [w], [1]).tolist() == [2 * 1101**2]
