"""Residuals stay in TensorFlow's memory: a product sends in its vector and takes out its result."""

import gc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.runtime import callables
from tests.truth import assert_close, initialize, normal, variable

ROWS, WIDTH = 400, 5
X, W, V = normal(ROWS, WIDTH), normal(WIDTH, seed=1), normal(WIDTH, seed=2)


class Counting(tf.Session):
    """Notes the bytes that go in and out of each run. It can lose its state once."""

    def __init__(self, **options):
        super().__init__(**options)
        self.traffic, self.is_lost, self.metadata = [], False, tf.RunMetadata()

    def run(self, fetches, feed_dict=None, **_):
        if self.is_lost:
            raise tf.errors.AbortedError(None, None, "lost")
        options = tf.RunOptions(output_partition_graphs=True)
        results = super().run(fetches, feed_dict, options, self.metadata)
        values = tf.nest.flatten([*(feed_dict or {}).values(), results])
        self.traffic.append(sum(np.asarray(value).nbytes for value in values))
        return results


@pytest.fixture
def session():
    config = tf.ConfigProto(device_count={"CPU": 2, "GPU": 0})
    with tf.Graph().as_default(), Counting(config=config) as session:
        yield session


def model(x=None):
    x, w = tf.placeholder(tf.float64, [None, WIDTH]) if x is None else x, variable(W[:, None])
    outputs = tf.matmul(x, w)
    return x, w, outputs, tf.reduce_mean(tf.exp(outputs))


def matrix(rows=X, w=W):
    return rows.T @ (np.exp(rows @ w)[:, None] * rows) / len(rows)


def count_entries(graph):
    """A tensor: how many the stores hold."""
    sizes = [tf.constant(0)]
    for op in [op for op in graph.get_operations() if op.type == "MapPeek"]:
        names = {name: op.get_attr(name) for name in ("dtypes", "container", "shared_name")}
        with tf.device(op.device):
            sizes.append(tf.raw_ops.MapSize(**names))
    return tf.add_n(sizes)


def entries(session):
    return session.run(count_entries(session.graph))


def steady_traffic(session, call):
    call()
    session.traffic.clear()
    call()
    return max(session.traffic)


@pytest.mark.parametrize("pieces", [1, 3])
def test_a_product_moves_little_more_than_its_vector(session, variable_kind, pieces):
    x, w, outputs, loss = model()
    operators = hvp_tf.Hessian(loss, [w]), hvp_tf.GaussNewton(loss, [w], outputs=outputs)
    initialize()
    for operator in operators:
        bound = operator.bind([{x: rows} for rows in np.array_split(X, pieces)])
        assert steady_traffic(session, lambda b=bound: b @ V) <= 3 * V.nbytes
        assert steady_traffic(session, lambda b=bound: b @ np.eye(WIDTH)) <= 3 * WIDTH * V.nbytes
        session.run(w.assign_add(np.ones((WIDTH, 1))))
        assert_close(bound @ np.eye(WIDTH), matrix())
        session.run(w.initializer)
    assert entries(session) == pieces


def test_dropouts_masks_and_a_default_input_stay_inside(session):
    x = tf.placeholder_with_default(X[:1], [None, WIDTH])
    _, w, _, loss = model(tf.nn.dropout(x, rate=0.5) + x)
    initialize()
    bound = hvp_tf.Hessian(loss, [w]).bind({x: X})
    assert steady_traffic(session, lambda: bound @ V) <= 3 * V.nbytes
    assert np.array_equal(bound @ V, bound @ V)


def test_a_solve_on_the_host_moves_its_data_only_at_first(session):
    x, w, _, loss = model()
    optimizer = hvp_tf.HessianFree(loss, [w])
    initialize()
    session.traffic.clear()
    report = optimizer.step({x: X})
    assert report.accepted
    assert session.traffic.count(2 * V.nbytes + 8) >= report.iterations > 1  # With the key.
    assert entries(session) == 0


def test_residuals_stay_on_their_device(session):
    with tf.device("/cpu:1"):
        x, w, _, loss = model()
        hessian = hvp_tf.Hessian(loss, [w]).build()
    initialize()
    bound = hessian.bind({x: X})
    assert_close(bound @ V, matrix() @ V)
    nodes = [node for part in session.metadata.partition_graphs for node in part.node]
    assert {node.device[-5:] for node in nodes if node.op in ("MapPeek", "MatMul")} == {"CPU:1"}
    sent = [n for n in nodes if n.op == "_Send" and n.attr["T"].type == tf.float64]
    assert len(sent) == 2  # The vector and the product.


