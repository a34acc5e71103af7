"""Solves with a bound operator, in one process and in several."""

import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import Status, spectrum
from tests.truth import assert_close, initialize, normal, variable

X, B = normal(40, 6) * np.logspace(0, 1.5, 6), normal(6, seed=1)
MATRIX = X.T @ X / 40 + 0.1 * np.eye(6)


def regression():
    x, w = tf.placeholder(tf.float64, [None, 6]), variable(np.ones((6, 1)))
    return x, hvp_tf.Hessian(tf.reduce_mean((x @ w) ** 2) / 2, [w], damping=0.1)


def test_over_batches_with_each_preconditioner(session):
    x, hessian = regression()
    initialize()
    bound, expected = hessian.bind([{x: X[:30]}, {x: X[30:]}]), np.linalg.solve(MATRIX, B)
    short = bound.solve(B, max_iterations=2)
    assert (short.status, short.iterations) == (Status.MAX_ITERATIONS, 2)
    assert_close(short.residual_norm, np.linalg.norm(B - MATRIX @ short.x))
    inverse = hvp_tf.Inverse(hessian, tolerance=1e-10).bind({x: X})
    for preconditioner, most in [
        (None, 10),
        (lambda v: v / np.diag(MATRIX), 6),
        (np.linalg.inv(MATRIX), 1),
        (inverse, 1),
    ]:
        found = bound.solve(B, preconditioner=preconditioner)
        assert found.status is Status.CONVERGED
        assert found.iterations <= most
        assert_close(found.x, expected)
    quick = bound.solve(B, max_iterations=3, preconditioner="kfac")
    assert quick.residual_norm < bound.solve(B, max_iterations=3).residual_norm / 4
    assert (-hessian).bind({x: X}).solve(B).status is Status.NEGATIVE_CURVATURE
    assert not bound.solve(0 * B).x.any()
    for call, message in [
        (lambda: hvp_tf.cg(bound, B), r"solve\(b\)"),
        (lambda: bound.solve(B[:2]), "b must have shape"),
        (lambda: bound.solve(B, preconditioner=hessian), "Bind an operator first"),
        (lambda: bound.solve(B, preconditioner=lambda v: v[:2]), "preconditioner's result"),
        (lambda: hessian.bind({x: X}, joint=True), "Cluster.session"),
        (lambda: hvp_tf.Jacobian(hessian.loss, hessian.params).bind(all_reduce=id), "own"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()


def test_all_reduce_gives_the_matrix_of_all_the_rows():
    mailboxes, building = (queue.Queue(), queue.Queue()), threading.Lock()

    def process(rank):
        def average(array):
            mailboxes[1 - rank].put(array)
            return (array + mailboxes[rank].get(timeout=120)) / 2

        with building, tf.Graph().as_default(), tf.Session().as_default() as session:
            x, hessian = regression()
            initialize()
        bound = hessian.bind({x: X[rank::2]}, session, all_reduce=average)
        assert_close(spectrum.dense(bound), MATRIX)
        assert_close(bound.solve(B, preconditioner="kfac").x, np.linalg.solve(MATRIX, B))
        inverse = hvp_tf.Inverse(bound, tolerance=1e-10, preconditioner="kfac")
        for b in (B, B[::-1], X[:3].T):
            assert_close(inverse @ b, np.linalg.solve(MATRIX, b))
        assert_close(bound.solve(X[:3].T, tolerance=1e-10).x, np.linalg.solve(MATRIX, X[:3].T))
        with pytest.raises(hvp_tf.HvpError, match="at different points"):
            bound @ (B + rank)
        assert hvp_tf.check(hessian, {x: X[rank::2]}, session, all_reduce=average).ok
        hessian.params.set(np.full(6, rank), session)
        with pytest.raises(hvp_tf.HvpError, match="equal variables"):
            hessian.bind({x: X}, session, all_reduce=average)
        return spectrum.trace(bound, products=4).value

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(process, [0, 1])
    assert first == second


@pytest.mark.parametrize(("keep_bytes", "kept"), [(0, 0), (1000, 1), (2**28, 3)])
def test_batches_keep_their_passes_within_the_budget(session, keep_bytes, kept):
    x, w, runs = tf.placeholder(tf.float64, [None, 6]), variable(np.ones(6)), []
    counted = tf.py_func(lambda rows: runs.append(1) or rows, [x], tf.float64, stateful=False)
    hessian = hvp_tf.Hessian(tf.reduce_sum((tf.ensure_shape(counted, [None, 6]) * w) ** 2), [w])
    initialize()
    feeds = [{x: X[start : start + 10]} for start in (0, 10, 20)]
    bound = hessian.bind(hvp_tf.Batches(feeds, reduction="sum", keep_bytes=keep_bytes))
    bound @ B
    runs.clear()
    assert_close(bound @ B, 2 * np.sum(X[:30] ** 2, 0) * B)
    assert len(runs) == 3 - kept


def test_a_stream_may_take_turns_with_its_buffers(session):
    (x, hessian), buffers = regression(), itertools.cycle(np.empty((3, 10, 6)))
    initialize()

    class Stream:
        def __iter__(self):
            for rows, buffer in zip(np.split(X, 4), buffers):
                buffer[:] = rows
                yield {x: buffer}

    bound = hessian.bind(hvp_tf.Batches(Stream()))
    assert_close([bound @ row for row in np.eye(6)], MATRIX)


@pytest.mark.parametrize(("keep_bytes", "passes"), [(1000, 1), (2**28, 0)])
def test_a_stream_that_is_kept_whole_is_not_read_again(session, keep_bytes, passes):
    (x, hessian), reads = regression(), []
    initialize()

    class Stream:
        def __iter__(self):
            reads.append(1)
            return ({x: rows} for rows in np.split(X, [5, 20]))

    bound = hessian.bind(hvp_tf.Batches(Stream(), keep_bytes=keep_bytes))
    bound @ np.ones(6)
    reads.clear()
    assert_close(bound @ B, MATRIX @ B)
    assert len(reads) == passes


@pytest.mark.parametrize("keep_bytes", [0, 1000, 2000, 2**28])
def test_a_stream_that_shuffles_counts_each_row_once(session, keep_bytes):
    (x, hessian), random = regression(), np.random.RandomState(0)
    initialize()

    class Stream:
        def __iter__(self):
            return ({x: rows} for rows in np.split(random.permutation(X), 4))

    bound = hessian.bind(hvp_tf.Batches(Stream(), keep_bytes=keep_bytes))
    assert_close([bound @ row for row in np.eye(6)], MATRIX)
