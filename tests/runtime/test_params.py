import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import initialize, normal, variable


@pytest.fixture
def params(variable_kind):
    params = hvp_tf.FlatParams(
        variable(np.zeros(shape), np.float32) for shape in [(), (2,), (2, 3)]
    )
    initialize()
    return params


def test_order_is_list_order_then_row_major(params, session):
    params.set(np.arange(9))
    assert (params.size, params.dtype) == (9, tf.float32)
    assert [v.tolist() for v in session.run(params.variables)] == [
        0,
        [1, 2],
        [[3, 4, 5], [6, 7, 8]],
    ]
    assert params.get().tolist() == list(range(9))
    assert params.get().dtype == np.float32


@pytest.mark.parametrize("length", [8, 10])
def test_wrong_length_writes_nothing(params, length):
    with pytest.raises(ValueError, match=f"9.*{length}"):
        params.set(np.ones(length))
    assert not params.get().any()


def test_variables_do_not_share_the_callers_memory(session):
    params = hvp_tf.FlatParams([variable(np.zeros(64), np.float32, use_resource=True)])
    memory = np.ones(128, np.float32)
    for offset in range(16):  # One of these is aligned, and so would be fed without a copy.
        memory[:] = 1
        params.set(memory[offset : offset + 64])
        memory[:] = 2
        assert (params.get() == 1).all()


@pytest.mark.parametrize("seed", range(5))
def test_round_trips(seed, session):
    random = np.random.RandomState(seed)
    shapes = [random.randint(0, 4, size=random.randint(4)) for _ in range(random.randint(1, 5))]
    params = hvp_tf.FlatParams([variable(np.zeros(shape)) for shape in shapes])
    flat = normal(params.size, seed=seed)
    parts = params.unflatten(flat)
    assert [part.shape for part in parts] == [tuple(shape) for shape in shapes]
    np.testing.assert_array_equal(params.flatten(parts), flat)
    np.testing.assert_array_equal(
        session.run(params.flatten(params.unflatten(tf.constant(flat)))), flat
    )


def test_flatten_takes_sparse_gradients_but_not_missing_ones(params, session):
    gradients = tf.gradients(tf.gather(params.variables[2], [1, 1]), params.variables)
    with pytest.raises(hvp_tf.HvpError, match=r"is None.*flat_gradient"):
        params.flatten(gradients)
    assert session.run(params.flatten([5, [0, 0], gradients[2]])).tolist() == [
        5,
        0,
        0,
        0,
        0,
        0,
        2,
        2,
        2,
    ]
    with pytest.raises(hvp_tf.HvpError, match=r"shape \(2, 3\), but has \(3, 2\)"):
        params.flatten([5, [0, 0], np.zeros((3, 2))])


def test_bad_lists(session):
    single, double = variable(1, np.float32, "single"), variable(1, name="double")
    with tf.Graph().as_default():
        foreign = variable(1, np.float32)
    for variables, message in [
        ([], "empty"),
        ([single, single], "'single:0' is listed twice"),
        ([single, double], "'single:0' is float32 but 'double:0' is float64"),
        ([variable(1, np.int32)], "int32"),
        ([single, foreign], "different graphs"),
        ([2 * single], "Expected a variable"),
        (None, "Expected a list of variables"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            hvp_tf.FlatParams(variables)


def test_sessions(params):
    with tf.Session(graph=tf.Graph()) as other, pytest.raises(
        hvp_tf.HvpError, match="another graph"
    ):
        params.get(other)


def test_monitored_hooks_see_no_step():
    class Counter(tf.train.SessionRunHook):
        runs = 0

        def before_run(self, run_context):
            self.runs += 1

    with tf.Graph().as_default():
        params, counter = hvp_tf.FlatParams([variable([1.0])]).build(), Counter()
        with tf.train.MonitoredSession(hooks=[counter]) as session:
            params.set([3.0], session)
            assert (params.get(session).tolist(), counter.runs) == ([3], 0)
            with pytest.raises(hvp_tf.HvpError, match="no default session"):
                params.get()


@pytest.mark.slow
def test_fresh_process_with_its_own_keras_and_no_global_change():
    """Keras 3 on TensorFlow 2, which the rest of the suite switches off."""
    script = """
import logging, numpy as np, tensorflow as tf
from absl import flags
state = lambda: (tf.executing_eagerly(), set(flags.FLAGS), list(logging.root.handlers))
before = state()
import hvp_tf
assert state() == before
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    layer = tf.keras.layers.Dense(1)
    loss = tf.reduce_sum(layer(tf.constant([[3.0]])) ** 2) / 2
    assert len(hvp_tf.initialize_uninitialized(variables=layer.weights)) == 2
    params = hvp_tf.FlatParams(layer.trainable_weights)
    params.set([1, 2])
    assert session.run(params.flatten(layer.weights)).tolist() == [1, 2]
    assert session.run(params.substitute([0, 4], loss)) == 8
    assert session.run(hvp_tf.hvp(loss, params, [1, 0])).tolist() == [9, 3]
"""
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
