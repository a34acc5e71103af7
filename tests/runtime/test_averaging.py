"""Several feeds give the loss of all their rows, or a refusal. A bound operator keeps its data."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import methods
from hvp_tf.runtime import holding
from tests.truth import assert_close, initialize, normal, variable

mean, total = tf.reduce_mean, tf.reduce_sum
X, MASK = 1 + abs(normal(6, 2)), np.array([1.0, 1, 1, 0, 0, 1])


def line(shape=(None, 2)):
    x, w = tf.placeholder(tf.float64, shape), variable(1.0)
    initialize()
    return x, w


def curvature(loss, w, feeds):
    return (hvp_tf.Hessian(loss, [w]).bind(feeds) @ [1])[0]


def rows(losses):
    return tf.cast(tf.shape(losses)[0], tf.float64)


def standardised(x):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [0], keep_dims=True), 0, 1, 1e-8)


def in_a_branch(function, losses):
    return tf.cond(tf.constant(1) > 0, lambda: function(losses), lambda: function(2 * losses))


# Each is of the losses, which have two columns; a mask of the rows; and the weight.
MEANS = {
    "mean": lambda e, m, w: mean(e) + w**4,
    "mean of sums": lambda e, m, w: mean(total(e, 1)),
    "sum of means": lambda e, m, w: total(mean(e, 0)),
    "over the rows": lambda e, m, w: total(e) / rows(e),
    "over the size": lambda e, m, w: total(e / tf.cast(tf.size(e), tf.float64)),
    "learnt scale": lambda e, m, w: tf.exp(-w) * mean(e * m[:, None]) + w,
    "tf.losses": lambda e, m, w: tf.cast(tf.losses.mean_squared_error(0 * e, e), tf.float64),
    "time-major inside": lambda e, m, w: mean(total(tf.transpose(e), 0)) / rows(tf.transpose(e)),
    "picked": lambda e, m, w: mean(
        tf.gather_nd(e, tf.stack([tf.range(tf.size(m)), tf.cast(m, tf.int32)], 1))
    ),
    "of the data alone": lambda e, m, w: mean(m) * w**3 + total(m) / rows(m) * w**4,
    "less its own value": lambda e, m, w: mean(e) - tf.stop_gradient(mean(e)),
    "a loop": lambda e, m, w: mean(tf.map_fn(lambda row: total(row) ** 2, e)),
    "a branch": lambda e, m, w: in_a_branch(mean, e),
}
SUMS = {
    "sum": lambda e, m, w: total(e),
    "l2": lambda e, m, w: tf.nn.l2_loss(e),
    "over a constant": lambda e, m, w: total(e) / 2,
    "scaled back": lambda e, m, w: mean(e) * rows(e),
    "mean of a sum": lambda e, m, w: mean(total(e, 0)),
    "a branch": lambda e, m, w: in_a_branch(total, e),
}
MASKED = {
    "quotient": lambda e, m, w: total(e * m[:, None]) / total(m),
    "weights": lambda e, m, w: total(e * (m / total(m))[:, None]),
    "selection": lambda e, m, w: mean(tf.boolean_mask(e, m > 0)),
    "integers": lambda e, m, w: total(e * m[:, None]) / tf.cast(tf.count_nonzero(m), tf.float64),
}
OTHERS = {
    "root": lambda e, m, w: tf.sqrt(1 + mean(e)),
    "over its own value": lambda e, m, w: mean(e) / tf.stop_gradient(mean(e)),
    "largest": lambda e, m, w: tf.reduce_max(e),
    "centred": lambda e, m, w: mean(e * (m - mean(m))[:, None]),
    "variance": lambda e, m, w: mean((e - mean(e)) ** 2),
    "standardised": lambda e, m, w: mean(e * standardised(m[:, None])),
    "column means": lambda e, m, w: mean((e - mean(e, 0)) ** 2),
    "softmax": lambda e, m, w: mean(tf.nn.softmax(m) * e[:, 0]),
    "softmax of columns": lambda e, m, w: mean(tf.nn.softmax(e, 0) * e),
    "worst": lambda e, m, w: mean(tf.nn.top_k(e[:, 0], 2)[0]),
    "first row": lambda e, m, w: mean(e) + mean(e[0]),
    "neighbours": lambda e, m, w: mean((e[1:] - e[:-1]) ** 2),
    "running": lambda e, m, w: mean(tf.cumsum(e)),
    "groups": lambda e, m, w: mean(tf.math.unsorted_segment_mean(e, tf.cast(m, tf.int32), 2)),
    "chosen by the batch": lambda e, m, w: tf.cond(
        tf.reduce_all(m > 0), lambda: mean(e), lambda: mean(2 * e)
    ),
    "pairs": lambda e, m, w: mean(tf.matmul(e, e, transpose_b=True)),
    "distances": lambda e, m, w: mean((e[:, None] - e[None]) ** 2),
    "sum and mean": lambda e, m, w: total(e) + mean(e),
    "accumulated": lambda e, m, w: tf.foldl(lambda a, row: a + total(row), e, 0 * w),
    "hidden mask": lambda e, m, w: in_a_branch(lambda e: total(e) / total(m), e),
}


def problem(function):
    (x, w), mask = line(), tf.placeholder(tf.float64, [None])
    feeds = [{x: X[part], mask: MASK[part]} for part in (slice(2), slice(2, 6))]
    return function((w * x) ** 2, mask, w), w, feeds, {x: X, mask: MASK}


@pytest.mark.parametrize("name", MEANS)
def test_means_pass(session, name):
    loss, w, feeds, whole = problem(MEANS[name])
    assert_close(curvature(loss, w, feeds), curvature(loss, w, whole))


@pytest.mark.parametrize("name", SUMS)
def test_sums_are_told_what_to_write(session, name):
    loss, w, feeds, whole = problem(SUMS[name])
    with pytest.raises(hvp_tf.HvpError, match=r'Batches\(feeds, reduction="sum"\)'):
        curvature(loss, w, feeds)
    summed = hvp_tf.Batches(feeds, reduction="sum")
    assert_close(curvature(loss, w, summed), curvature(loss, w, whole))


def advised(loss, w, feeds):
    with pytest.raises(hvp_tf.HvpError, match="masked or time-major") as error:
        curvature(loss, w, feeds)
    weights = re.search(r"weights=\[(.*)\]", str(error.value))[1]
    return hvp_tf.Batches(feeds, weights=map(float, weights.split(",")))


@pytest.mark.parametrize("name", MASKED)
def test_masked_means_are_told_their_weights(session, name):
    loss, w, feeds, whole = problem(MASKED[name])
    assert_close(curvature(loss, w, advised(loss, w, feeds)), curvature(loss, w, whole))
    assert_close(curvature(loss, w, [whole, whole]), curvature(loss, w, whole))


@pytest.mark.parametrize("shape", [(2, None), (None, None), None])
def test_a_time_major_mean(session, shape):
    x, w = line(shape)
    loss, feeds = mean((w * x) ** 2), [{x: X.T[:, :5]}, {x: X.T[:, 5:]}]
    assert_close(curvature(loss, w, advised(loss, w, feeds)), 2 * np.mean(X**2))


@pytest.mark.parametrize("name", OTHERS)
def test_the_rest_need_explicit_weights(session, name):
    loss, w, feeds, _ = problem(OTHERS[name])
    with pytest.raises(hvp_tf.HvpError, match=r"weights=\.\.\."):
        curvature(loss, w, feeds)
    expected = np.mean([curvature(loss, w, feed) for feed in feeds])
    assert_close(curvature(loss, w, hvp_tf.Batches(feeds, weights=[1, 1])), expected)


def test_a_fixed_number_of_rows_and_batch_statistics(session):
    x, w = line((3, 2))
    feeds = [{x: X[:3]}, {x: X[3:]}]
    assert_close(curvature(total((w * x) ** 2) / 3, w, feeds), np.sum(X**2) / 3)
    with pytest.raises(hvp_tf.HvpError, match="sum over rows"):
        curvature(total((w * x) ** 2), w, feeds)
    x, w = line()
    loss, feeds = mean(standardised(tf.sin(w * x)) ** 3), [{x: X[:3]}, {x: X[3:]}]
    assert_close(curvature(loss, w, feeds), np.mean([curvature(loss, w, feed) for feed in feeds]))


def test_every_caller_refuses(session):
    loss, w, feeds, whole = problem(SUMS["sum"])
    region = hvp_tf.TrustRegion(mean(loss[None] * 0 + w), loss, [w])
    for call in [
        lambda: hvp_tf.check(hvp_tf.Hessian(loss, [w]), feeds),
        lambda: hvp_tf.HessianFree(loss, [w]).step(feeds),
        lambda: region.step(whole, curvature_feeds=feeds),
        lambda: methods.Objective(loss, [w]).bind(feeds),
        lambda: hvp_tf.Inverse(hvp_tf.Hessian(loss, [w])).bind(feeds),
    ]:
        with pytest.raises(hvp_tf.HvpError, match="sum over rows"):
            call()
    assert session.run(w) == 1


def test_a_prior_is_not_counted_for_each_batch(session):
    loss, w, feeds, _ = problem(SUMS["sum"])
    with pytest.raises(hvp_tf.HvpError, match="once for each batch"):
        curvature(loss + w**2, w, hvp_tf.Batches(feeds, reduction="sum"))
    advice = hvp_tf.Batches(feeds, weights=[1] * len(feeds), reduction="sum")
    assert_close(curvature(loss + w**2 / len(feeds), w, advice), 2 * np.sum(X**2) + 2)


def test_a_stream_of_other_rows_is_refused(session):
    (x, w), random = line(), np.random.RandomState(0)

    class Stream:
        def __iter__(self):
            return ({x: random.rand(3, 2)} for _ in range(2))

    loss, batches = mean((w * x) ** 2), hvp_tf.Batches(Stream(), keep_bytes=0)
    with pytest.raises(hvp_tf.HvpError, match="changed between two passes"):
        hvp_tf.Hessian(loss, [w]).bind(batches).solve([1])
    with pytest.raises(hvp_tf.HvpError, match="changed between two passes"):
        hvp_tf.HessianFree(loss, [w]).step(batches)
    assert session.run(w) == 1


def test_arrays_may_be_overwritten(session, monkeypatch):
    (x, w), data = line(), X.copy()
    loss, feeds = mean((w * x) ** 2), [{x: data[:3]}, {x: data[3:]}]
    hessian, expected = hvp_tf.Hessian(loss, [w]), 2 * np.mean(X**2)
    bounds = [hessian.bind({x: data}), hessian.bind(hvp_tf.Batches(feeds, keep_bytes=0))]
    jacobian, objective = (
        hvp_tf.Jacobian(w * x, [w]).bind(feeds),
        methods.Objective(loss, [w]).bind(feeds),
    )
    monkeypatch.setattr(holding, "physical_memory", lambda: 0)
    too_large = hessian.bind(feeds)
    data[:] = 0
    assert_close([(each @ [1])[0] for each in bounds], [expected] * 2)
    assert_close(jacobian @ [1], X.ravel())
    assert_close(objective.value([1]), expected / 2)
    with pytest.raises(hvp_tf.HvpError, match="changed between two passes"):
        too_large @ [1]


def test_check_takes_what_any_bind_returns(session):
    @tf.custom_gradient
    def halved(y):
        return y * y, lambda seed: seed * y

    (x, w), table = line(), variable([1.0, 2.0], use_resource=True)
    initialize()
    outputs, feeds = tf.sin(w * x) * tf.gather(table, [1, 0]), [{x: X[:2]}, {x: X[2:]}]
    hessian = hvp_tf.Hessian(mean(outputs**2), [w, table], damping=9.0)
    operators = hessian, hvp_tf.Inverse(hessian), hvp_tf.Jacobian(outputs, [w, table])
    bounds = [
        each.bind(feeds) for each in (*operators, methods.Objective(hessian.loss, [w, table]))
    ]
    wrong = hvp_tf.FiniteDifference(mean(halved(w * x)), [w]).bind(feeds)
    hessian.params.set([np.nan] * 3)
    assert all(hvp_tf.check(each).ok for each in bounds)
    assert "gradient disagrees" in str(hvp_tf.check(wrong))
    with pytest.raises(hvp_tf.HvpError, match="nothing else"):
        hvp_tf.check(wrong, feeds)
