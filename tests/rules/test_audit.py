"""The ops whose derivatives are taken on trust do have them, on this version of TensorFlow."""

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf.rules import audit
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.table import rule_for


def model(x, w, b):
    a, c = tf.split(tf.nn.bias_add(x @ w, b), 2, 1)
    z = tf.add_n([tf.raw_ops.Add(x=a, y=c), tf.raw_ops.AddV2(x=a, y=c), a - c, a * c, a / c, -a])
    for function in (tf.exp, tf.log, tf.square, tf.tanh, tf.sigmoid, tf.identity, tf.transpose):
        z = function(z)
    z = tf.concat([tf.nn.relu(z), tf.nn.softmax(z), tf.nn.log_softmax(z)], 0)
    z = tf.broadcast_to(tf.squeeze(tf.expand_dims(tf.reshape(z, [-1])[:1], 0), [0]), [2, 3])
    return tf.reduce_sum(tf.reduce_mean(z, 0))


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64], ids=lambda d: d.name)
def test_the_common_ops(session, monkeypatch, dtype):
    trusted = audit.AUDITED
    monkeypatch.setattr(audit, "AUDITED", ())
    inputs = [tf.placeholder(dtype, shape) for shape in ([None, 4], [4, 4], [4])]
    path = differentiable_path(inputs, [model(*inputs)])
    assert {node.op.type for node in path} >= trusted
    assert not any(rule_for(node.op).gap or audit.missing_derivative(node, 2) for node in path)
