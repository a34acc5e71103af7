"""`substitute`, and what a replay shares, skips and refuses."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import assert_close, initialize, variable

pytestmark = pytest.mark.usefixtures("variable_kind")


def test_structure_is_kept_and_nothing_is_written(session):
    w, x = variable([1.0, 2.0]), tf.placeholder(tf.float64, [])
    params, pair = hvp_tf.FlatParams([w]), collections.namedtuple("Pair", "variable data")
    flat = tf.placeholder(tf.float64)
    copies = params.substitute(
        flat, {"sum": [tf.reduce_sum(w * x)], "pair": pair(w, x), "none": None}
    )
    assert copies.pop("none") is None
    assert copies["pair"].data is x
    initialize()
    values = session.run(copies, {flat: [3, 4], x: 2})
    assert (values["sum"], values["pair"].variable.tolist()) == ([14], [3, 4])
    assert params.get().tolist() == [1, 2]
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.run(copies, {flat: [3, 4, 5], x: 2})


def test_hold_stopped(session):
    w = variable([1.0, 3.0])
    params = hvp_tf.FlatParams([w])
    tensors = [tf.stop_gradient(w**2) * w, tf.nn.moments(w, [0])[1], tf.reduce_logsumexp(w)]
    initialize()
    for hold, first in [(False, [8, 512]), (True, [2, 72])]:
        moved = session.run(params.substitute([2, 8], tensors, hold_stopped=hold))
        assert moved[0].tolist() == first
        assert_close(moved[1:], [9, np.logaddexp(2, 8)], 1e-12)


def test_samples_follow_the_new_parameters(session):
    logits = variable([[50.0, 0.0]])
    sample = tf.random.categorical(logits, 5)
    initialize()
    assert session.run(hvp_tf.FlatParams([logits]).substitute([0, 50], sample)).tolist() == [
        [1] * 5
    ]


def test_products_use_the_dropout_mask_of_the_same_run(session):
    w, x = variable(np.ones(20)), tf.placeholder(tf.float64, [None, 20])
    dropped = tf.nn.dropout(x * w, rate=0.5)
    loss = tf.reduce_sum(dropped**2) / 2
    products = [
        make(loss, [w]).matvec(np.ones(20)) for make in (hvp_tf.Hessian, hvp_tf.FiniteDifference)
    ]
    initialize()
    mask, products = session.run([dropped, products], {x: np.ones((1, 20))})
    assert 0 < np.count_nonzero(mask) < 20
    assert_close(products, [mask[0] ** 2] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["plain", "branch", "loop"])
def test_one_solve_or_bind_has_one_mask(where, control_flow, session):
    w = variable(np.ones(20))
    drop = lambda *_: tf.nn.dropout(tf.identity(w), rate=0.5)  # noqa: E731
    dropped = {
        "plain": drop,
        "branch": lambda: tf.cond(tf.placeholder_with_default(True, []), drop, lambda: 1 * w),
        "loop": lambda: tf.map_fn(drop, tf.zeros(2, tf.float64)),
    }[where]()
    loss = tf.reduce_sum(dropped**2) / 2
    initialize()
    # The matrix is diagonal, and each entry is 1 plus 4 for each time that it was kept.
    expected = {1, 5, 9} if where == "loop" else {1, 5}
    for make in (hvp_tf.Hessian, hvp_tf.FiniteDifference):
        operator = make(loss, [w], damping=1.0)
        solution = session.run(hvp_tf.cg(operator, np.ones(20)))
        assert solution.status is hvp_tf.Status.CONVERGED
        assert set(np.round(1 / solution.x, 4)) == expected
    bound = operator.bind()
    assert_close(bound @ np.ones(20), bound @ np.ones(20), 0)
    assert np.abs(bound @ np.ones(20) - operator.bind() @ np.ones(20)).max() > 1


def test_a_solve_and_a_step_take_one_batch_each(session):
    batches = tf.data.Dataset.from_tensor_slices(np.arange(1.0, 9.0))
    x, w = tf.data.make_one_shot_iterator(batches).get_next(), variable([0.0, 0.0])
    quadratic = tf.reduce_sum(x * w**2 * [1, 2]) / 2
    initialize()
    assert_close(session.run(hvp_tf.cg(hvp_tf.Hessian(quadratic, [w]), [1.0, 1.0])).x, [1, 0.5])
    report = hvp_tf.TrustRegion(-x * w[0], quadratic + 1e3 * w[0] ** 4, [w], damping=0).step()
    assert report.backtracks > 1
    assert report.loss_after == -2 * session.run(w)[0]
    assert session.run(x) == 3


@pytest.mark.slow
@pytest.mark.parametrize("place", ["loss", "input", "dropout", "branch", "loop", "function"])
def test_updates_never_run(place, control_flow, session):
    in_function = place == "function" or control_flow == "v2"  # Which cannot write a ref variable.
    w, count = variable([2.0]), variable(0.0, trainable=False, use_resource=in_function or None)

    def counted(value):
        with tf.control_dependencies([count.assign_add(1.0)]):
            return tf.identity(value)

    one = tf.placeholder_with_default(np.ones(1), [None])
    value = {
        "loss": lambda: counted(w * one),
        "input": lambda: w * counted(one),
        "dropout": lambda: tf.nn.dropout(counted(w * one), rate=1e-12),
        "branch": lambda: tf.cond(one[0] > 0, lambda: counted(w), lambda: 0 * w),
        "loop": lambda: tf.map_fn(counted, w * one),
        "function": lambda: tf.function(counted, autograph=False)(w * one),
    }[place]()
    loss = tf.reduce_sum(value**3)
    initialize()
    assert_close(session.run(hvp_tf.hvp(loss, [w], [1])), [12])
    assert_close(hvp_tf.FiniteDifference(loss, [w]).bind() @ [1], [12])
    assert_close(session.run(hvp_tf.FlatParams([w]).substitute([1], loss, hold_stopped=True)), 1)
    assert session.run(count) == 0
    session.run(loss)
    assert session.run(count) == 1


def test_assertions_still_run(control_flow, session):
    w = variable([2.0])
    with tf.control_dependencies([tf.assert_positive(w, message="must stay positive")]):
        loss = tf.reduce_sum(w**3)
    params, flat = hvp_tf.FlatParams([w]), tf.placeholder(tf.float64, [1])
    moved = params.substitute(flat, loss)
    initialize()
    assert session.run(hvp_tf.hvp(loss, params, [1])).tolist() == [12]
    assert session.run(moved, {flat: [1]}) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="must stay positive"):
        session.run(moved, {flat: [-1]})


def test_what_has_no_faithful_copy_is_refused(session):
    w, count = variable([2.0]), variable(0.0, trainable=False)
    with pytest.raises(hvp_tf.UnsupportedOpError, match="updates are never run"):
        hvp_tf.hvp(w**2 * count.assign_add(1.0), [w], [1])
    with pytest.raises(hvp_tf.UnsupportedOpError, match="ignore a value fed"):
        hvp_tf.hvp(tf.placeholder_with_default(2 * w, [1]) ** 2, [w], [1])
    old = tf.stop_gradient(2 * w)
    initialize()
    with pytest.raises(hvp_tf.HvpError, match=r"Cannot feed.*computed from the parameters"):
        hvp_tf.Hessian(old * w**2, [w]).bind({old: [1.0]})


@pytest.mark.parametrize("control_flow", ["v1"], indirect=True)
def test_insides_and_gradients_of_v1_loops_are_refused(control_flow):
    w, inside = variable([2.0]), []
    cubes = tf.map_fn(lambda x: inside.append(x**3) or inside[0], w)
    with pytest.raises(hvp_tf.UnsupportedOpError, match=r"Pass what tf.while_loop"):
        hvp_tf.hvp(inside[0], [w], [1])
    with pytest.raises(hvp_tf.UnsupportedOpError, match=r"hvp_tf.flat_gradient"):
        hvp_tf.hvp(tf.gradients(cubes, w)[0], [w], [1])
