"""Loops that are differentiated as one batch, and their near misses, against differences."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import compat
from hvp_tf.autodiff.point import Point
from hvp_tf.graph.refusal import is_gate
from hvp_tf.graph.walk import ancestors, key
from tests import truth
from tests.truth import assert_close, initialize, normal, weights

cells = tf.nn.rnn_cell


def scanned(step, x, start=None, **options):
    """`step` takes the state, and what the weights make of the state and of the input."""
    w, u = weights(2, 4), weights(4, 4)
    start = tf.zeros([tf.shape(x)[1], 4], x.dtype) if start is None else start
    return tf.scan(lambda h, x: step(h, x @ w + h @ u), x, start, **options)


def with_lengths(cell, x, final=False):
    lengths = (1 + tf.range(tf.shape(x)[1])) % (tf.shape(x)[0] + 1)
    outputs, state = tf.nn.dynamic_rnn(cell, x, lengths, dtype=x.dtype, time_major=True)
    return tf.concat([outputs, tf.nest.flatten(state)[0][None]], 0) if final else outputs


def both_ways(x):
    lengths = tf.fill([tf.shape(x)[1]], tf.shape(x)[0])
    pair = cells.GRUCell(2), cells.BasicRNNCell(2)
    outputs, _ = tf.nn.bidirectional_dynamic_rnn(*pair, x, lengths, dtype=x.dtype, time_major=True)
    return tf.concat(outputs, 2)


def with_resets(x):
    w, u, start = weights(2, 4), weights(4, 4), weights(1, 4)

    def step(h, inputs):
        x, is_over = inputs
        return tf.tanh(x @ w + tf.where_v2(is_over, start, h) @ u)

    return tf.scan(step, (x, x[..., :1] > 0.5), tf.tile(start, [tf.shape(x)[1], 1]))


def normalised(x):
    gain = weights(4)

    def step(h, z):
        z -= tf.reduce_mean(z, 1, keepdims=True)
        return tf.tanh(gain * z * tf.rsqrt(1 + tf.reduce_sum(z**2, -1)[:, None]))

    return scanned(step, x)


def rearranged(h, z):
    a, b = tf.unstack(tf.reshape(z, [tf.shape(z)[0], 2, 2]), 2, 1)
    c = tf.squeeze(tf.expand_dims(z[..., 1:3] * tf.slice(h, [0, 2], [-1, 2]), 1), [1])
    d, e = tf.split(tf.stack([tf.nn.softmax(a), tf.nn.log_softmax(b) + c], 1), [1, 1], 1)
    return tf.tanh(tf.concat([d[:, 0], e[:, 0]], 1))


def by_hand(read, x, limit=None, test=None, first=0):
    w, u = weights(2, 4), weights(4, 4)
    limit = tf.shape(x)[0] if limit is None else limit

    def step(t, h):
        return t + 1, tf.tanh(read(x, t) @ w + h @ u + 0.1 * tf.cast(t, x.dtype))

    start = tf.zeros([tf.shape(x)[1], 4], x.dtype)
    return tf.while_loop(test or (lambda t, h: t < limit), step, [first, start])[1]


def with_fixed_rows(x):
    context = tf.tanh(tf.reduce_sum(x, 0) @ weights(2, 4))
    return scanned(lambda h, z: tf.tanh(z * context), x, context)


def with_one_first_row(x):
    """Only the run shows that the start is broadcast."""
    start = tf.tile(weights(1, 4), [tf.placeholder_with_default(1, []), 1])
    w, u = weights(2, 4), weights(4, 4)

    def step(t, h, own):
        return t + 1, tf.tanh(x[t] @ w + h @ u + own), tf.tanh(own @ u)

    _, h, own = tf.while_loop(lambda t, *_: t < tf.shape(x)[0], step, [0, start, start])
    return tf.concat([h, own], 0)


def without_memory(x):
    w = weights(2, 4)
    return scanned(lambda h, z: tf.tanh(z), x) + tf.map_fn(lambda row: tf.tanh(row @ w), x)


def by_columns(x):
    columns = tf.transpose(x, [1, 0, 2])
    return by_hand(lambda _, t: columns[:, t], x)


OPENED = {
    "gru": lambda x: with_lengths(cells.GRUCell(3), x, final=True),
    "lstm": lambda x: with_lengths(cells.LSTMCell(3, use_peepholes=True, num_proj=2), x),
    "stacked": lambda x: with_lengths(cells.MultiRNNCell([cells.GRUCell(2) for _ in "ab"]), x),
    "both ways": both_ways,
    "one after another": lambda x: scanned(
        lambda h, z: tf.sin(z), scanned(lambda h, z: tf.tanh(z), x)[..., :2]
    ),
    "resets": with_resets,
    "normalised": normalised,
    "rearranged": lambda x: scanned(rearranged, x),
    "kinks": lambda x: scanned(lambda h, z: tf.nn.elu(z) / 4 + tf.maximum(h, z[:, :1]) / 4, x),
    "quotients": lambda x: scanned(lambda h, z: z / (2 + tf.nn.softplus(h)) ** 1.5, x),
    "no memory": without_memory,
    "indexed": lambda x: by_hand(lambda x, t: x[t], x),
    "indexed later": by_columns,
    "gathered": lambda x: by_hand(tf.gather, x * weights(2)),
    "cut short": lambda x: by_hand(tf.gather, x, tf.shape(x)[0] - 1),
    "fixed rows": with_fixed_rows,
    "one first row": with_one_first_row,
    "backwards": lambda x: scanned(lambda h, z: tf.tanh(z), x, reverse=True),
    "from one": lambda x: by_hand(tf.gather, tf.concat([x, x], 0), first=1),
    "step before": lambda x: by_hand(lambda x, t: x[t - 1], x),
    "at most": lambda x: by_hand(tf.gather, x, test=lambda t, h: t <= tf.shape(x)[0] - 1),
}
LEFT = {
    "rows mixed": lambda x: scanned(lambda h, z: tf.tanh(z - tf.reduce_mean(z, 0)), x),
    "rows counted": lambda x: scanned(lambda h, z: tf.tanh(z) / tf.cast(tf.size(z), z.dtype), x),
    "rows reversed": lambda x: scanned(lambda h, z: tf.tanh(z[::-1]), x),
    "first row": lambda x: scanned(lambda h, z: tf.tanh(z * z[:1]), x),
    "rows as columns": lambda x: scanned(lambda h, z: tf.tanh(z @ tf.matmul(z, z, True) / 20), x),
    "so far": lambda x: by_hand(lambda x, t: tf.reduce_sum(x[: t + 1], 0), x),
    "until large": lambda x: by_hand(
        tf.gather, x, test=lambda t, h: (t < 4) & (tf.reduce_sum(h * h) < 3)
    ),
}


def has_loop_of_ours(operator):
    """TensorFlow's derivative of a loop pops what the loop pushed.

    The test for cancelling kinks has loops of its own, behind a gate. A product only reads that.
    """
    matrix = operator.tuned()
    product = matrix(matrix.vector)
    ops = ancestors([product], {key(op.outputs[0]) for op in ancestors([product]) if is_gate(op)})
    is_ours = any(op.type == "TensorListSetItem" and compat.is_in_context(op) for op in ops)
    return is_ours and not any(op.type.endswith("While") for op in ops)


def problem(model, shape=(None, None, 2)):
    x = tf.placeholder(tf.float64, shape)
    outputs = tf.identity(model(x))
    initialize()
    return x, outputs, tf.reduce_sum(tf.cos(outputs + 1)), tf.trainable_variables()


def assert_gauss_newton(multiply, outputs, variables, feed, step=1e-4):
    point = truth.values_of(variables)
    function, (u, v) = truth.as_function(outputs, variables, feed), normal(2, len(point), seed=3)
    left, right = (truth.slope(function, point, each, step) for each in (u, v))
    assert_close(u @ multiply(v), -np.sum(left * np.cos(function(point) + 1) * right))


@pytest.mark.slow
@pytest.mark.parametrize(
    "control_flow", ["v1", pytest.param("v2", marks=pytest.mark.thorough)], indirect=True
)
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.thorough(i % 5)) for i, n in enumerate([*OPENED, *LEFT])],
)
def test_products(session, control_flow, name):
    x, outputs, loss, variables = problem({**OPENED, **LEFT}[name])
    hessian = hvp_tf.Hessian(loss, variables)
    gauss_newton = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    assert has_loop_of_ours(hessian) == has_loop_of_ours(gauss_newton) == (name in OPENED)
    for steps, rows in [(4, 3), (2, 1), (1, 1)][: 3 if name in OPENED else 1]:
        feed = {x: normal(steps + (name == "cut short"), rows, 2)}
        if name in ("gru", "lstm", "stacked") and steps == 1:
            feed[x] = normal(1, 2, 2)
        truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed)
        assert_gauss_newton(gauss_newton.bind(feed).dot, outputs, variables, feed)


@pytest.mark.parametrize("shape", [(4, 3, 2), (4, 1, 2), (None, 4, 2), (4, None, 2)], ids=str)
@pytest.mark.parametrize("name", ["resets", pytest.param("normalised", marks=pytest.mark.thorough)])
def test_known_sizes(session, shape, name):
    """Four is also the state's width, and the weights' height."""
    x, _, loss, variables = problem(OPENED[name], shape)
    hessian, feed = hvp_tf.Hessian(loss, variables), {x: normal(*(n or 1 for n in shape))}
    truth.assert_is_hessian_product(hessian.matvec, loss, variables, feed)
    assert has_loop_of_ours(hessian)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (with_one_first_row, [(0, 3, 2)]),
        (lambda x: scanned(lambda h, z: tf.tanh(z), x), [(3, 0, 2)]),
    ],
)
def test_no_steps_and_no_rows(session, model, shapes):
    x, _, loss, variables = problem(model)
    loss += sum(map(tf.nn.l2_loss, variables))
    hessian = hvp_tf.Hessian(loss, variables)
    for shape in shapes:
        feed = {x: np.zeros(shape)}
        truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed)
    assert has_loop_of_ours(hessian)


def test_a_bound_product_does_not_run_the_model_again(session):
    _, _, loss, variables = problem(OPENED["gru"])
    program = hvp_tf.Hessian(loss, variables).programs().product
    kept = set(map(key, program.residuals))
    kinds = [op.type for op in ancestors(program.outputs, kept)]
    assert kinds.count("LoopCond") == kinds.count("XlaLaunch") == 2
    assert not {"Sigmoid", "Tanh"}.intersection(kinds)


@pytest.mark.parametrize("is_stationary", [True, False])
def test_a_recurrent_step_is_the_dense_one(session, is_stationary):
    x = tf.placeholder(tf.float64, [None, None, 2])
    means = tf.reshape(with_lengths(cells.BasicRNNCell(2), x), [-1, 2]) @ weights(2, 1)
    old, variables = tf.placeholder(tf.float64, [None, 1]), tf.trainable_variables()
    loss, kl = tf.reduce_mean(tf.sin(means + 1)), tf.reduce_mean((means - old) ** 2) / 2
    initialize()
    feed = {x: normal(5, 3, 2)}
    feed[old] = session.run(means, feed) + (0 if is_stationary else 0.01)
    start = truth.values_of(variables)
    gradient = truth.jacobian(truth.as_function(loss, variables, feed), start)[0]
    matrix = truth.hessian(truth.as_function(kl, variables, feed), start) + 0.1 * np.eye(len(start))
    expected = np.linalg.solve(matrix, -gradient)

    region = hvp_tf.TrustRegion(
        loss, kl, variables, max_constraint=1e-3, damping=0.1, cg_iterations=len(start)
    )
    region.step(feed)
    moved = truth.values_of(variables) - start
    assert_close(moved / np.linalg.norm(moved), expected / np.linalg.norm(expected), 1e-4)
    assert has_loop_of_ours(hvp_tf.Fisher(kl, variables))


def stopped_in_a_branch(x):
    h = scanned(lambda h, z: tf.tanh(z), x)
    return tf.cond(tf.size(x) > 0, lambda: h + tf.stop_gradient(h) ** 2, lambda: h)


def stopped_in_a_choice(x):
    """No derivative passes through this branch."""
    h = scanned(lambda h, z: tf.tanh(z), x)
    rank = tf.cond(tf.size(x) > 0, lambda: tf.to_int32(99 * tf.stop_gradient(h)), lambda: 0)
    return h + tf.reshape(tf.cast(rank, h.dtype), tf.shape(h)) / 999


STOPPED = {
    "nowhere": with_resets,
    "in the loop": lambda x: scanned(lambda h, z: tf.tanh(z + tf.stop_gradient(h) ** 2), x),
    "after it": lambda x: (lambda h: h * tf.stop_gradient(h))(with_resets(x)),
    "in a choice": stopped_in_a_choice,
    "in a branch": stopped_in_a_branch,
}


@pytest.mark.slow
@pytest.mark.parametrize("hold_stopped", [True, False])
@pytest.mark.parametrize("name", STOPPED)
def test_a_step_runs_only_our_loops_and_finds_what_the_model_would(name, hold_stopped):
    with tf.Graph().as_default(), truth.TracingSession() as session:
        x, outputs, loss, variables = problem(STOPPED[name])
        feed, params = {x: normal(4, 3, 2)}, hvp_tf.FlatParams(variables)
        before, old = session.run([loss, outputs], feed)
        kl = tf.reduce_mean((outputs - old) ** 2)
        # This copy keeps the model's own loop, and runs it twice to hold a value.
        point, flat = Point(params, once=[loss]), tf.placeholder(x.dtype, [params.size])
        (moved,) = point.moved(params, flat, [point[loss]], hold_stopped=hold_stopped)
        region = hvp_tf.TrustRegion(loss, kl, variables, hold_stopped=hold_stopped)
        start = params.get()
        session.ran.clear()
        report = region.step(feed)
        reads = session.ran["TensorArrayReadV3"] + session.ran["TensorListGetItem"]
        assert not reads
        assert report.accepted
        assert_close(report.loss_before, before, 1e-12)
        after, feed[flat] = session.run(loss, feed), params.get()
        params.set(start)
        assert_close(report.loss_after, session.run(moved, feed), 1e-12)
        is_held = hold_stopped and name != "nowhere"
        assert (abs(report.loss_after - after) > 1e-6) == is_held


def test_a_hessian_undoes_no_broadcast_of_a_loops_rows(session):
    *_, loss, variables = problem(lambda x: scanned(lambda h, z: tf.tanh(z) * tf.sigmoid(h), x))
    program = hvp_tf.Hessian(loss, variables).programs().product
    ops = ancestors(program.outputs, set(map(key, program.residuals)))
    kinds = {op.type for op in ops if op.inputs and op.inputs[0].shape.rank == 2}
    assert "Mul" in kinds
    assert not {"SigmoidGrad", "TanhGrad", "Sum"} & kinds


def test_a_product_through_a_loop_has_derivatives(session):
    x, _, loss, variables = problem(with_resets)
    hessian, feed = hvp_tf.Hessian(loss, variables), {x: normal(3, 2, 2)}
    u, v, w = normal(3, hessian.shape[0])
    bend = tf.reduce_sum(u * hessian.matvec(v))
    expected = truth.slope(truth.as_function(bend, variables, feed), truth.values_of(variables), w)
    assert_close(w @ session.run(hvp_tf.flat_gradient(bend, variables), feed), expected)


@pytest.mark.slow
def test_a_product_through_a_loop_can_be_copied(session):
    """As a sum does with its terms, and a solve with a function. One term has two routes."""
    x, outputs, loss, variables = problem(with_resets)
    old = tf.placeholder(x.dtype, [None, None, 4])
    kl = tf.reduce_sum((outputs - old) ** 2)
    total = hvp_tf.Hessian(loss, variables, damping=1e3) + hvp_tf.Fisher(kl, variables)
    b, feed = normal(total.shape[0]), {x: normal(3, 2, 2)}
    hessian = hvp_tf.Hessian(loss + kl, variables, damping=1e3)
    solves = [
        hvp_tf.cg(each, b, max_iterations=50, tolerance=1e-12).x for each in (total, hessian.matvec)
    ]
    for offset in (0, 0.3):
        feed[old] = session.run(outputs, feed) + offset
        for solved in session.run(solves, feed):
            function, point = (
                truth.as_function(loss + kl, variables, feed),
                truth.values_of(variables),
            )
            assert_close(
                truth.bend(function, point, b / 9, solved), b @ (b - 1e3 * solved) / 9, 1e-4
            )
