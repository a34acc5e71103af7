"""A second constraint, against SciPy's general solver."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import optimize

import hvp_tf
from hvp_tf import CostCase, Reason
from tests.eager.support import needs_eager
from tests.truth import assert_close, initialize, normal, variable

ROOT = normal(4, 4)
A, (G, B) = ROOT @ ROOT.T + np.eye(4), normal(2, 4, seed=1)
BOUND = 0.02
# How far the region lets the cost move.
REACH = np.sqrt(2 * BOUND * B @ np.linalg.solve(A, B))


class Linear:
    def __init__(self, bend=0.0, dtype=np.float64, **options):
        self.w = w = variable(np.zeros(4), dtype)
        self.g, self.b, self.excess = (tf.placeholder(dtype, shape) for shape in ([4], [4], []))
        cost = 1 + tf.reduce_sum(self.b * w + bend * w**2)
        self.region = hvp_tf.TrustRegion(
            tf.reduce_sum(self.g * w),
            tf.reduce_sum(w[:, None] * A.astype(dtype) * w) / 2,
            [w],
            max_constraint=BOUND,
            damping=0,
            cost=cost,
            max_cost=1 - self.excess,
            **options,
        )
        initialize()

    def feed(self, excess, g=G, b=B):
        return {self.g: g, self.b: b, self.excess: excess}


def solved(g, constraints):
    inside = {"type": "ineq", "fun": lambda s: BOUND - s @ A @ s / 2}
    found = optimize.minimize(
        lambda s: g @ s, np.zeros(4), constraints=[inside, *constraints], tol=1e-13
    )
    return found.x


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float32, 1e-4)])
def test_each_case(session, dtype, tolerance):
    problem, cases = Linear(dtype=dtype), set()
    for g in (G, -G, B, 0.3 * G - B):
        for excess in REACH * np.array([-2, -0.9, -0.1, 0.1, 0.9, 2]):
            cheap = {"type": "ineq", "fun": lambda s, excess=excess: -excess - B @ s}
            expected = solved(B, []) if excess > REACH else solved(g, [cheap])
            assert_close(-problem.region.propose(problem.feed(excess, g)), expected, tolerance)
            report = problem.region.step(problem.feed(excess, g))
            assert report.accepted
            assert_close(report.cost, 1 + B @ problem.region.params.get())
            is_tight = abs(excess + B @ expected) < 1e-6
            case = CostCase.TIGHT if is_tight else CostCase.SLACK
            assert report.cost_case is (CostCase.RECOVERY if excess > REACH else case)
            cases.add(report.cost_case)
            problem.region.params.set(np.zeros(4))
    assert cases == set(CostCase)


def test_opposite_zero_and_infinite_gradients(session):
    problem, zero = Linear(), np.zeros(4)
    along = np.linalg.solve(A, B) / (B @ np.linalg.solve(A, B))
    for excess, g in [(-REACH / 2, -B), (REACH / 2, -B), (REACH / 2, zero)]:
        assert_close(problem.region.propose(problem.feed(excess, g)), excess * along)
    assert_close(-problem.region.propose(problem.feed(-np.inf)), solved(G, []), 1e-5)
    assert_close(-problem.region.propose(problem.feed(0, b=zero)), solved(G, []), 1e-5)
    for feed, reason in [
        (problem.feed(1, b=zero), Reason.COST_VIOLATED),
        (problem.feed(-1, g=zero), Reason.ZERO_GRADIENT),
        (problem.feed(-1, zero, zero), Reason.ZERO_GRADIENT),
        (problem.feed(0, b=B * np.inf), Reason.NOT_FINITE),
    ]:
        assert problem.region.step(feed).reason is reason
    assert not problem.region.params.get().any()
    with pytest.raises(hvp_tf.HvpError, match="max_cost is NaN"):
        problem.region.step(problem.feed(np.nan))


def test_both_bounds_hold_after_short_solves(session):
    problem = Linear(cg_iterations=2)
    step = -problem.region.propose(problem.feed(REACH / 4, 0.3 * G - B))
    assert_close([step @ A @ step / 2, B @ step], [BOUND, -REACH / 4])


def test_the_line_search_tests_the_cost(session):
    problem = Linear(bend=30.0)
    report = problem.region.step(problem.feed(-REACH / 2, G - B))
    assert report.accepted
    assert report.backtracks > 1
    assert report.cost <= 1 + REACH / 2
    assert "cost" in str(report)
    problem.region.params.set(np.zeros(4))
    assert problem.region.step(problem.feed(0, G - 5 * B)).reason is Reason.COST_VIOLATED


@needs_eager
def test_in_eager_code():
    w, limit = tf.Variable(np.zeros(4)), tf.Variable(-REACH / 2)
    loss, cost = (lambda x, g=g: tf.reduce_mean(x) * tf.reduce_sum(g * w) for g in (G - B, B))
    region = hvp_tf.TrustRegion(
        loss,
        lambda x: tf.reduce_sum(w[:, None] * A * w) / 2,
        [w],
        max_constraint=BOUND,
        damping=0,
        cost=cost,
        max_cost=limit,
    )
    expected = solved(G - B, [{"type": "ineq", "fun": lambda s: -REACH / 2 - B @ s}])
    assert_close(-region.propose([np.zeros(1), np.full(2, 1.5)]), expected, 1e-5)


def test_bad_arguments(session):
    w = variable(1.0)
    for options, message in [
        ({"cost": w}, "both cost and max_cost"),
        ({"max_cost": 1}, "both cost and max_cost"),
        ({"cost": w, "max_cost": "low"}, "max_cost must be a number"),
        ({"cost": w * [1, 2], "max_cost": 1}, "The cost"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            hvp_tf.TrustRegion(-w, w**2, [w], **options)
