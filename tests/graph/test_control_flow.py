"""Exact products through loops, branches and functions, after the session has run them."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.truth import IS_TF1, USUAL_PAIRS, assert_close, initialize, normal, variable, weights


def unknown(value):
    """`value`, hidden from TensorFlow until run time. A batch's size is hidden too."""
    value = np.asarray(value)
    return tf.placeholder_with_default(value, [None, *value.shape[1:]] if value.ndim else [])


def counted_loop():
    w, trips = weights(3), unknown(np.int32(3))
    body = lambda i, x: (i + 1, tf.sin(x * w) + x)  # noqa: E731
    return tf.while_loop(lambda i, _: i < trips, body, (0, tf.ones(3, tf.float64)))[1]


def loop_until_large():
    w = variable([1.4, 1.1])
    small = lambda x, _: tf.reduce_sum(x) < 5  # noqa: E731
    return tf.while_loop(small, lambda x, y: [x * w, x], [1.0 * w] * 2, maximum_iterations=9)[0]


def loop_that_never_runs():
    w, trips = weights(2), unknown(np.int32(0))
    return tf.while_loop(lambda i, _: i < trips, lambda i, x: (i + 1, x * w), (0, w**2))[1]


def nested_loops_and_branches():
    w, u = weights(2), weights(2)

    def inner(j, x):
        return j + 1, tf.cond(tf.equal(j % 2, 0), lambda: tf.tanh(x * w), lambda: x * u + w)

    def outer(i, x):
        return i + 1, tf.while_loop(lambda j, _: j <= i, inner, (0, x))[1] + u

    return tf.while_loop(lambda i, _: i < 3, outer, (0, tf.ones(2, tf.float64)))[1]


def growing_state():
    w = weights(1)
    return tf.while_loop(
        lambda i, _: i < 3,
        lambda i, x: (i + 1, tf.concat([x, tf.sin(x[-1:] + w) * w], 0)),
        (0, 2 * w),
        (tf.TensorShape([]), tf.TensorShape([None])),
    )[1]


def scan():
    w = weights(2)
    return tf.scan(lambda a, x: tf.tanh(a * w + x), unknown(normal(4, 2)))


def map_over_parameters():
    table, w = weights(3, 2), weights(2)
    return tf.map_fn(lambda row: tf.exp(row * w), table)


def fold_with_gather():
    table = weights(4, 2)
    start = tf.ones(2, tf.float64)
    return tf.foldl(lambda a, i: tf.sin(a) * tf.gather(table, i), tf.constant([1, 3, 1]), start)


def growing_array():
    w = weights(2)
    array = tf.TensorArray(tf.float64, 0, dynamic_size=True)
    body = lambda i, x, a: (i + 1, x * w + w, a.write(i, tf.sin(x)))  # noqa: E731
    return tf.while_loop(lambda i, *_: i < 3, body, (0, 1.0 * w, array))[2].stack()


def array_without_a_loop():
    w = weights(3, 2)
    array = tf.TensorArray(tf.float64, 3, clear_after_read=False).unstack(tf.sin(w))
    return array.read(0) * array.read(2) + tf.reduce_sum(array.concat() ** 2)


def branches():
    w, u, frozen = weights(2), weights(2), variable([2.0, 3.0], trainable=False)

    no = unknown(False)

    def inner():
        return tf.cond(no, lambda: (w, u), lambda: (tf.exp(w) * frozen, u * w))

    first, second = tf.cond(unknown(True), inner, lambda: (tf.log(-(w**2)), tf.ones_like(w)))
    return first * second


def switch_case():
    w = weights(2)
    return tf.switch_case(unknown(np.int32(1)), [lambda: w + 1, lambda: w**3, lambda: tf.sin(w)])


def loop_in_a_branch():
    w = weights(2)
    return tf.cond(
        unknown(True),
        lambda: tf.map_fn(lambda x: tf.sin(x * w), w),
        lambda: tf.eye(2, dtype=w.dtype.base_dtype),
    )


def function_call():
    w = weights(2)

    @tf.function
    def layer(x):
        for _ in tf.range(2):
            x = tf.tanh(x * w) + tf.nn.softsign(x)
        return x

    return layer(layer(tf.exp(w)))


def gradient_of_a_branch():
    w = weights(2)
    y = tf.cond(unknown(True), lambda: tf.sin(w) * w, lambda: w**2)
    return tf.gradients(y, w)[0] * y


def recurrent(cell):
    lengths = unknown(np.int32([3, 1]))
    inputs = tf.placeholder_with_default(normal(2, 3, 2), [None, None, 2])
    outputs, state = tf.nn.dynamic_rnn(cell, inputs, lengths, dtype=tf.float64)
    return outputs + tf.nest.flatten(state)[0][:, None]


def gru():
    return recurrent(tf.nn.rnn_cell.GRUCell(2))


def lstm():
    return recurrent(tf.nn.rnn_cell.LSTMCell(2))


GRAPHS = [
    counted_loop, loop_until_large, loop_that_never_runs, nested_loops_and_branches, growing_state,
    scan, map_over_parameters, fold_with_gather, growing_array, array_without_a_loop, branches,
    switch_case, loop_in_a_branch, function_call, gradient_of_a_branch, gru, lstm,
]  # fmt: skip


