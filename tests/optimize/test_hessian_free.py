import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Reason
from tests.truth import assert_close, initialize, normal, variable


@pytest.mark.parametrize("gauss_newton", [False, True])
def test_the_first_step_is_the_damped_newton_step(session, gauss_newton):
    x, w = tf.placeholder(tf.float64, [None, 4]), variable(0.3 * normal(4, 1, seed=1))
    outputs, rows, start = tf.tanh(tf.matmul(x, w)), normal(9, 4), 0.3 * normal(4, seed=1)
    options = {"outputs": outputs} if gauss_newton else {}
    loss = tf.reduce_mean((outputs - 0.2) ** 2) / 2
    optimizer = hvp_tf.HessianFree(loss, [w], damping=3, tolerance=1e-12, **options).build()
    initialize()
    session.graph.finalize()
    report = optimizer.step([{x: rows[:2]}, {x: rows[2:]}])

    y = np.tanh(rows @ start)
    bends = (1 - y**2) ** 2 + (0 if gauss_newton else (y - 0.2) * -2 * y * (1 - y**2))
    matrix = rows.T @ (bends[:, None] * rows) / 9 + 3 * np.eye(4)
    step = np.linalg.solve(matrix, rows.T @ ((y - 0.2) * (1 - y**2)) / 9)
    assert_close(optimizer.params.get(), start - step)
    assert (report.accepted, optimizer.damping) == (True, 1.5)
    assert optimizer.step({x: rows}).loss_after < report.loss_after


def test_rosenbrock_from_negative_curvature(session):
    w = variable([0.0, 2.0])
    optimizer = hvp_tf.HessianFree((1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2, [w])
    initialize()
    reports = [optimizer.step() for _ in range(50)]
    assert reports[0].status is hvp_tf.Status.NEGATIVE_CURVATURE
    assert all(report.loss_after <= report.loss_before for report in reports)
    assert_close(optimizer.params.get(), [1, 1])


def test_a_warm_start_gets_further_than_a_cold_one(session):
    w = variable(np.ones(40))
    loss = tf.reduce_sum(np.logspace(-3, 0, 40) * w**2)
    optimizer, losses = hvp_tf.HessianFree(loss, [w], damping=1e-6, cg_iterations=2), []
    for cold in (False, True):
        initialize()
        for _ in range(20):
            if cold:
                optimizer._last_solution[:] = 0
            report = optimizer.step()
        losses.append(report.loss_after)
    assert losses[0] < 0.7 * losses[1]


def test_a_failed_search_keeps_the_point_and_raises_the_damping(session):
    w = variable(0.0)
    optimizer = hvp_tf.HessianFree(-w + tf.log(1e-3 - w) * 0, [w], max_backtracks=2)
    initialize()
    report = optimizer.step()
    assert (report.accepted, report.reason, optimizer.damping) == (False, Reason.NOT_FINITE, 4)
    assert optimizer.params.get() == 0
