"""Least-squares steps, against dense float64 ones and closed forms."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Reason, Route
from hvp_tf.autodiff import per_example
from hvp_tf.optimize import levenberg_marquardt as lm
from hvp_tf.solvers.solution import Stopping
from tests import truth
from tests.distributed.problem import shard
from tests.distributed.processes import run
from tests.eager.support import needs_eager
from tests.truth import assert_close, initialize, normal, variable, weights


@pytest.fixture
def uncorrected(monkeypatch):
    monkeypatch.setattr(lm, "_CORRECTIONS", 0)


@pytest.fixture
def looped(monkeypatch):
    """The rows that the loop over rows has visited."""
    seen, row = [], per_example.RowGradients._row

    def spy(self, index):
        return row(
            self, tf.reshape(tf.py_func(lambda i: seen.append(i) or i, [index], tf.int32), [])
        )

    monkeypatch.setattr(per_example.RowGradients, "_row", spy)
    return seen


class Line:
    """x·w − y, with five weights."""

    def __init__(self, dtype=np.float64, **options):
        self.x, self.y = tf.placeholder(dtype, [None, 5]), tf.placeholder(dtype, [None, 1])
        self.w = variable(np.zeros((5, 1)), dtype)
        self.optimizer = hvp_tf.LevenbergMarquardt(self.x @ self.w - self.y, [self.w], **options)

    def feed(self, x, y):
        return {self.x: x, self.y: np.reshape(y, [-1, 1])}

    def step(self, feeds, damping=1.0, **options):
        """From zero."""
        self.optimizer.params.set(np.zeros(5))
        self.optimizer.damping = damping
        return self.optimizer.step(feeds, **options), self.optimizer.params.get()


def ridge(x, y, damping=1.0):
    return np.linalg.solve(x.T @ x + damping * np.eye(x.shape[1]), x.T @ y)


def fit(optimizer, feeds=None, most=200):
    reports = [optimizer.step(feeds)]
    while reports[-1].accepted:
        assert len(reports) < most
        reports.append(optimizer.step(feeds))
    return reports


def assert_takes_the_dense_step(terms, feed, route, damping=30.0):
    variables = tf.trainable_variables()
    flat = tf.concat([tf.reshape(term, [-1]) for term in tf.nest.flatten(terms)], 0)
    optimizer = hvp_tf.LevenbergMarquardt(terms, variables, damping=damping)
    initialize()
    function, start = truth.as_function(flat, variables, feed), truth.values_of(variables)
    move = ridge(truth.jacobian(function, start), function(start), damping)
    losses = [np.sum(function(point) ** 2) / 2 for point in (start, start - move)]
    report = optimizer.step(feed)
    assert (report.accepted, report.backtracks, report.route) == (True, 0, route)
    assert_close(start - optimizer.params.get(), move)
    assert_close([report.loss_before, report.loss_after], losses)


def test_each_form_gives_ridge_regression_in_a_finalised_graph(session, monkeypatch):
    monkeypatch.setattr(lm, "_SLICE_SIZE", 15)
    monkeypatch.setattr(lm, "_STOPPING", Stopping(50, relative=1e-12))
    line = Line()
    line.optimizer.build()
    session.graph.finalize()
    for rows, most, route in [
        (1, 99, Route.DUAL),
        (4, 20, Route.DUAL),
        (4, 19, Route.GAUSS_NEWTON),
        (5, 25, Route.NORMAL_EQUATIONS),
        (11, 99, Route.NORMAL_EQUATIONS),
        (11, 25, Route.NORMAL_EQUATIONS),
        (11, 24, Route.GAUSS_NEWTON),
    ]:
        monkeypatch.setattr(lm, "_MOST_NUMBERS", most)
        x, y = normal(rows, 5), normal(rows, seed=1)
        parts = [line.feed(x[part], y[part]) for part in (slice(1), slice(0), slice(1, None))]
        for feeds in (line.feed(x, y), parts, hvp_tf.Batches(parts)):
            report, w = line.step(feeds, damping=0.3)
            assert (report.reason, report.route) == (Reason.ACCEPTED, route)
            assert_close(w, ridge(x, y, 0.3), 1e-9)
            assert_close(
                [report.loss_before, report.loss_after], np.sum([y**2, (x @ w - y) ** 2], 1) / 2
            )
            assert line.optimizer.damping == pytest.approx(0.1)


def test_weighted_batches_and_a_sample(session, monkeypatch):
    monkeypatch.setattr(lm, "_STOPPING", Stopping(50, relative=1e-12))
    line, x, y = Line(), normal(8, 5), normal(8, seed=1)
    parts, roots = [line.feed(x[:2], y[:2]), line.feed(x[2:], y[2:])], np.repeat([3, 1], [2, 6])
    _, w = line.step(hvp_tf.Batches(parts, weights=[9, 1], reduction="sum"))
    assert_close(w, ridge(roots[:, None] * x, roots * y))
    with pytest.raises(hvp_tf.HvpError, match='reduction="sum"'):
        line.step(hvp_tf.Batches(parts, weights=[9, 1]))
    report, w = line.step(parts, damping=9, curvature_feeds=parts[1])
    assert report.route is Route.GAUSS_NEWTON
    assert_close(w, np.linalg.solve(x[2:].T @ x[2:] + 9 * np.eye(5), x.T @ y))


@pytest.mark.parametrize("rows", [4, 12])
def test_a_stream_must_keep_its_order(session, rows):
    line, x, y, order = Line(), normal(12, 5), normal(12, seed=1), np.arange(12)

    class Stream:
        shuffles = False

        def __iter__(self):
            order[:] = np.roll(order, int(self.shuffles))
            return iter([line.feed(x[part], y[part]) for part in order.reshape(-1, rows)])

    assert_close(line.step(Stream())[1], ridge(x, y))
    Stream.shuffles = True
    with pytest.raises(hvp_tf.HvpError, match="Turn shuffling off"):
        line.step(Stream())


def test_a_mask_may_change_the_number_of_residuals(session):
    w = variable(0.0)
    gaps = np.array([1.0, 2.0, 9.0]) - w
    assert_takes_the_dense_step(tf.boolean_mask(gaps, gaps > 0), {}, Route.NORMAL_EQUATIONS, 1.0)
    assert_close(session.run(w), 3)


def test_why_it_stops(session):
    line, x, y = Line(), normal(8, 5), normal(8, seed=1)
    for rows, targets, reason in [
        (x[:0], y[:0], Reason.ZERO_GRADIENT),
        (x, 0 * y, Reason.ZERO_GRADIENT),
        (0 * x[:2], y[:2], Reason.ZERO_GRADIENT),
        (x, y * np.nan, Reason.NOT_FINITE),
        (x[:2] * np.nan, y[:2], Reason.NOT_FINITE),
        (x * 1e200, y, Reason.NOT_FINITE),
    ]:
        report, w = line.step(line.feed(rows, targets))
        assert (report.accepted, report.reason, line.optimizer.damping) == (False, reason, 1)
        assert not w.any()
    assert fit(line.optimizer, line.feed(x, y))[-1].reason is Reason.NO_IMPROVEMENT
    assert_close(line.optimizer.params.get(), ridge(x, y, 0), 1e-7)


@pytest.mark.parametrize("rows", [3, 9])
def test_any_rank_scale_and_first_damping(session, rows):
    line, x, y = Line(), normal(rows, 2) @ normal(2, 5, seed=2), normal(rows, seed=1)
    for scale, damping in [(1, 1), (1e-12, 1), (1e12, 1), (1, 1e30), (1, 1e-30)]:
        line.step(line.feed(scale * x, scale * y), damping)
        fit(line.optimizer, line.feed(scale * x, scale * y))
        assert_close(x @ line.optimizer.params.get(), x @ np.linalg.pinv(x, 1e-9) @ y)


def test_float32_survives_a_squared_condition(session):
    line, x = Line(np.float32), np.float32(np.vander(np.linspace(1, 2, 50), 5))
    assert np.linalg.cond(x) ** 2 > 100 / np.finfo(np.float32).eps
    y = np.float32(np.sin(9 * x[:, 3]))
    report, w = line.step(line.feed(x, y), damping=1e-9)
    assert report.backtracks == 0
    assert_close(w, ridge(np.float64(x), np.float64(y), 1e-9), 1e-2)


def test_a_rejection_factors_again_without_a_new_jacobian(session, uncorrected, looped):
    w = variable([9.0])
    optimizer = hvp_tf.LevenbergMarquardt(tf.log(w[:1] + w[::-1]), [w], damping=1e-3)
    initialize()
    report = optimizer.step()
    # Until the damping is 2·4·8 times as great, the step leaves the logarithm's domain.
    assert (report.backtracks, len(looped)) == (3, 1)
    assert_close(optimizer.params.get(), [9 - np.log(18) / 9 / (1 / 81 + 0.064)])


def test_corrections_follow_a_curved_valley(session, monkeypatch):
    w = variable([-1.2, 1.0])
    optimizer = hvp_tf.LevenbergMarquardt([100 * (w[1] - w[0] ** 2), 1 - w[0]], [w])
    steps = []
    for corrections in (lm._CORRECTIONS, 0):
        monkeypatch.setattr(lm, "_CORRECTIONS", corrections)
        initialize()
        optimizer.damping = 1
        steps.append(len(fit(optimizer)))
        assert_close(optimizer.params.get(), [1, 1], 1e-12)
    assert steps[0] < steps[1] / 2


@pytest.mark.parametrize(
    ("rows", "route"),
    [(2, Route.DUAL), pytest.param(7, Route.NORMAL_EQUATIONS, marks=pytest.mark.thorough)],
)
def test_a_nest_with_derivatives_columns_and_unused_variables(
    session, uncorrected, looped, monkeypatch, rows, route
):
    monkeypatch.setattr(lm, "_SLICE_SIZE", 3 * 17)
    x, edge = (tf.placeholder(tf.float64, [None, 2]) for _ in range(2))
    first, bias, last, _ = weights(2, 3), weights(3), weights(3, 2), weights(2)
    inside, outside = (tf.tanh(points @ first + bias) @ last for points in (x, edge))
    terms = {"slopes": tf.gradients(inside, x)[0] - x, "edge": (tf.reshape(outside, [-1]), x[:, 0])}
    assert_takes_the_dense_step(terms, {x: normal(rows, 2), edge: normal(4, 2, seed=1)}, route)
    assert not looped


@pytest.mark.parametrize("times", [1, 4])
def test_rows_that_meet_only_in_some_runs(session, uncorrected, looped, times):
    """One time for all the points makes its slope a sum over them."""
    x, t = (tf.placeholder(tf.float64, [None, 1]) for _ in range(2))
    u = tf.tanh(x @ weights(1, 1) + t @ weights(1, 1))
    feed = {x: normal(4, 1), t: normal(times, 1, seed=1)}
    assert_takes_the_dense_step(tf.gradients(u, t)[0] - x, feed, Route.NORMAL_EQUATIONS)
    assert bool(looped) == (times == 1)


SELECTIONS = {
    "the interior": (lambda u, slope, x: slope[2:] - x[2:], False),
    "one column of the edge": (lambda u, slope, x: tf.sin(u[1:3, 1:]) - x[1:3, :1], False),
    "backwards": (lambda u, slope, x: u[::-1] * x, False),
    "a sum of columns": (lambda u, slope, x: tf.reduce_sum(u[1:4], 1), False),
    "a sum of rows": (lambda u, slope, x: tf.reduce_sum(u[1:3], 0), True),
    "one row for all": (lambda u, slope, x: u[4 : tf.shape(x)[0]] - x, True),
    "one row's columns": (lambda u, slope, x: u[2], True),
    "two slices": (lambda u, slope, x: u[1:] - u[:-1], True),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_terms_that_select_rows(session, uncorrected, looped, monkeypatch, name):
    monkeypatch.setattr(lm, "_SLICE_SIZE", 2 * 4)
    x, (term, takes_loop) = tf.placeholder(tf.float64, [None, 2]), SELECTIONS[name]
    u = tf.tanh(x @ weights(2, 2))
    terms = [term(u, tf.gradients(u, x)[0], x), tf.zeros([4], tf.float64)]
    assert_takes_the_dense_step(terms, {x: normal(5, 2)}, Route.NORMAL_EQUATIONS)
    assert bool(looped) == takes_loop


@pytest.mark.slow
def test_rows_that_interact_joined_terms_and_a_prior(session, uncorrected, looped, monkeypatch):
    monkeypatch.setattr(lm, "_SLICE_SIZE", 3 * 4)
    x, w = tf.placeholder(tf.float64, [None, 2]), weights(2, 2)
    y = tf.tanh(x @ w)
    terms = [y - tf.reduce_mean(y**2, 0), tf.concat([y[:, 0], y[1:, 1] ** 2], 0), w, w[0, 0]]
    assert_takes_the_dense_step(terms, {x: normal(5, 2)}, Route.NORMAL_EQUATIONS)
    assert looped
    with pytest.raises(hvp_tf.HvpError, match="once for each batch"):
        hvp_tf.LevenbergMarquardt([y, w], [w]).step([{x: normal(5, 2)}] * 2)


@pytest.mark.parametrize("most", [99, 0])
def test_a_step_sees_one_dropout_mask(session, monkeypatch, most):
    monkeypatch.setattr(lm, "_SLICE_SIZE", 4)
    monkeypatch.setattr(lm, "_MOST_NUMBERS", most)
    x, w = tf.placeholder(tf.float64, [None, 1]), variable([[0.0]])
    optimizer = hvp_tf.LevenbergMarquardt(tf.nn.dropout(x @ w, rate=0.5) - 1, [w], damping=40)
    for feeds in ({x: np.ones((40, 1))}, [{x: np.ones((20, 1))}] * 2):
        initialize()
        optimizer.damping = 40
        report, (found,) = optimizer.step(feeds), optimizer.params.get()
        kept = 20 * found / (1 - 2 * found)  # From w = 2·kept / (4·kept + 40).
        assert kept == pytest.approx(round(kept))
        assert 2 * report.loss_after == pytest.approx(kept * (2 * found - 1) ** 2 + 40 - kept)


def test_draws_in_a_loop_repeat_or_are_refused(session):
    def noisy(_, y):
        return [False, y * tf.random_uniform([9], dtype=tf.float64)]

    w = variable(0.0)
    _, y = tf.while_loop(lambda goes, _: goes, noisy, [True, w * np.ones(9)])
    optimizer = hvp_tf.LevenbergMarquardt(y - 1, [w], damping=1e-12)
    initialize()
    report = optimizer.step()
    # Linear residuals fall as predicted only if the candidates have the Jacobian's draws.
    assert report.loss_before - report.loss_after == pytest.approx(report.expected_improvement / 2)
    drawn = tf.py_func(lambda w: w + np.random.rand(), [w], tf.float64)
    with pytest.raises(hvp_tf.UnsupportedOpError, match="Two runs"):
        hvp_tf.LevenbergMarquardt(w + tf.stop_gradient(drawn), [w]).step()


def test_bad_arguments(session):
    w = variable([1.0])
    for terms, damping, words in [
        ([], 1, "graph tensor"),
        (np.ones(2), 1, "graph tensor"),
        (tf.cast(w, tf.int32), 1, "floating-point"),
        (w, 0, "damping"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=words):
            hvp_tf.LevenbergMarquardt(terms, [w], damping=damping)


@needs_eager
def test_a_keras_model_under_a_tape(uncorrected, looped):
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, "tanh")])
    model.set_weights([np.array([[0.5]]), np.array([0.2])])

    def terms(x, edge):
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = model(x)
        return tape.gradient(u, x) - u, model(edge) - 1

    def in_numpy(w):
        u = np.tanh(w[0] * x[:, 0] + w[1])
        return np.r_[w[0] * (1 - u**2) - u, np.tanh(w[1]) - 1]

    x, start = normal(6, 1), np.array([0.5, 0.2])
    optimizer = hvp_tf.LevenbergMarquardt(terms, model.trainable_variables)
    report = optimizer.step((x, np.zeros((1, 1))))
    move = ridge(truth.jacobian(in_numpy, start), in_numpy(start))
    assert_close(start - optimizer.params.get(), move, 1e-5)
    assert (report.route, looped) == (Route.NORMAL_EQUATIONS, [])
    sampled = optimizer.step((x, np.zeros((1, 1))), curvature_feeds=(x[:5], np.zeros((1, 1))))
    assert (sampled.accepted, sampled.route) == (True, Route.GAUSS_NEWTON)


def on_a_cluster(cluster):
    with cluster.shared():
        line = Line(damping=0.3)
    line.optimizer.build()
    rows = shard(cluster, (0, 11))
    with cluster.session() as session:
        feed = line.feed(normal(60, 5)[rows], normal(60, seed=1)[rows])
        reports = [line.optimizer.step([feed] if len(rows) else [], session) for _ in range(4)]
        return reports[0], line.optimizer.params.get(session)


@pytest.mark.slow
@pytest.mark.thorough(truth.IS_TF1)
def test_workers_add_up_their_rows():
    x, y = normal(60, 5), normal(60, seed=1)
    for report, w in run(1, 3, on_a_cluster):
        assert (report.route, report.loss_before) == (Route.GAUSS_NEWTON, pytest.approx(y @ y / 2))
        assert_close(w, ridge(x, y, 0), 1e-5)
