"""One batching rule gives an op the fast path of every feature, with the same results."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.graph.walk import ancestors
from hvp_tf.rules.batching import first_axis
from hvp_tf.rules.rule import Rule, always
from hvp_tf.rules.table import RULES
from hvp_tf.runtime.joining import Joiner
from hvp_tf.solvers.layers import find_layers
from tests import truth
from tests.autodiff.test_per_example import FORMULA, ROW_BY_ROW, way_of
from tests.autodiff.test_sequences import has_loop_of_ours
from tests.truth import assert_close, initialize, normal, weights


def banded(h, w):
    squares = tf.reshape(h @ w, [-1, 2, 2])
    return tf.reshape(tf.linalg.band_part(squares, -1, 0), [-1, 4])


def network(layer):
    x, first, second = tf.placeholder(tf.float64, [None, 4]), weights(4, 4), weights(4, 4)
    outputs = layer(tf.raw_ops.Tanh(x=layer(x, first)), second)
    initialize()
    return x, outputs, [first, second]


def in_loops(layer):
    x, w = tf.placeholder(tf.float64, [None, None, 4]), weights(4, 4)
    states = tf.scan(lambda h, x: tf.tanh(layer(h, w) + x), x, tf.ones_like(x[0]))
    loss = tf.reduce_sum(tf.sin(states))
    initialize()
    hessian, feed = hvp_tf.Hessian(loss, [w]), {x: normal(3, 2, 4)}
    truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, [w], feed)
    return has_loop_of_ours(hessian)


def per_example(layer, way=FORMULA):
    x, outputs, variables = network(layer)
    losses, feed = tf.reduce_sum(tf.sin(outputs), 1), {x: normal(4, 4)}
    matrix = hvp_tf.per_example_gradients(losses, variables)
    function = truth.as_function(losses, variables, feed)
    assert_close(matrix.eval(feed), truth.jacobian(function, truth.values_of(variables)))
    return way_of(matrix) is way


def tiles(layer):
    """The batch is cut, and never put together again."""
    x, outputs, variables = network(layer)
    feed = {x: normal(5, 4)}
    loss = tf.reduce_sum((outputs - outputs.eval(feed)) ** 2)
    operator = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    truth.assert_is_hessian_product(operator.bind(feed).dot, loss, variables, feed)
    ops = operator.programs().product.ops
    joins = [op for op in ops if op.type == "ConcatV2" and op.outputs[0].shape.rank == 3]
    return not joins and any(op.type == "SplitV" and len(op.outputs) == 4 for op in ops)


def joins(layer):
    x, outputs, _ = network(layer)
    loss, feeds = tf.reduce_mean(tf.sin(outputs)), [{x: normal(n, 4, seed=n)} for n in (2, 3)]
    joined = Joiner([loss], [])(feeds)
    if joined is not feeds:
        assert_close(loss.eval(joined), np.average(list(map(loss.eval, feeds)), weights=[2, 3]))
    return joined is not feeds


def kfac(layer):
    """It finds both layers, and no op of the backward pass runs on all the rows."""
    x, outputs, variables = network(layer)
    seed = tf.cos(outputs)
    slopes = tf.gradients(outputs, variables, seed)
    found = find_layers(variables, slopes, [seed])
    assert len(found) == 2
    for each, slope in zip(found, slopes):
        product = tf.matmul(each.inputs, each.deltas, transpose_a=True)
        assert_close(*tf.get_default_session().run([product, slope], {x: normal(5, 4)}))
    backward = set(ancestors(slopes)) - set(ancestors([seed]))
    used = backward.intersection(ancestors([found[0].deltas]))
    return not any(t.dtype.is_floating and t.shape.rank for op in used for t in op.outputs)


FEATURES = [in_loops, per_example, tiles, joins, kfac]


@pytest.mark.parametrize("feature", FEATURES)
def test_one_entry_teaches_every_feature_an_op(session, monkeypatch, feature):
    assert "MatrixBandPart" not in RULES
    assert not feature(banded)
    monkeypatch.setitem(RULES, "MatrixBandPart", Rule(batching=first_axis(0), in_loops=always))
    with tf.Graph().as_default(), tf.Session():
        assert feature(banded)


@pytest.mark.skipif(truth.IS_TF1, reason="There, einsum is made of other ops.")
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "equation", ["bi,ij->bj", pytest.param("bi,ji->bj", marks=pytest.mark.thorough)]
)
def test_a_dense_layer_spelt_with_einsum(session, feature, equation):
    assert feature(lambda h, w: tf.einsum(equation, h, w))


@pytest.mark.parametrize("feature", [in_loops, per_example, joins])
def test_an_einsum_with_dots(session, feature):
    assert feature(lambda h, w: tf.einsum("...i,ij->...j", h, w)) or truth.IS_TF1


def on_halves(h, w):
    return tf.reshape(tf.sin(tf.reshape(h, [-1, 2]) @ w[:2, :2]), [-1, 4])


def on_columns(h, w):
    return tf.transpose(tf.sin(w @ tf.transpose(h)))


@pytest.mark.parametrize("layer", [on_halves, on_columns])
def test_rows_are_followed_when_they_are_merged_or_moved(session, layer):
    assert joins(layer)
    assert per_example(layer, ROW_BY_ROW)


def test_rows_are_followed_through_a_backward_pass(session):
    def slope(h, w):
        outputs = tf.raw_ops.Tanh(x=h @ w + w[0])
        return tf.gradients(outputs, h, outputs)[0]

    assert per_example(slope, ROW_BY_ROW)


def test_a_cell_may_reshape_by_its_number_of_rows(session):
    assert in_loops(lambda h, w: tf.reshape(h @ w, [tf.shape(h)[0], 1, 4])[:, 0])


def test_a_mask_that_is_tiled_along_the_rows_leaves_a_loop_closed(session):
    w, masks = weights(2, 2), tf.placeholder_with_default(normal(3, 2, 2) > 0, [None, None, 2])

    def step(h, mask):
        return tf.where(tf.tile(mask, [2, 1]), tf.sin(h @ w), h)

    loss = tf.reduce_sum(tf.scan(step, masks, tf.placeholder_with_default(normal(4, 2), [None, 2])))
    initialize()
    hessian = hvp_tf.Hessian(loss, [w])
    truth.assert_is_hessian_product(hessian.bind({}).dot, loss, [w], {})
    assert not has_loop_of_ours(hessian)


NEAR_MISSES = {
    "columns reversed": lambda h, w: tf.transpose(tf.transpose(h @ w)[:, ::-1]),
    "reshaped back": lambda h, w: tf.reshape(tf.transpose(h @ w), [-1, 4]),
    "halves summed": lambda h, w: tf.reshape(tf.cumsum(tf.reshape(h @ w, [-1, 2])), [-1, 4]),
    "rows contracted": lambda h, w: h @ tf.einsum("bi,bj->ij", h @ w, h) / 9,
    "rows paired": lambda h, w: tf.einsum("bi,ci->bc", h @ w, h) @ h / 9,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_take_the_plain_route(session, name):
    assert not joins(NEAR_MISSES[name])
    assert not per_example(NEAR_MISSES[name])
