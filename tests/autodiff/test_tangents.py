"""J·v takes each op's forward rule, and transposes the backward pass only where there is none."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import assert_close, initialize, normal, weights


def scanned(h):
    return tf.scan(lambda state, row: tf.sin(state) + row, h)


def final_and_all(h):
    """One loop with two results, the first of which is used before the second."""
    states = tf.TensorArray(h.dtype, 4, element_shape=[3])
    _, last, states = tf.while_loop(
        lambda i, *_: i < 4,
        lambda i, x, states: (i + 1, tf.sin(x) + h[i], states.write(i, x)),
        [0, h[0], states],
    )
    return tf.cos(last) * states.stack()


MIDDLES = {
    "no rule": tf.nn.softmax,
    "one input twice": lambda h: tf.squared_difference(h, h[::-1]) + tf.maximum(h, h),
    "one of two results": lambda h: tf.nn.top_k(h, 3).values,
    "a loop": scanned,
    "rules between loops and beside them": lambda h: scanned(tf.exp(scanned(h))) * tf.cos(h),
    "two results of a loop": final_and_all,
    "a branch": lambda h: tf.cond(h[0, 0] < 9, lambda: tf.sin(h), lambda: h),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_the_layers_around_keep_their_rules(name, session):
    first, second = weights(2, 3), weights(3, 2)
    outputs = tf.tanh(tf.matmul(MIDDLES[name](tf.tanh(tf.matmul(normal(4, 2), first))), second))
    variables, v = [first, second], normal(12)
    jacobian, before = hvp_tf.Jacobian(outputs, variables), session.graph.version
    product = jacobian.matvec(v)
    initialize()
    function = truth.as_function(outputs, variables)
    assert_close(session.run(product), truth.slope(function, truth.values_of(variables), v))
    # Only a backward pass transposes an operand.
    matmuls = [op for op in session.graph.get_operations()[before:] if op.type == "MatMul"]
    assert matmuls
    assert not any(op.get_attr("transpose_a") or op.get_attr("transpose_b") for op in matmuls)


def test_a_quotient_with_either_side_or_both_moving(session):
    a, b = weights(3), weights(2, 1)
    outputs = a / (2 + b**2) + 1 / (2 + a**2) + b / np.array([1.0, 2.0, 3.0])
    initialize()
    expected = truth.jacobian(truth.as_function(outputs, [a, b]), truth.values_of([a, b]))
    assert_close(hvp_tf.Jacobian(outputs, [a, b]).bind() @ np.eye(5), expected)


def test_a_product_through_a_loop_can_be_differentiated_after_another_has_run(session):
    x, w = tf.constant(normal(3, 2)), weights(2)
    jacobian = hvp_tf.Jacobian(tf.scan(lambda total, row: total + row * w, x, 0 * x[0]), [w])
    initialize()
    assert_close(session.run(jacobian.matvec([1, 2])), np.cumsum(normal(3, 2) * [1, 2], axis=0))
    (slope,) = tf.gradients(jacobian.matvec([1, 2])[-1], x)
    assert_close(session.run(slope), [[1, 2]] * 3)
