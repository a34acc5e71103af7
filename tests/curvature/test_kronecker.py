"""Diagonals from backward passes, and EK-FAC, against Jacobians from differences of values."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy.linalg import block_diag

import hvp_tf
from hvp_tf import spectrum
from hvp_tf.curvature.bound import BoundOperator
from hvp_tf.curvature.by_rows import BatchRows
from hvp_tf.graph.convolutions import patches_view
from tests import truth
from tests.models import dense
from tests.truth import assert_close, initialize, normal, weights

SLOW = pytest.mark.slow


def mlp(x):
    return dense(tf.tanh(dense(x, 3)), 3)


def convolved(x):
    images = tf.nn.conv2d(tf.reshape(x, [-1, 3, 2, 1]), weights(2, 2, 1, 2), 1, "SAME")
    return dense(tf.reduce_mean(tf.tanh(images + weights(2)), [1, 2]), 3)


def sequence(x):
    ids = tf.cast(x[:, :3] > 0, tf.int32) + tf.cast(x[:, 3:] > 0, tf.int32)
    table = weights(3, 2)
    steps = tf.gather(table, ids) + tf.gather(table, ids[:, :1])
    heads = tf.einsum("abc,cde->abde", steps, weights(2, 2, 2)) + weights(2, 2)
    steps = tf.tanh(tf.einsum("abcd,cde->abe", tf.sin(heads), weights(2, 2, 2)))
    return tf.reduce_sum(tf.tanh(tf.matmul(steps, weights(2, 3)) + weights(3)), 1)


def normalised(x):
    factor = tf.reshape(weights(3), [1, 3]) * 2
    hidden = dense(x, 3) * factor + (tf.reshape(weights(3), [1, 3]) - 0.3 * factor)
    return tf.tanh(hidden) @ tf.nn.l2_normalize(weights(3, 3), 0)


def fused(x):
    """Layer norm as tf-keras writes it, with each row as a channel."""
    hidden = tf.reshape(dense(x, 3), [1, -1, 3, 1])
    mean, variance = tf.nn.moments(hidden, [0, 2, 3], keep_dims=True)
    return dense(tf.reshape((hidden - mean) * tf.rsqrt(variance + 0.1), [-1, 3]), 3)


def transposed(x):
    """Deltas lie on the left of these weights' gradients."""
    tied, images = weights(6, 2), tf.reshape(x, [-1, 3, 1, 2])
    shape = [tf.shape(x)[0], 6, 1, 1]
    grown = tf.nn.conv2d_transpose(images, weights(2, 1, 1, 2), shape, [1, 2, 1, 1], "SAME")
    hidden = tf.matmul(tf.tanh(tf.reshape(grown, [-1, 6]) @ tied), tied, transpose_b=True)
    return tf.matmul(tf.tanh(hidden), weights(3, 6), transpose_b=True) + weights(3)


def labels(z):
    return tf.one_hot(tf.range(tf.shape(z)[0]) % 3, 3, dtype=z.dtype)


def softmax(z):
    return tf.nn.softmax_cross_entropy_with_logits_v2(labels(z), z)


HEADS = {
    "softmax": softmax,
    "weighted": lambda z: softmax(z) * tf.cast(tf.range(tf.shape(z)[0]) % 2 * 3, z.dtype),
    "squares": lambda z: tf.reduce_sum((z - labels(z)) ** 2 * [1, 0, 3], 1),
    "cooled": lambda z: softmax(3 * z),
    "nearly softmax": lambda z: softmax(z) + 1e-3 * tf.reduce_logsumexp(z, 1) ** 2,
    "not convex": lambda z: tf.sin(z[:, 0] * z[:, 1]) - z[:, 2] ** 2,
}


