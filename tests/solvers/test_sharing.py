"""Solves that share their search directions, against dense float64 solves."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import threadpoolctl

import hvp_tf
from hvp_tf import Status
from hvp_tf.solvers import subspace
from tests.matrices import Counted, Known, with_eigenvalues
from tests.truth import IS_TF1, assert_close, initialize, normal, variable

SIZE = 200
# As a damped Gauss-Newton matrix's.
MATRIX = with_eigenvalues(np.arange(1.0, SIZE + 1) ** -2.5 + 3e-4)
B = normal(SIZE, 40, seed=1)
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def errors(x, b, matrix=MATRIX):
    return np.linalg.norm(matrix @ x - b, axis=0) / np.linalg.norm(b, axis=0)


def hessian_of(matrix, dtype=np.float64):
    w = variable(np.zeros((len(matrix), 1)), dtype)
    initialize()
    return hvp_tf.Hessian(tf.reduce_sum(w * tf.matmul(dtype(matrix), w)) / 2, [w])


def counted(matrix, dtype=np.float64):
    """With a real operator's `binding`, which `Inverse` needs."""
    binding = hessian_of(matrix, dtype).bind().binding
    return type("Bound", (Counted,), {"binding": binding})(matrix, dtype)


@DTYPES
def test_forty_solves_take_a_fifth_of_the_products(session, dtype):
    bound, options = counted(MATRIX, dtype), {"tolerance": 1e-4, "max_iterations": 1000}
    separate = sum(bound.solve(b, **options).iterations for b in B.T)
    inverse = hvp_tf.Inverse(bound, **options)
    for solve in (
        lambda: bound.solve(B, **options).x,
        lambda: hvp_tf.Inverse(bound, **options) @ B,
        lambda: np.transpose([inverse @ b for b in B.T]),
    ):
        bound.count = 0
        x = solve()
        assert x.dtype == dtype
        assert errors(x, B).max() < 1.2e-4
        assert 0 < bound.count <= separate / 5


@DTYPES
def test_odd_columns_spoil_no_others(dtype):
    bound, scales = Counted(MATRIX, dtype), np.array([1, 1, 1e-30, 1e30, 1, 0, np.nan, np.inf])
    b = B[:, [0, 0, 1, 2, 3, 4, 5, 6]]
    found = bound.solve(b * scales, tolerance=1e-4, max_iterations=99)
    assert found.status is Status.NOT_FINITE
    true = errors(found.x[:, :5] / scales[:5], b[:, :5])
    assert true.max() < 1.2e-4
    norms = found.residual_norm[:5] / scales[:5] / np.linalg.norm(b[:, :5], axis=0)
    assert np.abs(norms - true).max() < 2e-5
    assert not found.x[:, 5:].any()
    assert np.isfinite(found.residual_norm).tolist() == [True] * 6 + [False] * 2
    for count in (0, 1, 2):
        empty = bound.solve(np.zeros((SIZE, count)))
        assert (empty.x.shape, empty.status, empty.iterations) == ((SIZE, count), 0, 0)


def test_a_truncated_solve_depends_on_no_earlier_call():
    bound = Counted(MATRIX)
    first = bound.solve(B[:, :3], max_iterations=4)
    assert (first.status, first.iterations) == (Status.MAX_ITERATIONS, 4)
    assert_close(first.residual_norm, np.linalg.norm(MATRIX @ first.x - B[:, :3], axis=0))
    assert bound.solve(B, max_iterations=99).status is Status.CONVERGED
    assert np.array_equal(bound.solve(B[:, :3], max_iterations=4).x, first.x)


def test_columns_solved_alone_report_their_true_residuals():
    """Sharing gives up on an eigenvalue near rounding, and the recurrence then claims too much."""
    matrix = np.diag(np.r_[1e-8, np.ones(SIZE - 1)])
    matrix[1:3, 1:3] = [[0.5, 0.5], [0.5, 0.5 + 6e-8]]
    bound, b = Counted(matrix, np.float32), B[:, :4].astype(np.float32)
    found = bound.solve(b, max_iterations=99)
    # Here x is so large that a product of all the columns at once rounds to other residuals.
    true = np.linalg.norm([bound @ x for x in found.x.T] - b.T, axis=1)
    assert found.residual_norm == pytest.approx(true, rel=1e-3)
    assert true.max() > 0.01
    assert found.status is not Status.CONVERGED


