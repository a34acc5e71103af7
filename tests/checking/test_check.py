import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.rules.rule import Rule
from hvp_tf.rules.table import RULES
from legacy_compat import slim
from tests.policies import divergence
from tests.truth import initialize, normal, variable


def resnet(feed):
    resnet_v2, images = slim.nets.resnet_v2, tf.placeholder(tf.float32, [None, 8, 8, 3])
    feed[images] = normal(6, 8, 8, 3)
    blocks = [resnet_v2.resnet_v2_block(f"block{i}", 2, 1, stride=i) for i in (1, 2)]
    with slim.arg_scope(resnet_v2.resnet_arg_scope()):
        return tf.reshape(resnet_v2.resnet_v2(images, blocks, 3)[0], [-1, 3])


def attention(feed):
    tokens = tf.placeholder(tf.float32, [None, 4, 8])
    feed[tokens] = normal(6, 4, 8)
    normed = slim.layer_norm(slim.linear(tokens, 8), begin_norm_axis=-1)
    query, key, value = (slim.linear(normed, 8) for _ in range(3))
    mixed = tokens + tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 3), value)
    return slim.linear(tf.reduce_mean(slim.fully_connected(slim.layer_norm(mixed), 8), axis=1), 3)


def embedding(feed):
    words = tf.placeholder(tf.int32, [None, 4])
    feed[words] = np.arange(24).reshape(6, 4) % 7
    table = tf.get_variable("table", [9, 5], partitioner=tf.fixed_size_partitioner(2))
    return slim.linear(tf.tanh(tf.reduce_sum(tf.nn.embedding_lookup(table, words), axis=1)), 3)


def gru_policy(feed):
    steps, lengths = tf.placeholder(tf.float32, [None, None, 3]), tf.placeholder(tf.int32, [None])
    feed.update({steps: normal(6, 5, 3), lengths: [5, 1, 3, 5, 2, 4]})
    cell = tf.nn.rnn_cell.GRUCell(4)
    return slim.linear(tf.nn.dynamic_rnn(cell, steps, lengths, dtype=tf.float32)[1], 3)


@pytest.mark.slow
@pytest.mark.parametrize("network", [resnet, attention, embedding, gru_policy])
def test_real_networks_pass(network, session):
    feed = {}
    logits = network(feed)
    loss = tf.losses.sparse_softmax_cross_entropy([0, 1, 2, 0, 1, 2], logits)
    initialize()
    report = hvp_tf.check(hvp_tf.Hessian(loss, tf.trainable_variables()), feed)
    assert report.ok, str(report)
    assert (report.left_out, "passed" in str(report)) == ((), True)


def test_every_operator_passes_and_adds_ops_once(session):
    logits = tf.matmul(
        tf.nn.relu(tf.matmul(normal(5, 2), variable(normal(2, 4)))), variable(normal(4, 3))
    )
    kl, params = divergence([tf.stop_gradient(logits)], [logits]), tf.trainable_variables()
    loss = tf.reduce_sum(tf.exp(logits))
    operators = [
        hvp_tf.Fisher(kl, params, damping=0.1),
        hvp_tf.GaussNewton(loss, params, outputs=logits),
        hvp_tf.FiniteDifference(loss, params).block(params[:1]),
        hvp_tf.Hessian(tf.reduce_sum(params[0]), params),
    ]
    initialize()
    for _ in range(2):
        reports = [hvp_tf.check(operator) for operator in operators]
        assert [(report.ok, report.left_out) for report in reports] == [(True, ())] * 4
        session.graph.finalize()


@tf.custom_gradient
def skewed(x):
    return tf.reduce_sum(x), lambda dy: dy * tf.cumsum(x)


FAULTS = {
    "random": lambda w: hvp_tf.Hessian(tf.reduce_sum(tf.nn.dropout(1 * w, rate=0.5) ** 2), [w]),
    "not finite, in w:0": lambda w: hvp_tf.Hessian(tf.reduce_sum(tf.sqrt(w)), [w]),
    "not symmetric": lambda w: hvp_tf.FiniteDifference(skewed(1 * w), [w]),
    "disagree": lambda w: hvp_tf.FiniteDifference(tf.reduce_sum(tf.cos(w)), [w], step=30.0),
    "custom gradient": lambda w: hvp_tf.Hessian(skewed(1 * w), [w]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_named(fault, session):
    operator = FAULTS[fault](variable(normal(30)))
    initialize()
    report = hvp_tf.check(operator)
    assert not report.ok
    assert fault in str(report)
    assert fault in ("disagree", "not symmetric") or len(report.problems) == 1


def test_variables_left_out(session):
    w, used, stopped, _ = (variable(1.0, name=name) for name in ("w", "used", "stopped", "idle"))
    initialize()
    report = hvp_tf.check(hvp_tf.Hessian(w**2 * used * tf.stop_gradient(stopped), [w]))
    assert (report.ok, report.left_out) == (True, ("used:0",))
    assert "used:0, which are held constant. Add them to params" in str(report)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("activation", [tf.square, tf.nn.relu])
def test_no_false_alarm_in_half_precision(activation, dtype, session):
    params = [variable(normal(*shape, seed=1) / 3, np.float32) for shape in ((8, 16), (16, 3))]
    first, second = (tf.cast(w, dtype) for w in params)
    hidden = tf.matmul(tf.cast(normal(32, 8), dtype), first)
    hidden = tf.cast(activation(tf.cast(hidden, tf.float32)), dtype)
    logits = tf.cast(tf.matmul(hidden, second), tf.float32)
    loss = tf.losses.sparse_softmax_cross_entropy(np.arange(32) % 3, logits)
    initialize()
    for operator in (
        hvp_tf.Hessian(loss, params),
        hvp_tf.GaussNewton(loss, params, outputs=logits),
    ):
        report = hvp_tf.check(operator)
        assert report.ok, str(report)
        assert report.gradient_error < 0.1


def test_a_copy_that_computes_something_else_is_found(session, monkeypatch):
    w = variable([0.3, 0.4])
    monkeypatch.setitem(RULES, "Sin", Rule(rewrite=lambda op, x: [tf.sin(x) + 1]))
    initialize()
    report = hvp_tf.check(hvp_tf.Hessian(tf.reduce_sum(tf.sin(tf.exp(w))), [w]))
    assert "copy of the loss disagrees" in str(report)
    assert "at fault is Sin op" in str(report)


BEYOND_REPAIR = {
    "extremes": lambda w: tf.reduce_max(w[:2]) * tf.reduce_min(w[:2]),
    "cosine_of_a_norm": lambda w: tf.cos(tf.norm(w)),
    "filled_gap": lambda w: tf.where(tf.equal(w, 0), 1 + 0 * w, tf.sin(w) / (w + 1e-300)),
}


@pytest.mark.parametrize("name", BEYOND_REPAIR)
def test_smooth_losses_that_are_wrong_at_a_kink_are_reported(name, session):
    w = variable(np.zeros(3))
    initialize()
    assert not hvp_tf.check(hvp_tf.Hessian(tf.reduce_sum(BEYOND_REPAIR[name](w)), [w])).ok
