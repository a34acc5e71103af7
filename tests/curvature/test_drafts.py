"""A bound operator starts on an untuned product, and stays the same matrix when it is tuned."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.autodiff import linear_map
from hvp_tf.curvature import bound as binding
from tests.truth import assert_close, initialize, variable

X = np.random.RandomState(0).randn(6, 3)
START = np.array([0.3, -0.2, 0.5])


@pytest.fixture
def tunings(monkeypatch):
    calls, tuned = [], linear_map.tuned
    monkeypatch.setattr(linear_map, "tuned", lambda *given: calls.append(1) or tuned(*given))
    monkeypatch.setattr(binding, "_MOST_DRAFTED", 10)
    return calls


def exponential(scale=lambda x: x):
    x, w = tf.placeholder(tf.float64, [None, 3]), variable(START)
    operator = hvp_tf.Hessian(tf.reduce_mean(tf.exp(tf.reduce_sum(scale(x) * w, 1))), [w])
    initialize()
    return operator, x, w


def closed_form(rows, w):
    return rows.T * np.exp(rows @ w) @ rows / len(rows)


def test_it_is_tuned_once_that_is_repaid_and_stays_the_same_matrix(session, tunings):
    operator, x, w = exponential()
    rows = X.copy()
    bound = operator.bind({x: rows})
    session.graph.finalize()
    rows[:] = 0
    w.load([1, 2, 3])
    for _ in range(3):
        assert_close(bound @ np.eye(3), closed_form(X, START))
    assert not tunings
    for _ in range(3):
        assert_close(bound @ np.eye(3), closed_form(X, START))
    assert len(tunings) == 1


def test_the_products_of_all_binds_count(session, tunings):
    operator, x, _ = exponential()
    bounds = [operator.bind({x: X[:count]}) for count in range(1, 7)]
    for count, bound in enumerate(bounds, 1):
        assert_close(bound @ np.eye(3), closed_form(X[:count], START))
    assert len(tunings) == 1
    assert_close(bounds[0] @ np.eye(3), closed_form(X[:1], START))


def test_large_residuals_bring_it_forward(session, tunings, monkeypatch):
    monkeypatch.setattr(binding, "_OP_BYTES", 2**10)
    operator, x, _ = exponential()
    bound = operator.bind({x: np.tile(X, [10_000, 1])})
    assert_close(bound @ START, closed_form(X, START) @ START)
    assert tunings


@pytest.mark.parametrize("reason", ["asked", "built", "batches", "draws"])
def test_what_is_tuned_at_once(session, tunings, reason):
    noisy = reason == "draws"
    operator, x, _ = exponential(
        lambda x: x + 0 * tf.random.normal([3], dtype=x.dtype) if noisy else x
    )
    if reason == "built":
        operator.build()
    bound = operator.bind([{x: X[:3]}, {x: X[3:]}] if reason == "batches" else {x: X})
    if reason == "asked":
        bound.tune()
    assert tunings
    assert_close(bound @ np.eye(3), closed_form(X, START))


@pytest.mark.parametrize("source", ["table", "file"])
def test_tuning_does_not_see_what_has_changed_since_binding(session, tmp_path, source):
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float64, 1.0, -1, -2)
    name, path = tf.constant(0, tf.int64), tmp_path / "scale"
    path.write_text("1")
    scales = {
        "table": table.lookup(name),
        "file": tf.strings.to_number(tf.io.read_file(str(path)), tf.float64),
    }
    operator, x, _ = exponential(lambda x: x * tf.reshape(scales[source], []))
    bound = operator.bind({x: X})
    session.run(table.insert(name, tf.constant(2, tf.float64)))
    path.write_text("2")
    bound.tune()
    assert_close(bound @ np.eye(3), closed_form(X, START))


def test_tuning_keeps_a_draw_that_only_the_loss_reads(session):
    w = variable(START)
    operator = hvp_tf.Hessian(tf.reduce_sum(w**4) + tf.random.normal([], dtype=tf.float64), [w])
    initialize()
    bound = operator.bind({})
    before = bound.losses_after([START])
    bound.tune()
    assert_close(bound.losses_after([START]), before)