def test_a_failing_inverse_raises_before_trying_every_column(session):
    bound = counted(with_eigenvalues(np.linspace(1, 30, SIZE)))
    with pytest.raises(hvp_tf.HvpError, match="MAX_ITERATIONS"):
        hvp_tf.Inverse(bound, max_iterations=2) @ np.eye(SIZE)
    assert bound.count < SIZE


def test_a_team_does_not_rely_on_blas(session, monkeypatch):
    """Its members' CPUs may round BLAS differently."""
    monkeypatch.delattr(subspace.Subspace, "solve")
    bound, b = hessian_of(MATRIX[:9, :9]).bind(all_reduce=lambda v: v), B[:9, :3]
    for x in (hvp_tf.Inverse(bound) @ b, bound.solve(b, max_iterations=99).x):
        assert errors(x, b, MATRIX[:9, :9]).max() < 1e-6


def test_what_is_not_positive_definite(session):
    bound = counted(MATRIX - 0.01 * np.eye(SIZE))
    found = bound.solve(B[:, :3])
    assert found.status is Status.NEGATIVE_CURVATURE
    assert_close(found.x.T, [bound.solve(b).x for b in B.T[:3]])
    with pytest.raises(hvp_tf.HvpError, match="NEGATIVE_CURVATURE"):
        hvp_tf.Inverse(bound) @ B
    assert Counted(np.nan * MATRIX).solve(B).status is Status.NOT_FINITE
    singular = with_eigenvalues(np.r_[np.logspace(0, -2, 50), np.zeros(SIZE - 50)])
    for dtype in (np.float32, np.float64):
        inverse, b = hvp_tf.Inverse(counted(singular, dtype)), singular @ B
        x = np.c_[inverse @ b[:, :30], np.transpose([inverse @ each for each in b.T[30:]])]
        assert errors(x, np.linalg.pinv(singular, 1e-9) @ b, np.eye(SIZE)).max() < 1e-2


@DTYPES
@pytest.mark.parametrize("room", [0, 50, SIZE])
def test_many_columns_fill_the_space_or_the_budget(session, monkeypatch, dtype, room):
    monkeypatch.setattr(subspace, "_KEPT_BYTES", 2 * room * SIZE * np.dtype(dtype).itemsize)
    bound = counted(MATRIX, dtype)
    inverse = hvp_tf.Inverse(bound, tolerance=1e-4)
    for seed in range(12):
        bound.count, b = 0, normal(SIZE, 50, seed=seed)
        assert errors(inverse @ b, b).max() < 1.2e-4
    assert room - 32 < inverse._space.count <= room
    assert room < SIZE or bound.count < 70  # Little but the tests of the residuals.


@DTYPES
def test_directions_stay_conjugate_when_few_eigenvalues_stand_out(dtype):
    bound = Counted(with_eigenvalues(np.r_[np.logspace(-1, 2, 20), np.full(180, 0.01)]), dtype)
    for seed in range(10):
        space = subspace.Subspace(bound.multiply_rows, SIZE, dtype)
        space.solve(normal(8, SIZE, seed=seed, dtype=dtype), 99, 1e-6, 1e-2)
        kept = space.pairs[0, : space.count]
        assert space.count >= 28
        assert np.abs(kept @ bound.matrix @ kept.T - np.eye(space.count)).max() < 1e-2


def test_single_vectors_stop_sharing_where_it_does_not_pay(session, monkeypatch):
    monkeypatch.setattr(subspace, "_KEPT_BYTES", 2**14)
    bound = counted(with_eigenvalues(np.linspace(1, 30, SIZE)))
    inverse = hvp_tf.Inverse(bound)
    found = [inverse @ b for b in B.T[:8]]
    assert inverse._space.count
    assert np.array_equal(found[-1], hvp_tf.Inverse(bound) @ B[:, 7])


def test_threads_share_an_inverse(session):
    inverse = hvp_tf.Inverse(hessian_of(MATRIX)).bind()
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpoolctl.threadpool_info()
        found = list(pool.map(inverse.dot, np.split(B, 10, axis=1)))
        list(pool.map(Counted(MATRIX).solve, [B] * 8))
        assert threadpoolctl.threadpool_info() == before
    assert errors(np.hstack(found), B).max() < 1.01e-6


