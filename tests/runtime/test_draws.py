"""Whatever changes from run to run is fixed for a whole bind or step, or else refused."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.compat import list_ops
from hvp_tf.spectrum import CurvatureHook
from tests.truth import assert_close, initialize, normal, variable

ROWS = np.abs(normal(4, 3)) + 1


def noise(x):
    return tf.random.uniform(tf.shape(x), 1, 2, x.dtype)


def from_python(x):
    return tf.reshape(tf.py_func(lambda a: a * np.random.uniform(1, 2), [x], x.dtype), tf.shape(x))


def in_a_branch(x):
    return tf.cond(tf.placeholder_with_default(True, []), lambda: x * noise(x), lambda: x)


def from_a_dataset(x, take, sparse=False):
    def example(_):
        dense = noise(tf.constant(ROWS))
        places = tf.where(dense > 0)
        return tf.SparseTensor(places, tf.gather_nd(dense, places), [4, 3]) if sparse else dense

    member = take(tf.data.Dataset.range(1).repeat().map(example))
    return x * (tf.sparse.to_dense(member) if sparse else member)


def next_of(dataset):
    return tf.data.make_one_shot_iterator(dataset).get_next()


def next_if_any(dataset):
    iterator = tf.data.make_one_shot_iterator(dataset)
    return tf.data.experimental.get_next_as_optional(iterator).get_value()


def after_a_lookup(x):
    table = variable(ROWS, use_resource=True, trainable=False)
    return in_a_branch(x * tf.gather(table, tf.range(4)))


CHANGES = {
    "map_fn": lambda x: tf.map_fn(lambda row: row * noise(row), x),
    "py_func in map_fn": lambda x: tf.map_fn(from_python, x),
    "branch": in_a_branch,
    "function": lambda x: tf.function(lambda x: x * noise(x), autograph=False)(x),
    "branch in map_fn": lambda x: tf.map_fn(in_a_branch, x),
    "function in map_fn": lambda x: tf.map_fn(
        tf.function(lambda r: r * noise(r), autograph=False), x
    ),
    "branch after a lookup": after_a_lookup,
    "sparse member": lambda x: from_a_dataset(x, next_of, sparse=True),
    "optional": lambda x: from_a_dataset(x, next_if_any),
    "clock": lambda x: x * (1 + tf.timestamp() * 1e3 % 1),
}


def quadratic(change):
    """Each of the Hessian's diagonal entries is a mean of squares of what was drawn."""
    x, w = tf.placeholder(tf.float64, [None, 3]), variable(np.ones(3))
    loss = tf.reduce_sum(tf.reduce_mean(tf.square(change(x) * w), 0)) / 2
    initialize()
    return w, loss, hvp_tf.Batches([{x: ROWS}, {x: ROWS[::-1]}], weights=[1, 1], keep_bytes=0)


USUAL = {
    "v1": ["map_fn", "py_func in map_fn"],
    "v2": ["branch", "branch after a lookup", "sparse member"],
}


@pytest.mark.parametrize(
    ("control_flow", "name"),
    [
        pytest.param(version, name, marks=pytest.mark.thorough(name not in usual))
        for version, usual in USUAL.items()
        for name in CHANGES
    ],
    indirect=["control_flow"],
)
def test_one_draw_serves_a_whole_bind_and_a_whole_step(session, control_flow, name):
    w, loss, feeds = quadratic(CHANGES[name])
    hessian, ones = hvp_tf.Hessian(loss, [w]), np.ones(3)
    bound = hessian.bind(feeds)
    diagonal = bound @ ones
    assert (diagonal > np.mean(ROWS**2, 0)).all()
    assert_close(bound @ np.eye(3), np.diag(diagonal), 1e-12)
    assert_close(bound.losses_after([ones]), [2 * diagonal.sum()], 1e-12)
    assert (hessian.bind(feeds) @ ones != diagonal).all()

    # With the gradient and the matrix of one quadratic, the step goes straight towards 0.
    move = hvp_tf.TrustRegion(loss, loss, [w], max_constraint=1.0, damping=0).propose(feeds)
    assert move[0] > 0
    assert_close(move, np.full(3, move[0]), 1e-9)