def true_parts(session, outputs, loss, feed):
    """J, and the loss's Hessian in the outputs."""
    variables, z = tf.trainable_variables(), session.run(outputs, feed)
    jacobian = truth.jacobian(
        truth.as_function(outputs, variables, feed), truth.values_of(variables)
    )

    def head(flat):
        return session.run(loss, {**feed, outputs: flat.reshape(z.shape)})

    return jacobian, truth.hessian(head, z.ravel())


def problem(network=mlp, head=softmax, rows=4):
    x = tf.placeholder(tf.float64, [None, 6])
    outputs = network(x)
    loss = tf.reduce_mean(head(outputs))
    initialize()
    return outputs, loss, tf.trainable_variables(), {x: normal(rows, 6)}


@pytest.fixture
def products(monkeypatch):
    counts, multiply = [], BoundOperator.multiply_rows

    def counted(self, rows):
        counts.append(len(rows))
        return multiply(self, rows)

    monkeypatch.setattr(BoundOperator, "multiply_rows", counted)
    return counts


CASES = [
    *(pytest.param(mlp, HEADS[name], id=name) for name in HEADS),
    *(
        pytest.param(n, softmax, id=n.__name__)
        for n in (convolved, sequence, normalised, fused, transposed)
    ),
]


@pytest.mark.parametrize(("network", "head"), CASES)
def test_the_diagonal_is_exact(session, products, network, head):
    outputs, loss, variables, feed = problem(network, head)
    jacobian, hessian = true_parts(session, outputs, loss, feed)
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs, damping=0.01).bind(feed)
    found = spectrum.diagonal(bound, products=4)
    assert_close(found.value, np.diag(jacobian.T @ hessian @ jacobian) + 0.01)
    assert not products
    assert not found.error.any()


def test_batches_weight_decay_scales_and_blocks(session):
    outputs, loss, variables, feed = problem(head=HEADS["squares"], rows=5)
    jacobian, hessian = true_parts(session, outputs, loss, feed)
    expected = np.diag(jacobian.T @ hessian @ jacobian) + np.repeat([0.2, 0], [18, 15])
    decayed = loss + 0.1 * tf.reduce_sum(variables[0] ** 2)
    operator = hvp_tf.GaussNewton(decayed, variables, outputs=outputs)
    feeds = [{x: rows[a:b] for x, rows in feed.items()} for a, b in ((0, 1), (1, 1), (1, 5))]
    bound = (3 * operator).bind(feeds)
    hvp_tf.FlatParams(variables).set(np.zeros(33))
    assert_close(spectrum.diagonal(bound, products=4).value, 3 * expected)
    assert_close(spectrum.trace(bound, products=4).value, 3 * expected.sum())
    initialize()
    block = operator.block(variables[2::-2]).bind(feed)
    assert_close(spectrum.diagonal(block, products=4).value, expected[np.r_[21:30, :18]])


def pooled(x):
    images = tf.nn.conv2d(tf.reshape(x, [-1, 3, 2, 1]), weights(2, 2, 1, 2), 1, "SAME")
    images = tf.nn.max_pool(tf.nn.leaky_relu(images + weights(2)), [3, 1], 1, "VALID")
    return dense(tf.reshape(images, [-1, 4]) / 2, 3)


def test_a_pooled_classifier_takes_its_shortcuts_and_is_remembered(session, monkeypatch):
    outputs, loss, variables, feed = problem(pooled)
    jacobian, hessian = true_parts(session, outputs, loss, feed)
    passes, backward = [], BatchRows.backward
    monkeypatch.setattr(BatchRows, "backward", lambda *a: passes.append(1) or backward(*a))
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    expected = np.diag(jacobian.T @ hessian @ jacobian)
    for _ in range(2):
        found = spectrum.diagonal(bound, products=4).value
        assert_close(found, expected)
        found[:] = 0
    assert len(passes) == 2
    kinds = {op.type for op in bound.by_rows()[0].deltas.ops}
    assert "MaxPoolWithArgmax" in kinds
    assert "MaxPoolGrad" not in kinds


