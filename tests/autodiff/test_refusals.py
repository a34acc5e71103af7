"""What cannot be made right is refused by name, and FiniteDifference is the way out."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import assert_close, initialize, normal, variable


def opaque(function, x):
    return tf.reshape(tf.py_func(lambda a: function(a), [x], x.dtype.base_dtype), x.shape)


@tf.custom_gradient
def opaque_cube(x):
    return opaque(lambda a: a**3, x), lambda dy: dy * opaque(lambda a: 3 * a**2, x)


@tf.custom_gradient
def stopped_cube(x):
    return tf.stop_gradient(x**3), lambda dy: dy * tf.stop_gradient(3 * x**2)


@pytest.mark.parametrize("cube", [opaque_cube, stopped_cube])
def test_custom_gradient(cube, variable_kind, session):
    w = variable([2.0])
    loss = tf.reduce_sum(cube(tf.stop_gradient(w) * w / 2) ** 2)
    with pytest.raises(
        hvp_tf.UnsupportedOpError,
        match=r"IdentityN op .*test_refusals.py:\d+.*custom gradient.*FiniteDifference",
    ):
        hvp_tf.hvp(loss, [w], [1])
    initialize()
    assert session.run(hvp_tf.flat_gradient(loss, [w])).tolist() == [6 * 2**5]
    assert_close(hvp_tf.FiniteDifference(loss, [w]).bind() @ [1], [30 * 2**4])
    doubled = hvp_tf.FlatParams([w]).substitute(2 * w, loss)
    assert session.run(hvp_tf.flat_gradient(doubled, [w])).tolist() == [6 * 8**5 * 4]


def test_users_gradient_for_tanh_is_not_taken_for_tensorflows(session):
    w = variable([2.0])
    loss = tf.custom_gradient(lambda x: (tf.raw_ops.Tanh(x=x), lambda dy: 5 * dy))(tf.identity(w))
    initialize()
    assert session.run(hvp_tf.flat_gradient(loss, [w])).tolist() == [5]
    with pytest.raises(hvp_tf.UnsupportedOpError):
        hvp_tf.hvp(loss, [w], [1])


def test_gradient_override_map(session):
    w = variable([2.0])
    with session.graph.gradient_override_map({"Sign": "Identity"}):
        loss = 3 * tf.sign(w)
    initialize()
    assert session.run(hvp_tf.flat_gradient(loss, [w])).tolist() == [3]
    with pytest.raises(hvp_tf.UnsupportedOpError, match="Sign op"):
        hvp_tf.hvp(loss, [w], [1])


@pytest.mark.parametrize("in_loop", [False, True])
def test_py_func_is_never_taken_for_zero(in_loop, control_flow, session):
    w = variable([2.0])
    sine = tf.map_fn(lambda x: opaque(np.sin, x), w) if in_loop else opaque(np.sin, w)
    for derivative in (hvp_tf.flat_gradient, lambda *given: hvp_tf.hvp(*given, [1])):
        with pytest.raises(hvp_tf.UnsupportedOpError, match=r"PyFunc op .*test_refusals.py:\d+"):
            derivative(sine * w, [w])
    initialize()
    assert_close(session.run(hvp_tf.FlatParams([w]).substitute([1], sine)), [np.sin(1)])
    harmless = tf.stop_gradient(sine) * opaque(np.cos, tf.stop_gradient(w)) * w**2
    assert_close(session.run(hvp_tf.hvp(harmless, [w], [1])), [2 * np.sin(2) * np.cos(2)])


def test_gradient_missing_for_one_input(session):
    w, fixed = variable([0.5]), tf.constant([0.3], tf.float64)
    with pytest.raises(hvp_tf.UnsupportedOpError, match=r"Betainc op .* for its input 0"):
        hvp_tf.flat_gradient(tf.betainc(w, fixed, fixed), [w])
    loss = tf.betainc(fixed, fixed, w)[0] ** 2
    initialize()
    truth.assert_is_hessian_product(lambda v: hvp_tf.hvp(loss, [w], v), loss, [w])


def test_ctc_needs_finite_differences(session):
    logits = variable(normal(1, 1, 3), np.float32)
    loss = tf.nn.ctc_loss(tf.SparseTensor([[0, 0]], [1], [1, 1]), 1 * logits, [1])
    with pytest.raises(
        hvp_tf.UnsupportedOpError, match=r"twice through CTCLoss op .*FiniteDifference"
    ):
        hvp_tf.Hessian(loss, [logits]).build()
    initialize()
    p = session.run(tf.nn.softmax(logits)).ravel()  # One frame: the loss is a cross-entropy.
    dense = hvp_tf.FiniteDifference(loss, [logits]).bind() @ np.eye(3)
    assert_close(dense, np.diag(p) - np.outer(p, p), 1e-3)


def test_backward_op_without_a_gradient(session):
    w = variable(normal(1, 3, 3, 1), np.float32)
    dilated = tf.nn.dilation2d(w, np.zeros((2, 2, 1), "f"), [1] * 4, [1] * 4, "VALID")
    with pytest.raises(
        hvp_tf.UnsupportedOpError,
        match=r"Dilation2D op .*Dilation2DBackpropInput.*FiniteDifference",
    ):
        hvp_tf.hvp(tf.reduce_sum(dilated**2), [w], np.ones(9))


def test_cudnn(session):
    w, state = variable(np.zeros(16), np.float32), tf.zeros([1, 1, 1])
    outputs = tf.raw_ops.CudnnRNN(input=state, input_h=state, input_c=state, params=w)[0]
    with pytest.raises(hvp_tf.UnsupportedOpError, match=r"CudnnRNN op .*FiniteDifference"):
        hvp_tf.hvp(tf.reduce_sum(outputs**2), [w], np.ones(16))


def test_a_step_differentiates_its_loss_only_once(session):
    w = variable([1.0])
    kl = tf.reduce_sum((w - tf.stop_gradient(w)) ** 2) / 2
    initialize()
    assert hvp_tf.TrustRegion(opaque_cube(1 * w), kl, [w], max_constraint=0.02).step().accepted
    assert_close(session.run(w), [1 - np.sqrt(0.04 / 1.01)])


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("length", [1e-25, 1.0, 1e25])
def test_default_step_in_float32(size, length, session):
    w = variable(size * np.array([1.0, -2.0]), np.float32)
    initialize()
    product = hvp_tf.FiniteDifference(tf.reduce_sum(w**3), [w]).bind() @ [length, length]
    assert_close(product, [6 * size * length, -12 * size * length], 1e-3)


def test_given_step_is_a_distance(session):
    w = variable([0.0])
    initialize()
    assert_close(hvp_tf.FiniteDifference(w**4 / 4, [w], step=0.5).bind() @ [8], [8 * 0.5**2])


def test_differences_do_not_jump_at_a_relu(session):
    w = variable([1e-4], np.float32)
    initialize()
    assert_close(hvp_tf.FiniteDifference(tf.nn.relu(w) + w**2, [w]).bind() @ [1], [2], 1e-3)