def test_a_session_that_inlines_functions_keeps_their_draws():
    config = tf.ConfigProto()
    config.graph_options.optimizer_options.do_function_inlining = True
    with tf.Graph().as_default(), tf.Session(config=config):
        w, loss, feeds = quadratic(CHANGES["function"])
        bound = hvp_tf.Hessian(loss, [w]).bind(feeds)
        assert_close(bound @ np.ones(3), bound @ np.ones(3), 1e-12)


def test_the_hook_asks_for_each_member_of_a_sparse_batch(session, tmp_path):
    w, loss, _ = quadratic(lambda _: from_a_dataset(1, next_of, sparse=True))
    hook = CurvatureHook(hvp_tf.Hessian(loss, [w]), tmp_path)
    hook.begin()
    context = tf.train.SessionRunContext(tf.train.SessionRunArgs(loss), session)
    asked = hook.before_run(context).fetches
    first, values = session.run([loss, asked])
    assert session.run(loss, dict(zip(asked, values))) == first


def test_a_draw_stays_the_one_from_which_another_was_computed(session):
    x, w = tf.placeholder(tf.float64, [None, 40]), variable(1.0)
    added = tf.random.normal(tf.shape(x), dtype=x.dtype)
    noisy = tf.py_func(lambda rows: rows, [x + added], x.dtype)
    initialize()
    loss = tf.reduce_mean(tf.square(w * (noisy - added))) / 2
    bound = hvp_tf.Hessian(loss, [w]).bind([{x: np.full([4, 40], 3.0)}] * 2)
    assert_close(bound @ np.ones(1), [9], 1e-12)


@pytest.mark.parametrize("is_random", [True, False])
def test_python_in_a_cell_must_give_the_same_twice(session, is_random):
    def double(x):
        return tf.reshape(tf.py_func(lambda a: 2 * a, [x], x.dtype), [3])

    w, change = variable(np.ones(3)), from_python if is_random else double
    last = tf.foldl(lambda h, x: h + w * change(x), ROWS, np.zeros(3))
    loss = tf.reduce_sum(last**2) / 2
    initialize()
    bound, region = hvp_tf.Hessian(loss, [w]).bind(), hvp_tf.TrustRegion(loss, loss, [w])
    if is_random:
        for call in (lambda: bound @ np.ones(3), region.step):
            with pytest.raises(hvp_tf.UnsupportedOpError, match=r"Two runs .* PyFunc"):
                call()
    else:
        assert_close(bound @ np.ones(3), (2 * ROWS.sum(0)) ** 2)


def test_a_list_of_draws_that_the_model_reads_is_refused(session):
    def add(count, items):
        return count + 1, list_ops.tensor_list_push_back(items, noise(tf.constant(ROWS)))

    w, empty = variable(1.0), list_ops.empty_tensor_list([4, 3], tf.float64)
    items = tf.while_loop(lambda count, _: count < 2, add, [0, empty])[1]

    def loss(read):
        step = lambda t, h: (t + 1, h + tf.reduce_sum(w * read(t)) ** 2)  # noqa: E731
        return tf.while_loop(lambda t, _: t < 2, step, [0, tf.zeros([], tf.float64)])[1]

    initialize()
    listed = loss(lambda t: list_ops.tensor_list_get_item(items, t, tf.float64))
    with pytest.raises(hvp_tf.UnsupportedOpError, match="RandomUniform.*TensorArray.stack"):
        hvp_tf.Hessian(listed, [w]).bind()
    stacked = list_ops.tensor_list_stack(items, tf.float64)
    bound = hvp_tf.Hessian(loss(lambda t: stacked[t]), [w]).bind()
    assert_close(2 * bound.losses_after([np.zeros(1)]), bound @ np.ones(1), 1e-12)
