"""Steps on eager variables."""

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from tests.eager.support import Regression, needs_eager
from tests.truth import assert_close, normal

pytestmark = needs_eager


class Policy:
    def __init__(self):
        self.variables = [tf.Variable(normal(*shape, seed=4) / 2) for shape in [(3, 5), (5, 2)]]

    def log_p(self, observations):
        hidden = tf.tanh(observations @ self.variables[0])
        return tf.nn.log_softmax(hidden @ self.variables[1])

    def loss(self, observations, actions, advantages):
        chosen = tf.gather(self.log_p(observations), actions, batch_dims=1)
        return -tf.reduce_mean(tf.exp(chosen - tf.stop_gradient(chosen)) * advantages)

    def kl(self, observations, actions, advantages):
        log_p = self.log_p(observations)
        old = tf.stop_gradient(log_p)
        return tf.reduce_mean(tf.reduce_sum(tf.exp(old) * (old - log_p), 1))


BATCH = normal(40, 3), np.arange(40) % 2, normal(40, seed=1)


@pytest.mark.parametrize("preconditioner", [None, "kfac"])
def test_the_step_is_that_of_the_graph_form(preconditioner):
    options = {"damping": 0.1, "cg_iterations": 5, "preconditioner": preconditioner}
    with tf.Graph().as_default(), tf.compat.v1.Session():
        policy = Policy()
        inputs = [tf.compat.v1.placeholder(a.dtype, [None, *a.shape[1:]]) for a in BATCH]
        graph = hvp_tf.TrustRegion(
            policy.loss(*inputs), policy.kl(*inputs), policy.variables, **options
        )
        hvp_tf.initialize_uninitialized()
        expected = [(graph.step(dict(zip(inputs, BATCH))), graph.params.get()) for _ in range(2)]
    policy = Policy()
    eager = hvp_tf.TrustRegion(policy.loss, policy.kl, policy.variables, **options).build()
    for report, parameters in expected:
        found = eager.step(BATCH)
        assert (found.accepted, found.route) == (True, hvp_tf.Route.GAUSS_NEWTON)
        assert_close(found.constraint, report.constraint)
        assert_close(eager.params.get(), parameters, 1e-9)


def test_batches_a_sample_settings_and_a_refused_step():
    policy, bound, scale = Policy(), tf.Variable(0.01), tf.constant(np.full(25, 2.0))
    optimizer = hvp_tf.TrustRegion(
        policy.loss,
        policy.kl,
        policy.variables,
        max_constraint=bound,
        damping=0.1,
        cg_iterations=50,
        curvature=hvp_tf.Hessian(policy.kl, policy.variables),
        preconditioner=lambda v: scale * v,
    )
    start, whole = optimizer.params.get(), optimizer.propose(BATCH)
    dataset = tf.data.Dataset.from_tensor_slices(BATCH).batch(16)
    bound.assign(0.04)
    assert_close(optimizer.propose(dataset), 2 * whole)
    assert_close(optimizer.propose(dataset, curvature_feeds=BATCH), 2 * whole)
    assert not optimizer.step((*BATCH[:2], np.nan * BATCH[2])).accepted
    assert np.array_equal(optimizer.params.get(), start)


def test_hessian_free():
    model = Regression()
    model.y = np.tanh(model.x @ [0.5, -0.3, 0.2] + 0.1)
    optimizer = hvp_tf.HessianFree(model.loss, model.variables, outputs=model.outputs, damping=0.1)
    for _ in range(15):
        optimizer.step((model.x, model.y))
    assert_close(optimizer.params.get(), [0.5, -0.3, 0.2, 0.1])
    assert model.traces == 1


@pytest.mark.slow
def test_a_beta_policy():
    tfp = pytest.importorskip("tensorflow_probability", reason="the quick environment lacks it")
    w, (observations, _, advantages) = tf.Variable(normal(3, 2) / 3), BATCH

    def policy(observations):
        return tfp.distributions.Beta(*tf.unstack(1 + tf.nn.softplus(observations @ w), axis=1))

    def loss(observations, actions, advantages, *old):
        log_ratio = policy(observations).log_prob(actions)
        log_ratio -= tfp.distributions.Beta(*old).log_prob(actions)
        return -tf.reduce_mean(tf.exp(log_ratio) * advantages)

    def kl(observations, actions, advantages, *old):
        return tf.reduce_mean(tfp.distributions.Beta(*old).kl_divergence(policy(observations)))

    old = policy(observations)
    batch = (
        observations,
        old.sample(seed=[1, 2]),
        advantages,
        old.concentration1,
        old.concentration0,
    )
    before, report = loss(*batch), hvp_tf.TrustRegion(loss, kl, [w]).step(batch)
    assert loss(*batch) < before
    assert_close(report.constraint, kl(*batch).numpy())
    assert 0.005 < report.constraint <= 0.01
