"""The short gradients are right for each way to broadcast, and are taken only where it is sure."""

import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import normal, weights

FORMS = {
    "alike": lambda h, y: h * tf.tanh(h) - h,
    "column": lambda h, y: h * (tf.reduce_mean(h, -1, keepdims=True) - h),
    "two axes": lambda h, y: tf.reduce_sum(h * h, [1, -1], keepdims=True) + h,
    "row": lambda h, y: weights(3) - h * weights(1, 3),
    "scalar": lambda h, y: weights() * h,
    "outer": lambda h, y: weights(2, 1) * tf.reduce_sum(h, 1, keepdims=True),
    "over the rows": lambda h, y: h * tf.reduce_sum(h, 0, keepdims=True),
    # Only a run can tell which of the two has one row.
    "other rows": lambda h, y: h * (y * weights(3)),
}


@pytest.mark.parametrize("name", FORMS)
def test_products(name, session):
    x, y = (tf.placeholder(tf.float64, [None, 2, 3]) for _ in "xy")
    result = FORMS[name](x * weights(3), y)
    loss, variables = tf.reduce_sum(tf.sin(result)), tf.trainable_variables()
    truth.initialize()
    hessian = hvp_tf.Hessian(loss, variables)
    for rows, others in [(3, 3), (1, 2), (2, 1)]:
        feed = {x: normal(rows, 2, 3), y: normal(others, 2, 3, seed=1)}
        truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed, 1e-5)
    truth.assert_is_hessian_product(hessian.matvec, loss, variables, feed, 1e-5)
    if not truth.IS_TF1:
        asks = any(op.type == "BroadcastGradientArgs" for op in session.graph.get_operations())
        assert asks == (name == "other rows")
