import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import assert_close, initialize, normal, variable

SOLVES = {
    "in_graph": lambda inverse, b: tf.get_default_session().run(inverse.matvec(b)),
    "bound": lambda inverse, b: inverse.bind() @ b,
}


def problem(condition, dtype):
    rotation = np.linalg.qr(normal(20, 20))[0]
    matrix = dtype(rotation * np.geomspace(1, 1 / condition, 20) @ rotation.T)
    w = variable(np.zeros((20, 1)), dtype)
    initialize()
    hessian = hvp_tf.Hessian(tf.reduce_sum(w * tf.matmul(matrix, w)) / 2, [w])
    return hvp_tf.Inverse(hessian, tolerance=1e-6, max_iterations=5000), np.float64(matrix)


@pytest.mark.parametrize("solve", SOLVES)
@pytest.mark.parametrize(
    ("condition", "dtype", "limit"), [(1e6, np.float64, 1e-6), (1e2, np.float32, 1e-4)]
)
def test_the_true_residual_is_small(condition, dtype, limit, solve, session):
    (inverse, matrix), b = problem(condition, dtype), normal(20, seed=1)
    assert np.linalg.norm(matrix @ SOLVES[solve](inverse, b) - b) <= limit * np.linalg.norm(b)
    assert not SOLVES[solve](inverse, 0 * b).any()


@pytest.mark.parametrize("solve", SOLVES)
def test_a_residual_that_rounding_keeps_up_raises(solve, session):
    inverse, _ = problem(1e6, np.float32)
    with pytest.raises((hvp_tf.HvpError, tf.errors.InvalidArgumentError), match="use float64"):
        SOLVES[solve](inverse, normal(20, seed=1))


def test_an_inverse_serves_as_an_operator(session):
    w, scales = variable(np.ones(4)), np.array([1.0, 10, 100, 1000])
    hessian = hvp_tf.Hessian(tf.reduce_sum(scales * w**2) / 2, [w])
    inverse = hvp_tf.Inverse(hessian, tolerance=1e-12)
    initialize()
    solution = session.run(hvp_tf.cg(hessian, np.ones(4), preconditioner=inverse))
    assert solution.iterations == 1
    assert_close(solution.x, 1 / scales)
    assert_close(session.run(hvp_tf.cg(inverse, np.ones(4), tolerance=1e-10).x), scales)
    with pytest.raises(hvp_tf.HvpError, match="must be a symmetric operator"):
        hvp_tf.cg(hvp_tf.Jacobian(w * scales, [w]), np.ones(4))
    with pytest.raises(TypeError):  # Over batches, the inverse of a mean is no mean of inverses.
        hessian + inverse


def test_the_inverse_of_what_is_bound(session):
    w, scales = variable(np.ones(2)), np.array([1.0, 3])
    loss = tf.reduce_sum(scales * w**3) / 6
    initialize()
    bounds = hvp_tf.Hessian(loss, [w]).bind(), hvp_tf.methods.Objective(loss, [w]).bind()
    session.run(w.assign([5, 5]))
    for bound in bounds:
        inverse = hvp_tf.Inverse(bound, damping=1)
        assert_close(inverse @ np.ones(2), 1 / (1 + scales))
        assert hvp_tf.check(inverse).ok
    assert_close(hvp_tf.Inverse(inverse) @ np.ones(2), 1 + scales, 1e-5)
    with pytest.raises(hvp_tf.HvpError, match="Jacobian is not"):
        hvp_tf.Inverse(hvp_tf.Jacobian(w * scales, [w]).bind())


def test_a_solve_inside_a_solve_leaves_numpys_warnings_on(session):
    inverse, _ = problem(2, np.float64)
    with np.errstate(all="warn"):
        hvp_tf.Inverse(inverse.bind(), tolerance=0.5) @ np.ones(20)
        assert set(np.geterr().values()) == {"warn"}
