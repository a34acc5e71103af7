"""Counters, lists, totals and branches in and around a loop, and their near misses."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests import truth
from tests.autodiff.test_sequences import assert_gauss_newton, problem, scanned
from tests.truth import normal, weights


def counted(x, more, *starts, first=0, stride=1, test=tf.less, bound=None):
    """The last values of what `more` makes of the count, the new state and its own old values."""
    w, u = weights(2, 2), weights(2, 2)
    bound = tf.shape(x)[0] if bound is None else bound

    def step(t, h, *others):
        return (t + stride, *more(t, tf.tanh(x[t] @ w + h @ u), *others))

    start = [first, tf.ones_like(x[0]), *starts]
    return tf.while_loop(lambda t, *_: test(t, bound), step, start)[1:]


def zero():
    return tf.zeros([], tf.float64)


def totalled(term):
    return lambda x: counted(x, lambda t, h, total: (h, total / 2 + term(x, t, h)), zero())[1]


def written(place, size, grows=False, **options):
    def model(x):
        array = tf.TensorArray(x.dtype, size(x), grows, element_shape=[None, 2])
        return counted(x, lambda t, h, a: (h, a.write(place(x, t), h)), array, **options)[1].stack()

    return model


def steps_of(x):
    return tf.shape(x)[0]


def fed_back(x):
    def more(t, h, total):
        return h * tf.cos(total), tf.reduce_sum(h)

    return counted(x, more, zero())[0]


def clocked(x):
    tick = weights(1)[0]
    return counted(x, lambda t, h, time: (h * tf.cos(time), time + tick), zero())[0]


def greedy(x):
    table = weights(2, 2)
    return counted(x, lambda t, h: [h * tf.gather(table, tf.argmax(h, 1))])[0]


def read(item):
    return lambda x: counted(x, lambda t, h: [h * item(x, t)])[0]


def gated(*parts):
    return lambda x: scanned(
        lambda h, z: tf.tanh(h + tf.concat([z[p] for p in parts * 2], 1)[:, :4]), x
    )


def flag():
    return tf.placeholder_with_default(True, [])


def branch(tensor):
    return tf.cond(flag(), lambda: tf.sin(tensor), lambda: tensor)


def plain(x):
    return scanned(lambda h, z: tf.tanh(z), x)[..., :2]


def mixed(x):
    return scanned(lambda h, z: tf.tanh(z + tf.reduce_mean(z, 0)), x)[..., :2]


def in_a_branch(x):
    w = weights(2, 2)
    return tf.cond(flag(), lambda: tf.scan(lambda h, x: tf.tanh(h @ w + x), x, x[0]), lambda: x)


OPENED = {
    "by twos": lambda x: counted(x, lambda t, h: [h], stride=2)[0],
    "down by twos": lambda x: counted(
        x, lambda t, h: [h], first=steps_of(x) - 1, stride=-2, test=tf.greater_equal, bound=0
    )[0],
    "a clock": clocked,
    "a mean": totalled(lambda x, t, h: tf.reduce_mean(h * x[-1 - t])),
    "a mean by hand": totalled(lambda x, t, h: tf.reduce_sum(h) / tf.cast(tf.shape(h)[0], h.dtype)),
    "a largest": totalled(lambda x, t, h: tf.reduce_max(h) * tf.cast(t + 1, h.dtype)),
    "a total of the input": lambda x: counted(x, lambda t, h: [h * tf.reduce_sum(x[t])])[0],
    "written backwards": written(lambda x, t: steps_of(x) - 1 - t, steps_of),
    "grown backwards": written(lambda x, t: steps_of(x) - 1 - t, lambda x: 0, True),
    "greedy": greedy,
    "parts of an item": read(lambda x, t: tf.concat([x[t, :, 1:], x[t, ..., 0, None]], 1)),
    "after dots": read(lambda x, t: tf.transpose(x, [2, 1, 0])[0, ..., None, t]),
    "a kept axis": read(lambda x, t: tf.transpose(x, [2, 1, 0])[-1, :, t : t + 1]),
    "filled": lambda x: counted(x, lambda t, h: [tf.ones(tf.shape(h), h.dtype) - h])[0],
    "gates with gaps": gated(np.s_[:, :1], np.s_[..., -1:], np.s_[:, 3:9]),
    "gates that overlap": gated(np.s_[:, :2], np.s_[:, 1:3]),
    "gates by twos": gated(np.s_[:, ::2], np.s_[:, 2:], np.s_[:, 1::-1]),
    "branches all round": lambda x: branch(plain(branch(plain(branch(x * weights(2)))))),
}
# The op that `check` blames.
LEFT = {
    "a total fed back": (fed_back, "Sum"),
    "two at a time": (
        lambda x: counted(x, lambda t, h: [h * tf.reduce_sum(x[t : t + 2], 0)])[0],
        "StridedSlice",
    ),
    "until equal": (lambda x: counted(x, lambda t, h: [h], test=tf.not_equal)[0], "NotEqual"),
    "between opened ones": (lambda x: plain(mixed(plain(x))), "Mean"),
    "in a branch": (in_a_branch, "If"),
}
MODELS = {**OPENED, **{name: model for name, (model, _) in LEFT.items()}}


@pytest.mark.parametrize(
    "control_flow", ["v1", pytest.param("v2", marks=pytest.mark.thorough)], indirect=True
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.thorough(n != "a total fed back")) for n in MODELS]
)
def test_products(session, control_flow, name):
    x, outputs, loss, variables = problem(MODELS[name])
    hessian = hvp_tf.Hessian(loss, variables)
    gauss_newton = hvp_tf.GaussNewton(loss, variables, outputs=outputs)
    # Steps, rows and the state's width coincide in turn.
    for steps, rows in [(4, 3), (2, 2), (3, 1), (1, 1)]:
        feed = {x: normal(steps, rows, 2)}
        truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed, 1e-5)
        assert_gauss_newton(gauss_newton.bind(feed).dot, outputs, variables, feed)
    sequences = hessian.traced()[0].sequences
    assert bool(sequences.ties) == (name in OPENED or name == "between opened ones")
    assert bool(sequences.refusals) == (name in LEFT)
    if name in LEFT:
        report = hvp_tf.check(hessian, {x: normal(4, 3, 2)})
        (note,) = report.slow
        assert report.ok
        assert f"{LEFT[name][1]} op" in note
        assert "tests/autodiff/test_" in note
        assert note in str(report)


def test_a_total_beside_no_rows_is_refused(session):
    """The total needs one row of the opened loop, where the mean of no rows would spoil a state."""

    def model(x):
        def more(t, h, total):
            return h * tf.reduce_mean(x[t]), total + tf.reduce_sum(h)

        return counted(x, more, zero())[1]

    x, _, loss, variables = problem(model)
    hessian, feed = hvp_tf.Hessian(loss, variables), {x: normal(3, 2, 2)}
    truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed, 1e-5)
    assert hessian.traced()[0].sequences.ties
    with pytest.raises(hvp_tf.UnsupportedOpError, match="no rows"):
        hessian.bind({x: np.zeros((3, 0, 2))}) @ np.ones(8)
