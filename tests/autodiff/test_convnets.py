"""The shortcuts for convolutional networks give the same products, and are taken where they may."""

import collections
import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import compat
from hvp_tf.graph.walk import ancestors, descendants
from tests import truth
from tests.truth import assert_close, initialize, normal, variable

SIDE, WIDTH = 4, 4  # Equal, so that a vector fits the wrong axis too.


def weights(like, *shape):
    return truth.weights(*shape, dtype=like.dtype.as_numpy_dtype)


def conv(x, size=2, stride=1, padding="SAME"):
    return tf.nn.conv2d(x, weights(x, size, size, int(x.shape[3]), WIDTH), stride, padding)


def depthwise(x, size=3, stride=1, padding="SAME", copies=1):
    filters = weights(x, size, size, int(x.shape[3]), copies)
    return tf.nn.depthwise_conv2d_native(x, filters, [1, stride, stride, 1], padding)


def norm(x, shape=(1, 1, 1, WIDTH)):
    """As Keras 3 spells it. Some of the scales are negative."""
    gamma, beta = (tf.reshape(weights(x, WIDTH), shape) for _ in range(2))
    scale = gamma * np.linspace(0.5, 1.5, WIDTH).reshape(shape)
    return x * scale + (beta - scale * normal(*shape))


def fused(x, is_training=False):
    """Its kernel takes no float64."""
    moments = {} if is_training else {"mean": normal(WIDTH, dtype="f"), "variance": [0.5, 1, 2, 4]}
    gamma, beta = weights(x, WIDTH), weights(x, WIDTH)
    if x.dtype == tf.float32:
        return tf.nn.fused_batch_norm(x, gamma, beta, is_training=is_training, **moments)[0]
    given = tf.nn.moments(x, [0, 1, 2]) if is_training else map(np.float64, moments.values())
    return tf.nn.batch_normalization(x, *given, beta, gamma, 1e-3)


def pool(x, size=2, stride=2, padding="VALID"):
    return tf.nn.max_pool(x, [1, size, size, 1], [1, stride, stride, 1], padding)


def pad(x, before, after):
    return tf.pad(x, [[0, 0], [before, after], [before, after], [0, 0]])


def hidden(x):
    return tf.tanh(conv(x))


def run(product, v, feed, vector):
    return product.eval({**feed, v: vector})


def first_quickly(names):
    first, *rest = names
    return [first, *(pytest.param(name, marks=pytest.mark.thorough) for name in rest)]


class Product:
    """Checks both matrices of the network against float64 truth, and lists their ops."""

    def __init__(self, network, dtype=tf.float64, rows=(5,), chosen=slice(None)):
        x, outputs, variables = self._built(network, dtype)
        is_wide = dtype == tf.float64
        wide_x, wide, doubles = (x, outputs, variables) if is_wide else self._built(network)
        initialize()
        for single, double in zip(variables, doubles):
            double.load(single.eval())
        self.ops, tolerance = [], 1e-4 if is_wide else 1e-3
        # At its minimum, the distance's Hessian is its Gauss-Newton matrix.
        target = tf.placeholder(tf.float64, outputs.shape)
        distance, wide_distance = (
            tf.nn.l2_loss(z - tf.cast(target, z.dtype)) for z in (outputs, wide)
        )
        loss, wide_loss = (tf.reduce_sum(tf.sin(z)) for z in (outputs, wide))
        for operator, value in [
            (hvp_tf.Hessian(loss, variables[chosen]), wide_loss),
            (hvp_tf.GaussNewton(distance, variables[chosen], outputs=outputs), wide_distance),
        ]:
            v = tf.placeholder(dtype, operator.shape[1:])
            product = operator.matvec(v)
            self.ops += descendants([v.op], ancestors([product]))
            for count in rows:
                feed = dict.fromkeys([x, wide_x], normal(count, SIDE, SIDE, 2, seed=3))
                feed[target] = wide.eval(feed)
                multiply = functools.partial(run, product, v, feed)
                truth.assert_is_hessian_product(
                    multiply, value, doubles[chosen], feed, tolerance, step=2e-4
                )

    @staticmethod
    def _built(network, dtype=tf.float64):
        x, start = tf.placeholder(dtype, [None, SIDE, SIDE, 2]), len(tf.global_variables())
        maps = network(x)
        count = maps.shape[1:].num_elements()
        outputs = tf.reshape(maps, [-1, count]) @ (weights(x, count, 2) / count)
        return x, outputs, tf.global_variables()[start:]

    @property
    def types(self):
        return collections.Counter(op.type for op in self.ops)

    def on_maps(self, side=SIDE):
        """The types of the ops that give a whole batch of images of that size."""
        shapes = ((op.type, op.outputs[0].shape) for op in self.ops if op.outputs)
        return {kind for kind, s in shapes if s.rank == 4 and s.as_list()[:3] == [None, side, side]}


