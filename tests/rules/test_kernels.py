"""Kernels whose derivatives are wrong. `make sweep` runs these with oneDNN on too."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import compat
from tests import truth
from tests.policies import divergence
from tests.truth import assert_close, initialize, normal, variable

ONES = [1, 1, 1, 1]


def test_max_pool_as_large_as_its_input(session):
    w = variable([1, 3, 2], np.float32)
    loss = tf.nn.l2_loss(tf.nn.max_pool(tf.reshape(w, [1, 1, 3, 1]), [1, 1, 3, 1], ONES, "SAME"))
    initialize()
    assert session.run(hvp_tf.hvp(loss, [w], np.ones(3))).tolist() == [0, 3, 0]


@pytest.mark.parametrize("gap", [0, 1e-6])
def test_max_pool3d_picks_one_entry(gap, session):
    w = variable(1 + gap * np.arange(8).reshape(1, 2, 2, 2, 1), np.float32)
    loss = tf.nn.l2_loss(tf.nn.max_pool3d(w, [1, 2, 2, 2, 1], [1] * 5, "VALID"))
    initialize()
    found = session.run([hvp_tf.flat_gradient(loss, [w]), hvp_tf.hvp(loss, [w], np.ones(8))])
    assert_close(found, np.eye(8)[[7 if gap else 0] * 2], 1e-4)


def conv(images, filters, stride=1, padding="SAME"):
    return tf.nn.conv2d(images, filters, [1, stride, stride, 1], padding)


def inception(images, a, b):
    hidden = tf.tanh(conv(images, a))
    return conv(tf.nn.max_pool(hidden, [1, 3, 3, 1], ONES, "SAME"), b)


NETWORKS = {
    "inception": (inception, [(1, 1, 3, 2), (1, 1, 2, 2)]),
    "pointwise_stride": (lambda x, a: tf.tanh(conv(x, a, 2)), [(1, 1, 3, 4)]),
    "two_valid": (
        lambda x, a, b: conv(tf.tanh(conv(x, a, 1, "VALID")), b, 1, "VALID"),
        [(3, 3, 3, 2), (3, 3, 2, 2)],
    ),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", NETWORKS)
def test_fisher_of_a_conv_net(name, rows, session):
    network, shapes = NETWORKS[name]
    values = [0.3 * normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    singles, doubles = ([variable(value, dtype) for value in values] for dtype in "fd")
    images, batch = tf.placeholder(tf.float32, [None, 8, 8, 3]), normal(rows, 8, 8, 3, seed=9)
    z, exact = network(images, *singles), network(tf.constant(batch), *doubles)
    initialize()
    kl = tf.nn.l2_loss(z - tf.stop_gradient(z))
    reference = tf.nn.l2_loss(exact - session.run(exact))
    for multiply in (hvp_tf.Fisher(kl, singles).matvec, lambda v: hvp_tf.hvp(kl, singles, v)):
        truth.assert_is_hessian_product(multiply, reference, doubles, {images: batch}, 1e-3, 1e-6)


@pytest.mark.skipif(
    not (compat.IS_TF1 or compat.uses_onednn()), reason="TensorFlow 2's own kernel has no dilations"
)
def test_dilated_depthwise_convolution(session):
    images, filters = variable(normal(1, 6, 6, 2), "f"), variable(normal(2, 2, 2, 1), "f")
    z = tf.nn.depthwise_conv2d_native(images, filters, ONES, "SAME", dilations=[1, 2, 2, 1])
    loss, params = tf.nn.l2_loss(z), [images, filters]
    initialize()
    # The loss is quadratic in each variable, so long steps are exact.
    function, point = truth.as_function(loss, params), truth.values_of(params)
    slopes = [truth.slope(function, point, e, step=0.5) for e in np.eye(len(point))]
    assert_close(session.run(hvp_tf.flat_gradient(loss, params)), slopes, 1e-4)
    multiply = hvp_tf.Hessian(loss, params).matvec
    truth.assert_is_hessian_product(multiply, loss, params, tolerance=1e-3, step=0.3)


@pytest.mark.parametrize("kind", ["no rows", "no pixels"])
def test_empty_convolution_has_zero_derivatives(kind, session):
    w, keep = variable(normal(3, 3, 2, 2)), tf.placeholder(tf.bool, [2])
    if kind == "no rows":
        images = tf.boolean_mask(normal(2, 4, 4, 2), keep)
        z = tf.nn.depthwise_conv2d(images, w, ONES, "SAME")
    else:
        z = conv(tf.placeholder_with_default(normal(2, 2, 2, 2), [2, None, None, 2]), w, 1, "VALID")
    # The first term leaves numbers in the buffers that the kernel is then given.
    loss = tf.reduce_sum(tf.exp(w) - tf.exp(w)) + tf.nn.l2_loss(z)
    initialize()
    derivatives = [hvp_tf.flat_gradient(loss, [w]), hvp_tf.hvp(loss, [w], normal(36))]
    for _ in range(20):
        assert not np.any(session.run(derivatives, {keep: [False, False]}))


def test_tiny_vector_in_float16(session):
    w = variable(normal(3, 2), np.float32)
    logits = tf.matmul(normal(4, 3, dtype=np.float16), tf.cast(w, tf.float16))
    kl = divergence([tf.stop_gradient(logits)], [logits])
    initialize()
    v = normal(6, seed=3)
    for multiply in (hvp_tf.Fisher(kl, [w]).matvec, lambda v: hvp_tf.hvp(kl, [w], v)):
        small, large = session.run([multiply(1e-5 * v), multiply(v)])
        assert np.abs(large).max() > 0.01
        assert_close(small, 1e-5 * large, 1e-2)


def test_bias_on_a_rank_six_tensor(session):
    bias = variable([0.3, -0.2])
    loss = tf.reduce_sum(tf.sin(normal(2, 1, 2, 1, 2, 2) + bias))
    initialize()
    truth.assert_is_hessian_product(hvp_tf.Hessian(loss, [bias]).matvec, loss, [bias])


def test_irfft_that_crops(session):
    w = variable(normal(2, 5), np.float32)
    loss = tf.nn.l2_loss(tf.signal.irfft(tf.complex(w[0], w[1]), [4]))
    initialize()
    # Parseval's theorem. The imaginary parts of the first and last frequency are ignored.
    expected = np.array([1, 2, 1, 0, 0, 0, 2, 0, 0, 0]) / 4
    assert_close(session.run(hvp_tf.hvp(loss, [w], np.ones(10))), expected)


def test_no_rows_do_not_end_the_process_beside_a_doubtful_pool(session):
    x, w = tf.placeholder(tf.float32, [None, 5, 5, 2]), variable(normal(2, 2, 2, 3), "float32")
    mask = -1.0 * (normal(5, 5, 1) > 0)
    pooled = tf.nn.max_pool(tf.sigmoid(conv(x, w, 1, "SAME") + mask), 2, 2, "VALID")
    product = hvp_tf.hvp(tf.nn.l2_loss(pooled), [w], [1.0] * 24)
    assert any(op.type == "Enter" for op in session.graph.get_operations())
    initialize()
    refusal = pytest.raises(tf.errors.InvalidArgumentError)
    with refusal if compat.uses_onednn() else contextlib.nullcontext():
        assert not session.run(product, {x: normal(0, 5, 5, 2)}).any()