@pytest.mark.parametrize("top", range(3))
def test_a_sure_classifier_keeps_the_digits_of_its_diagonal(session, top):
    logits = np.roll([12.0, 0, 1], top)
    x, w = tf.placeholder(tf.float32, [None, 1]), tf.Variable(np.float32([[*logits]] * 5) / 5)
    z = tf.tile(x, [1, 5]) @ w
    initialize()
    bound = hvp_tf.GaussNewton(tf.reduce_mean(softmax(z)), [w], outputs=z).bind({x: [[1.0]]})
    p = np.exp(logits) / np.exp(logits).sum()
    assert_close(spectrum.diagonal(bound, products=4).value, np.tile(p * (1 - p), 5), 1e-5)


def test_kinks_that_cancel_in_the_head_are_refused(session):
    def head(z):
        return tf.cosh(tf.norm(z, axis=1))

    outputs, loss, variables, feed = problem(lambda x: x @ weights(6, 3), head)
    operator = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    hvp_tf.FlatParams(variables).set(np.zeros(18))
    with pytest.raises(hvp_tf.UnsupportedOpError, match="kink"):
        spectrum.diagonal(operator.bind(feed), products=4)
    with pytest.raises(hvp_tf.UnsupportedOpError, match="kink"):
        hvp_tf.Kronecker(operator).bind(feed)


def twice(x):
    w = weights(3, 3)
    return tf.nn.relu(dense(x, 3) @ w) @ w


def gated(x):
    hidden = dense(x, 3)
    return dense(tf.nn.relu(hidden) * hidden, 3)


@pytest.mark.parametrize("network", [pooled, twice, gated, mlp])
def test_a_hessians_diagonal_is_exact_where_no_variable_bends_the_network(session, network):
    _, loss, variables, feed = problem(network)
    bound = hvp_tf.Hessian(loss, variables).bind(feed)
    found = spectrum.diagonal(bound, products=4)
    assert found.error.any() == (network is not pooled)
    if network is pooled:
        function, theta = truth.as_function(loss, variables, feed), truth.values_of(variables)
        assert_close(found.value, [truth.bend(function, theta, e, e, 1e-4) for e in np.eye(25)])
        with pytest.raises(hvp_tf.HvpError, match="needs one GaussNewton"):
            hvp_tf.Kronecker(bound)


def test_both_fishers(session, products):
    x, log_std = tf.placeholder(tf.float64, [None, 6]), weights(3)
    mean, shift = mlp(x), tf.placeholder_with_default(np.float64(0), [])
    old, old_log = tf.stop_gradient(mean) + shift, tf.stop_gradient(log_std)
    spread = (tf.exp(2 * old_log) + (mean - old) ** 2) * tf.exp(-2 * log_std) / 2
    kl, variables = tf.reduce_mean(tf.reduce_sum(spread + log_std, 1)), tf.trainable_variables()
    initialize()
    feed, fisher = {x: normal(4, 6)}, hvp_tf.Fisher(kl, variables)
    slopes = truth.jacobian(truth.as_function(mean, variables, feed), truth.values_of(variables))
    expected = np.tile(np.exp(-2 * session.run(log_std)), 4) @ slopes**2 / 4 + np.repeat(
        [2, 0], [3, 33]
    )
    assert_close(spectrum.diagonal(fisher.bind(feed), products=4).value, expected)
    empirical = hvp_tf.EmpiricalFisher(mean[:, 0], variables).bind(feed)
    assert_close(spectrum.diagonal(empirical, products=4).value, np.mean(slopes[::3] ** 2, 0))
    assert not products
    assert spectrum.diagonal(fisher.bind({**feed, shift: 1.0}), products=4).error.any()


