"""One use of each main feature. `make releases` runs it on every release of TensorFlow."""

import importlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import export, spectrum
from tests.eager.support import Regression, needs_eager
from tests.truth import (
    assert_close,
    assert_is_hessian_product,
    control_flow_version,
    initialize,
    normal,
    variable,
)

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
X = normal(5, 3)


def layer(h, w):
    return tf.tanh(tf.matmul(h, w))


def normalised(x, w):
    """TensorFlow's own second derivative of the moments is wrong."""
    mean, variance = tf.nn.moments(layer(x, w), [1], keepdims=True)
    return (layer(x, w) - mean) * tf.rsqrt(variance + 0.1) * x


def swish(x, w):
    return tf.nn.swish(tf.matmul(x, w))


def loop(x, w):
    return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, layer(h, w)), (0, x))[1]


def custom_gradient_in_a_loop(x, w):
    @tf.custom_gradient
    def sine(h):
        return tf.stop_gradient(tf.sin(h)), lambda seed: seed * tf.cos(h)

    return tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, sine(layer(h, w))), (0, x))[1]


def scan(x, w):
    return tf.scan(lambda h, row: layer(h + row, w), x[:, None], tf.ones([1, 3], x.dtype))


def branch(x, w):
    return tf.cond(x[0, 0] > 0, lambda: layer(x, w), lambda: tf.sin(tf.matmul(x, w)))


def call(x, w):
    return tf.function(lambda h: layer(h, w), autograph=False)(x)


@pytest.mark.parametrize(
    ("model", "flow"),
    [
        *((model, "v1") for model in (normalised, swish, loop, scan)),
        *((model, "v2") for model in (loop, custom_gradient_in_a_loop, branch, call)),
    ],
)
def test_products_in_a_graph(session, model, flow):
    with control_flow_version(flow == "v2"):
        x, w = tf.placeholder(tf.float64, [None, 3]), variable(normal(3, 3), use_resource=True)
        loss = tf.reduce_mean(tf.exp(model(x, w)))
        has_v1_loop = any(op.type == "Enter" for op in session.graph.get_operations())
        assert has_v1_loop == (flow == "v1" and model in (loop, scan))
        initialize()
        hessian = hvp_tf.Hessian(loss, [w])
        assert_is_hessian_product(hessian.bind({x: X}).dot, loss, [w], {x: X})
        if model is scan:
            assert hvp_tf.check(hessian, {x: X}).ok


def test_a_trust_region_step(session):
    logits = variable(X[0])
    log_p = tf.nn.log_softmax(logits)
    old = tf.stop_gradient(log_p)
    kl = tf.reduce_sum(tf.exp(old) * (old - log_p))
    region = hvp_tf.TrustRegion(-log_p[1], kl, [logits], max_constraint=1e-3, damping=0.1)
    initialize()
    p = np.exp(X[0]) / np.exp(X[0]).sum()
    gradient = p - [0, 1, 0]
    natural = np.linalg.solve(np.diag(p + 0.1) - np.outer(p, p), gradient)
    assert region.step().accepted
    assert_close(X[0] - session.run(logits), natural * np.sqrt(2e-3 / (natural @ gradient)))


@needs_eager
def test_an_eager_bind():
    model = Regression()
    hessian = hvp_tf.Hessian(model.loss, model.variables)
    bound = hessian.bind((model.x, model.y))
    assert_close(spectrum.dense(bound), model.truth()["hessian"])
    assert hessian.params.get().tolist() == [*model.w.numpy(), model.b.numpy()]


def test_a_keras_bind():
    keras = importlib.import_module("keras") if RELEASE >= (2, 6) else tf.keras
    dense = keras.layers.Dense(1, use_bias=False, kernel_regularizer=keras.regularizers.l2(0.5))
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {"y": dense(inputs)})
    x, y, expected = np.float32(X), np.ones((5, 1), np.float32), 2 * X.T @ X / 5
    if RELEASE >= (2, 8):
        model.compile("sgd", {"y": "mse"})
        bound = hvp_tf.keras.bind(model, x, {"y": y}, batch_size=2)
        assert_close(spectrum.dense(bound), expected + np.eye(3), 1e-5)
        return
    with pytest.raises(hvp_tf.HvpError, match=f"2.8 or later, and this is {tf.__version__}"):
        hvp_tf.keras.bind(model, x, {"y": y})
    if RELEASE >= (2, 0):  # The message's way out.
        hessian = hvp_tf.Hessian(
            lambda x, y: tf.reduce_mean((model(x)["y"] - y) ** 2), model.trainable_variables
        )
        assert_close(spectrum.dense(hessian.bind((x, y))), expected, 1e-5)


@pytest.mark.parametrize("name", ["model.pb", "saved_model", "model.tflite"])
def test_an_export(session, tmp_path, name):
    x, w = tf.placeholder(tf.float32, [None, 3]), variable(X.T, np.float32)
    initialize()
    export.save(tmp_path / name, {"x": x}, {"y": layer(x, w)})
    assert_close(export.load(tmp_path / name)(x=X[:1])["y"], np.tanh(X[:1] @ X.T), 1e-5)
