import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import optimize

import hvp_tf
from hvp_tf import HvpError, methods
from legacy_compat import slim
from tests.truth import assert_close, initialize, normal, values_of, variable


def test_copy_and_blend(session, variable_kind):
    a, b = [variable([1, 2]), variable(3, np.int32)], [variable([5, 10]), variable(7, np.int32)]
    swap, blend = methods.copy_variables(a + b, b + a), methods.blend_variables(a, b, keep=0.75)
    initialize()
    session.run(swap)
    assert values_of(a + b).tolist() == [5, 10, 7, 1, 2, 3]
    session.run(blend)
    assert values_of(a + b).tolist() == [4, 8, 3, 1, 2, 3]
    with pytest.raises(HvpError, match=r"'w:0' is float64 \(2,\).*'wide:0' is float64 \(3,\)"):
        methods.copy_variables(a[:1], [variable([1, 2, 3], name="wide")])
    with pytest.raises(HvpError, match="between 0 and 1"):
        methods.blend_variables(a, b, keep=2)


def test_parameter_noise(session):
    source, target = ([variable(np.full(5000, n), name=name) for name in "uvw"] for n in (3, 0))
    scale = tf.placeholder(tf.float32, [])
    op = methods.perturb_variables(
        target, source, scale=scale, select=lambda v: v is not source[2], seed=1
    )
    initialize()
    draws = []
    for _ in range(2):
        session.run(op, {scale: 0.5})
        draws.extend(session.run(target[:2]))
    assert_close(np.cov(draws), 0.25 * np.eye(4), 0.08)
    assert_close(np.mean(draws, axis=1), [3] * 4, 0.01)
    assert set(values_of([target[2], *source])) == {3}


def test_resets(session, variable_kind):
    a = tf.get_variable("a", initializer=tf.random.normal([], dtype=tf.float64))
    b, kept = tf.get_variable("b", initializer=3 * a), variable(1.0)
    adam = tf.train.AdamOptimizer(0.1)
    train, reset = adam.minimize(a * b * kept), methods.reset_variables([b, a])
    forget = methods.reset_optimizer(adam)
    hvp_tf.initialize_uninitialized()
    fresh = values_of(adam.variables())
    session.run(train)
    before = values_of([a, kept])
    session.run([reset, forget])
    assert session.run(a) != before[0]
    assert (session.run(b), session.run(kept)) == (3 * session.run(a), before[1])
    assert np.array_equal(values_of(adam.variables()), fresh)


def test_a_model_functions_variables_alone(session, tmp_path):
    other, x = variable(1.0), tf.ones([2, 3])
    model = methods.SplitModel(slim.fully_connected, x, 2, normalizer_fn=slim.batch_norm)
    assert (model.params.size, len(model.constants), model.outputs.shape) == (8, 2, (2, 2))
    model.initialize()
    assert hvp_tf.initialize_uninitialized() == [other]
    first = model.params.get()
    tf.train.Saver().save(session, str(tmp_path / "all"))
    lacking = tf.train.Saver(model.params.variables).save(session, str(tmp_path / "some" / "c"))
    hvp_tf.FlatParams([other]).set([5])
    model.initialize()
    with pytest.raises(HvpError, match="moving_mean .* lacks it"):
        model.initialize(checkpoint=lacking)
    assert not np.array_equal(model.params.get(), first)
    model.initialize(checkpoint=tmp_path)
    assert (model.params.get().tolist(), session.run(other)) == (first.tolist(), 5)


@pytest.mark.parametrize("batches", [1, 3])
def test_scipy_fits_a_model_and_leaves_its_variables(session, variable_kind, batches):
    x, y, w = (
        tf.placeholder(tf.float64, [None, 3]),
        tf.placeholder(tf.float64, [None]),
        variable([0.1] * 3),
    )
    rate = tf.reduce_sum(x * w, axis=1)
    distance = tf.reduce_sum((w - tf.stop_gradient(w)) ** 2)
    objective = methods.Objective(
        tf.reduce_mean(tf.exp(rate) - y * rate), [w], constraint=distance, max_constraint=4
    )
    initialize()
    session.graph.finalize()
    rows, truth = normal(20, 3), np.array([0.5, -1, 0.2])
    counts = np.exp(rows @ truth)
    bound = objective.bind(
        [{x: rows[part], y: counts[part]} for part in np.array_split(range(20), batches)]
    )
    for point in normal(2, 3, seed=1) / 3:
        means = np.exp(rows @ point)
        assert bound.value(point) == pytest.approx(np.mean(means - counts * (rows @ point)))
        assert_close(bound.gradient(point), rows.T @ (means - counts) / 20)
        assert_close(bound.hessp(point, truth), rows.T @ (means * (rows @ truth)) / 20)
    assert bound.value([2.2, 0.1, 0.1]) == np.inf > bound.value([2, 0.1, 0.1])
    fit = optimize.minimize(
        bound.value,
        objective.params.get(),
        jac=bound.gradient,
        hessp=bound.hessp,
        method="trust-ncg",
    )
    assert_close(fit.x, truth, 1e-3)
    assert objective.params.get().tolist() == [0.1] * 3
