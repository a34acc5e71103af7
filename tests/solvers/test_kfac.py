"""K-FAC speeds a solve up, and leaves its answer alone."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.solvers.layers import find_layers
from tests import models
from tests.truth import assert_close, initialize, normal, weights

SCALES = np.logspace(-1.5, 1, 6)


def test_finds_layers_and_their_biases_however_they_are_written(session):
    maps = tf.nn.conv2d(normal(2, 5, 5, 2), weights(3, 3, 2, 4), [1, 2, 2, 1], "SAME") + weights(4)
    hidden, shared = models.dense(tf.reshape(maps, [-1, 36]), 3) * weights(3), weights(3, 3)
    hidden = tf.matmul(tf.tanh(tf.matmul(hidden, shared)), shared)
    outputs = tf.tensordot(hidden[None], weights(3, 2), 1) + weights(1, 2)
    variables = tf.global_variables()
    seed = tf.cos(outputs)
    slopes = tf.gradients(outputs, variables, seed)
    found = find_layers(variables, slopes, [seed])
    assert [(layer.weights, layer.bias) for layer in found] == [(0, 1), (2, 3), (5, None), (6, 7)]
    initialize()
    for layer in found:  # With so few rows, the sample is all of them.
        inputs, deltas, rows, slope = session.run(
            [layer.inputs, layer.deltas, layer.rows, slopes[layer.weights]]
        )
        assert rows == len(inputs)
        assert_close((inputs.T @ deltas).reshape(slope.shape), slope)


def test_a_backward_pass_on_the_sample_gives_the_same_rows(session):
    x = tf.placeholder(tf.float64, [None, 2])
    hidden = tf.tanh(models.dense(x, 3))
    hidden = tf.tanh(models.dense(hidden - tf.reduce_mean(hidden, 0), 3))
    outputs = models.dense(tf.tanh(models.dense(hidden, 3)) + hidden, 2)
    variables, seed = tf.global_variables(), tf.cos(outputs)
    slopes = tf.gradients(outputs, variables, seed)
    initialize()
    early, late = (
        session.run([each.deltas for each in layers], {x: normal(3000, 2)})
        for layers in (find_layers(variables, slopes, [seed]), find_layers(variables, slopes, []))
    )
    assert_close(np.hstack(early), np.hstack(late))
    assert np.hstack(early).shape == (2048, 11)


@pytest.mark.parametrize(
    "model", [models.shared_weights_and_skip, models.embedding, models.recurrent]
)
def test_the_solution_is_that_of_the_exact_system(session, model):
    outputs, head = model()
    operator = hvp_tf.GaussNewton(
        head(outputs), tf.global_variables(), outputs=outputs, damping=0.01
    )
    b = normal(operator.shape[0])
    x = hvp_tf.cg(operator, b, max_iterations=100, tolerance=1e-10, preconditioner="kfac").x
    initialize()
    assert_close(session.run(operator.matvec(x)), b)


def test_two_iterations_gain_more_than_six_plain_ones(session):
    x = tf.placeholder(tf.float64, [None, 6])
    mean, log_std = models.dense(tf.tanh(models.dense(x, 8) / 10), 2), weights(2)
    old_mean, old_log_std = map(tf.stop_gradient, (mean, log_std))
    spread = (tf.exp(2 * old_log_std) + (mean - old_mean) ** 2) * tf.exp(-2 * log_std) / 2
    kl = tf.reduce_mean(tf.reduce_sum(spread + log_std - old_log_std - 0.5, axis=1))
    loss = tf.reduce_mean(mean * tf.tanh(x[:, :2] / SCALES[:2])) + tf.reduce_sum(log_std) / 100
    rows = normal(3000, 6) * SCALES
    plain, conditioned = (
        hvp_tf.TrustRegion(loss, kl, tf.global_variables(), damping=1e-5, **options)
        for options in ({"cg_iterations": 6}, {"cg_iterations": 2, "preconditioner": "kfac"})
    )
    initialize()
    gradient = session.run(hvp_tf.flat_gradient(loss, plain.params), {x: rows})
    least = gradient @ plain.propose({x: rows})
    for feeds in ({x: rows}, [{x: rows[:2000]}, {x: rows[2000:]}]):
        assert gradient @ conditioned.propose(feeds) > 2 * least
    assert conditioned.step({x: rows * np.nan}).reason is hvp_tf.Reason.NOT_FINITE
    with pytest.raises(hvp_tf.HvpError, match='only preconditioner with a name is "kfac"'):
        hvp_tf.TrustRegion(loss, kl, plain.params, preconditioner="KFAC")
