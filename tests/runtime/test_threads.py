"""Threads with their own graphs are independent, and calls on one object take turns."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import assert_close, control_flow_version, initialize, variable


@pytest.fixture(autouse=True)
def _switch_threads_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def at_once(work, count):
    barrier = threading.Barrier(count)

    def start(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


@pytest.mark.slow
def test_own_graphs_with_v2_loops():
    seen = set()

    def watch(op):  # It is called for each op that is added.
        seen.add(tf.control_flow_v2_enabled())
        return ""

    def bind(index):
        with tf.Graph().as_default(), tf.device(watch), tf.Session():
            w = variable([1.0 + index, 2.0])
            _, cubes = tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x * w), [0, w + 0])
            initialize()
            return hvp_tf.Hessian(tf.reduce_sum(cubes), [w]).bind() @ np.eye(2)

    with control_flow_version(True):
        found = at_once(bind, 3)
        assert seen == {True} == {tf.control_flow_v2_enabled()}
    assert_close(found, [np.diag([6.0 + 6 * index, 12]) for index in range(3)])


@pytest.mark.parametrize("make", ["TrustRegion", "HessianFree"])
def test_no_step_is_lost(make, session):
    w = variable([0.0])
    loss, moved = -tf.reduce_sum(w), tf.reduce_sum((w - tf.stop_gradient(w)) ** 2) / 2
    if make == "TrustRegion":
        optimizer = hvp_tf.TrustRegion(loss, moved, [w], max_constraint=0.5, damping=3.0)
    else:
        optimizer = hvp_tf.HessianFree(loss, [w])
    initialize()
    reports = at_once(lambda _: [optimizer.step(session=session) for _ in range(10)], 2)
    assert all(report.accepted for each in reports for report in each)
    # A linear loss halves the damping in each step.
    assert_close(session.run(w), [20 * 0.5 if make == "TrustRegion" else 2**20 - 1])


def test_first_steps_of_several_optimizers_in_one_graph(session):
    variables = [variable([0.0]) for _ in range(3)]
    regions = [
        hvp_tf.TrustRegion(-w[0], w[0] ** 2 / 2, [w], max_constraint=0.5, damping=3.0)
        for w in variables
    ]
    initialize()
    assert all(at_once(lambda index: regions[index].step(session=session).accepted, 3))
    assert_close(session.run(variables), np.full((3, 1), 0.5))


def test_one_bound_operator_has_one_mask(session):
    x, w = tf.placeholder(tf.float64, [None, 100]), variable(np.ones(100))
    loss = tf.reduce_mean(tf.nn.dropout(x * w, rate=0.5) ** 2)
    initialize()
    bound = hvp_tf.Hessian(loss, [w]).bind([{x: np.ones((2, 100))}] * 8)
    first, *others = at_once(lambda _: bound @ np.ones(100), 4)
    assert len(set(first)) > 3
    assert all(np.array_equal(first, other) for other in others)


def test_threads_that_meet_in_all_reduce_share_one_optimizer(session):
    barrier, posted = threading.Barrier(2, timeout=60), {}

    def average(array):
        posted[threading.get_ident()] = array
        barrier.wait()
        mean = sum(posted.values()) / 2
        barrier.wait()
        return mean

    x, w = tf.placeholder(tf.float64, []), variable([0.0])
    options = {"max_constraint": 0.5, "damping": 3.0, "all_reduce": average}
    region = hvp_tf.TrustRegion(-x * w[0], w[0] ** 2 / 2, [w], **options)

    def step(index):
        with tf.Session(graph=w.graph) as own:
            own.run(w.initializer)
            assert region.step({x: [3, -1][index]}, own).accepted
            return own.run(w)

    assert_close(at_once(step, 2), [[0.5], [0.5]])
