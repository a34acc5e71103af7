"""A custom gradient that is its function's derivative is exact to second order."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow_probability as tfp

import hvp_tf
from benchmarks.garage_peer import Target
from legacy_compat import garage
from tests import truth
from tests.autodiff.test_refusals import opaque_cube
from tests.truth import assert_close, initialize, normal, variable

tfd = tfp.distributions
SHARES, COUNTS = np.array([0.2, 0.5, 0.9]), np.array([0.0, 3, 7])


@tf.custom_gradient
def product(a, b):
    return a * b, lambda dy: (dy * b, dy * a)


@tf.custom_gradient
def stable_softplus(x):
    e = tf.exp(x)
    return tf.log(1 + e), lambda dy: dy * (1 - 1 / (1 + e))


@tf.custom_gradient
def exp_from_its_result(x):
    y = tf.exp(x)
    return y, lambda dy: dy * y


def recomputed(x):
    with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
        return tf.recompute_grad(lambda y: tf.sin(y) * y)(x)


def beta(x):
    return tfd.Beta(tf.exp(x), 9 + tf.exp(-x))


FUNCTIONS = {
    "beta": lambda x: beta(x).log_prob(SHARES),
    "beta_kl": lambda x: tfd.kl_divergence(beta(x), beta(x * x)) + beta(x).entropy(),
    "student": lambda x: tfd.StudentT(2 + tf.exp(x), x, tf.exp(x)).log_prob(SHARES),
    "negative_binomial": lambda x: tfd.NegativeBinomial(tf.exp(x), x).log_prob(COUNTS),
    "softplus_bijector": lambda x: tfp.bijectors.Softplus().forward(x),
    "its_inverse": lambda x: tfp.bijectors.Softplus().inverse(tf.exp(x)),
    "recompute_grad": recomputed,
    "swish": tf.nn.swish,
    "reads_an_intermediate": stable_softplus,
    "reads_its_result": exp_from_its_result,
    "one_argument_twice": lambda x: product(x, x),
}


def in_loop(function, x):
    return tf.scan(lambda y, _: tf.sin(function(y)), tf.zeros(2), x)


def in_function(function, x):
    return tf.function(function, autograph=False)(x)


def assert_exact(loss, w):
    initialize()
    session = tf.get_default_session()
    slopes = truth.jacobian(truth.as_function(loss, [w]), truth.values_of([w]))[0]
    assert_close(session.run(hvp_tf.flat_gradient(loss, [w])), slopes)
    truth.assert_is_hessian_product(lambda v: hvp_tf.hvp(loss, [w], v), loss, [w], tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_exact(name, session):
    w = variable([0.0, -0.7, 1.1])
    assert_exact(tf.reduce_sum(tf.sin(FUNCTIONS[name](1 * w))), w)


@pytest.mark.slow
@pytest.mark.parametrize("place", [in_loop, in_function])
@pytest.mark.parametrize(
    "name",
    [
        *("softplus_bijector", "swish", "reads_an_intermediate", "reads_its_result"),
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("beta", "recompute_grad")),
    ],
)
def test_exact_in_loops_and_functions(name, place, control_flow, session):
    w = variable([0.0, -0.7, 1.1])
    assert_exact(tf.reduce_sum(tf.sin(place(FUNCTIONS[name], 1 * w))), w)


@pytest.mark.parametrize("name", ["swish", "softplus_bijector", "beta", "recompute_grad"])
def test_exact_from_a_checkpoint(name):
    with tf.Graph().as_default():
        tf.reduce_sum(tf.sin(FUNCTIONS[name](1 * variable([0.0, -0.7, 1.1]))), name="loss")
        saved = tf.train.export_meta_graph()
    # Another process would not have these gradients.
    for node in saved.graph_def.node:
        if "_gradient_op_type" in node.attr:
            node.attr["_gradient_op_type"].s += b"-lost"
    with tf.Graph().as_default() as graph, tf.Session():
        tf.train.import_meta_graph(saved)
        assert_exact(graph.get_tensor_by_name("loss:0"), *tf.trainable_variables())


def test_a_stopped_argument_stays_stopped(variable_kind, session):
    w = variable(3.0)
    h = tf.identity(w)
    loss = product(tf.stop_gradient(h), h)
    initialize()
    assert session.run(hvp_tf.flat_gradient(loss, [w])).tolist() == [3]
    assert session.run(hvp_tf.hvp(loss**2, [w], [1])).tolist() == [18]


SURROGATES = {
    "reversed": lambda x: (tf.identity(x), lambda dy: -dy),
    "clipped": lambda x: (tf.identity(x), lambda dy: tf.clip_by_value(dy, -1, 1)),
    "straight_through": lambda x: (tf.round(x), lambda dy: dy),
    "slightly_off": lambda x: (tf.sin(x), lambda dy: 1.01 * dy * tf.cos(x)),
}


@pytest.mark.parametrize("name", SURROGATES)
def test_a_surrogate_is_refused_at_second_order_alone(name, session):
    w = variable([0.7, -1.2])
    loss = tf.reduce_sum(tf.custom_gradient(SURROGATES[name])(1 * w) ** 2)
    initialize()
    assert_close(*session.run([hvp_tf.flat_gradient(loss, [w]), *tf.gradients(loss, w)]))
    with pytest.raises(hvp_tf.UnsupportedOpError, match="not its function's derivative"):
        hvp_tf.Hessian(loss, [w]).bind() @ [1, 0]
    assert np.isfinite(hvp_tf.FiniteDifference(loss, [w]).bind() @ [1, 0]).all()


@pytest.mark.parametrize("place", [tf.map_fn, in_function])
def test_a_surrogate_in_a_loop_or_function_is_followed(place, control_flow, session):
    w = variable([0.7, -1.2])
    loss = tf.reduce_sum(place(tf.custom_gradient(SURROGATES["slightly_off"]), 1 * w))
    initialize()
    assert_close(session.run(hvp_tf.flat_gradient(loss, [w])), 1.01 * np.cos([0.7, -1.2]))
    with pytest.raises(hvp_tf.UnsupportedOpError, match="not its function's derivative"):
        hvp_tf.Hessian(loss, [w]).bind() @ [1, 0]


@pytest.mark.slow
def test_a_beta_policy_steps(session):
    x, w = normal(20, 3), variable(0.3 * normal(3, 2, seed=1), np.float32)
    policy = tfd.Beta(*tf.unstack(1 + tf.nn.softplus(tf.matmul(np.float32(x), w)), axis=1))
    initialize()
    old = tfd.Beta(*session.run([policy.concentration1, policy.concentration0]))
    actions = np.linspace(0.1, 0.9, 20, dtype=np.float32)
    loss = -tf.reduce_mean(tf.exp(policy.log_prob(actions) - old.log_prob(actions)) * x[:, 0])
    kl = tf.reduce_mean(tfd.kl_divergence(old, policy))
    before = session.run(loss)
    assert hvp_tf.TrustRegion(loss, kl, [w]).step().accepted
    assert session.run(loss) < before
    assert 0.003 < session.run(kl) <= 0.01


def test_objective_refuses_only_what_it_is_asked_for(session):
    w = variable([2.0])
    initialize()
    objective = hvp_tf.methods.Objective(tf.reduce_sum(opaque_cube(1 * w)), [w]).bind()
    assert objective.gradient([3.0]).tolist() == [27]
    with pytest.raises(hvp_tf.UnsupportedOpError, match="plain ops") as refusal:
        objective.hessp([3.0], [1.0])
    assert "FiniteDifference" not in str(refusal.value)


def opaque_problem():
    w = variable([1.0])
    kl = tf.reduce_sum((opaque_cube(1 * w) - 1) ** 2) / 2
    initialize()
    return w, -tf.reduce_sum(w), kl


def test_the_way_out_of_a_step_works(session):
    w, loss, kl = opaque_problem()
    with pytest.raises(hvp_tf.UnsupportedOpError, match=r"curvature=hvp_tf.FiniteDifference"):
        hvp_tf.TrustRegion(loss, kl, [w]).step()
    step = hvp_tf.TrustRegion(loss, kl, [w], curvature=hvp_tf.FiniteDifference(kl, [w]))
    assert step.step().accepted
    assert 0.003 < session.run(kl) <= 0.01


def test_the_way_out_of_the_drop_in_works(session):
    w, loss, kl = opaque_problem()

    def optimize(**options):
        optimizer = garage.ConjugateGradientOptimizer(**options)
        optimizer.update_opt(loss, Target([w]), (kl, 0.01), [])
        optimizer.optimize([])

    with pytest.raises(hvp_tf.UnsupportedOpError, match=r"FiniteDifferenceHVP\(\) as the"):
        optimize()
    optimize(hvp_approach=garage.FiniteDifferenceHVP())
    assert 0.003 < session.run(kl) <= 0.01