NOT_BY_ROWS = {
    "pairs": lambda z, w: tf.reduce_mean(tf.matmul(z, z, transpose_b=True) ** 2),
    "batch mean": lambda z, w: tf.reduce_mean(z**2) + 1e-3 * tf.reduce_mean(z) ** 2,
    "orthogonal": lambda z, w: tf.reduce_mean(z**2) + tf.reduce_sum(tf.matmul(w, w, True) ** 2),
    "weights in the head": lambda z, w: tf.reduce_mean((z * w[0]) ** 2),
}


@pytest.mark.parametrize("name", NOT_BY_ROWS)
def test_what_is_no_sum_over_rows_is_left_to_the_products(session, name):
    outputs, _, variables, feed = problem(rows=2)
    operator = hvp_tf.GaussNewton(
        NOT_BY_ROWS[name](outputs, variables[0]), variables, outputs=outputs
    )
    assert spectrum.diagonal(operator.bind(feed), products=8).error.any()
    if name in ("pairs", "batch mean"):
        with pytest.raises(hvp_tf.HvpError, match="one term for each row"):
            hvp_tf.Kronecker(operator).bind(feed)


def test_many_outputs_are_drawn_with_an_honest_error(session, products):
    def head(z):
        return tf.reduce_logsumexp(z, 1) - z[:, 0]

    outputs, loss, variables, feed = problem(lambda x: dense(x, 200), head, rows=30)
    bound, z = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed), outputs.eval(feed)
    p, (x,) = np.exp(z) / np.exp(z).sum(1, keepdims=True), feed.values()
    expected = (np.c_[x**2, np.ones(30)].T @ (p * (1 - p))).ravel() / 30
    found = spectrum.diagonal(bound, products=40, seed=0)
    assert np.mean(np.abs(found.value - expected) < 2.1 * found.error) > 0.9
    assert np.median(found.error / expected) < 0.05
    assert not products


def ek_fac(inputs, slopes, hessians):
    """Of one layer: a[row, use, in], ∂output/∂z[row, output, use, out], and H[row]."""
    inputs = np.concatenate([inputs, np.ones_like(inputs[..., :1])], -1)
    a = np.einsum("nti,ntj->ij", inputs, inputs)
    g = np.einsum("ncti,ncd,ndtj->ij", slopes, hessians, slopes)
    basis = np.kron(np.linalg.eigh(a)[1], np.linalg.eigh(g)[1])
    jacobian = np.einsum("nti,nctj->ncij", inputs, slopes).reshape(*slopes.shape[:2], -1) @ basis
    return basis * np.einsum("nci,ncd,ndi->i", jacobian, hessians, jacobian) @ basis.T


@pytest.mark.parametrize("uses", [1, 2, 6])
def test_kronecker_is_ek_fac(session, uses):
    x, rows = tf.placeholder(tf.float64, [None, uses, 2]), 9
    bias, gain, kernel = weights(3), weights(3), weights(2, 3)
    inner = (tf.matmul(x, kernel) if uses > 1 else x[:, 0] @ kernel) + bias
    outputs = tf.reduce_sum(tf.reshape(tf.tanh(inner), [-1, uses, 3]), 1) * gain
    loss, feed = tf.reduce_mean(softmax(outputs)), {x: normal(rows, uses, 2)}
    initialize()
    z, inner, gains = session.run([outputs, inner, gain], feed)
    p = np.exp(z) / np.exp(z).sum(1, keepdims=True)
    hessians = (p[:, :, None] * np.eye(3) - p[:, :, None] * p[:, None]) / rows
    slopes = np.einsum(
        "ntj,cj->nctj", gains / np.cosh(inner.reshape(rows, uses, 3)) ** 2, np.eye(3)
    )
    diagonal = np.diag(np.einsum("ncc,nc->c", hessians, (z / gains) ** 2))
    order = np.r_[6:12, :6]
    expected = block_diag(ek_fac(feed[x], slopes, hessians), diagonal)[order][:, order]
    expected += 0.3 * np.eye(12)

    decayed = loss + 0.05 * tf.add_n([tf.reduce_sum(v**2) for v in (bias, gain, kernel)])
    operator = hvp_tf.GaussNewton(decayed, [bias, gain, kernel], outputs=outputs, damping=0.15)
    kronecker = hvp_tf.Kronecker(operator, damping=0.05).build()
    session.graph.finalize()
    bound, b = kronecker.bind(feed), normal(12, 2)
    assert_close(spectrum.dense(bound), expected)
    assert_close(bound.solve(b).x, np.linalg.solve(expected, b))
    assert_close(
        bound.solve(b[:, 0], damping=1.2).x, np.linalg.solve(expected + np.eye(12), b[:, 0])
    )
    assert_close(bound.logdet(), np.linalg.slogdet(expected)[1])
    assert_close(np.cov(bound.sample(40_000, seed=0).T), np.linalg.inv(expected), 0.03)


