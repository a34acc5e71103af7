"""Graphs on which two calls of tf.gradients are wrong, or raise."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import assert_close, initialize, normal, variable


def soft_cross_entropy(labels, logits):
    return tf.nn.softmax_cross_entropy_with_logits_v2(labels=labels, logits=logits)


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [1], keep_dims=True)
    return (x - mean) * tf.rsqrt(variance + 1e-3)


def huber(x):
    clipped = tf.minimum(tf.abs(x), 1.0)
    return 0.5 * clipped * clipped + tf.abs(x) - clipped


def log1p_exp_abs(x):
    return tf.log1p(tf.exp(-tf.abs(x)))


ANYWHERE, ZEROS = normal(2, 3), np.zeros((2, 3))
SOME_ZEROS = np.array([[0.0, 2, 3], [0, 0, 1.5]])
CASES = {
    "layer_norm": (layer_norm, ANYWHERE),
    "variance": (lambda x: tf.nn.moments(x, [0, 1])[1], ANYWHERE),
    "weighted_moments": (lambda x: tf.nn.weighted_moments(x, [1], x**2)[1], ANYWHERE),
    "distillation": (lambda x: soft_cross_entropy(tf.nn.softmax(2 * x[::-1]), x), ANYWHERE),
    "unnormalised_labels": (lambda x: soft_cross_entropy(np.abs(ANYWHERE), x), ANYWHERE),
    "sparse_labels": (
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[2, 0], logits=x),
        ANYWHERE,
    ),
    "softsign": (tf.nn.softsign, ANYWHERE),
    "swish_at_zero": (tf.nn.swish, SOME_ZEROS),
    "tanh_at_zero": (tf.tanh, SOME_ZEROS),
    "product": (lambda x: tf.reduce_prod(x, axis=1), SOME_ZEROS),
    "product_of_three_zeros": (lambda x: tf.reduce_prod(x) + x, SOME_ZEROS),
    "cumprod": (lambda x: tf.cumprod(x, axis=1), SOME_ZEROS),
    "cumprod_reversed": (lambda x: tf.cumprod(x, 1, exclusive=True, reverse=True), SOME_ZEROS),
    "powers": (lambda x: x ** np.array([0.0, 1, 2]) + x**1, ZEROS),
    "norm_squared": (lambda x: tf.norm(x) ** 2, ZEROS),
    "scaled_norms_squared": (lambda x: tf.square(tf.norm(x, axis=1) / 2), ZEROS),
    "scaled_norm_times_norm": (lambda x: (lambda d: 0.5 * d * d + -d * d * 3)(tf.norm(x)), ZEROS),
    "clipped_cross_entropy": (lambda x: tf.clip_by_value(x, 0, 1e9) + log1p_exp_abs(x), SOME_ZEROS),
    "sliced_cross_entropy": (lambda x: tf.maximum(x[0], 0) + log1p_exp_abs(x[0]), SOME_ZEROS),
    "printed": (lambda x: tf.Print(x, [x], first_n=0), ANYWHERE),
    "abs_squared": (lambda x: tf.abs(x) ** 2, ZEROS),
    "huber": (huber, ZEROS),
    "huber_of_recomputed_errors": (lambda x: huber(2 * x) + tf.abs(2 * x) - tf.abs(x + x), ZEROS),
    "relu_cross_entropy": (lambda x: tf.nn.relu(x) - 0.3 * x + log1p_exp_abs(x), SOME_ZEROS),
    "maximum_cross_entropy": (lambda x: tf.maximum(x, 0) - x + log1p_exp_abs(x), SOME_ZEROS),
    "mirrored_cross_entropy": (lambda x: tf.nn.relu(-x) + log1p_exp_abs(x), SOME_ZEROS),
    "log_sigmoid": (lambda x: tf.minimum(x, 0) - log1p_exp_abs(x), SOME_ZEROS),
}


def scored(y):
    y = tf.cast(tf.reshape(y, [-1]), tf.float64)
    return tf.reduce_sum(tf.sin(y + normal(int(y.shape[0]), seed=4)))


@pytest.mark.parametrize("name", CASES)
def test_gradient_and_product(name, session):
    function, value = CASES[name]
    w = variable(value)
    loss = scored(function(tf.identity(w)))
    initialize()
    gradient = truth.jacobian(truth.as_function(loss, [w]), value.ravel())[0]
    np.testing.assert_allclose(session.run(hvp_tf.flat_gradient(loss, [w])), gradient, atol=1e-8)
    truth.assert_is_hessian_product(lambda v: hvp_tf.hvp(loss, [w], v), loss, [w])


def test_product_with_a_zero(variable_kind, session):
    w = variable([0, 2, 3], np.float32)
    initialize()
    assert session.run(hvp_tf.hvp(tf.reduce_prod(w), [w], [1, 0, 0])).tolist() == [0, 3, 2]


def test_cross_entropy_written_on_the_variable_itself(variable_kind, session):
    w = variable([0.0])
    loss = tf.maximum(w, 0) - 0.3 * w + log1p_exp_abs(w)
    initialize()
    derivatives = [hvp_tf.flat_gradient(loss, [w]), hvp_tf.hvp(loss, [w], [1])]
    assert_close(session.run(derivatives), [[0.2], [0.25]])


def test_loss_that_holds_our_gradient_of_a_repaired_op(session):
    w = variable(ANYWHERE)
    inner = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[2, 0], logits=w)
    loss = scored(hvp_tf.flat_gradient(tf.reduce_sum(inner), [w]))
    initialize()
    truth.assert_is_hessian_product(lambda v: hvp_tf.hvp(loss, [w], v), loss, [w])


def test_l1_penalty_keeps_its_zero_slope(session):
    w = variable([0.0, -2.0])
    initialize()
    assert session.run(hvp_tf.flat_gradient(tf.reduce_sum(3 * tf.abs(w)), [w])).tolist() == [0, -3]


def test_masked_class(session):
    w = variable([0.0, 0.0, 0.0])
    loss = soft_cross_entropy(np.array([1.0, 0, 0]), w + np.array([0, 0, -np.inf]))
    initialize()
    assert_close(session.run(hvp_tf.hvp(loss, [w], [1, 0, 0])), [0.25, -0.25, 0])


@pytest.mark.parametrize("method", ["bilinear", "nearest_neighbor", "bicubic", "area"])
@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_resizes(method, options, session):
    if method == "area" and "half_pixel_centers" in options:
        options = {}

    def resize(images):
        return getattr(tf.image, f"resize_{method}")(images, [5, 3], **options)

    w = variable(normal(1, 3, 4, 2), np.float32)
    loss = tf.reduce_sum(resize(tf.placeholder_with_default(np.float32(1), None) * w) ** 2) / 2
    initialize()
    matrix = session.run(resize(np.eye(24, dtype=np.float32).reshape(24, 3, 4, 2))).reshape(24, -1)
    assert_close(hvp_tf.Hessian(loss, [w]).bind() @ np.eye(24), matrix @ matrix.T, 1e-5)


def assert_same_as_float64(fused, plain, shapes):
    """`fused` runs only in float32; `plain` computes the same from basic ops."""
    values = [0.5 + np.abs(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    singles, doubles = ([variable(value, dtype) for value in values] for dtype in ("f", "d"))
    loss, reference = scored(fused(*singles)), scored(plain(*doubles))
    initialize()
    session = tf.get_default_session()
    assert_close(session.run(loss), session.run(reference), 1e-5)
    point = truth.values_of(doubles)
    gradient = truth.jacobian(truth.as_function(reference, doubles), point)[0]
    assert_close(session.run(hvp_tf.flat_gradient(loss, singles)), gradient, 1e-4)
    multiply = hvp_tf.Hessian(loss, singles).matvec
    truth.assert_is_hessian_product(multiply, reference, doubles, tolerance=1e-4)


def test_local_response_normalisation(session):
    def plain(x):
        sums = [tf.reduce_sum(x[..., max(c - 1, 0) : c + 2] ** 2, -1) for c in range(4)]
        return x / (2 + 0.5 * tf.stack(sums, -1)) ** 0.75

    assert_same_as_float64(lambda x: tf.nn.lrn(x, 1, 2, 0.5, 0.75), plain, [(1, 2, 1, 4)])


@pytest.mark.parametrize("training", [True, False])
def test_fused_batch_norm_with_its_moments(training, session):
    def fused(x, scale, offset, *moments):
        moments = (None, None) if training else moments
        y, mean, variance = tf.nn.fused_batch_norm(x, scale, offset, *moments, is_training=training)
        return y + mean * variance if training else y

    def plain(x, scale, offset, mean, variance):
        if training:
            mean = tf.reduce_mean(x, [0, 1, 2])
            variance = tf.reduce_mean((x - mean) ** 2, [0, 1, 2])
        y = (x - mean) / tf.sqrt(variance + 1e-3) * scale + offset
        return y + mean * variance * 6 / 5 if training else y

    assert_same_as_float64(fused, plain, [(3, 2, 1, 2), (2,), (2,), (2,), (2,)])


def test_users_ops_and_the_registry_are_untouched(session):
    from tensorflow.python.framework.ops import _gradient_registry

    w = variable(ANYWHERE, np.float32)
    loss = tf.reduce_sum(soft_cross_entropy(w, tf.nn.softsign(layer_norm(w))))
    before = (
        {op: op.node_def for op in session.graph.get_operations()},
        set(_gradient_registry.list()),
    )
    hvp_tf.Hessian(loss, [w]).build()
    assert ({op: op.node_def for op in before[0]}, set(_gradient_registry.list())) == before


def test_a_sound_graph_pays_nothing(session):
    w = variable(ANYWHERE, np.float32)
    loss = tf.reduce_sum(tf.tanh(tf.matmul(w, w, transpose_b=True)) ** 2)
    tf.gradients(tf.gradients(loss, w), w, tf.ones_like(w))
    plain = {op.type for op in session.graph.get_operations()}
    hvp_tf.hvp(loss, [w], np.ones(6))
    flat_views = {"ConcatV2", "Identity", "Reshape", "Split", "SplitV"}
    assert {op.type for op in session.graph.get_operations()} - plain <= flat_views
