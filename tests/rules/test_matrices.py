"""Determinants and factorisations, at the matrices where people start."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import assert_close, initialize, normal, variable


@pytest.mark.parametrize("matrix", [[[2, 1], [0.5, 3]], np.eye(2), [[1, 2], [2, 4]]])
def test_determinant(matrix, session):
    w = variable(matrix)
    initialize()
    assert_close(session.run(hvp_tf.hvp(tf.linalg.det(w), [w], [1, 0, 0, 0])), [0, 0, 0, 1])


def test_cholesky_reads_one_triangle(session):
    w = variable([[2, 0], [0.5, 3]])
    loss = 2 * tf.reduce_sum(tf.log(tf.linalg.diag_part(tf.linalg.cholesky(w))))
    initialize()
    assert_close(session.run(hvp_tf.flat_gradient(loss, [w])), np.array([3, 0, -1, 2]) / 5.75)


def test_equal_singular_values_are_refused_at_that_point_alone(session):
    w = variable(np.eye(3))
    loss = tf.reduce_sum(tf.linalg.svd(w, compute_uv=False) ** 2)
    hessian, v = hvp_tf.Hessian(loss, [w]), normal(9)
    initialize()
    assert_close(session.run(hvp_tf.flat_gradient(loss, [w])), 2 * np.eye(3).ravel())
    with pytest.raises(hvp_tf.UnsupportedOpError, match="Svd op .* at this point.*small diagonal"):
        hessian.bind() @ v
    with pytest.raises(tf.errors.InvalidArgumentError, match="singular values are equal"):
        session.run(hessian.matvec(v))
    session.run(w.assign_add(np.diag([0, 1e-3, 2e-3])))
    assert_close(hessian.bind() @ v, 2 * v)


@pytest.mark.parametrize("largest", [lambda s: s[0], tf.reduce_max])
def test_ties_among_unused_values_do_no_harm(largest, session):
    w = variable(np.diag([1.0, 1 + 1e-9 * truth.IS_TF1, 3]))
    loss = largest(tf.linalg.svd(w, compute_uv=False))
    initialize()
    truth.assert_is_hessian_product(lambda v: hvp_tf.hvp(loss, [w], v), loss, [w], tolerance=1e-5)
