import gc
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Reason, Route, Status
from tests import truth
from tests.policies import ROWS, trpo_problem
from tests.truth import assert_close, initialize, variable


def region_for(problem, **options):
    return hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, **options)


def step_taken(region, *arguments, **options):
    """The change that an accepted step makes, which is then undone."""
    start = region.params.get()
    assert region.step(*arguments, **options).accepted
    change = region.params.get() - start
    region.params.set(start)
    return change


def test_proposal(variable_kind, session):
    w = variable([0, 0], np.float32)
    bound, damping = tf.placeholder(tf.float32, []), tf.placeholder(tf.float64, [])
    loss, constraint = tf.reduce_sum(w * [2, 8]), tf.reduce_sum(w**2 * [1, 4])
    region = hvp_tf.TrustRegion(loss, constraint, [w], max_constraint=bound, damping=damping)
    initialize()
    assert_close(region.propose({bound: 0.01, damping: 0}), [0.0447214] * 2)
    x = np.array([2 / 4, 8 / 10])
    assert_close(region.propose({bound: 0.5, damping: 2}), x / np.sqrt(x @ [2, 8]))
    assert not region.params.get().any()
    with pytest.raises(hvp_tf.HvpError, match="max_constraint must be finite and 0 or more"):
        region.step({bound: -1, damping: 0})


@pytest.mark.parametrize(("tries", "expected"), [(15, 0.035355), (1, 0), (0, 0)])
def test_backtracking(tries, expected, session):
    theta = variable(0.0)
    constraint = theta**2 / 2 + 1000 * theta**4
    options = {"damping": 0, "backtrack_ratio": 0.5, "max_backtracks": tries}
    initialize()
    report = hvp_tf.TrustRegion(-theta, constraint, [theta], **options).step()
    assert_close(session.run(theta), expected, 1e-5)
    assert (report.accepted, report.backtracks) == (expected > 0, min(tries, 2))
    assert (report.loss_before, report.loss_after) == (0, -session.run(theta))
    assert report.constraint == session.run(constraint)
    if tries == 1:
        assert report.reason is Reason.CONSTRAINT_VIOLATED
        assert "over its bound" in str(report)
    if report.accepted:
        assert report.expected_improvement == pytest.approx(expected, rel=1e-4)
        assert (report.status, report.iterations) == (Status.CONVERGED, 1)


REFUSALS = {
    "zero gradient": (lambda t: (t - 1) ** 2, 1, Reason.ZERO_GRADIENT),
    "negative curvature": (lambda t: t, -1, Reason.NEGATIVE_CURVATURE),
    "NaN gradient": (lambda t: tf.sqrt(t - 1), 1, Reason.NOT_FINITE),
    "NaN loss": (lambda t: t + np.nan, 1, Reason.NOT_FINITE),
    "NaN candidates": (lambda t: t + (t - 1) ** 2.5, 1, Reason.NOT_FINITE),
    "higher candidates": (lambda t: t + 1e6 * (t - 1) ** 2, 1, Reason.NO_IMPROVEMENT),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_step_says_why_and_changes_nothing(case, session):
    loss, sign, reason = REFUSALS[case]
    theta = variable(1.0)
    region = hvp_tf.TrustRegion(loss(theta), sign * (theta - 1) ** 2, [theta])
    initialize()
    report = region.step()
    assert (report.accepted, report.reason, session.run(theta)) == (False, reason, 1)
    if case == "zero gradient":
        assert region.propose().tolist() == [0]
    elif "candidates" not in case:
        with pytest.raises(hvp_tf.HvpError, match="no step to propose"):
            region.propose()


def test_an_exception_in_the_line_search_changes_nothing(session):
    theta = variable(0.0)
    loss = -theta + 0 * tf.check_numerics(tf.log(1e-3 - theta), "too far")
    initialize()
    with pytest.raises(tf.errors.InvalidArgumentError, match="too far"):
        hvp_tf.TrustRegion(loss, theta**2, [theta]).step()
    assert session.run(theta) == 0


@pytest.mark.parametrize("gaussian", [True, False])
@pytest.mark.slow
def test_is_the_dense_natural_gradient(gaussian, session):
    problem = trpo_problem(gaussian=gaussian)
    loss, kl = (
        truth.as_function(t, problem.variables, problem.feed) for t in (problem.loss, problem.kl)
    )
    start = truth.values_of(problem.variables)
    gradient = truth.jacobian(loss, start)[0]
    x = np.linalg.solve(truth.hessian(kl, start) + 0.01 * np.eye(len(start)), gradient)
    report = region_for(problem, cg_iterations=100).step(problem.feed)
    expected = start - 0.8**report.backtracks * np.sqrt(0.02 / (x @ gradient)) * x
    assert_close(truth.values_of(problem.variables) - start, expected - start)
    assert report.route is Route.GAUSS_NEWTON
    assert_close([report.loss_after, report.constraint], [loss(expected), kl(expected)])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"layer_norm": True}, {"recurrent": True}])
def test_every_way_of_writing_the_old_policy(options, session):
    steps = []
    for old in ("fed", "stopped") if options else ("fed", "stopped", "copy"):
        with tf.Graph().as_default(), tf.Session():
            problem = trpo_problem(old, **options)
            steps.append(step_taken(region_for(problem, cg_iterations=5), problem.feed))
    for step in steps[1:]:
        assert_close(step, steps[0], 1e-9)