CASES = [
    # Each line runs its own default every time.
    *(
        pytest.param(build, *pair, marks=pytest.mark.thorough((pair[0] == "v1") != IS_TF1))
        for build in GRAPHS
        for pair in USUAL_PAIRS
    ),
    *(
        (build, *pair)
        for build in (fold_with_gather, branches)
        for pair in [("v1", "resource"), ("v2", "ref")]
    ),
    (gru, "v1", "resource"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "control_flow", "variable_kind"), CASES, indirect=["control_flow", "variable_kind"]
)
def test_products_and_substitution(build, control_flow, variable_kind, session):
    outputs = build()
    loss, variables = tf.reduce_sum(tf.square(outputs - 0.5)) / 2, tf.trainable_variables()
    initialize()
    session.run(loss)
    users_ops = {op: op.node_def for op in session.graph.get_operations()}
    params = hvp_tf.FlatParams(variables)
    point, (u, v) = params.get(), normal(2, params.size) / params.size

    truth.assert_is_hessian_product(hvp_tf.Hessian(loss, params).matvec, loss, variables)
    function = truth.as_function(outputs, variables)
    assert_close(
        session.run(params.substitute(point + v / 9, outputs)), function(point + v / 9), 1e-12
    )
    gauss_newton = hvp_tf.GaussNewton(loss, params, outputs=outputs)
    ju, jv = (truth.slope(function, point, direction) for direction in (u, v))
    assert u @ session.run(gauss_newton.matvec(v)) == pytest.approx(np.sum(ju * jv), rel=1e-6)
    assert all(op.node_def == before for op, before in users_ops.items())


@pytest.mark.slow
def test_keras_gru(session):
    layer = tf.keras.layers.GRU(2, recurrent_activation="sigmoid", dtype="float64")
    loss = tf.reduce_sum(layer(unknown(normal(2, 3, 2))) ** 2)
    initialize()
    truth.assert_is_hessian_product(hvp_tf.Hessian(loss, layer.weights).matvec, loss, layer.weights)


@pytest.mark.slow
def test_cube_by_a_loop(control_flow, variable_kind, session):
    theta = variable(2.0, np.float32)
    _, cube = tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x * theta), (0, 1.0))
    gradient = tf.gradients(cube, theta)  # The user's own gradient adds state to the loop.
    initialize()
    for _ in range(2):
        assert session.run(hvp_tf.hvp(cube, [theta], [1])).tolist() == [12]
        assert session.run(gradient) == [12]
    assert_close(hvp_tf.FiniteDifference(cube, [theta]).bind() @ [1], [12], 1e-4)
    assert_close(session.run(hvp_tf.cg(hvp_tf.Fisher(cube, [theta]), [6])).x, [0.5])


@pytest.mark.slow
def test_imported_loop_without_its_context(control_flow, session):
    with tf.Graph().as_default() as source:
        x = tf.placeholder(tf.float64, [2], name="x")
        halve = lambda a: tf.cond(a[0] > 0, lambda: a / 2, lambda: a * 1)  # noqa: E731
        tf.reduce_sum(
            tf.scan(lambda a, b: halve(tf.sin(a * x) + b), tf.constant(normal(4, 2))), name="y"
        )
    w = weights(2)
    (loss,) = tf.import_graph_def(source.as_graph_def(), {"x:0": 1.0 * w}, ["y:0"])
    initialize()
    truth.assert_is_hessian_product(hvp_tf.Hessian(loss, [w]).matvec, loss, [w])


@pytest.mark.slow
def test_stop_gradient_inside_a_loop_is_held(control_flow, variable_kind, session):
    w = variable(2.0)

    def step(i, x):
        return i + 1, tf.cond(i >= 0, lambda: tf.stop_gradient(x) * w**2, lambda: x)

    _, y = tf.while_loop(lambda i, _: i < 2, step, (0, tf.constant(1.0, tf.float64)))
    initialize()
    params = hvp_tf.FlatParams([w])
    assert session.run(params.substitute([3.0], y)) == 81
    assert session.run(params.substitute([3.0], y, hold_stopped=True)) == 4 * 9
    assert session.run(hvp_tf.hvp(y, params, [1])).tolist() == [8]
    assert_close(hvp_tf.FiniteDifference(y, params).bind() @ [1], [8])


def test_loop_without_backpropagation_is_constant(session):
    before = tf.control_flow_v2_enabled()
    tf.disable_control_flow_v2()
    w = variable([2.0])
    loss = tf.reduce_sum(tf.map_fn(tf.square, w, back_prop=False) * w**2)
    if before:
        tf.enable_control_flow_v2()
    initialize()
    assert session.run(hvp_tf.hvp(loss, [w], [1])).tolist() == [8]


def test_differences_through_a_relu_loop(control_flow, session):
    w = weights(3, 3)
    states = tf.scan(lambda a, x: tf.nn.relu(tf.matmul(a, w) + x), unknown(normal(4, 2, 3)))
    loss = tf.reduce_sum(states**2)
    initialize()
    truth.assert_is_hessian_product(hvp_tf.FiniteDifference(loss, [w]).matvec, loss, [w])
