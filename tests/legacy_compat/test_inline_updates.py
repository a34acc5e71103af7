"""Baselines and Spinning Up build the update from helpers. That gives TrustRegion's step."""

import gc

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from legacy_compat import baselines as U
from legacy_compat import spinningup
from legacy_compat import stable_baselines as stable
from tests.policies import trpo_problem
from tests.truth import assert_close, initialize, variable

BOUND, DAMPING, ITERATIONS = 0.01, 0.1, 5


def assert_is_trust_regions_step(problem, start, ratio):
    options = {"damping": DAMPING, "cg_iterations": ITERATIONS, "backtrack_ratio": ratio}
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, **options)
    step = region.params.get() - start
    region.params.set(start)
    assert region.step(problem.feed).accepted
    assert_close(step, region.params.get() - start, 1e-4)


def test_baselines_update(session):
    problem = trpo_problem("copy", np.float32)
    variables, inputs, values = problem.variables, list(problem.feed), list(problem.feed.values())
    tangent = tf.placeholder(tf.float32, [None], name="tangent")
    pieces = tf.split(tangent, [U.numel(v) for v in variables])
    slope = tf.add_n(
        [
            tf.reduce_sum(g * tf.reshape(p, U.var_shape(v)))
            for g, p, v in zip(tf.gradients(problem.kl, variables), pieces, variables)
        ]
    )
    product = U.function([tangent, *inputs], U.flatgrad(slope, variables))
    measure = U.function(inputs, [problem.loss, problem.kl])
    get_flat, set_flat = U.GetFlat(variables), U.SetFromFlat(variables)

    def damped(v):
        return product(v, *values) + DAMPING * v

    start, (before, _) = get_flat(), measure(*values)
    direction = U.cg(
        damped, U.function(inputs, U.flatgrad(-problem.loss, variables))(*values), ITERATIONS
    )
    step = direction * np.sqrt(2 * BOUND / (direction @ damped(direction)))
    for halvings in range(10):
        set_flat(start + step / 2**halvings)
        loss, kl = measure(*values)
        if loss < before and kl <= BOUND:
            break
    assert_is_trust_regions_step(problem, start, 0.5)


def test_spinning_ups_update(session):
    problem = trpo_problem("fed", np.float32)
    vector, product = spinningup.hessian_vector_product(problem.kl, problem.variables)
    product += DAMPING * vector
    assign = spinningup.assign_params_from_flat(vector, problem.variables)
    fetches = [
        spinningup.flat_concat(problem.variables),
        spinningup.flat_grad(problem.loss, problem.variables),
    ]

    def damped(v):
        return session.run(product, {**problem.feed, vector: v})

    start, gradient, before = session.run([*fetches, problem.loss], problem.feed)
    direction = U.cg(damped, gradient, ITERATIONS)
    step = direction * np.sqrt(2 * BOUND / (direction @ damped(direction)))
    for backtracks in range(10):
        session.run(assign, {vector: start - 0.8**backtracks * step})
        loss, kl = session.run([problem.loss, problem.kl], problem.feed)
        if loss <= before and kl <= BOUND:
            break
    assert_is_trust_regions_step(problem, start, 0.8)


def test_assigning_from_a_vector_of_unknown_shape(session):
    variables, x = [variable(1.0), variable([2.0, 3.0])], tf.placeholder(tf.float64)
    assign, get_flat = spinningup.assign_params_from_flat(x, variables), U.GetFlat(variables)
    session.run(assign, {x: [4, 5, 6]})
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.run(assign, {x: [7, 8]})
    assert get_flat().tolist() == [4, 5, 6]
    U.SetFromFlat(variables)([0.1, 0.2, 0.3])
    assert get_flat().tolist() == [0.1, 0.2, 0.3]


def test_flatgrad_fills_zeros_and_clips_each_variable(session):
    a, b, unused = variable([0.0, 0.0]), variable(0.0), variable([1.0])
    gradient = U.flatgrad(tf.reduce_sum(a * [3, 4]) + 0.5 * b, [a, b, unused], clip_norm=1.0)
    initialize()
    assert_close(session.run(gradient), [0.6, 0.8, 0.5, 0])


def test_function_arguments(session):
    with tf.name_scope("scope"):
        x, y = (tf.placeholder(tf.int32, [], name) for name in "xy")
    count = variable(0, np.int32)
    f = U.function([x, y], {"sum": 3 * x + y}, updates=[count.assign_add(1)], givens={y: 100})
    initialize()
    assert [f(2)["sum"], f(2, 1)["sum"], f(y=1, x=5)["sum"], session.run(count)] == [106, 7, 16, 3]
    assert U.function([x, y], [x])(4) == [4]
    for arguments, named in [((1, 2, 3), {}), ((1,), {"x": 2}), ((), {"z": 1})]:
        with pytest.raises(TypeError):
            f(*arguments, **named)

    class Doubled:
        def make_feed_dict(self, value):
            return {x: 2 * value}

    assert U.function([Doubled()], x)(4) == 8


@pytest.mark.parametrize(
    ("wanted", "given", "fitted"),
    [
        ([None, 3], (3,), (1, 3)),
        ([None, 1], (4,), (4, 1)),
        ([None], (4, 1), (4,)),
        ([None, 2, 3], (5, 1, 2, 3), (5, 2, 3)),
        ([None, 4], (1024, 1, 4), (1024, 4)),
        ([], (1,), ()),
        ([2, 3], (3, 2), None),
        ([None, 3], (3, 2), None),
        ([None], (2, 2), None),
    ],
)
def test_function_reshapes_but_never_transposes(wanted, given, fitted, session):
    x = tf.placeholder(tf.float32, wanted, name="x")
    if fitted is None:
        with pytest.raises(ValueError, match="'x:0' has shape"):
            U.function([x], x)(np.ones(given))
    else:
        assert U.function([x], x)(np.ones(given)).shape == fitted


def test_initialize_and_sessions():
    with tf.Graph().as_default():
        trained = variable(1.0)
        U.get_session()
        gc.collect()
        first = tf.get_default_session()
        assert U.get_session() is first
        trained.load(7.0)
        fresh = variable(2.0)
        U.initialize()
        assert first.run([trained, fresh]) == [7, 2]
        assert {trained, fresh} <= U.ALREADY_INITIALIZED
        first.close()
        with U.single_threaded_session() as second:
            U.initialize()
            assert second.run([trained, fresh]) == [1, 2]


def test_stable_baselines_helpers_take_a_session():
    with tf.Graph().as_default() as graph:
        with tf.variable_scope("model"):
            w, held = variable([1.0, 2.0]), variable(3.0, trainable=False)
        x, session = tf.placeholder(tf.float64, [2]), stable.make_session(1, graph=graph)
        assert stable.get_trainable_vars("model") == [w]
        assert stable.get_globals_vars("model") == [w, held]
        slope = stable.function([x], [stable.flatgrad(x * w**2, [w])])
        get, put = stable.GetFlat([w], sess=session), stable.SetFromFlat([w], sess=session)
        stable.initialize(sess=session)
    put(2 * get())
    traced = {"options": tf.RunOptions(trace_level=3), "run_metadata": tf.RunMetadata()}
    for options in ({"run_metadata": None}, traced):
        assert_close(slope([1, 10], sess=session, **options), [[4, 80]])
    assert traced["run_metadata"].step_stats.dev_stats
    assert_close(
        stable.conjugate_gradient(f_ax=lambda v: v * [2, 4], b_vec=np.ones(2)), [0.5, 0.25]
    )
    assert [stable.is_image(np.zeros(shape)) for shape in ((8, 8, 3), (8, 8, 2))] == [True, False]
