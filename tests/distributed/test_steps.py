"""Workers with their own rows take the step of one process with all of them."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import distributed, spectrum
from hvp_tf.cli import network
from hvp_tf.distributed.faults import GuardedSession
from hvp_tf.runtime.team import team_for
from legacy_compat.garage import ConjugateGradientOptimizer
from tests.distributed.problem import Problem, shard
from tests.distributed.processes import loopback_bytes, run
from tests.truth import assert_close


@dataclasses.dataclass
class Target:
    params: hvp_tf.FlatParams

    def get_params(self):
        return self.params.variables

    def set_param_values(self, values):
        self.params.set(values)


def plain_steps(cluster):
    with cluster.shared(), tf.variable_scope("", use_resource=False):
        problem = Problem(max_constraint=0.03, cg_iterations=5, hidden_cost=1e3)
    rows, region = shard(cluster), problem.region.build()
    feed, thirds = problem.feed(rows), problem.feed(rows[rows % 3 == 0])
    few = shard(cluster, (0, 11))
    return problem, {
        "plain": lambda: region.step(feed),
        "slices": lambda: region.step([problem.feed(part) for part in (rows[:2], rows[2:])]),
        "an empty shard": lambda: region.step(problem.feed(shard(cluster, (0, 11)))),
        "no feeds": lambda: region.step([problem.feed(part) for part in [few] if len(part)]),
        "subsample": lambda: region.step(feed, curvature_feeds=thirds),
    }


def other_steps(cluster):
    with cluster.shared(), tf.variable_scope("", use_resource=True):
        problem = Problem()
    count, params = tf.cast(tf.shape(problem.x)[0], tf.float64), problem.params
    summed = hvp_tf.TrustRegion(
        problem.loss * count,
        problem.kl * count,
        params,
        cg_iterations=5,
        curvature=hvp_tf.Hessian(problem.kl * count, params),
        preconditioner=lambda v: v / np.linspace(1, 3, params.size),
    ).build()
    newton = hvp_tf.HessianFree(
        problem.loss, params, tolerance=1e-13, preconditioner="kfac"
    ).build()
    cost = tf.reduce_mean(problem.x**2) * tf.reduce_sum(params.variables[1] - 9)
    cost -= tf.stop_gradient(cost) - 0.01
    costly = hvp_tf.TrustRegion(
        problem.loss, problem.kl, params, cg_iterations=5, cost=cost, max_cost=0
    ).build()
    drop_in, feed = ConjugateGradientOptimizer(5, 0.1), problem.feed(shard(cluster))
    drop_in.update_opt(problem.loss, Target(params), (problem.kl, 0.01), list(feed))
    drop_in.build()
    return problem, {
        "sum": lambda: summed.step(hvp_tf.Batches([feed], reduction="sum")),
        "cost": lambda: costly.step(feed),
        "K-FAC": lambda: newton.step(feed),
        "drop-in": lambda: drop_in.optimize(list(feed.values())) or drop_in.last_report,
    }


def take_each(cluster, make_steps):
    """The change that each step makes to the parameters, from one start."""
    (problem, steps), rows = make_steps(cluster), shard(cluster)
    with cluster.session() as session, session.as_default():
        start, results = problem.params.get(), {}
        for name, step in steps.items():
            report = step()
            results[name] = report, problem.params.get() - start
            session.mean([0])
            if cluster.is_chief:
                problem.params.set(start)
        mine = np.mean(problem.feed(rows)[problem.x], axis=0)
        results["mean"] = None, session.mean(mine, weight=len(rows))
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("servers", "workers", "steps"), [(2, 3, plain_steps), (1, 2, other_steps)]
)
def test_unequal_shards_take_the_step_of_one_process(servers, workers, steps):
    with tf.Graph().as_default():
        expected = take_each(distributed.Cluster(), steps)
    assert steps is other_steps or expected["plain"][0].backtracks > 0
    for results in run(servers, workers, take_each, steps):
        for name, (report, change) in results.items():
            alone, truth = expected[name]
            assert np.abs(change - truth).max() < 1e-8 * np.abs(truth).max(), name
            if alone:
                assert (report.accepted, report.backtracks) == (True, alone.backtracks), name
                assert report.loss_after == pytest.approx(alone.loss_after, rel=1e-9)


def count_runs(cluster, threads):
    """A step's iterations, passes through the model and runs, with few iterations and with many."""
    with cluster.shared():
        w = tf.get_variable("w", initializer=np.ones(9))
    x, passes, counts = tf.placeholder(tf.float64, [None, 9]), [], []
    counted = tf.py_func(lambda rows: passes.append(1) or rows, [x], tf.float64, stateful=False)
    y = tf.ensure_shape(counted, [None, 9]) * w
    distance = tf.reduce_mean((y - tf.stop_gradient(y)) ** 2)
    regions = [
        hvp_tf.TrustRegion(tf.reduce_mean(y), distance, [w], cg_iterations=n).build()
        for n in (2, 7)
    ]
    config = tf.ConfigProto(inter_op_parallelism_threads=threads)
    with cluster.session(config=config) as session, mock.patch.object(
        GuardedSession, "run", autospec=True, side_effect=GuardedSession.run
    ) as runs:
        for region in regions:
            report = region.step({x: np.logspace(0, 2, 9)[None] + cluster.task_index}, session)
            counts.append((report.iterations, len(passes), runs.call_count))
            passes.clear()
            runs.reset_mock()
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("threads", [0, 1])
def test_a_solve_is_one_run_however_long(threads):
    for few, many in run(1, 2, count_runs, threads):
        assert (few[0], many[0]) == (2, 7)
        assert few[1:] == many[1:]