POOLED = {
    "after relu": lambda x: pool(tf.nn.relu(tf.nn.bias_add(conv(x), weights(x, WIDTH)))),
    "overlapping": lambda x: pool(tf.tanh(norm(conv(x))), 3, 2, "SAME"),
    "padded": lambda x: pool(pad(tf.nn.relu(norm(conv(x))), 1, 3), 3, 2),
    "with gaps": lambda x: pool(tf.nn.leaky_relu(conv(x)), 1, 3),
}


@pytest.mark.parametrize("name", first_quickly(POOLED))
def test_pools_keep_their_winners_and_come_before_the_activation(name, session):
    dtype = tf.float32 if name == "after relu" else tf.float64  # oneDNN's pool has a guard.
    product = Product(POOLED[name], dtype, rows=[1, 5])
    assert not {"MaxPoolGrad", "MaxPoolGradGrad"} & set(product.types)
    assert product.types["GatherNd"] >= (2 if name == "padded" else 8)  # Each matrix and tile.
    assert not {"BiasAdd", "LeakyReluGrad", "Mul", "ReluGrad", "TanhGrad"} & product.on_maps()


def test_padding_stays_zero_whatever_comes_before_its_relu(session):
    Product(lambda x: pool(pad(tf.nn.relu(tf.sigmoid(hidden(x))), 2, 0)))


def shared(x):
    maps = tf.nn.relu(conv(x))
    return pool(maps) + maps[:, :2, :2]


@pytest.mark.parametrize(
    "network", [shared, lambda x: pool(tf.nn.leaky_relu(conv(x), -1.0))], ids=["shared", "falling"]
)
@pytest.mark.thorough
def test_an_activation_that_must_stay_before_the_pool(network, session):
    product = Product(network)
    assert product.types["GatherNd"]
    assert {"LeakyReluGrad", "Mul", "ReluGrad"} & product.on_maps()


@pytest.mark.parametrize("dtype", first_quickly("fd"))
@pytest.mark.parametrize("window", [(2, 2, "VALID"), (3, 2, "SAME")])
def test_ties_go_to_the_same_entry_as_on_the_plain_route(window, dtype, session):
    images = variable(np.random.RandomState(0).randint(-1, 2, [3, 5, 5, 2]), dtype)
    bias = variable([0, 1], dtype)
    loss = tf.reduce_sum(tf.exp(pool(tf.nn.relu(tf.nn.bias_add(images, bias)), *window)))
    params, v = [images, bias], normal(152, dtype=dtype)
    tuned = hvp_tf.Hessian(loss, params).matvec(v)
    initialize()
    assert "GatherNd" in {op.type for op in ancestors([tuned])}
    assert_close(tuned.eval(), hvp_tf.hvp(loss, params, v).eval())


@pytest.mark.thorough
def test_a_product_with_kept_winners_can_be_differentiated(session):
    x = tf.constant(normal(3, SIDE, SIDE, 2))
    loss = tf.reduce_sum(tf.sin(pool(tf.tanh(norm(conv(x))))))
    operator, variables = hvp_tf.Hessian(loss, tf.global_variables()), tf.global_variables()
    u, v = normal(2, operator.shape[0])
    form = tf.reduce_sum(u * operator.matvec(v))
    initialize()
    expected = truth.slope(truth.as_function(form, variables), operator.params.get(), u, 1e-6)
    assert_close(hvp_tf.flat_gradient(form, variables).eval() @ u, expected)


def sequences(x):
    steps = tf.nn.conv1d(tf.reshape(x, [-1, SIDE**2, 2]), weights(x, 3, 2, WIDTH), 1, "SAME")
    return norm(steps, (WIDTH,))


@pytest.mark.thorough
def test_frozen_batch_norm_of_sequences(session):
    products = (op.outputs[0] for op in Product(sequences).ops if op.type == "Mul")
    assert not any(t.shape.as_list() == [None, SIDE**2, WIDTH] for t in products if t.shape.rank)


FOLDED = {
    "keras": lambda x: norm(conv(x) + weights(x, WIDTH)),
    "fused": lambda x: fused(conv(x)),
    "depthwise": lambda x: norm(depthwise(x, copies=2)),
    "pointwise": lambda x: norm(conv(tf.nn.relu(conv(x)), 1)),
}


@pytest.mark.parametrize("name", first_quickly(FOLDED))
def test_frozen_batch_norm_goes_into_the_filters(name, session):
    dtype = tf.float32 if name == "fused" else tf.float64
    product = Product(lambda x: tf.nn.relu6(FOLDED[name](x)), dtype)
    assert not {"BroadcastTo", "Mul", "Tile"} & product.on_maps()


def with_shortcut(x):
    maps = conv(x)
    return tf.tanh(norm(maps)) + maps