def test_each_bound_operator_has_its_own_and_frees_them(session):
    x, w, _, loss = model()
    hessian, collections = hvp_tf.Hessian(loss, [w]).build(), session.graph.collections
    initialize()
    size, parts = session.graph.version, np.split(X, 4)
    gc.disable()
    try:
        with ThreadPoolExecutor(4) as pool:
            bounds = list(pool.map(lambda rows: hessian.bind({x: rows}, session), parts))
            found = list(pool.map(lambda bound: [bound @ V for _ in range(5)], bounds))
        assert_close(found, [[matrix(rows) @ V] * 5 for rows in parts])
        assert (session.graph.version, tf.global_variables()) == (size, [w])
        assert session.graph.collections == collections
        assert entries(session) == 4
        del bounds[1:]
        assert entries(session) == 1
        assert_close(bounds.pop() @ V, matrix(parts[0]) @ V)
        assert entries(session) == 0
    finally:
        gc.enable()


def test_the_budget_counts_what_is_stored(session):
    x, w, _, loss = model()
    hessian = hvp_tf.Hessian(loss, [w])
    initialize()
    feeds = [{x: rows} for rows in np.split(X, 4)]
    for keep_bytes, kept in [(0, 0), (X.nbytes // 4 + 100, 0), (2**20, 4)]:
        bound = hessian.bind(hvp_tf.Batches(feeds, keep_bytes=keep_bytes))
        assert_close([bound @ V, bound @ V], [matrix() @ V] * 2)
        assert entries(session) == kept


def test_a_run_that_fails_leaves_nothing(session):
    x, w, _, loss = model()
    hessian = hvp_tf.Hessian(loss * tf.check_numerics(tf.reduce_sum(x), "spoilt"), [w])
    initialize()
    with pytest.raises(tf.errors.InvalidArgumentError, match="spoilt"):
        hessian.bind({x: X * np.nan})
    gc.collect()
    assert entries(session) == 0


@pytest.mark.parametrize("pieces", [1, 2])
def test_a_recovered_session_gets_them_again(session, pieces):
    x, w, _, loss = model()
    hessian, opened = hvp_tf.Hessian(loss, [w]).build(), []

    class Creator(tf.train.SessionCreator):
        def create_session(self):
            opened.append(Counting())
            opened[-1].run(w.initializer, {w.initial_value: W[:, None] * len(opened)})
            return opened[-1]

    session.graph.finalize()
    with tf.train.MonitoredSession(Creator()) as monitored:
        bound = hessian.bind([{x: rows} for rows in np.split(X, pieces)], monitored)
        assert_close(bound @ V, matrix() @ V)
        opened[0].is_lost = True
        assert_close(bound @ np.eye(WIDTH), matrix())
        assert steady_traffic(opened[1], lambda: bound @ V) <= 3 * V.nbytes
        assert_close(bound @ V, matrix() @ V)


def test_a_wrapper_may_change_its_session(session):
    x, w, _, loss = model()
    inner = [session]
    wrapper = types.SimpleNamespace(run=lambda *arguments: inner[-1].run(*arguments))
    initialize()
    bound = hvp_tf.Hessian(loss, [w]).bind({x: X}, wrapper)
    with tf.Session() as other:
        inner.append(other)
        assert_close(bound @ V, matrix() @ V)


def test_a_sparse_input_and_a_fed_constant(session):
    x, scale = tf.sparse_placeholder(tf.float64), tf.constant(np.ones((WIDTH, 1)))
    w = variable(W[:, None])
    loss = tf.reduce_mean(tf.exp(tf.sparse.sparse_dense_matmul(x, w * scale)))
    initialize()
    value = tf.SparseTensorValue(np.argwhere(X), X.ravel(), X.shape)
    bound = hvp_tf.Hessian(loss, [w]).bind({x: value, scale: np.full((WIDTH, 1), 0.5)})
    assert steady_traffic(session, lambda: bound @ V) <= 4 * V.nbytes
    assert_close(bound @ V, matrix(X / 2) @ V)


def test_an_op_that_needs_its_static_sizes(session):
    w, v = variable(np.eye(3)), np.eye(3).ravel()
    half_logdet = tf.reduce_sum(tf.log(tf.linalg.diag_part(tf.cholesky(w))))
    initialize()
    assert_close(hvp_tf.Hessian(half_logdet, [w]).bind() @ v, -v / 2)


@pytest.mark.skipif(not tf.executing_eagerly(), reason="It is for eager code.")
def test_eager_code(monkeypatch):
    w, fed, run = tf.Variable(W), [], callables.run
    bound = hvp_tf.Hessian(lambda x: tf.reduce_mean(tf.exp(tf.linalg.matvec(x, w))), [w]).bind(X)
    w.assign(2 * W)
    monkeypatch.setattr(
        callables, "run", lambda s, f, feed: fed.extend(feed.values()) or run(s, f, feed)
    )
    assert_close(bound @ V, matrix() @ V)
    assert V.nbytes <= sum(value.nbytes for value in fed) <= 2 * V.nbytes
