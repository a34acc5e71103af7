"""A cost whose gradient is nearly the loss's, or exactly."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.optimize.test_costs import REACH, A, B, Linear
from tests.truth import initialize, variable


@pytest.mark.parametrize(
    ("dtype", "angle"), [(np.float32, 4e-3), (np.float32, 1e-4), (float, 1e-8)]
)
def test_the_step_goes_along_the_costs_edge(session, dtype, angle):
    w = variable([0, 0], dtype)
    loss, size = -w[0] - angle * w[1], tf.reduce_sum(w**2)
    region = hvp_tf.TrustRegion(loss, size, [w], max_constraint=1, cost=w[0], max_cost=1e-6)
    initialize()
    assert region.step().accepted
    np.testing.assert_allclose(session.run(w), [0, 0.995], atol=3e-3)


def test_rounding_is_no_angle(session):
    problem = Linear(dtype=np.float32)
    along = np.linalg.solve(A, B) / (B @ np.linalg.solve(A, B))
    for scale in np.linspace(0.1, 3, 30):
        step = problem.region.propose(problem.feed(-REACH / 2, -scale * B))
        np.testing.assert_allclose(step, -REACH / 2 * along, atol=1e-5)