def test_kronecker_is_exact_on_a_linear_model_in_any_batches(session):
    outputs, loss, variables, feed = problem(lambda x: dense(x, 3), HEADS["squares"], rows=9)
    ((x, rows),), operator = feed.items(), hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    a = np.c_[rows, np.ones(9)]
    expected = np.kron(a.T @ a, np.diag([2, 0, 6])) / 9
    bound = hvp_tf.Kronecker(operator).bind([{x: rows[:2]}, {x: rows[2:2]}, {x: rows[2:]}])
    assert_close(spectrum.dense(bound), expected)
    assert_close(spectrum.dense(hvp_tf.Kronecker(operator.bind(feed))), expected)
    with pytest.raises(hvp_tf.HvpError, match="singular"):
        bound.logdet()


@pytest.mark.parametrize("network", [convolved, pytest.param(sequence, marks=SLOW)])
def test_kronecker_keeps_each_layers_trace_and_is_nearer_than_the_diagonal(session, network):
    outputs, loss, variables, feed = problem(network, rows=60)
    operator = hvp_tf.GaussNewton(loss, variables, outputs=outputs, damping=1e-5)
    bound, near = operator.bind(feed), hvp_tf.Kronecker(operator).bind(feed)
    exact, found = spectrum.dense(bound), spectrum.dense(near)
    sizes = {convolved: [10, 9], sequence: [1] * 6 + [12, 8, 9]}[network]
    blocks = block_diag(*(np.ones((size, size)) for size in sizes))
    assert np.array_equal(found != 0, blocks)
    assert_close(blocks @ np.diag(found), blocks @ np.diag(exact))
    assert np.linalg.norm(found - exact) < np.linalg.norm(np.diag(np.diag(exact)) - exact)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("strides", "dilations"), [(1, 1), (2, 1), (3, 1), (1, 2)])
def test_patches_on_the_host_are_those_of_the_convolution(session, padding, strides, dilations):
    images, filters = normal(2, 7, 4, 2), normal(3, 2, 2, 1)
    window = {"strides": [1, strides, 1, 1], "dilations": [1, 1, dilations, 1], "padding": padding}
    result = tf.raw_ops.Conv2D(input=images, filter=filters, **window)
    op = tf.raw_ops.Conv2DBackpropFilter(
        input=images, filter_sizes=filters.shape, out_backprop=result, **window
    ).op
    assert_close(np.tensordot(patches_view(op, images), filters, 3), result.eval())


def test_what_kronecker_refuses(session):
    outputs, loss, variables, feed = problem()
    with pytest.raises(hvp_tf.HvpError, match="needs one GaussNewton"):
        hvp_tf.Kronecker(hvp_tf.Hessian(loss, variables)).bind(feed)
    operator = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    with pytest.raises(hvp_tf.HvpError, match="bind it"):
        hvp_tf.Kronecker(operator).matvec(np.ones(33))
    with pytest.raises(hvp_tf.HvpError, match="NaN"):
        hvp_tf.Kronecker(operator).bind({x: rows * np.nan for x, rows in feed.items()})
    outputs, loss, variables, feed = problem(lambda x: mlp(x) - tf.reduce_mean(mlp(x), 0), rows=300)
    with pytest.raises(hvp_tf.HvpError, match="batches of about 16"):
        hvp_tf.Kronecker(hvp_tf.GaussNewton(loss, variables, outputs=outputs)).bind(feed)


