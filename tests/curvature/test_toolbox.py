"""Jacobians, example gradients, combinations, inverses and activations, against dense truth."""

import tracemalloc

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.spectrum import dense
from tests import models
from tests.truth import as_function, assert_close, initialize, jacobian, normal, values_of, variable


@pytest.mark.parametrize("model", [models.embedding, models.layer_norm, models.recurrent])
def test_first_derivatives_of_each_example(session, model):
    outputs, _ = model()
    # Centring makes the examples interact, as batch norm does.
    losses = tf.reduce_sum(tf.exp(outputs - tf.reduce_mean(outputs, axis=0)), axis=1)
    variables = tf.global_variables()
    initialize()
    start = values_of(variables)
    truth, slopes = (jacobian(as_function(t, variables), start) for t in (outputs, losses))
    v, u = normal(len(start)), normal(*outputs.shape.as_list())
    operator = hvp_tf.Jacobian(outputs, variables)
    assert_close(session.run(operator.matvec(v)).ravel(), truth @ v)
    assert_close(session.run(operator.rmatvec(u)), u.ravel() @ truth)
    assert_close(session.run(hvp_tf.per_example_gradients(losses, variables)), slopes)
    fisher = hvp_tf.EmpiricalFisher(losses, variables, damping=0.5)
    assert_close(session.run(fisher.matvec(v)), slopes.T @ (slopes @ v) / len(slopes) + 0.5 * v)


@pytest.fixture
def regression(session):
    """Rows in unequal batches, for outputs = x·w and a loss of mean(outputs⁴)/12."""
    x, w = tf.placeholder(tf.float64, [None, 3]), variable(normal(3, 1, seed=1))
    initialize()
    rows, outputs = normal(7, 3), tf.matmul(x, w)
    curvature = rows.T @ ((rows @ normal(3, 1, seed=1)) ** 2 * rows) / 7
    return x, w, outputs, rows, [{x: rows[:2]}, {x: rows[2:]}], curvature


def test_a_bound_jacobian_stacks_its_batches(regression):
    _, w, outputs, rows, feeds, _ = regression
    bound = hvp_tf.Jacobian(tf.exp(outputs), [w]).bind(feeds)
    truth = np.exp(rows @ normal(3, 1, seed=1)) * rows
    hvp_tf.FlatParams([w]).set([0, 0, 0])
    assert_close(bound @ np.eye(3), truth)
    assert_close(bound.T @ np.eye(7), truth.T)
    with pytest.raises(hvp_tf.HvpError, match="one loss for each example"):
        hvp_tf.EmpiricalFisher(tf.reduce_mean(outputs), [w])


def test_sums_multiples_and_inverses(session, regression):
    x, w, outputs, rows, feeds, curvature = regression
    hessian = hvp_tf.Hessian(tf.reduce_mean(outputs**4) / 12, [w], damping=tf.constant(0.5))
    fisher = hvp_tf.Fisher(
        tf.reduce_mean((outputs - tf.stop_gradient(outputs)) ** 2), [w], damping=1
    )
    total, v = np.float64(3) * hessian - fisher * 0.25, normal(3, seed=2)
    truth = 3 * curvature - rows.T @ rows / 14 + 1.25 * np.eye(3)
    assert_close(session.run(total.matvec(v), {x: rows}), truth @ v)
    assert_close(dense(total.bind(feeds)), truth)
    inverse = hvp_tf.Inverse(hessian, damping=2, tolerance=1e-10)
    solved = np.linalg.solve(curvature + 2.5 * np.eye(3), v)
    assert_close(session.run(inverse.matvec(v), {x: rows}), solved)
    assert_close(inverse.bind(feeds) @ v, solved)

    hopeless = hvp_tf.Inverse(-hessian)
    with pytest.raises(hvp_tf.HvpError, match="NEGATIVE_CURVATURE"):
        hopeless.bind(feeds) @ v
    with pytest.raises(tf.errors.InvalidArgumentError, match="did not converge"):
        session.run(hopeless.matvec(v), {x: rows})
    with pytest.raises(hvp_tf.HvpError, match="same variables"):
        hessian + hvp_tf.Hessian(tf.reduce_mean(outputs), [variable(0.0)])


