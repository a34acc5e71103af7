"""XLA drops assertions. What would be refused in a run must there be NaN."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import methods
from tests.truth import IS_TF1, assert_close


def spectral(w, shift):
    matrix = tf.reshape(w, [2, 2]) + shift * np.diag([0.0, 1.0]) - np.array([[-1, 2], [3, 2]])
    return hvp_tf.hvp(tf.reduce_sum(tf.linalg.eigvalsh(matrix) ** 3), [w], np.ones(4))


def sparse_labels(w, label):
    labels, logits = tf.cast(label, tf.int32)[None], tf.reshape(w, [1, 4])
    losses = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)[0]
    return hvp_tf.hvp(losses[0], [w], np.arange(4.0))


def surrogate(w, factor):
    @tf.custom_gradient
    def cube(x):
        return x**3, lambda dy: factor * dy * x**2

    return hvp_tf.hvp(tf.reduce_sum(cube(1 * w)), [w], np.ones(4))


def filled_gap(w, shift):
    x = w - shift
    safe = tf.where(tf.equal(x, 0), tf.ones_like(x), x)
    quotient = tf.where(tf.equal(x, 0), tf.zeros_like(x), safe**3 / safe)
    return hvp_tf.hvp(tf.reduce_sum(quotient), [w], np.ones(4))


def inverse(w, scale):
    hessian = hvp_tf.Hessian(tf.reduce_sum(w**2 * (1 + scale * np.arange(4.0))), [w])
    return hvp_tf.Inverse(hessian, max_iterations=1).matvec(np.ones(4))


def pulled_back(w, size):
    u = tf.ones([tf.cast(size, tf.int32)], tf.float64)
    return hvp_tf.Jacobian(w**2, [w]).rmatvec(u)


def median(w, first):
    return methods.aggregate_updates(tf.concat([[first], 1 * w], 0)[:, None], rule="median")


def weighted(w, first):
    return methods.aggregate_updates(w[:2, None], weights=tf.stack([first, 3]))


def predicted(w, precision):
    return methods.linearised_predictions(2 * w, [w], precision, mean=np.ones(4)).variance


SOFTMAX = np.exp([1.0, 2, 3, 4]) / np.exp([1.0, 2, 3, 4]).sum()
# A setting that is refused, one that is not, and the result there.
CASES = {
    spectral: (0, 1, [12, 0, 30, 18]),
    sparse_labels: (4, 3, SOFTMAX * (np.arange(4) - SOFTMAX @ np.arange(4))),
    surrogate: (1, 3, [6, 12, 18, 24]),
    filled_gap: (1, 0, [2] * 4),
    inverse: (1, 0, [0.5] * 4),
    pulled_back: (1, 4, [2, 4, 6, 8]),
    median: (np.inf, 0, [2]),
    weighted: (-1, 1, [1.75]),
    predicted: (-1, 2, [2] * 4),
}


def compiled(function):
    """`function` of a variable and a number, as a function of the number."""
    if not IS_TF1:
        w = tf.Variable(np.arange(1.0, 5))
        traced = tf.function(lambda x: function(w, x), jit_compile=True)
        return lambda value: traced(tf.constant(value, tf.float64)).numpy()
    with tf.Graph().as_default():
        w, setting = tf.Variable(np.arange(1.0, 5)), tf.placeholder(tf.float64, [])
        with tf.xla.experimental.jit_scope():
            result = function(w, setting)
        session = tf.Session()
    session.run(w.initializer)
    return lambda value: session.run(result, {setting: value})


QUICK = (spectral, sparse_labels, surrogate)


@pytest.mark.parametrize(
    "function", [pytest.param(f, marks=pytest.mark.thorough(f not in QUICK)) for f in CASES]
)
def test_a_refusal_survives(function):
    bad, good, expected = CASES[function]
    run = compiled(function)
    assert_close(run(good), expected, 1e-5)
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        assert np.isnan(run(bad)).all()


@pytest.mark.parametrize("kind", ["hvp", "gauss_newton"])
def test_a_max_pool_tells_close_entries_apart(kind):
    def product(w, gap):
        images = tf.reshape(tf.cast(1 + gap * w * [1, 2, 0, 0], tf.float32), [1, 2, 2, 1])
        pooled = tf.nn.max_pool(images, 2, 2, "VALID")
        loss, v = tf.nn.l2_loss(pooled), np.array([3.0, 1, 5, 7])
        if kind == "hvp":
            return hvp_tf.hvp(loss, [w], v)
        return hvp_tf.GaussNewton(loss, [w], outputs=pooled).matvec(v)

    assert_close(compiled(product)(1e-4), [0, 4e-8, 0, 0], 1e-5)