def test_kronecker_of_a_bound_matrix_has_its_draws(session):
    outputs, loss, variables, feed = problem(
        lambda x: dense(tf.nn.dropout(x, rate=0.5), 3), HEADS["squares"]
    )
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    session.graph.finalize()
    assert_close(spectrum.dense(hvp_tf.Kronecker(bound)), spectrum.dense(bound))


def test_complex_outputs_are_left_to_the_products(session):
    outputs, loss, variables, feed = problem(
        lambda x: tf.complex(dense(x, 2), dense(x, 2)), lambda z: tf.abs(z) ** 2
    )
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    assert bound.known_diagonal(4, None) is None
    with pytest.raises(hvp_tf.HvpError, match="needs one GaussNewton"):
        hvp_tf.Kronecker(bound)


def positioned(x):
    """As KerasHub adds the embeddings of positions."""
    steps = tf.reshape(x, [-1, tf.placeholder_with_default(3, []), 2])
    table = tf.slice(weights(5, 2), [0, 0], [tf.shape(steps)[1], 2])
    return dense(tf.reduce_sum(tf.tanh(steps + tf.broadcast_to(table, tf.shape(steps))), 1), 3)


def test_a_slice_of_a_table_that_all_the_rows_share(session):
    outputs, loss, variables, feed = problem(positioned)
    jacobian, hessian = true_parts(session, outputs, loss, feed)
    expected = np.diag(jacobian.T @ hessian @ jacobian)
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    assert_close(spectrum.diagonal(bound, products=4).value, expected)
    assert_close(np.diag(spectrum.dense(hvp_tf.Kronecker(bound)))[:10], expected[:10])


@pytest.mark.parametrize(
    ("network", "head"),
    [(positioned, softmax), (lambda x: dense(x, 5), lambda z: tf.reduce_sum(z, 1) ** 2)],
    ids=["a long loop", "wide Hessians to factor"],
)
def test_products_serve_where_they_cost_far_less(session, network, head):
    outputs, loss, variables, feed = problem(network, head, rows=50)
    bound = hvp_tf.GaussNewton(loss, variables, outputs=outputs).bind(feed)
    assert bound.known_diagonal(4, None) is None
    assert len(list(bound.known_diagonal(5, None))) == 1


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3)])
def test_a_batch_with_no_outputs_keeps_its_weight_decay(session, shape):
    x, kernel = tf.placeholder(tf.float64, [None, None, 3]), weights(3, 3)
    outputs = tf.matmul(x, kernel)
    loss, feed = tf.reduce_sum(outputs**2), {x: np.zeros(shape)}
    initialize()
    plain = hvp_tf.GaussNewton(loss, [kernel], outputs=outputs).bind(feed)
    assert not hvp_tf.Kronecker(plain).eigenvalues.any()
    decayed = hvp_tf.GaussNewton(loss + tf.nn.l2_loss(kernel), [kernel], outputs=outputs)
    assert decayed.bind(feed).known_diagonal(8, None) is None


def test_kronecker_keeps_about_the_trace_of_a_penalty_on_activity(session):
    x = tf.placeholder(tf.float64, [None, 6])
    hidden = dense(x, 3)
    outputs, variables = dense(hidden, 3), tf.trainable_variables()
    loss, rows = 0 * tf.reduce_sum(outputs**2) + tf.reduce_sum(hidden**2), normal(4, 6)
    initialize()
    bound = hvp_tf.Kronecker(hvp_tf.GaussNewton(loss, variables, outputs=outputs)).bind({x: rows})
    assert_close(bound.eigenvalues.sum(), 6 * (np.sum(rows**2) + 4), 0.15)
