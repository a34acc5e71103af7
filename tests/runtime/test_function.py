import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import initialize, variable


@pytest.fixture
def x(session):
    return tf.placeholder(tf.float32, [None, 2], name="x")


def test_any_nest_of_outputs(x):
    pair = collections.namedtuple("Pair", "total none")
    f = hvp_tf.compile_function([x], {"a": [pair(tf.reduce_sum(x), None)], "b": (tf.no_op(),)})
    assert f(np.ones((3, 2))) == {"a": [pair(6, None)], "b": (None,)}
    assert hvp_tf.compile_function([], tf.constant(3))() == 3


def test_lazy_built_once_and_retried(x, session):
    attempts = []

    def outputs():
        attempts.append(tf.get_default_graph())
        if len(attempts) == 1:
            raise KeyError("not yet")
        return tf.reduce_sum(x) * tf.constant(2.0)

    f = hvp_tf.compile_function([x], outputs)
    assert not attempts
    with pytest.raises(KeyError, match="not yet"):
        f([[1, 2]])
    with tf.Graph().as_default():
        assert [f([[1, 2]], session=session) for _ in range(2)] == [6, 6]
    assert attempts == [session.graph] * 2


def test_the_session_is_chosen_at_each_call(session):
    w = variable(1.0)
    f = hvp_tf.compile_function([], lambda: 2 * w)
    initialize()
    with tf.Session().as_default() as other:
        w.load(5.0, other)
        assert (f(), f(session=session)) == (10, 2)


def test_finalized_graph(x, session):
    built, late = (hvp_tf.compile_function([x], lambda: x + 1) for _ in range(2))
    built.build()
    session.graph.finalize()
    assert built([[1, 2]]).tolist() == [[2, 3]]
    assert hvp_tf.compile_function([x], lambda: x)([[1, 2]]).tolist() == [[1, 2]]
    with pytest.raises(hvp_tf.HvpError, match=r"\.build\(\)"):
        late([[1, 2]])


def test_bad_calls_name_the_input(x):
    index = tf.placeholder(tf.int32, [], name="index")
    f = hvp_tf.compile_function([x, index], x[index])
    for values, message in [
        ([[[1, 2]]], r"Expected 2 values.*got 1. Missing: \['index:0'\]"),
        ([[[1, 2]], 0, 0], "Expected 2 values.*got 3"),
        ([[1, 2], 0], r"'x:0' has shape \(None, 2\), but its value has shape \(2,\)"),
        ([[[1, 2]], 0.5], "'index:0' is int32"),
        ([None, 0], "'x:0' is not an array of float32"),
        ([x, 0], "'x:0' is not an array of float32"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            f(*values)
    with pytest.raises(hvp_tf.HvpError, match="'x:0' is listed twice"):
        hvp_tf.compile_function([x, x], x)
