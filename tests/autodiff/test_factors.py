"""Each row's gradient where weights are used several times, as in a PDE's residual."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import methods
from hvp_tf.autodiff import per_example
from tests import truth
from tests.truth import assert_close, initialize, normal, weights

SLOW, THOROUGH = pytest.mark.slow, pytest.mark.thorough


def network(bias=(3,)):
    w, b, square, last, end = (
        weights(2, 3),
        weights(*bias),
        weights(3, 3),
        weights(3, 1),
        weights(1),
    )
    return lambda x: tf.tanh(tf.tanh(x @ w + b) @ square) @ last + end


def slope(function, x):
    return tf.gradients(function(x), x)[0]


def taped(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def burgers(x, t, slope=slope):
    net, viscosity = network(bias=(1, 3)), tf.exp(weights(1))

    def u(x, t=t):
        return net(tf.concat([x, t], 1))

    u_xx = slope(lambda x: slope(u, x), x)
    return slope(lambda t: u(x, t), t) + u(x) * slope(u, x) - viscosity * u_xx


def poisson(x, t, slope=slope):
    net, points = network(), tf.concat([x, t], 1)

    def u(p):
        return tf.reduce_sum(net(p) * p[:, :1] * (1 - p[..., 1, None]), 1)

    return sum(slope(lambda p, i=i: slope(u, p)[:, i], points)[:, i] for i in (0, 1))


def second_order(x, t):
    w, b, last = weights(2, 3), weights(1, 3), weights(3, 1)
    return slope(lambda x: slope(lambda x: tf.tanh(tf.concat([x, t], 1) @ w + b) @ last, x), x)


def third_order(x, t):
    net = network()
    return slope(lambda x: slope(lambda x: slope(lambda x: net(x * [[1, 2]] + t), x), x), x)


def stream_function(x, t):
    """As in Navier-Stokes, `tf.gradients` takes three derivatives."""
    u = network(bias=(1, 3))(x * [[1, 2]] + t)
    for _ in range(3):
        (u,) = tf.gradients(u, x)
    return u


def with_edges(x, t):
    net = network()
    inside = slope(lambda x: net(tf.concat([x, t], 1)), x)
    return tf.concat([inside, net(tf.concat([x, x], 1)[1:]), t], 0) ** 2 / 2


def tied(x, t):
    w = weights(2, 3)
    return tf.reduce_sum(tf.sin(tf.tanh(tf.concat([x, t], 1) @ w) @ tf.transpose(w)), 1)


def positions(x, t):
    steps = tf.reshape(tf.concat([x, t, x * t, x - t], 1), [-1, 2])
    return tf.reduce_prod(tf.reshape(network()(steps), [-1, 2]), 1)


def mixing(mix):
    def residual(x, t):
        net = network()
        return slope(lambda x: tf.sin(net(mix(tf.concat([x, t], 1)))), x)

    return residual


def broadcast(x, t):
    net = network()
    return slope(lambda t: net(x * [[1, 2]] + t), t) * x


def interleaved(x, t):
    u = network()(tf.concat([x, t], 1))
    return tf.reshape(tf.concat([u, u**2], 1), [-1])


def gains(x, t):
    scale, table = tf.reshape(weights(2), [1, 2]), weights(3, 2)
    ids = tf.cast(tf.concat([x, t, x], 1) > 0, tf.int32)
    looked_up = tf.reduce_sum(tf.sin(tf.gather(table, ids)), 1) * tf.gather(table, 2 * ids[:, 0])
    shift = tf.broadcast_to(weights(1, 1), [tf.shape(x)[0], 2])
    return tf.reduce_sum(tf.tanh(looked_up * scale + (weights(2) - scale) + shift), 1)


SMALL = {"second order": second_order, "tied": tied, "gains": gains}
APART = {
    "burgers": burgers,
    "poisson with tapes": lambda x, t: poisson(x, t, taped),
    "with edges": with_edges,
    "positions": positions,
}
VARIANTS = {
    "burgers with tapes": lambda x, t: burgers(x, t, taped),
    "poisson": poisson,
    "third order": third_order,
    "stream function": stream_function,
}
MIXED = {
    "centred": mixing(lambda p: p * tf.reduce_sum(p, 0, keepdims=True)),
    "reversed": mixing(lambda p: p[::-1]),
    "shifted": mixing(lambda p: tf.slice(tf.pad(p, [[1, 0], [0, 0]]), [0, 0], tf.shape(p))),
    "regrouped": mixing(lambda p: tf.transpose(tf.reshape(p, [2, -1]))),
    "interleaved": interleaved,
}


def each(cases, *marks):
    return [pytest.param(case, cases is not MIXED, id=n, marks=marks) for n, case in cases.items()]


@pytest.fixture
def looped(monkeypatch):
    """The rows that the loop has visited."""
    seen, build = [], per_example.RowGradients.__init__

    def note(index):
        seen.append(index)
        return index

    def spy(self, *arguments, **options):
        build(self, *arguments, **options)
        entry = self.entry
        self.entry = lambda index: entry(tf.reshape(tf.py_func(note, [index], tf.int32), []))

    monkeypatch.setattr(per_example.RowGradients, "__init__", spy)
    monkeypatch.setattr(per_example, "_SLICE_SIZE", 18)
    return seen


def inputs(rows=None):
    return [tf.placeholder(tf.float64, [rows, 1]) for _ in "xt"]


def jacobian(tensor, feed):
    variables = tf.trainable_variables()
    return truth.jacobian(truth.as_function(tensor, variables, feed), truth.values_of(variables))


@pytest.mark.parametrize(
    ("build", "is_apart"),
    [*each(SMALL), *each(APART, SLOW), *each(VARIANTS, SLOW, THOROUGH), *each(MIXED, SLOW)],
)
def test_a_residuals_rows(session, looped, build, is_apart):
    x, t = inputs()
    residual = build(x, t)
    matrix = hvp_tf.per_example_gradients(residual, tf.trainable_variables())
    initialize()
    for rows in (1, 2, 3):
        feed = {x: normal(rows, 1), t: normal(rows, 1, seed=1)}
        expected = jacobian(residual, feed)
        assert_close(session.run(matrix, feed), expected)
    assert bool(looped) != is_apart
    assert session.run(matrix, {x: normal(0, 1), t: normal(0, 1)}).shape == (0, expected.shape[1])


@SLOW
@pytest.mark.parametrize("build", [second_order, pytest.param(poisson, marks=THOROUGH)])
def test_a_known_number_of_rows(session, looped, build):
    residual = build(*tf.split(tf.constant(normal(3, 2)), 2, 1))
    matrix = hvp_tf.per_example_gradients(residual, tf.trainable_variables())
    initialize()
    assert_close(session.run(matrix), jacobian(residual, {}))
    assert not looped


@SLOW
def test_the_sizes_of_each_run_decide_whether_rows_mix(session, looped):
    """A slope in an input that is fed one row is a sum over all the rows."""
    x, t = inputs()
    residual, variables = broadcast(x, t), tf.trainable_variables()
    precision = np.arange(1.0, 23)
    found = [
        hvp_tf.per_example_gradients(residual, variables),
        methods.diagonal_fisher(residual, variables),
        methods.linearised_predictions(residual, variables, precision).variance,
    ]
    initialize()
    for times in (5, 1):
        feed = {x: normal(5, 1), t: normal(times, 1, seed=1)}
        expected, (matrix, diagonal, variance) = jacobian(residual, feed), session.run(found, feed)
        assert_close(matrix, expected)
        assert_close(diagonal, np.mean(expected**2, 0))
        assert_close(variance[:, 0], expected**2 @ (1 / precision))
        assert bool(looped) == (times == 1)


@pytest.mark.parametrize(("moved", "embeds"), [(True, False), (False, True)])
def test_predictions_take_a_pass_for_each_column(session, looped, moved, embeds):
    x, square = tf.placeholder(tf.float64, [None, 2]), weights(2, 2)
    hidden = tf.tanh(tf.tanh(x @ square) @ square) * tf.exp(weights(2))
    if embeds:
        hidden += tf.gather(tf.nn.l2_normalize(weights(2, 2)), tf.cast(x[:, 0] > 0, tf.int32))
    outputs = tf.reshape(tf.sin(hidden @ weights(2, 6) + weights(6)), [-1, 2, 3])
    variables = tf.trainable_variables()
    initialize()
    centre = truth.values_of(variables) + 0.1 * moved
    precision, options = np.arange(1.0, len(centre) + 1), {"mean": centre} if moved else {}
    variance = methods.linearised_predictions(outputs, variables, precision, **options).variance
    for rows in (1, 6):
        feed = {x: normal(rows, 2)}
        slopes = truth.jacobian(truth.as_function(outputs, variables, feed), centre)
        assert_close(session.run(variance, feed).ravel(), slopes**2 @ (1 / precision))
    assert bool(looped) == embeds
    assert session.run(variance, {x: normal(0, 2)}).shape == (0, 2, 3)
