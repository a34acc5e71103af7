"""Conjugate gradient in the graph and on the host, against dense solves."""

import dataclasses

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Status
from hvp_tf.solvers import cg
from hvp_tf.solvers.solution import Stopping
from tests.policies import trpo_problem
from tests.truth import assert_close, initialize, normal, variable


@pytest.fixture(params=["graph", "host"])
def solve(request, session):
    def in_graph(matrix, b, inverse=None, **options):
        preconditioner = None if inverse is None else lambda r: inverse * r
        multiply = lambda v: tf.linalg.matvec(matrix.astype(b.dtype), v)  # noqa: E731
        return session.run(hvp_tf.cg(multiply, b, preconditioner=preconditioner, **options))

    def on_host(matrix, b, inverse=None, max_iterations=10, tolerance=1e-6):
        preconditioner = None if inverse is None else lambda r: inverse * r
        stopping = Stopping(max_iterations, tolerance)
        return cg.solve(matrix.astype(b.dtype).dot, b, stopping, preconditioner)[0]

    return in_graph if request.param == "graph" else on_host


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_random_systems(solve, dtype, seed):
    root, b = normal(8, 8, seed=seed), normal(8, seed=9, dtype=dtype)
    matrix = root @ root.T + np.eye(8)
    solution = solve(matrix, b, max_iterations=50)
    assert (solution.status, solution.x.dtype) == (Status.CONVERGED, dtype)
    assert_close(solution.x, np.linalg.solve(matrix, b), 1e-4)


def test_negative_curvature(solve):
    solution = solve(np.diag([1.0, -1.0]), np.array([0.0, 1.0]))
    assert solution.status is Status.NEGATIVE_CURVATURE
    assert (solution.x.tolist(), solution.iterations, solution.residual_norm) == ([0, 0], 0, 1)


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e30])
def test_no_fixed_epsilon(solve, size):
    solution = solve(2 * np.eye(2), np.float32([size, 0]))
    assert solution.status is Status.CONVERGED
    assert_close(solution.x, [size / 2, 0])


def test_zero_and_singular(solve):
    solution = solve(np.eye(2), np.zeros(2))
    assert (solution.status, solution.iterations, solution.x.tolist()) == (
        Status.CONVERGED,
        0,
        [0, 0],
    )
    solution = solve(np.diag([2.0, 0.0]), np.array([1.0, 0.0]), tolerance=0)
    assert (solution.status, solution.x.tolist()) == (Status.CONVERGED, [0.5, 0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_not_finite(solve, bad):
    for matrix, b in [(np.diag([1, bad]), np.ones(2)), (np.eye(2), np.array([1, bad]))]:
        solution = solve(matrix, b)
        assert (solution.status, solution.x.tolist()) == (Status.NOT_FINITE, [0, 0])


def test_ill_conditioned(solve):
    diagonal, b = np.array([1, 1e3, 1e6]), np.ones(3)
    early = solve(np.diag(diagonal), b, max_iterations=1, tolerance=1e-12)
    assert (early.status, early.iterations) == (Status.MAX_ITERATIONS, 1)
    assert early.residual_norm == pytest.approx(np.linalg.norm(b - diagonal * early.x), rel=1e-12)
    late = solve(np.diag(diagonal), b, max_iterations=20, tolerance=1e-12)
    np.testing.assert_allclose(late.x, 1 / diagonal, rtol=1e-9)
    helped = solve(np.diag(diagonal), b, 1 / diagonal)
    assert (helped.status, helped.iterations) == (Status.CONVERGED, 1)
    assert solve(np.diag(diagonal), b, -b).status is Status.NEGATIVE_CURVATURE


def test_solution_is_a_frozen_record_of_tensors(session):
    b, limit = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.int32, [])
    solution = hvp_tf.cg(lambda v: v * [1, 2], b, max_iterations=limit)
    assert session.run({"all": solution}, {b: [1, 1], limit: 1})["all"].iterations == 1
    assert_close(session.run(solution.x, {b: [1, 1], limit: 5}), [1, 0.5])
    with pytest.raises(dataclasses.FrozenInstanceError):
        solution.x = None


def test_any_function_may_take_its_own_gradients(control_flow, session):
    w = variable([1.0, 2.0])
    loss = tf.reduce_sum(w**3)
    initialize()
    operator = hvp_tf.Hessian(loss, [w])
    for multiply in (
        lambda v: tf.gradients(tf.gradients(loss, w), w, v)[0],
        lambda v: hvp_tf.hvp(loss, [w], v),
        operator.matvec,
    ):
        assert_close(session.run(hvp_tf.cg(multiply, np.ones(2)).x), [1 / 6, 1 / 12])
    solutions = tf.map_fn(lambda b: hvp_tf.cg(operator, b).x, np.eye(2))
    assert_close(session.run(solutions), np.diag([1 / 6, 1 / 12]))


@pytest.mark.parametrize(("move", "products"), [(0.0, 6), (0.01, 8)])
def test_iterations_share_the_forward_and_backward_pass(move, products, session):
    problem = trpo_problem(dtype=np.float32)
    operator = hvp_tf.Fisher(problem.kl, problem.variables, damping=1.0)
    operator.params.set(operator.params.get() + move)
    limit = tf.placeholder(tf.int32, [])
    x = hvp_tf.cg(operator, normal(operator.shape[0]), max_iterations=limit, tolerance=0).x

    def executed(iterations):
        metadata, options = (
            tf.RunMetadata(),
            tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE),
        )
        session.run(x, {**problem.feed, limit: iterations}, options, metadata)
        labels = [n.timeline_label for d in metadata.step_stats.dev_stats for n in d.node_stats]
        # oneDNN fuses the tanh into its layer's matmul.
        kinds = ("Tanh(", "= _MklNativeFusedMatMul(", "MatMul(")
        plain, fused, matmuls = (sum(kind in label for label in labels) for kind in kinds)
        return np.array([plain or fused // 2, matmuls])

    once, more = executed(1), executed(2) - executed(1)
    assert (once[0], more[0]) == (1, 0)
    # The Gauss-Newton route works on four tiles.
    assert 0 < more[1] <= products * (1 if move else 4)


def test_bad_arguments(session):
    b = tf.ones(2)
    for call, message in [
        (lambda: hvp_tf.cg(np.eye(2), b), "operator or a function"),
        (lambda: hvp_tf.cg(lambda v: v[:1], b), r"result must have shape \(2,\)"),
        (lambda: hvp_tf.cg(tf.identity, tf.eye(2)), "b must have shape"),
        (lambda: hvp_tf.cg(tf.identity, b, max_iterations=-1), "max_iterations"),
        (lambda: hvp_tf.cg(tf.identity, b, tolerance=np.nan), "tolerance"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()
