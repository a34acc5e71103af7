import gc
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.runtime import sessions
from tests.truth import initialize, normal, variable


def test_gives_what_the_session_gives(session):
    x, count = tf.placeholder(tf.float32, [None]), variable(0.0)
    total = tf.reduce_sum(x)
    fetches = {"twice": [total, total], "pair": (x * 2, total > 0), "op": count.assign_add(1).op}
    initialize()
    for fetch in (fetches, total, x, [], count, tf.as_string(total), total.name):
        for value in (np.float32([1, 2]), np.arange(6, dtype=np.float32)[::2], [3], np.ones(1)):
            found = sessions.run(session, fetch, {x: value})
            assert repr(found) == repr(session.run(fetch, {x: value}))
    assert session.run(count) == 8


def test_raises_what_the_session_raises(session):
    x = tf.placeholder(tf.float32, [2], name="rows")
    checked = tf.check_numerics(x, "spoilt")
    sessions.run(session, checked, {x: np.ones(2, np.float32)})
    with pytest.raises(ValueError, match="Cannot feed value of shape"):
        sessions.run(session, checked, {x: np.ones(3, np.float32)})
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows"):
        sessions.run(session, checked)
    with pytest.raises(tf.errors.InvalidArgumentError, match="spoilt") as caught:
        sessions.run(session, checked, {x: np.float32([1, np.nan])})
    assert caught.value.op is checked.op
    session.close()
    with pytest.raises(RuntimeError, match="closed Session"):
        sessions.run(session, checked, {x: np.ones(2, np.float32)})


def test_respects_a_sessions_own_run(session):
    class Counting(tf.Session):
        runs = 0

        def run(self, *arguments):
            self.runs += 1
            return super().run(*arguments)

    with Counting() as counting:
        assert (sessions.run(counting, tf.constant(3)), counting.runs) == (3, 1)


def test_does_not_keep_a_session_alive(session):
    other = tf.Session()
    sessions.run(other, tf.constant(3))
    other = weakref.ref(other)
    gc.collect()
    assert other() is None


def test_arrays_that_are_fed_without_a_copy_stay_as_they_are(session):
    x, w = tf.placeholder(tf.float64, [None, 3]), variable(normal(3, 1))
    hessian = hvp_tf.Hessian(tf.reduce_sum(tf.matmul(-x, w) ** 2) / 2, [w])
    initialize()
    memory = normal(3 * 2000 + 8)
    for start in range(8):  # One of these is aligned.
        rows = memory[start : start + 6000].reshape(-1, 3)
        expected = rows.T @ rows
        bound = hessian.bind({x: rows})
        np.testing.assert_allclose([bound @ v for v in np.eye(3)], expected)
    np.testing.assert_array_equal(memory, normal(3 * 2000 + 8))