def spectra(cluster):
    with cluster.shared():
        problem = Problem()
    fisher = hvp_tf.Hessian(problem.kl, problem.params, damping=0.1).build()
    with cluster.session() as session:
        rows = shard(cluster, (0, 11))
        feeds = [problem.feed(rows)] if len(rows) else []
        bound = fisher.bind(feeds, session, joint=True)
        spectrum.trace(bound, products=4)  # The workers must agree on a seed.
        solution = bound.solve(np.ones(bound.shape[0]), max_iterations=3)
        report = hvp_tf.check(fisher, feeds, session, joint=True)
        assert report.ok
        assert report.by_values
        spoilt = problem.feed(rows)
        spoilt[problem.x][rows == 59] = np.nan  # One worker's row.
        assert "not finite" in str(hvp_tf.check(fisher, spoilt, session, joint=True))
        quick = bound.solve(np.ones(bound.shape[0]), max_iterations=99, preconditioner="kfac")
        assert_close(bound @ quick.x, np.ones(bound.shape[0]), 1e-5)
        products = [op for op in session.graph.get_operations() if op.type == "MatMul"]
        assert cluster.num_workers == 1 or all("worker" in op.device for op in products)
        scaled = hvp_tf.Batches(feeds, reduction="sum", weights=[len(rows)] * len(feeds))
        summed = fisher.bind(scaled, session, joint=True) @ solution.x
        columns = bound @ np.eye(bound.shape[0], 2)
        return [spectrum.eigenpairs(bound, 2)[0], solution.x, summed, columns]


@pytest.mark.slow
def test_a_joint_spectrum_solve_and_check_are_those_of_all_the_rows():
    with tf.Graph().as_default():
        expected = spectra(distributed.Cluster())
    for results in run(1, 3, spectra):
        for found, truth in zip(results, expected):
            assert_close(found, truth, 1e-8)


def disagree(cluster):
    with cluster.shared():
        problem = Problem(damping=0.1 + cluster.task_index, exact=True)
    problem.region.build()
    own = tf.Variable(np.ones(2), collections=[tf.GraphKeys.LOCAL_VARIABLES])
    feed, errors = problem.feed(shard(cluster)), []
    with cluster.session() as session:
        start = problem.params.get(session)
        for call in (
            lambda: problem.region.step(feed, session),
            lambda: session.mean(np.ones(2 + cluster.task_index)),
            lambda: session.mean([1.0], weight=0),
            lambda: team_for(session, hvp_tf.FlatParams([*problem.params, own])),
            lambda: problem.region.step({**feed, problem.gains: np.ones((1, 4))}, session),
        ):
            with pytest.raises(hvp_tf.HvpError) as caught:
                call()
            errors.append(str(caught.value))
        assert np.array_equal(problem.params.get(session), start)
        assert session.mean([cluster.task_index]) == 0.5
        if cluster.is_chief:
            with pytest.raises(distributed.ClusterError, match="Worker 1 has finished"):
                session.mean([1.0])
    return errors


@pytest.mark.slow
def test_workers_that_disagree_all_get_an_error_and_write_nothing():
    for settings, calls, weightless, mixed, rows in run(1, 2, disagree):
        assert "at different points" in settings
        assert "shape (2,)" in calls
        assert "worker 1 to take a mean of shape (3,)" in calls
        assert "No worker has any rows" in weightless
        assert "are shared" in mixed
        assert "Cannot tell how many rows" in rows


def traffic(cluster, use_resource):
    """The bytes that the server sends to the worker's ops in one step, with few rows and many."""
    with cluster.shared(), tf.variable_scope("", use_resource=use_resource):
        table = tf.get_variable("table", [3000, 2], tf.float64)
    ids = tf.placeholder(tf.int32, [None])
    outputs = tf.tanh(tf.nn.embedding_lookup(table, ids))
    distance = tf.reduce_mean(tf.square(outputs - tf.stop_gradient(outputs)))
    region = hvp_tf.TrustRegion(tf.reduce_mean(outputs), distance, [table]).build()
    with cluster.session() as session:
        sizes = []
        for rows in (10, 10, 20000):
            before = loopback_bytes()
            assert region.step({ids: np.arange(rows) % 10}, session).accepted
            sizes.append(loopback_bytes() - before)
    return sizes[1:]


@pytest.mark.skipif(not network.can_confine(), reason="Other programs use loopback.")
@pytest.mark.parametrize("use_resource", [False, True])
def test_parameters_cross_once_each_way_and_rows_never(use_resource):
    (sizes,) = run(1, 1, traffic, use_resource)
    assert all(2 * 48000 < size < 2.5 * 48000 for size in sizes), sizes
