"""Our optimizer takes the step that garage's real one takes."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from benchmarks import garage_peer
from hvp_tf import Reason, Route
from legacy_compat import garage
from tests.policies import trpo_problem
from tests.truth import assert_close, initialize, variable

pytestmark = pytest.mark.skipif(not garage_peer.SOURCE.exists(), reason=garage_peer.MISSING)


def both_steps(loss, constraint, variables, feed, extra=None, *, groups=None, **options):
    """Checks that the steps agree, and returns our report."""
    target, extra = garage_peer.Target(variables), extra or {}
    start, steps = target.get_param_values(), []
    for module in (garage_peer.load_optimizers(), garage):
        settings = {"cg_iters": 5, "reg_coeff": 0.1, **options}
        if "hvp_approach" in options:
            settings["hvp_approach"] = options["hvp_approach"](module)
        optimizer = module.ConjugateGradientOptimizer(**settings)
        optimizer.update_opt(loss, target, constraint, list(feed), list(extra))
        target.set_param_values(start)
        np.random.seed(3)
        optimizer.optimize(list(feed.values()), tuple(extra.values()), groups)
        measured = [
            f(list(feed.values()), tuple(extra.values()))
            for f in (optimizer.loss, optimizer.constraint_val)
        ]
        steps.append((target.get_param_values() - start, np.ravel(measured), np.random.rand()))
    for ours, theirs in zip(*steps[::-1]):
        assert_close(ours, theirs, 1e-4)
    return optimizer.last_report


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_slices": 7},
        {"subsample_factor": 0.5},
        {"subsample_factor": 0.5, "num_slices": 2},
        {"hvp_approach": lambda module: garage_peer.load_optimizers().PearlmutterHVP()},
    ],
    ids=["plain", "slices", "subsample", "both", "users_approach"],
)
def test_trpo_step(options, session):
    problem = trpo_problem(dtype=np.float32)
    report = both_steps(
        problem.loss, (problem.kl, 0.01), problem.variables, problem.feed, **options
    )
    assert report.accepted
    assert report.route is (Route.CALLBACK if "hvp_approach" in options else Route.GAUSS_NEWTON)


def test_extra_inputs_and_a_constraint_away_from_its_minimum(session):
    problem = trpo_problem(dtype=np.float32, gaussian=False)
    old, weight = list(problem.feed)[-1], tf.placeholder(tf.float32, [1])
    problem.feed[old] = problem.feed[old] + np.float32([0.1, 0])
    # garage slices its extra inputs too. One of a single row survives that only as a full batch.
    report = both_steps(
        problem.loss,
        (weight[0] * problem.kl, 0.05),
        problem.variables,
        problem.feed,
        {weight: np.float32([2])},
    )
    assert (report.accepted, report.route) == (True, Route.HESSIAN)


def test_grouped_subsampling(session):
    w, x, y = (
        variable([0, 0], np.float32),
        tf.placeholder(tf.float32, [None]),
        tf.placeholder(tf.float32, [None]),
    )
    constraint = tf.reduce_mean((w[0] * x) ** 2) + tf.reduce_mean((w[1] * y) ** 2)
    feed = {x: np.arange(1.0, 7.0), y: np.arange(1.0, 5.0)}
    initialize()
    groups = [[feed[x]], [feed[y]]]
    assert both_steps(
        w[0] + w[1], (constraint, 0.01), [w], feed, groups=groups, subsample_factor=0.5
    ).accepted


@pytest.mark.parametrize(
    ("sign", "options", "accepted", "reason", "backtracks"),
    [
        (1, {}, True, Reason.ACCEPTED, 5),
        (1, {"max_backtracks": 2}, False, Reason.CONSTRAINT_VIOLATED, 2),
        (1, {"max_backtracks": 2, "accept_violation": True}, True, Reason.CONSTRAINT_VIOLATED, 2),
        (-1, {"max_backtracks": 1, "accept_violation": True}, True, Reason.CONSTRAINT_VIOLATED, 1),
    ],
    ids=["backtracking", "rejection", "accept_violation", "negative_curvature"],
)
def test_line_search(sign, options, accepted, reason, backtracks, session):
    theta, x = variable([0.0], np.float32), tf.placeholder(tf.float32, [None])
    constraint = tf.reduce_mean(x * (sign * theta**2 / 2 + 1000 * theta**4))
    initialize()
    report = both_steps(-theta[0], (constraint, 0.01), [theta], {x: np.ones(2)}, **options)
    assert (report.accepted, report.reason, report.backtracks) == (accepted, reason, backtracks)
