"""A first step builds only what it needs, and the rest can still come later."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.workloads import maml
from hvp_tf import Route
from tests import truth
from tests.policies import ROWS, trpo_problem
from tests.truth import assert_close, initialize, normal, variable


def loops(graph):
    return sum(op.type == "LoopCond" for op in graph.get_operations())


def natural_step(problem, feed):
    """By a dense solve, from differences of values."""
    start = truth.values_of(problem.variables)
    loss, kl = (truth.as_function(t, problem.variables, feed) for t in (problem.loss, problem.kl))
    matrix = truth.hessian(kl, start) + np.eye(len(start))
    x = np.linalg.solve(matrix, truth.jacobian(loss, start)[0])
    return x * np.sqrt(0.02 / (x @ matrix @ x))


@pytest.mark.parametrize("warm_up", ["one feed", "slices", "build"])
def test_any_feeds_and_route_after_finalising(warm_up, session, either_batching):
    problem = trpo_problem(gaussian=False)
    problem.variables = problem.variables[1::2]  # Few enough for a dense matrix.
    fisher = hvp_tf.Fisher(problem.kl, problem.variables, outputs=problem.outputs)
    options = {"curvature": fisher, "damping": 1.0, "cg_iterations": 40}
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, **options)
    slices = [problem.rows(0, 25), problem.rows(25, ROWS)]
    if warm_up == "build":
        region.build()
    else:
        report = region.step(problem.feed if warm_up == "one feed" else slices)
        assert (report.accepted, report.route) == (True, Route.GAUSS_NEWTON)
    is_joined = either_batching == "joined"  # Otherwise they are solved on the host.
    assert loops(session.graph) == {"one feed": 1, "slices": is_joined, "build": 2}[warm_up]
    size = session.graph.version
    session.graph.finalize()

    # The policy has now moved off the fed one, or does so here.
    region.params.set(region.params.get() + 0.05)
    expected = natural_step(problem, problem.feed)
    for feeds in (problem.feed, slices):
        assert_close(region.propose(feeds), expected, 1e-5)
    assert region.step(slices).route is Route.HESSIAN
    assert session.graph.finalized is True
    assert (session.graph.version == size) == (warm_up == "build")
    size = session.graph.version
    assert region.step(problem.feed).route is Route.HESSIAN
    assert session.graph.version == size


def test_a_finalised_graph_stays_so_for_other_threads(session):
    refusals = []

    def add_an_op():
        with session.graph.as_default(), pytest.raises(RuntimeError, match="finalized"):
            tf.constant(1)
        refusals.append(True)

    def device(op):  # It is called for each op that is added.
        if not refusals:
            ThreadPoolExecutor(1).submit(add_an_op).result()
        return ""

    w = variable([1.0, 2.0])
    hessian = hvp_tf.Hessian(tf.reduce_sum(w**3), [w])
    initialize()
    bound = hessian.bind()
    with tf.device(device):
        session.graph.finalize()
        bound.tune()
        assert_close(bound @ np.eye(2), [[6, 0], [0, 12]])
    assert refusals


def test_what_is_built_late_sees_the_bound_variables(variable_kind, session):
    x, old = (tf.placeholder(tf.float64, [None, 1]) for _ in range(2))
    w, scales = variable([[0.5]]), variable([1.0, 2.0], trainable=False)
    z = tf.tanh(tf.matmul(x, w)) * tf.gather(scales, 1)
    fisher = hvp_tf.Fisher(tf.reduce_mean((z - old) ** 2) / 2, [w], outputs=z)
    initialize()
    y = np.tanh(0.5)
    # Only the second batch needs the exact route.
    bound = fisher.bind([{x: [[1]], old: [[2 * y]]}, {x: [[1]], old: [[0]]}])
    session.run([w.assign([[9.0]]), scales.assign([7.0, 7.0])])
    slope, bend = 2 * (1 - y**2), -4 * y * (1 - y**2)
    expected = slope**2 + 2 * y * bend / 2
    assert_close(bound @ [1], [expected])
    assert_close(bound @ np.array([[1, 2]]), [[expected, 2 * expected]])


@pytest.mark.slow
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_sum_of_fishers_is_built_in_proportion(is_moved, session):
    w, b = variable(normal(3, 2)), normal(6)
    shift = tf.placeholder_with_default(tf.constant(0.3 * is_moved, tf.float64), [])
    outputs = [tf.tanh(tf.matmul(normal(4, 3, seed=seed), w)) for seed in range(6)]
    initialize()
    olds = session.run(outputs)
    olds[-1] = olds[-1] + shift
    kls = [tf.reduce_sum((z - old) ** 2) for z, old in zip(outputs, olds)]
    sizes = []
    for count in (2, 6):
        before = session.graph.version, loops(session.graph)
        pairs = list(zip(kls, outputs))[-count:]
        terms = [hvp_tf.Fisher(kl, [w], outputs=z, damping=1.0) for kl, z in pairs]
        solution = hvp_tf.cg(functools.reduce(lambda a, b: a + b, terms), b, tolerance=1e-12)
        sizes.append(session.graph.version - before[0])
        assert loops(session.graph) - before[1] == 2
    assert sizes[1] < 3 * sizes[0]
    matrix = truth.hessian(truth.as_function(tf.add_n(kls), [w]), truth.values_of([w]))
    assert_close(session.run(solution.x), np.linalg.solve(matrix + 6 * np.eye(6), b))


@pytest.mark.thorough(truth.IS_TF1)
def test_adapted_weights_take_the_fast_route(session):
    problem = maml(session, tasks=1, rows=200)
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, damping=0.1)
    report = region.step(problem.feed)
    assert (report.accepted, report.route) == (True, Route.GAUSS_NEWTON)
    assert 0.005 < session.run(problem.kl, problem.feed) <= 0.01


def test_hundreds_of_variables_keep_their_order(session):
    variables = [tf.Variable(np.arange(2.0) + 2 * i) for i in range(300)]
    flat = hvp_tf.FlatParams(variables).flatten(variables)
    initialize()
    assert flat.shape.as_list() == [600]
    assert session.run(flat).tolist() == list(range(600))


def test_only_what_a_run_needs_must_be_fed(session):
    x, extra = (tf.placeholder(tf.float64, [None]) for _ in range(2))
    w = variable(1.0)
    kl = tf.reduce_mean((x * w - x) ** 2) / 2
    noise = tf.reduce_mean(tf.random.uniform(tf.shape(extra), 1, 2, tf.float64))
    region = hvp_tf.TrustRegion(-w * noise, kl, [w], max_constraint=2.0, damping=0)
    initialize()
    assert_close(region.propose({x: [1], extra: [0]}, curvature_feeds={x: [2]}), [-1])
    assert_close(hvp_tf.Hessian(kl + tf.reduce_sum(2 * extra), [w]).bind({x: [2]}) @ [1], [4])


def test_the_exact_route_sees_the_batch_of_the_first_run(session):
    pairs = tf.data.Dataset.from_tensor_slices((np.array([1.0, 2]), np.array([10.0, 20])))
    x, y = tf.data.make_one_shot_iterator(pairs).get_next()
    w = variable(1.0)
    z = w**2
    fisher = hvp_tf.Fisher(y * z**2, [w], outputs=z)
    region = hvp_tf.TrustRegion(-x * w, 0 * w, [w], curvature=fisher, max_constraint=60, damping=0)
    initialize()
    for y_value in (10, 20):
        assert_close(region.propose(), [-np.sqrt(120 / (12 * y_value))])


def test_the_route_is_chosen_at_the_bound_point_whatever_runs_first(session):
    x, w = tf.placeholder(tf.float64, [None]), variable(2.0)
    z = x * w**2
    initialize()
    bound = hvp_tf.Fisher(tf.reduce_mean((z - x) ** 2) / 2, [w], outputs=z).bind([{x: [1]}] * 2)
    assert hvp_tf.spectrum.loss_along(bound, [1.0], [-1.0]) == 0
    assert_close(bound @ [1], [6 * 2**2 - 2])


def test_the_route_follows_the_policy_back_and_forth(session):
    old, w = tf.placeholder(tf.float64, []), variable(1.0)
    z = w**2
    kl = (z - old) ** 2 / 2
    options = {"curvature": hvp_tf.Fisher(kl, [w], outputs=z), "max_constraint": 0.5, "damping": 0}
    region = hvp_tf.TrustRegion(-w, kl, [w], max_backtracks=0, **options)
    initialize()
    for value in (1, 0, 0, 1, 1, 0):
        assert region.step({old: value}).route is (Route.GAUSS_NEWTON if value else Route.HESSIAN)
        assert_close(region.propose({old: 1 - value}), [-((4 + 2 * value) ** -0.5)])


def test_a_fed_read_does_not_stand_for_its_variable(session):
    w, c = variable([1.0]), variable(1.0, use_resource=True, trainable=False)
    first, last = (tf.convert_to_tensor(c) for _ in range(2))
    hessian = hvp_tf.Hessian((first + 10 * last) * w[0] ** 2 / 2, [w])
    initialize()
    for read, expected in ((first, 15), (last, 51)):
        feeds = hvp_tf.Batches([{read: 5}] * 2, weights=[1, 1])
        assert_close(hessian.bind(feeds) @ [1], [expected])