def test_a_factored_matrix_is_solved_in_closed_form():
    known, damped = Known(MATRIX), MATRIX + 2 * np.eye(SIZE)
    for b in (B, B[:, 0]):
        found = known.solve(b, max_iterations=0)
        assert found.status is Status.CONVERGED
        assert_close(found.x, np.linalg.solve(MATRIX, b))
        assert_close(hvp_tf.Inverse(known, damping=2) @ b, np.linalg.solve(damped, b))
        assert Counted(MATRIX).solve(b, preconditioner=known).iterations == 1
    assert known.solve(np.nan * B).status is Status.NOT_FINITE
    with pytest.raises(hvp_tf.HvpError, match="NOT_FINITE"):
        hvp_tf.Inverse(known) @ (np.nan * B)
    with pytest.raises(hvp_tf.HvpError, match="preconditioner must have shape"):
        Counted(np.eye(2)).solve([1, 1], preconditioner=known)


def test_an_inverse_takes_each_preconditioner(session):
    """One iteration is enough only with an exact one."""
    matrix, b = MATRIX[:5, :5], B[:5, :3]
    hessian, exact = hessian_of(matrix), np.linalg.inv(matrix + 0.01 * np.eye(5))

    def inverse(given):
        return hvp_tf.Inverse(hessian, damping=0.01, max_iterations=1, preconditioner=given)

    nested = hvp_tf.Inverse(hessian, damping=0.01, tolerance=1e-10)
    for given in (exact, nested, lambda v: tf.linalg.matvec(exact, v)):
        assert_close(session.run(inverse(given).matvec(b[:, 0])), exact @ b[:, 0])
    for given in (exact, nested, exact.dot, nested.bind(), Known(matrix)):
        assert_close(inverse(given).bind() @ b, exact @ b)
        assert_close(inverse(given).bind() @ b[:, 0], exact @ b[:, 0])
    for call, message in [
        (lambda: inverse(None).bind() @ b, "MAX_ITERATIONS"),
        (lambda: inverse("jacobi"), "kfac"),
        (lambda: inverse(3), "preconditioner must be"),
        (lambda: inverse(Known(matrix)).matvec(b[:, 0]), "is bound"),
        (lambda: hvp_tf.Inverse(hessian.bind(), preconditioner=nested), "Bind an operator first"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()


def test_kfac_lets_an_inverse_converge_sooner(session):
    x, w = normal(200, 30) * np.logspace(0, 2, 30), variable(np.ones((30, 1)))
    hessian, b = hvp_tf.Hessian(tf.reduce_mean(tf.matmul(x, w) ** 2) / 2, [w]), B[:30, :2]
    initialize()
    options, expected = {"max_iterations": 9, "tolerance": 1e-3}, x.T @ x / 200
    inverse = hvp_tf.Inverse(hessian, preconditioner="kfac", **options)
    assert errors(inverse.bind() @ b, b, expected).max() < 1e-3
    assert errors(session.run(inverse.matvec(b[:, 0])), b[:, 0], expected) < 1e-3
    with pytest.raises(hvp_tf.HvpError, match="MAX_ITERATIONS"):
        hvp_tf.Inverse(hessian, **options).bind() @ b
    inverse = hvp_tf.Inverse(hessian, damping=1e7, preconditioner="kfac", **options)
    assert errors(inverse.bind() @ b, b, expected + 1e7 * np.eye(30)).max() < 1e-3


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1 is not eager")
def test_a_preconditioner_in_eager_code():
    w, scales = tf.Variable(np.ones(3)), np.array([1.0, 10, 100])

    def loss(x):
        return tf.reduce_mean(tf.reduce_sum(x * w**2, 1)) / 2

    hessian = hvp_tf.Hessian(loss, [w])
    inverse = hvp_tf.Inverse(hessian, max_iterations=1, preconditioner=hvp_tf.Inverse(hessian))
    assert_close(inverse.bind(scales[None]) @ B[:3, :2], B[:3, :2] / scales[:, None])
    newton = hvp_tf.HessianFree(loss, [w], damping=1e-6, cg_iterations=1, preconditioner=inverse)
    assert newton.step(scales[None]).loss_after < 1e-9
