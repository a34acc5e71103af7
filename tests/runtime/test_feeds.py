import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import initialize, variable

PARTS = [[1, 2], [3, 4], [5]]


@pytest.fixture
def x(session):
    return tf.placeholder(tf.float64, [None], name="x")


def curvature(x, feeds, reduce=tf.reduce_mean, **options):
    w = variable(1.0)
    initialize()
    return (hvp_tf.Hessian(reduce((w * x) ** 2 / 2), [w], **options).bind(feeds) @ [1]).item()


def test_a_list_is_weighted_by_rows(x):
    assert curvature(x, [{x: part} for part in [*PARTS, []]]) == pytest.approx(11)
    assert curvature(x, [{"x:0": part} for part in PARTS]) == pytest.approx(11)


def test_sums_are_damped_once(x):
    batches = hvp_tf.Batches([{x: part} for part in PARTS], reduction="sum")
    assert curvature(x, batches, tf.reduce_sum) == pytest.approx(55)
    assert curvature(x, batches, tf.reduce_sum, damping=1) == pytest.approx(56)


def test_weights(x):
    feeds = [{x: part} for part in PARTS]
    assert curvature(x, hvp_tf.Batches(feeds, weights=[1, 1, 1])) == pytest.approx(40 / 3)
    assert curvature(x, hvp_tf.Batches(feeds[:1], weights=[3], reduction="sum")) == pytest.approx(
        7.5
    )


def test_feeds_may_be_loaded_one_by_one(x):
    class Loader:
        def __iter__(self):
            return ({x: part} for part in PARTS)

    assert curvature(x, hvp_tf.Batches(Loader())) == pytest.approx(11)


def test_settings_beside_the_batch_are_not_rows(x):
    rate, gains = tf.placeholder(tf.float32, []), tf.placeholder(tf.float32, [7])
    assert curvature(x, [{x: part, rate: 1, gains: np.ones(7)} for part in PARTS]) == pytest.approx(
        11
    )


def test_feeds_that_run_dry(x):
    class Loader:
        remaining = iter(PARTS[::-1])

        def __iter__(self):
            return ({x: part} for part in self.remaining)

    with pytest.raises(hvp_tf.HvpError, match="changed between two passes"):
        curvature(x, hvp_tf.Batches(Loader()))


def test_bad_feeds(x):
    other, feeds = tf.placeholder(tf.float32, [None]), [{x: part} for part in PARTS]
    for make, message in [
        (lambda: [{x: [1, 2], other: [1]}] * 2, "Cannot tell how many rows.*Batches"),
        (lambda: [], "empty"),
        (lambda: iter(feeds), "iterated many times"),
        (lambda: [[1, 2]], "must be a dict"),
        (lambda: {x: [[1]]}, r"'x:0' has shape \(None,\), but its value has shape \(1, 1\)"),
        (lambda: {"y:0": [1]}, "Cannot feed 'y:0'"),
        (lambda: hvp_tf.Batches(feeds, weights=[1, 1]), "2 weights"),
        (lambda: hvp_tf.Batches(feeds, weights=[1, -1, 1]), "not negative"),
        (lambda: hvp_tf.Batches(feeds, reduction="max"), "reduction"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            curvature(x, make())
