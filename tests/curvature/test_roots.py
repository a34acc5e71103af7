"""Losses that are nearly diagonal, convex or a sum over the rows must not pass for that."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy.special import softmax

import hvp_tf
from hvp_tf.curvature.roots import root_of
from tests.truth import assert_close, initialize, normal


def exact_diagonal(loss, variables, outputs):
    initialize()
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind()
    found = bound.known_diagonal(200, None)
    return found and list(found)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_no_two_rows_are_coupled_unseen(width):
    z = np.float32(normal(40, width))
    p = softmax(z, 1)
    own = [
        lambda v: v,
        lambda v: v + v.sum(1)[:, None],
        lambda v: p * (v - (p * v).sum(1)[:, None]),
    ]
    for i, j in itertools.combinations_with_replacement(range(0, 40, 2), 2):

        def multiply(moves, i=i, j=j):
            bent, gap = own[width - 1](moves[0]).copy(), moves[0][i, 0] - moves[0][j, 0]
            bent[i, 0] += gap
            bent[j, 0] -= gap
            return [bent]

        assert (root_of([z], multiply, 2**-23, 8) is None) == (i != j)


@pytest.mark.parametrize(
    ("head", "bends"),
    [
        (lambda z: (z[:, 1] - z[:, 2]) ** 2, [2, 2]),
        (lambda z: -(z[:, 1] ** 2), [-2, 0]),
        (lambda z: -((z[:, 1] - z[:, 2]) ** 2), [-2, -2]),
        (lambda z: (z[:, 1] - tf.reduce_mean(z[:, 1])) ** 2, None),
    ],
)
def test_a_steep_output_does_not_hide_the_others(session, head, bends):
    bias = tf.Variable(tf.zeros([3]))
    outputs = np.float32(normal(4, 3)) + bias
    found = exact_diagonal(
        tf.reduce_mean(1e7 * outputs[:, 0] ** 2 + head(outputs)), [bias], outputs
    )
    if bends is None:
        assert found is None
    else:
        np.testing.assert_allclose(found[0], [2e7, *bends], 1e-5, 1e-5)


def test_a_wide_loss_may_bend_both_ways(session):
    bias, signs = tf.Variable(np.zeros(150)), np.sign(normal(150))
    outputs = normal(2, 150) + bias
    (found,) = exact_diagonal(tf.reduce_sum(signs * outputs**2), [bias], outputs)
    assert_close(found, 4 * signs)


@pytest.mark.parametrize("smoothness", [0, 1])
def test_much_decay_does_not_hide_another_penalty(session, smoothness):
    w, bias = tf.Variable(tf.zeros([3, 2])), tf.Variable(tf.zeros([2]))
    outputs = tf.matmul(np.float32(normal(4, 3)), w) + bias
    penalty = 1e6 * tf.nn.l2_loss(w) + smoothness * (bias[0] - bias[1]) ** 2
    found = exact_diagonal(tf.nn.l2_loss(outputs) + penalty, [w, bias], outputs)
    assert (found is None) == bool(smoothness)
