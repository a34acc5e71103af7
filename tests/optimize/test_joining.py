"""A step joins its batches only where that changes nothing."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.runtime.joining import Joiner
from tests import truth
from tests.policies import ROWS, trpo_problem
from tests.truth import assert_close, initialize, normal, weights

mean, total = tf.reduce_mean, tf.reduce_sum


@pytest.fixture
def session():
    with tf.Graph().as_default(), truth.TracingSession() as session:
        yield session


def solves_in_one_run(call):
    ran = tf.get_default_session().ran
    ran.clear()
    return call(), bool(ran["IsFinite"] and ran["LoopCond"])


def rows_of(z):
    return tf.shape(z)[0]


def straight_through(z):
    return tf.custom_gradient(lambda z: (z, lambda dz: dz - mean(dz, 0)))(z)


def clipped(w):
    return tf.custom_gradient(lambda w: (w, lambda dw: tf.clip_by_value(dw, -0.1, 0.1)))(w)


def overridden(w):
    with w.graph.gradient_override_map({"Identity": "Relu"}):
        return tf.identity(w)


def in_a_function(w):
    return tf.function(clipped, autograph=False)(w)


# Each takes [rows, 3] outputs, a vector with a number for each row, and a scalar setting.
MEANS = {
    "plain": lambda z, y, c: -mean(tf.sin(z)),
    "affine": lambda z, y, c: (
        c * mean(z[:, 0] * y) / 2 - total(mean(z**2, 0)) + total(weights(2) ** 2)
    ),
    "one row": lambda z, y, c: mean(tf.sin(z * weights(1, 3) + weights(3))),
    "tiled": lambda z, y, c: mean(tf.sin(z) * tf.tile(weights(1, 3), [rows_of(z), 1])),
    "broadcast": lambda z, y, c: mean(tf.sin(z) * tf.broadcast_to(weights(1, 3), tf.shape(z))),
    "reshaped": lambda z, y, c: mean(tf.reshape(z, [rows_of(z), 3, 1]) * tf.reshape(y, [-1, 1, 1])),
    "chosen": lambda z, y, c: mean(z * tf.one_hot(tf.to_int32(y > 0), 3, dtype=z.dtype), [-2, 1]),
}
NEAR_MISSES = {
    "sum": lambda z, y, c: total(tf.sin(z)),
    "sum of means": lambda z, y, c: total(mean(tf.sin(z), 1)),
    "squared mean": lambda z, y, c: mean(z) * mean(z),
    "quotient": lambda z, y, c: mean(z[:, 0] * y) / mean(y**2),
    "reciprocal": lambda z, y, c: c / mean(z**2),
    "centred": lambda z, y, c: mean(z[:, 0] * (y - mean(y))),
    "pairs": lambda z, y, c: mean(tf.sin(z[:, :1] * y)),
    "counted": lambda z, y, c: mean(z) * tf.cast(rows_of(z), z.dtype),
    "square": lambda z, y, c: mean(z[:, :1] * tf.tile(weights(1, 1), [1, rows_of(z)])),
    "as wide": lambda z, y, c: mean(z) * mean(tf.tile(weights(1, 3), [tf.shape(z)[1], 1])),
    "repeated": lambda z, y, c: mean(tf.tile(z, [2, 1]) * tf.reshape(tf.stack([y, y], 1), [-1, 1])),
    "running": lambda z, y, c: mean(tf.cumsum(z)),
    "reversed": lambda z, y, c: mean(z[::-1, 0] * y),
    "looked up": lambda z, y, c: mean(z[:, 0] * tf.gather(y, tf.to_int32(y > 0))),
    "own gradient": lambda z, y, c: mean(straight_through(z) * y[:, None]),
    "clipped weight": lambda z, y, c: mean(z * clipped(weights(3) * 1)),
    "overridden weight": lambda z, y, c: mean(z * overridden(weights(3) * 1)),
    "called": lambda z, y, c: mean(z * in_a_function(weights(3) * 1)),
    "half": lambda z, y, c: mean(tf.cast(tf.cast(z, tf.float16), z.dtype)),
    "drawn": lambda z, y, c: mean(
        z * tf.random.stateless_normal(tf.shape(z), [1, 2], dtype=z.dtype)
    ),
}


def region_and_feeds(loss_of, bound_of=lambda y, c: 0.01, **options):
    x, y, c = (tf.placeholder(tf.float64, shape) for shape in ([None, 2], [None], []))
    z = tf.tanh(x @ weights(2, 3))
    loss, kl = loss_of(z, y, c), mean((z - tf.stop_gradient(z)) ** 2)
    options.update(max_constraint=bound_of(y, c), damping=1.0, cg_iterations=3)
    region = hvp_tf.TrustRegion(loss, kl, tf.trainable_variables(), **options)
    initialize()
    return region, [{x: normal(n, 2, seed=n), y: normal(n, seed=9 - n), c: 0.5} for n in (2, 0, 3)]


def assert_as_if_apart(region, feeds, *, is_joined, **options):
    apart = region.propose(hvp_tf.Batches(feeds, **{**options, "keep_bytes": 0}))
    found = solves_in_one_run(lambda: region.propose(hvp_tf.Batches(feeds, **options)))
    assert_close(found[0], apart, 1e-11)
    assert found[1] == is_joined


@pytest.mark.parametrize("name", [*MEANS, *NEAR_MISSES])
def test_losses(session, name):
    region, feeds = region_and_feeds({**MEANS, **NEAR_MISSES}[name])
    assert_as_if_apart(region, feeds, is_joined=name in MEANS, weights=[2, 0, 3])


def test_batches_that_differ_in_more_than_their_rows(session):
    region, feeds = region_and_feeds(MEANS["affine"], lambda y, c: c / 50)
    assert_as_if_apart(region, feeds, is_joined=True, weights=[2, 0, 3])
    assert_as_if_apart(region, feeds, is_joined=False, weights=[3, 0, 2])
    assert_as_if_apart(region, feeds, is_joined=False, weights=[2, 0, 3], reduction="sum")
    assert_as_if_apart(region, feeds, is_joined=False, keep_bytes=2000)
    _, y, c = feeds[2]
    for change in ({c: 0.7}, {y: [1.0]}):
        changed = [feeds[0], {**feeds[2], **change}]
        assert_as_if_apart(region, changed, is_joined=False, weights=[2, 3])


@pytest.mark.parametrize(("reduce", "keep_bytes"), [(mean, 2**20), (total, 2**28)])
def test_batches_that_stay_apart_are_not_converted_all_at_once(session, reduce, keep_bytes):
    x, converted = tf.placeholder(tf.float64, [None, 2]), []

    class Rows:
        def __array__(self, dtype=None, copy=None):
            converted.append(self)
            return np.ones((1000, 2))

    batches = hvp_tf.Batches([{x: Rows()} for _ in range(100)], keep_bytes=keep_bytes)
    assert Joiner([reduce(x * weights(2))], [])(batches) is batches
    assert 0 < len(set(converted)) < 10


@pytest.mark.parametrize(
    "options", [{"bound_of": lambda y, c: mean(y**2)}, {"preconditioner": "kfac"}]
)
def test_what_is_taken_from_the_first_batch(session, options):
    assert_as_if_apart(*region_and_feeds(MEANS["plain"], **options), is_joined=False)


@pytest.mark.parametrize("old", ["fed", "copy", "stopped"])
def test_a_policy_in_slices_takes_the_step_of_the_whole(session, old):
    problem = trpo_problem(old)
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, damping=0.1)
    start, whole = region.params.get(), region.step(problem.feed)
    expected = region.params.get()
    region.params.set(start)
    slices = [problem.rows(0, 7), problem.rows(7, ROWS)]
    assert solves_in_one_run(lambda: region.step(slices)) == (whole, True)
    assert np.array_equal(region.params.get(), expected)