def channels_first(x):
    """Only oneDNN has such a convolution."""
    filters = weights(x, 2, 2, 2, WIDTH)
    if x.dtype == tf.float32 and compat.uses_onednn():
        maps = tf.nn.conv2d(tf.transpose(x, [0, 3, 1, 2]), filters, 1, "SAME", data_format="NCHW")
    else:
        maps = tf.transpose(tf.nn.conv2d(x, filters, 1, "SAME"), [0, 3, 1, 2])
    # The last vector scales the columns.
    return tf.nn.bias_add(maps, weights(x, WIDTH), "NCHW") * weights(x, WIDTH)


NOT_FOLDED = {
    "training": lambda x: fused(conv(x), is_training=True),
    "shared": with_shortcut,
    "channels first": channels_first,
    "along another axis": lambda x: norm(conv(x), (1, WIDTH, 1, 1)),
    "subtracted": lambda x: norm(weights(x, WIDTH) - conv(x)),
    "after the activation": lambda x: pool(norm(hidden(x))),
}


@pytest.mark.parametrize("name", first_quickly(NOT_FOLDED))
def test_scales_that_stay_on_the_images(name, session):
    dtype = tf.float32 if name in ("training", "channels first") else tf.float64
    assert "Mul" in Product(NOT_FOLDED[name], dtype).on_maps()


@pytest.mark.thorough
def test_fisher_keeps_its_fast_route(session):
    """The old outputs come from the user's ops, which round otherwise than the folded ones."""
    x = tf.placeholder(tf.float32, [None, SIDE, SIDE, 2])
    maps = tf.nn.relu(norm(conv(tf.nn.relu(norm(conv(x))))))
    logits = tf.reshape(maps, [-1, SIDE**2 * WIDTH]) @ weights(x, SIDE**2 * WIDTH, 3)
    old = tf.placeholder(tf.float32, [None, 3])
    fisher = hvp_tf.Fisher(tf.nn.l2_loss(logits - old) / 1e3, tf.global_variables())
    initialize()
    feed = {x: normal(20, SIDE, SIDE, 2)}
    assert fisher.tuned().is_valid.eval({**feed, old: logits.eval(feed)})


def test_no_rows(session):
    x = tf.placeholder(tf.float64, [None, SIDE, SIDE, 2])
    loss = tf.nn.l2_loss(pool(tf.nn.relu(norm(conv(hidden(x), 1)))))
    hessian = hvp_tf.Hessian(loss, tf.global_variables())
    initialize()
    product = hessian.matvec(normal(hessian.shape[0]))
    assert not product.eval({x: np.zeros([0, SIDE, SIDE, 2])}).any()


@pytest.mark.thorough
def test_frozen_filters_do_not_start_to_move(session):
    product = Product(lambda x: tf.tanh(norm(conv(x))), chosen=slice(1, None))
    assert "Mul" in product.on_maps()


def test_gauss_newton_keeps_outputs_that_lie_before_a_norm(session):
    x = tf.constant(normal(3, SIDE, SIDE, 2))
    maps = conv(x)
    loss, (filters, *_) = tf.reduce_sum(tf.sin(norm(maps))), tf.global_variables()
    initialize()
    product = hvp_tf.GaussNewton(loss, [filters], outputs=maps).matvec
    truth.assert_is_hessian_product(product, loss, [filters])


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
@pytest.mark.thorough
def test_a_convolution_does_its_own_padding_if_that_is_the_same(before, after, session):
    product = Product(lambda x: norm(depthwise(pad(hidden(x), before, after), 3, 2, "VALID")))
    assert bool(product.types["Pad"]) == bool(before)


SMALL = {
    "two by two": lambda x: norm(conv(pool(x), 3)),
    "uneven": lambda x: tf.nn.conv2d(x[:, :2, :3], weights(x, 4, 5, 2, 3), [1, 2], "SAME"),
    "padded": lambda x: conv(pad(tf.tanh(conv(x[:, :1, :1], 3)), 1, 1), 3, 1, "VALID"),
}


@pytest.mark.parametrize("name", first_quickly(SMALL))
def test_a_convolution_of_a_few_pixels_is_a_dense_layer(name, session):
    ops = Product(SMALL[name]).ops
    assert not any("Conv" in op.type for op in ops)
    assert any(op.type == "Transpose" and op.outputs[0].shape.rank == 4 for op in ops)


ONEDNN = {
    "wide": lambda x: depthwise(hidden(x), 5, 2),
    "small map": lambda x: depthwise(tf.tanh(conv(x, 2, 2))),
    "strided": lambda x: conv(hidden(x), 1, 3),
}


@pytest.mark.skipif(not compat.uses_onednn(), reason="TensorFlow's own kernels need no detour.")
@pytest.mark.parametrize("name", first_quickly(ONEDNN))
def test_detours_around_slow_kernels(name, session):
    product = Product(ONEDNN[name], tf.float32, rows=[1, 5])
    gradients = [op for op in product.ops if op.type == "DepthwiseConv2dNativeBackpropFilter"]
    assert gradients or product.types["AvgPoolGrad"]
    assert all(op.get_attr("padding") == b"VALID" for op in gradients)
