"""Simplified products are the same products, in fewer passes."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.compile.split import Split
from tests import truth
from tests.truth import assert_close, initialize, normal, variable, weights

WIDTH = 4


def ops_of(operator):
    """Those that each product runs, as (type, rank of the result, its last size)."""
    product = operator.tuned()
    split = Split([product.compiled(product.vector)], [product.vector.op])
    shapes = ((op.type, op.outputs[0].shape) for op in split.moving)
    return [(kind, s.rank, s.as_list()[-1] if s.rank else None) for kind, s in shapes]


def kinds_of(operator):
    return collections.Counter(kind for kind, _, _ in ops_of(operator))


def dense(x):
    rows = tf.matmul(tf.reshape(x, [-1, WIDTH]), weights(WIDTH, WIDTH))
    result = tf.reshape(rows, tf.shape(x))
    result.set_shape(x.shape)
    return result + weights(WIDTH)


def layer_norm(h, axes=-1):
    centred = h - tf.reduce_mean(h, axes, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
    return centred * (tf.rsqrt(variance + 0.1) * weights(WIDTH)) + weights(WIDTH)


def rms_norm(h):
    return h * tf.rsqrt(tf.reduce_mean(h * h, -1, keepdims=True) + 0.1) * weights(WIDTH)


def gelu(h):
    return 0.5 * h * (1 + tf.erf(h / 2**0.5))


def tanh_gelu(h):
    return 0.5 * h * (1 + tf.tanh(0.8 * (h + 0.045 * h * h * h)))


def attention(h, mask=0.0):
    shape = tf.shape(h)
    q, k, v = (tf.reshape(dense(h), [shape[0], shape[1], 2, 2]) for _ in "qkv")
    scores = tf.einsum("btnh,bsnh->bnts", q, k) * 0.7 + mask
    return tf.einsum("bnts,bsnh->btnh", tf.nn.softmax(scores), v)


def assert_both_products(outputs, feed):
    """Returns the two operators."""
    variables = tf.trainable_variables()
    initialize()
    # At its minimum, this loss's Hessian is its Gauss-Newton matrix.
    level = tf.reduce_sum(tf.cosh(outputs - tf.get_default_session().run(outputs, feed)))
    loss = tf.reduce_sum(tf.sin(outputs))
    operators = (
        hvp_tf.Hessian(loss, variables),
        hvp_tf.GaussNewton(level, variables, outputs=outputs),
    )
    for operator in operators:
        truth.assert_is_hessian_product(operator.matvec, operator.loss, variables, feed)
    return operators


def assert_hessian(loss, *feeds):
    variables = tf.trainable_variables()
    initialize()
    operator = hvp_tf.Hessian(loss, variables)
    for feed in feeds:
        truth.assert_is_hessian_product(operator.matvec, loss, variables, feed)
    return operator


@pytest.mark.parametrize("activation", [gelu, tanh_gelu, lambda h: h * tf.sigmoid(h)])
def test_an_activation_is_one_factor(activation, session):
    x = tf.placeholder(tf.float64, [None, WIDTH])
    outputs = tf.matmul(activation(tf.matmul(x, weights(WIDTH, 5))), weights(5, 2))
    operators = assert_both_products(outputs, {x: normal(3, WIDTH)})
    passes = [[kind for kind, *shape in ops_of(each) if shape == [2, 5]] for each in operators]
    # Forwards and backwards, and for the Hessian its second derivative too.
    assert [each.count("Mul") for each in passes] == [3, 2]
    assert {"BroadcastTo", "RealDiv", "Sum", "Tile"}.isdisjoint(passes[0] + passes[1])


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_a_norm_broadcasts_nothing(norm, session):
    x = tf.placeholder(tf.float64, [None, None, WIDTH])
    for operator in assert_both_products(norm(dense(x)), {x: normal(2, 3, WIDTH)}):
        kinds = [kind for kind, *shape in ops_of(operator) if shape == [3, WIDTH]]
        assert {"BroadcastTo", "Neg", "RealDiv", "Tile"}.isdisjoint(kinds)
        assert 0 < kinds.count("Mul") <= 16


def test_masked_attention_runs_no_einsum(session):
    x = tf.placeholder(tf.float64, [None, None, WIDTH])
    mask = tf.placeholder(tf.float64, [None, 1, 1, None])
    feed = {x: normal(2, 3, WIDTH), mask: [[[[0, -1e30, -np.inf]]], [[[0, 0, -1e9]]]]}
    for operator in assert_both_products(attention(x, mask), feed):
        assert "Einsum" not in kinds_of(operator)
        assert kinds_of(operator)["BatchMatMulV2"]


@pytest.mark.skipif(truth.IS_TF1, reason="There, einsum is no op of its own.")
@pytest.mark.parametrize("equation", ["btgh,bsh->bgts", "bthg,bhs->sgbt", "htbg,sbh->tsgb"])
def test_other_stacked_einsums(equation, session):
    sizes = {"b": 2, "t": 3, "s": 4, "g": 2, "h": 5}
    a, b = (weights(*map(sizes.get, term)) for term in equation.split("->")[0].split(","))
    operator = assert_hessian(tf.reduce_sum(tf.sin(tf.einsum(equation, a, b))), {})
    assert kinds_of(operator)["BatchMatMulV2"]


def test_a_stack_is_not_transposed_around_its_matmuls(session):
    x = tf.placeholder(tf.float64, [None, 3, WIDTH])
    scores = tf.transpose(tf.matmul(dense(x), dense(x), transpose_b=True), [0, 2, 1])
    outputs = tf.matmul(tf.nn.softmax(scores), x * weights(1, 3, WIDTH))
    for operator in assert_both_products(outputs, {x: normal(2, 3, WIDTH)}):
        assert ("Transpose", 3, 3) not in ops_of(operator)


def test_norms_along_other_axes_and_of_one_row(session):
    x = tf.placeholder(tf.float64, [None, 2, WIDTH])
    h = layer_norm(layer_norm(dense(x), 1), [0, 2])
    excited = h * tf.sigmoid(dense(tf.reduce_mean(h, 1)))[:, None]
    assert_hessian(tf.reduce_sum(tf.sin(excited)), *({x: normal(n, 2, WIDTH)} for n in (1, 3)))


def test_sizes_that_turn_out_to_be_broadcast(session):
    x, scale = (tf.placeholder(tf.float64, [None, None, n]) for n in (WIDTH, 1))
    h = dense(x)
    mixed = tf.reduce_sum(h * scale + weights(WIDTH) - h, 1) * tf.reduce_sum(h + scale, [0, 1])
    pairs = [((2, 3), (2, 3)), ((1, 3), (2, 1)), ((2, 1), (1, 3)), ((1, 1), (2, 3))]
    feeds = [{x: normal(*a, WIDTH) / 3, scale: normal(*b, 1, seed=1) / 3} for a, b in pairs]
    assert_hessian(tf.reduce_sum(tf.sin(mixed / 5)), *feeds)


def test_columns_times_rows_of_any_rank(session):
    x = tf.placeholder(tf.float64, [None, 3, WIDTH])
    grid = weights(3, 1) * tf.sin(weights(1, 1, WIDTH)) + tf.sin(weights(3, 1)) * weights(WIDTH)
    grid += weights(3, 1) * normal(1, 1, 1) * weights(WIDTH)
    for operator in assert_both_products(tf.sin(x * grid), {x: normal(2, 3, WIDTH)}):
        assert kinds_of(operator)["MatMul"]


def test_no_rows(session):
    x = tf.placeholder(tf.float64, [None, 2, WIDTH])
    loss = tf.reduce_sum(tf.sin(layer_norm(dense(x))))
    operator = hvp_tf.Hessian(loss, tf.trainable_variables())
    initialize()
    product = operator.matvec(normal(operator.shape[0]))
    assert not session.run(product, {x: np.zeros((0, 2, WIDTH))}).any()


def test_a_choice_still_hides_an_infinity(session):
    x, w = tf.placeholder(tf.float64, [None, 2]), weights(2)
    is_valid = tf.reduce_all(tf.is_finite(x), 1, keepdims=True)
    outputs = tf.where_v2(is_valid, x, tf.zeros_like(x)) * w
    scores = tf.where_v2(is_valid, outputs, tf.constant(-np.inf, tf.float64))
    assert_hessian(tf.reduce_sum(tf.exp(2 * scores) / 3), {x: [[1, 2], [np.inf, 0], [0, 0]]})


def test_factors_that_would_leave_the_range_in_another_order(session):
    w, (tiny, huge) = variable([1.0], np.float32), tf.unstack(tf.constant([1e-25, 1e25]))
    loss = tf.reduce_sum(tf.square(w * tiny * huge * tiny * huge))
    initialize()
    assert_close(session.run(hvp_tf.Hessian(loss, [w]).matvec([1.0])), [2], 1e-5)


def test_constants_and_inner_tensors_can_still_be_fed(session):
    raw, heat = tf.placeholder(tf.float64, [None, 2]), tf.constant(2.0, tf.float64)
    x = tf.reshape(raw * 3, [-1, 2])
    loss = tf.reduce_sum(tf.sin(x * weights(2) / heat * heat**2))
    assert_hessian(loss, {x: normal(3, 2), heat: 0.5})


@pytest.mark.parametrize("rows", [(4, 1), (1, 4)])
def test_an_inner_tensor_can_be_fed_with_other_rows(rows, session):
    x = tf.placeholder(tf.float64, [None, 2])
    state = tf.zeros([tf.shape(x)[0], 2], tf.float64)
    loss = tf.reduce_sum(tf.tanh(tf.tanh(x @ weights(2, 2)) + state * weights(2)))
    assert_hessian(loss, {x: normal(rows[0], 2), state: normal(rows[1], 2, seed=1)})


@pytest.mark.parametrize("is_cast", [False, True])
def test_a_count_can_be_fed(is_cast, session):
    count = tf.constant(2)
    divisor = tf.cast(count, tf.float64)
    loss = tf.reduce_sum(tf.sin(weights(2) / divisor))
    assert_hessian(loss, {divisor if is_cast else count: 5})


@pytest.mark.parametrize("fed", ["shape", "rows", "default"])
def test_a_size_that_is_fed_against_its_tensor(fed, session):
    x = tf.placeholder(tf.float64, [None, 2])
    shape = tf.shape(x)
    rows = tf.placeholder_with_default(shape[0], []) if fed == "default" else shape[0]
    groups = tf.reshape(tf.tanh(x @ weights(2, 2)), [rows, -1])
    loss, data = tf.reduce_sum(tf.sin(tf.reduce_sum(groups, 1))), {x: normal(4, 2)}
    feed = {**data, **({shape: [1, 2]} if fed == "shape" else {rows: 1})}
    operator = assert_hessian(loss, feed if fed == "default" else data)
    if fed != "default":
        with pytest.raises(hvp_tf.UnsupportedOpError, match="placeholder_with_default"):
            operator.bind(feed) @ np.ones(4)
