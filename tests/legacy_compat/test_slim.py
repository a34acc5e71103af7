import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from legacy_compat import slim
from tests import truth
from tests.truth import USUAL_PAIRS, assert_close, initialize, normal, variable


@pytest.mark.parametrize("shape", [(6, 2), (3, 2, 2), (3, 2, 1, 2)])
def test_batch_norm(shape, session):
    data, training = normal(*shape) + 2, tf.placeholder(tf.bool, [])
    penalty = {"gamma": slim.l2_regularizer(1.0)}
    with slim.arg_scope([slim.batch_norm], activation_fn=lambda y: 2 * y, decay=0.5, scale=True):
        y = slim.batch_norm(np.float32(data), is_training=training, param_regularizers=penalty)
        slim.batch_norm(np.float32(data), is_training=False, scope="BatchNorm", reuse=True)
    variables = {
        each.op.name.replace("BatchNorm/", ""): each for each in slim.get_model_variables()
    }
    assert sorted(variables) == ["beta", "gamma", "moving_mean", "moving_variance"]
    assert (len(slim.get_model_variables()), len(tf.trainable_variables())) == (4, 2)
    initialize()
    rows = data.reshape(-1, 2)
    assert_close(session.run(y, {training: False}), 2 * data / np.sqrt(1.001), 1e-5)
    normalised = (data - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-3)
    assert_close(session.run(y, {training: True}), 2 * normalised, 1e-5)
    assert not session.run(variables["moving_mean"]).any()
    session.run(tf.get_collection(tf.GraphKeys.UPDATE_OPS), {training: True})
    assert_close(session.run(variables["moving_mean"]), rows.mean(0) / 2, 1e-5)
    assert session.run(tf.losses.get_regularization_loss()) == 1


def test_batch_renormalisation(session):
    y = slim.batch_norm(np.float32(normal(6, 2)), renorm=True)
    initialize()
    assert any("renorm" in each.name for each in tf.global_variables())
    assert np.isfinite(session.run(y)).all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("control_flow", "variable_kind"), USUAL_PAIRS, indirect=True)
def test_products_through_batch_norm_leave_its_statistics(training, control_flow, variable_kind):
    data, switch = normal(3, 2, 1, 2), tf.placeholder(tf.bool, [])
    single, double = variable([0.5, 2], np.float32), variable([0.5, 2])
    y = slim.batch_norm(tf.sin(data * single), is_training=switch, updates_collections=None)
    x = tf.sin(data * double)
    mean = tf.reduce_mean(x, [0, 1, 2]) if training else 0
    variance = tf.reduce_mean((x - mean) ** 2, [0, 1, 2]) if training else np.float64(1)
    loss, reference = (tf.reduce_sum(z**3) for z in (y, (x - mean) / tf.sqrt(variance + 1e-3)))
    initialize()
    before = truth.values_of(slim.get_model_variables())
    multiply = hvp_tf.Hessian(loss, [single]).matvec
    truth.assert_is_hessian_product(multiply, reference, [double], {switch: training}, 1e-4)
    np.testing.assert_array_equal(truth.values_of(slim.get_model_variables()), before)


def test_other_moved_names(session):
    counter, w = slim.local_variable(3), variable(4.0, np.float32)
    step = slim.learning.create_train_op(
        w**2, tf.train.GradientDescentOptimizer(1), clip_gradient_norm=1
    )
    hvp_tf.initialize_uninitialized()
    session.run(step)
    assert session.run([counter, w]) == [3, 3]


@pytest.mark.slow
def test_resnet_without_tf_keras():
    script = """
import sys
sys.modules["tf_keras"] = None
import tensorflow.compat.v1 as tf
from legacy_compat import slim
from legacy_compat.slim.nets import resnet_v1
assert slim.nets.resnet_v1 is resnet_v1
with tf.Graph().as_default(), slim.arg_scope(resnet_v1.resnet_arg_scope()):
    logits, _ = resnet_v1.resnet_v1_50(tf.zeros([1, 32, 32, 3]), 1000)
    assert sum(v.shape.num_elements() for v in tf.trainable_variables()) == 25_557_032
    assert len(tf.get_collection(tf.GraphKeys.UPDATE_OPS)) == 2 * 53
"""
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