@pytest.mark.usefixtures("either_batching")
def test_batches_and_subsamples(session):
    problem = trpo_problem()
    region = region_for(problem, cg_iterations=5)
    whole, parts = problem.feed, [problem.rows(0, 7), problem.rows(7, 7), problem.rows(7, ROWS)]
    assert_close(step_taken(region, parts), step_taken(region, whole), 1e-9)
    assert_close(step_taken(region, whole, curvature_feeds=parts), step_taken(region, whole), 1e-9)

    sample = problem.rows(0, 30)
    gradient = session.run(hvp_tf.flat_gradient(problem.loss, problem.variables), whole)
    fisher = hvp_tf.Fisher(problem.kl, problem.variables, damping=0.01)
    x = session.run(hvp_tf.cg(fisher, gradient, max_iterations=5).x, sample)
    expected = np.sqrt(0.02 / (x @ gradient)) * x
    assert_close(region.propose(parts, curvature_feeds=sample), expected, 1e-8)


def test_other_curvature_and_a_preconditioner(session):
    problem = trpo_problem()
    params = hvp_tf.FlatParams(problem.variables)
    options = {"cg_iterations": 60, "damping": 0.1}
    expected = region_for(problem, **options).propose(problem.feed)
    start, scales = params.get(), np.linspace(1, 2, params.size)
    for curvature, route in [
        (hvp_tf.FiniteDifference(problem.kl, params), Route.FINITE_DIFFERENCE),
        (hvp_tf.GaussNewton(problem.kl, params, outputs=problem.outputs), Route.GAUSS_NEWTON),
    ]:
        region = region_for(
            problem, curvature=curvature, preconditioner=lambda r: scales * r, **options
        )
        assert_close(region.propose([problem.rows(0, 9), problem.rows(9, ROWS)]), expected)
        assert_close(region.propose(problem.feed), expected)
        assert region.step(problem.feed).route is route
        params.set(start)


def test_preconditioner_is_used_on_both_paths(session):
    w, x = variable([0.0, 0.0]), tf.placeholder(tf.float64, [None])
    loss, constraint = tf.reduce_sum(w), tf.reduce_mean(x) * tf.reduce_sum(w**2 * [1, 100])
    options = {"damping": 0, "cg_iterations": 1, "preconditioner": lambda r: r / [1, 100]}
    region = hvp_tf.TrustRegion(loss, constraint, [w], **options)
    initialize()
    for feeds in ({x: [1]}, [{x: [1]}] * 2):
        step = region.propose(feeds)
        assert step[0] / step[1] == pytest.approx(100)


def test_all_reduce_gives_the_step_of_one_process(session):
    problem = trpo_problem()
    region = region_for(problem, cg_iterations=5)
    expected = region.params.get() + step_taken(region, problem.feed)
    mailboxes = queue.Queue(), queue.Queue()

    def worker(rank):
        def average(array):
            mailboxes[1 - rank].put(array)
            return (array + mailboxes[rank].get(timeout=120)) / 2

        with building, tf.Graph().as_default() as graph, tf.Session().as_default() as own:
            problem = trpo_problem()
            region = region_for(problem, cg_iterations=5, all_reduce=average).build()
        region.step(problem.rows(rank * ROWS // 2, (rank + 1) * ROWS // 2), own)
        assert own.graph is graph
        return region.params.get(own)

    building = threading.Lock()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, [0, 1])
    np.testing.assert_array_equal(first, second)
    assert_close(first, expected, 1e-10)


@pytest.mark.slow
def test_no_new_ops_and_flat_memory(session):
    problem = trpo_problem("stopped", np.float32)
    region, fisher = region_for(problem), hvp_tf.Fisher(problem.kl, problem.variables)
    start = region.params.get()

    def rounds(count):
        for _ in range(count):
            region.params.set(start)
            assert (fisher.bind(problem.feed) @ region.params.get()).any()
            assert region.step(problem.feed).accepted
        gc.collect()
        return len(gc.get_objects())

    before = rounds(2)
    session.graph.finalize()
    assert rounds(200) < before + 100
    assert region.step([problem.feed] * 2, curvature_feeds=problem.feed).accepted


def test_bad_arguments(session):
    w, other = variable(1.0), variable(1.0)
    for options, message in [
        ({"max_constraint": -1}, "max_constraint"),
        ({"damping": "much"}, "damping must be a number"),
        ({"cg_iterations": 0}, "cg_iterations"),
        ({"backtrack_ratio": 1}, "backtrack_ratio"),
        ({"max_backtracks": 1.5}, "max_backtracks"),
        ({"preconditioner": "jacobi"}, "preconditioner"),
        ({"all_reduce": True}, "all_reduce"),
        ({"curvature": hvp_tf.Hessian(w**2, [w], damping=1)}, "undamped"),
        ({"curvature": hvp_tf.Hessian(w**2, [other])}, "same variables"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            hvp_tf.TrustRegion(-w, w**2, [w], **options)
    initialize()
    with pytest.raises(hvp_tf.HvpError, match="all_reduce must return"):
        hvp_tf.TrustRegion(-w, w**2, [w], all_reduce=lambda array: None).step()
