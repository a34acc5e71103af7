"""A machine with a recent GPU, mocked. A session that hides it is treated as a CPU's."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import normal, variable


@pytest.fixture
def gpu(monkeypatch):
    visible = [object()]
    answers = {
        "list_physical_devices": list(visible),
        "get_visible_devices": visible,
        "get_device_details": {"compute_capability": (9, 0)},
        "tensor_float_32_execution_enabled": True,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(tf.config.experimental, name, lambda *_, a=answer: a, raising=False)
    return visible


def treatment(bind):
    """Whether products are cut into tiles, and whether differences avoid TF32."""
    with tf.Graph().as_default() as graph:
        w, x = variable(normal(3, 2), np.float32), tf.placeholder(tf.float32, [None, 3])
        outputs, start = x @ w, tf.global_variables_initializer()
        loss = tf.reduce_sum(tf.cos(outputs))
        operator = hvp_tf.GaussNewton(loss, [w], outputs=outputs) + hvp_tf.FiniteDifference(
            loss, [w]
        )
        bind(operator, start, {x: normal(8, 3)})
    ops = graph.get_operations()
    is_tiled = any(op.type == "SplitV" and op.get_attr("num_split") == 4 for op in ops)
    return is_tiled, any(op.type == "MatMul" and op.get_attr("T") == tf.float64 for op in ops)


@pytest.mark.parametrize(("count", "expected"), [(0, (True, False)), (1, (False, True))])
@pytest.mark.parametrize("is_monitored", [False, True])
def test_the_sessions_devices_count(gpu, count, expected, is_monitored):
    def bind(operator, start, feed):
        config = tf.ConfigProto(device_count={"GPU": count})
        if is_monitored:
            session = tf.train.MonitoredSession(tf.train.ChiefSessionCreator(config=config))
            session.graph._unsafe_unfinalize()
        else:
            session = tf.Session(config=config)
        session.run(start)
        operator.bind(feed, session)
        session.close()

    assert treatment(bind) == expected


def test_with_no_session_the_visible_devices_count(gpu):
    assert treatment(lambda operator, *_: operator.build()) == (False, True)
    gpu.clear()
    assert treatment(lambda operator, *_: operator.build()) == (True, False)