def test_curvature_in_an_input_or_an_activation(session, regression):
    x, _, outputs, rows, _, _ = regression
    loss, w = tf.reduce_sum(outputs**4) / 12, normal(3, seed=1)
    at_outputs, at_input = (
        hvp_tf.Hessian(loss, hvp_tf.Activations(tensor, shapes=[shape]))
        for tensor, shape in ((outputs, (7, 1)), (x, (7, 3)))
    )
    bends = np.diag((rows @ w) ** 2)
    assert_close(dense(at_outputs.bind({x: rows})), bends)
    assert_close(dense(at_input.bind({x: rows})), np.kron(bends, np.outer(w, w)))
    assert_close(
        session.run(hvp_tf.hvp(loss, at_outputs.params, w[[0] * 7]), {x: rows}), bends @ w[[0] * 7]
    )
    for message, call in (
        ("needs all its sizes", lambda: hvp_tf.Activations(x)),
        ("is computed from", lambda: hvp_tf.Activations([x, outputs], shapes=[(7, 3), (7, 1)])),
        ("cannot be written", lambda: hvp_tf.HessianFree(loss, at_input.params).build()),
    ):
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()


def test_one_batch_keeps_its_passes_and_many_vectors_share_a_run(session):
    x, w, calls = tf.placeholder(tf.float64, [None]), variable([1.0, 2.0]), []
    watched = tf.py_func(lambda a: calls.append(1) or a, [x], tf.float64, stateful=False)
    operator = hvp_tf.Hessian(tf.reduce_mean(watched) * tf.reduce_sum(w**3) / 6, [w])
    initialize()
    one, two = (operator.bind(feeds) for feeds in ({x: [2, 4]}, [{x: [2]}, {x: [4]}]))
    hvp_tf.FlatParams([w]).set([0, 0])
    calls.clear()
    for _ in range(3):
        assert_close(one @ np.eye(2), np.diag([3, 6]))
    assert len(calls) == 0
    assert_close(two @ np.ones((2, 9)), np.tile([[3], [6]], 9))
    assert len(calls) == 2


def test_what_is_bound_ignores_later_changes_to_an_embedding(session):
    ids, w = tf.placeholder(tf.int32, [None]), variable(2.0)
    table = variable([1.0, 2.0, 3.0], use_resource=True)
    outputs, feeds = tf.nn.embedding_lookup(table, ids) * w, [{ids: [0]}, {ids: [2]}]
    loss = tf.reduce_mean(outputs**2)
    initialize()
    twice, jacobian = (
        (2 * hvp_tf.Hessian(loss, [w])).bind(feeds),
        hvp_tf.Jacobian(outputs, [w]).bind(feeds),
    )
    objective = hvp_tf.methods.Objective(loss, [w]).bind(feeds)
    hvp_tf.FlatParams([table]).set([0, 0, 0])
    assert (twice @ [1], hvp_tf.spectrum.loss_along(twice, [1], [0])) == (20, 40)
    assert ((jacobian @ [1]).tolist(), objective.gradient([1])) == ([1, 3], 10)


def test_memory_stays_within_its_budget_even_under_dropout(session):
    x, w = tf.placeholder(tf.float64, [None, 100]), variable(np.ones(100))
    operator = hvp_tf.Hessian(tf.reduce_mean(tf.nn.dropout(x * w, rate=0.5) ** 2), [w]).build()
    initialize()

    class Stream:
        def __iter__(self):
            return ({x: normal(200, 100, seed=seed)} for seed in range(40))

    tracemalloc.start()
    bound = operator.bind(hvp_tf.Batches(Stream(), keep_bytes=2**19))
    first = bound @ np.ones(100)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2**19 + 5 * 200 * 100 * 8
    assert np.array_equal(bound @ np.ones(100), first)
    assert first.mean() == pytest.approx(4 / 100, rel=0.02)
