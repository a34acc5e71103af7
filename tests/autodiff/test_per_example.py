"""Each example's gradient, where rows are apart and where they nearly are, against differences."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import methods
from hvp_tf.graph.walk import ancestors, descendants
from tests import truth
from tests.truth import assert_close, initialize, normal, weights


def hidden(x):
    return tf.tanh(x @ weights(4, 3) + weights(3))


def labels(x):
    return tf.cast(x[:, 0] > 0, tf.int32)


def shared(x):
    w = weights(4, 4)
    return tf.tanh(tf.tanh(x @ w) @ w)


def convolved(x):
    images = tf.nn.conv2d(tf.reshape(x, [-1, 2, 2, 1]), weights(2, 2, 1, 2), 1, "SAME")
    return tf.reshape(tf.tanh(tf.nn.bias_add(images, weights(2))), [-1, 8])


def crossed(x):
    h = tf.transpose(tf.pad(hidden(x)[:, None], [[0, 0], [1, 0], [0, 0]]), [0, 2, 1])
    return tf.reduce_max(tf.cumsum(tf.matmul(h, h, transpose_b=True), 1), 2)


# By how they are to be computed.
FORMULA = {
    "dense": lambda x: tf.nn.bias_add(tf.matmul(hidden(x), weights(2, 3), False, True), weights(2)),
    "cross entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=labels(x), logits=hidden(x)
    )[:, None],
    "chosen": lambda x: tf.gather(hidden(x), labels(x)[:, None], batch_dims=1),
    "one row for all": lambda x: hidden(x) * hidden(tf.reduce_sum(x, 0, keepdims=True)),
    "one row, unknown": lambda x: hidden(x) * hidden(x[:1]),
    "data centred": lambda x: hidden(x - tf.reduce_sum(x, 0)),
    "crossed": crossed,
    "scaled": lambda x: hidden(x) * tf.exp(weights(3)),
    "gains": lambda x: tf.reduce_sum(hidden(x)[:, :, None] * weights(3, 1) - weights(1), 2),
    "embedded": lambda x: hidden(x) * tf.gather(weights(2, 3), labels(x)),
}
ROW_BY_ROW = {
    "shared": shared,
    "tiled": lambda x: hidden(x) * tf.tile(weights(1, 3), [tf.shape(x)[0], 1]),
    "convolved": convolved,
    "normalised weights": lambda x: tf.tanh(x @ tf.nn.l2_normalize(weights(4, 3), 0)),
    "weights from a layer": lambda x: x @ hidden(tf.constant(normal(4, 4))),
}
WHOLE = {
    "centred": lambda x: hidden((lambda h: h - tf.reduce_sum(h, 0))(shared(x))),
    "centred once": lambda x: (lambda h: h * tf.reduce_sum(h, 0, keepdims=True))(hidden(x)),
    "reversed": lambda x: hidden(x)[::-1],
    "running sum": lambda x: tf.cumsum(hidden(x), -2),
    "rows gathered": lambda x: tf.gather(hidden(x), 0 * labels(x)),
    "pairs": lambda x: (lambda h: tf.matmul(h, h, False, True))(hidden(x)),
    "shifted": lambda x: tf.pad(hidden(x), [[1, 0], [0, 0]])[:-1],
    "vector as columns": lambda x: (lambda h: h[:, :1] * h[:, 1])(hidden(x)),
}


def way_of(tensor):
    """On single rows, a loop's backward pass has known shapes."""
    ops = ancestors([tensor])
    inside = descendants([op for op in ops if op.type == "LoopCond"], ops)
    heavy = [op for op in inside if op.type in ("TanhGrad", "Conv2DBackpropFilter")]
    is_whole = any(not t.shape.is_fully_defined() for op in heavy for t in op.inputs)
    return WHOLE if is_whole else ROW_BY_ROW if inside else FORMULA


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way"),
    [pytest.param(name, way, id=name) for way in (FORMULA, ROW_BY_ROW, WHOLE) for name in way],
)
def test_gradients_and_their_squares(session, name, way):
    x = tf.placeholder(tf.float64, [None, 4])
    losses, variables = tf.reduce_sum(tf.cos(way[name](x) + 1), 1), tf.trainable_variables()
    matrix = hvp_tf.per_example_gradients(losses, variables)
    diagonal = methods.diagonal_fisher(losses, variables)
    initialize()
    assert way_of(diagonal) is way
    for rows in (3, 4, 1):
        feed = {x: normal(rows, 4)}
        function = truth.as_function(losses, variables, feed)
        expected = truth.jacobian(function, truth.values_of(variables))
        assert_close(session.run(matrix, feed), expected)
        assert_close(session.run(diagonal, feed), np.mean(expected**2, 0))
    assert session.run(matrix, {x: np.zeros((0, 4))}).shape == (0, expected.shape[1])


@pytest.mark.parametrize("shape", [[None, 4, 4, 1], [3, 4, 4, 1], [3, None, None, 1]])
def test_an_image_network_at_inference_goes_row_by_row(session, shape):
    """oneDNN's max pool has a guard. `make sweep` runs this with oneDNN on too."""
    x = tf.placeholder(tf.float32, shape)
    filters, scale = (tf.Variable(normal(*s, dtype=np.float32)) for s in ([2, 2, 1, 2], [2]))

    def losses_of(x):
        images = tf.nn.conv2d(x, filters, 1, "SAME")
        normed = tf.nn.fused_batch_norm(images, scale, scale, [0.0, 1], [1.0, 2], is_training=False)
        pooled = tf.nn.avg_pool(tf.nn.max_pool(tf.tanh(normed[0]), 2, 1, "SAME"), 2, 2, "VALID")
        return tf.reduce_sum(pooled**2, [1, 2, 3])

    variables, rows = [filters, scale], normal(3, 4, 4, 1, dtype=np.float32)
    matrix = hvp_tf.per_example_gradients(losses_of(x), variables)
    alone = [hvp_tf.flat_gradient(losses_of(row[None])[0], variables) for row in rows]
    initialize()
    assert_close(session.run(matrix, {x: rows}), session.run(alone), 1e-5)
    if None not in shape[1:]:  # `way_of` needs the sizes of a row.
        assert way_of(matrix) is ROW_BY_ROW


@pytest.mark.parametrize("moved", [False, True])
def test_predictions_go_row_by_row(session, moved):
    x = tf.placeholder(tf.float64, [None, 4])
    outputs = ROW_BY_ROW["normalised weights"](x)
    variables, feed = tf.trainable_variables(), {x: normal(5, 4)}
    initialize()
    centre, precision = truth.values_of(variables) + 0.1 * moved, np.arange(1.0, 13)
    options = {"mean": centre} if moved else {}
    variance = methods.linearised_predictions(outputs, variables, precision, **options).variance
    jacobian = truth.jacobian(truth.as_function(outputs, variables, feed), centre)
    assert_close(session.run(variance, feed).ravel(), jacobian**2 @ (1 / precision))
    assert way_of(variance) is ROW_BY_ROW
