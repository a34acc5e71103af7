"""A second constraint, against SciPy's general solver."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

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


def multipliers_at(step, g):
    """The λ and ν for which the Lagrangian is level at `step`."""
    return np.linalg.lstsq(np.c_[A @ step, B], -g, rcond=None)[0]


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


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_the_multipliers_meet_the_kkt_conditions(session, dtype, tolerance):
    problem, cases = Linear(dtype=dtype), set()
    for g in (G, -G, B, -B, 0.3 * G - B):
        for excess in REACH * np.array([-2, -0.9, -0.1, 0, 0.1, 0.9]):
            report = problem.region.step(problem.feed(excess, g))
            problem.region.params.set(np.zeros(4))
            step = -problem.region.propose(problem.feed(excess, g))
            (of_region, of_cost), spare = report.multipliers, [BOUND - step @ A @ step / 2]
            spare.append(-excess - B @ step)
            assert_close(of_region * A @ step + of_cost * B, -g, tolerance)
            assert min(of_region, of_cost) >= 0
            assert min(spare) > -tolerance
            assert np.abs(np.multiply(report.multipliers, spare)).max() < tolerance
            cases.add((of_region > 0, of_cost > 0))
    assert cases == {(True, False), (True, True), (False, True)}
    for feed in (problem.feed(2 * REACH), problem.feed(0, b=B * np.inf)):
        assert problem.region.step(feed).multipliers is None


def test_the_multipliers_with_no_cost(session):
    w, g, bound = variable(np.zeros(4)), tf.placeholder(tf.float64, [4]), tf.constant(BOUND)
    loss, distance = tf.reduce_sum(g * w), tf.reduce_sum(w[:, None] * A * w) / 2
    region = hvp_tf.TrustRegion(loss, distance, [w], max_constraint=bound, damping=0.5)
    initialize()
    expected = np.sqrt(G @ np.linalg.solve(A + np.eye(4) / 2, G) / (2 * BOUND))
    assert region.step({g: 0 * G}).multipliers == (0, 0)
    assert region.step({g: G * np.nan}).multipliers is None
    assert region.step({g: G, bound: 0}).multipliers == (np.inf, 0)
    assert_close(region.step({g: G}).multipliers, [expected, 0])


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
    batches = [np.zeros(1), np.full(2, 1.5)]
    assert_close(-region.propose(batches), expected, 1e-5)
    assert_close(region.step(batches).multipliers, multipliers_at(expected, G - B), 1e-4)


def test_each_process_of_a_team_gets_the_multipliers():
    mailboxes, building = (queue.Queue(), queue.Queue()), threading.Lock()

    def worker(rank):
        def average(array):
            mailboxes[1 - rank].put(array)
            return (array + mailboxes[rank].get(timeout=120)) / 2

        with building, tf.Graph().as_default(), tf.Session().as_default() as session:
            problem = Linear(all_reduce=average)
            problem.region.build()
        feed = problem.feed(REACH / 2, 2 * [G, -B][rank], 2 * rank * B)
        return problem.region.step(feed, session).multipliers

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, [0, 1])
    expected = solved(G - B, [{"type": "ineq", "fun": lambda s: -REACH / 2 - B @ s}])
    assert first == second
    assert_close(first, multipliers_at(expected, G - B), 1e-4)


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
