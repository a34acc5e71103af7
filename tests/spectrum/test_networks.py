"""On graphs, against a dense float64 Hessian from differences of the loss."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import spectrum
from tests import models
from tests.truth import as_function, assert_close, hessian, initialize, values_of, variable


def test_two_variables(variable_kind):
    a, b = variable(1.0, name="a"), variable(2.0, name="b")
    initialize()
    operator = hvp_tf.Hessian(a**2 + 3 * b**2 + a * b, [a, b])
    bound = operator.bind()
    assert_close(spectrum.eigenpairs(bound, 2)[0], [4 - 5**0.5, 4 + 5**0.5])
    assert {n: spectrum.trace(block).value for n, block in spectrum.layers(bound).items()} == {
        "a": 2,
        "b": 6,
    }
    with pytest.raises(hvp_tf.HvpError, match="operator.bind"):
        spectrum.eigenpairs(operator)


def test_a_network_and_its_layers_and_pictures(session, tmp_path):
    hidden = tf.constant(models.normal(9, 3))
    for name, width in (("first", 3), ("second", 3)):
        with tf.variable_scope(name):
            hidden = models.dense(tf.tanh(hidden), width)
    loss, variables = models.classify(hidden), tf.global_variables()
    initialize()
    function, start = as_function(loss, variables), values_of(variables)
    truth, bound = hessian(function, start), hvp_tf.Hessian(loss, variables).bind()
    session.graph.finalize()

    assert_close(spectrum.dense(bound), truth)
    values, vectors = spectrum.eigenpairs(bound, 4, which="BE")
    np.testing.assert_allclose(values, np.linalg.eigvalsh(truth)[[0, 1, -2, -1]], rtol=1e-4)
    found = spectrum.density(bound, probes=100, seed=0)
    for order in (1, 2):
        moment, exact = found.moment(order), np.mean(np.linalg.eigvalsh(truth) ** order)
        assert abs(moment.value - exact) < 3 * moment.error < 0.5 * exact
    blocks = spectrum.layers(bound)
    assert list(blocks) == ["first", "second"]
    assert_close(spectrum.dense(blocks["second"]), truth[12:, 12:])
    assert len(spectrum.layers(bound, by_variable=True)) == 4
    losses = [[function(start + distance * v) for v in vectors.T] for distance in (-1, 0.5)]
    assert_close(spectrum.loss_along(bound, vectors, [-1, 0.5]), losses)

    curves = spectrum.plot_loss(bound, vectors).axes[0].lines
    assert_close([line.get_ydata()[0] for line in curves], losses[0])
    traces = {name: spectrum.trace(block) for name, block in blocks.items()}
    bars = spectrum.plot_layers(traces).axes[0].patches
    assert_close([bar.get_width() for bar in bars], np.diag(truth).reshape(2, 12).sum(axis=1))
    figure = spectrum.plot_density(found, label="trained")
    assert figure.axes[0].lines[0].get_xdata()[-1] > values[-1]
    figure.savefig(tmp_path / "density.png")


def test_the_hook_logs_the_curvature_of_each_steps_batch(session, tmp_path):
    x, w = tf.placeholder(tf.float64, [2]), variable([1.0, 1.0])
    loss, step = tf.reduce_sum(x * w**2) / 2, tf.train.get_or_create_global_step()
    train = tf.train.GradientDescentOptimizer(0.01).minimize(loss, step)
    hook = spectrum.CurvatureHook(hvp_tf.Hessian(loss, [w]), tmp_path, every_steps=2)
    with tf.train.MonitoredSession(hooks=[hook]) as monitored:
        monitored.run(step)
        for number in range(1, 6):
            monitored.run(train, {x: [1, 10 * number]})
    events = [e for path in tmp_path.glob("events.*") for e in tf.train.summary_iterator(str(path))]
    logged = {e.step: [v.simple_value for v in e.summary.value] for e in events if e.summary.value}
    assert logged == {n: pytest.approx([10 * n, 10 * n + 1, 0]) for n in (1, 3, 5)}


def test_the_hook_measures_the_batch_of_a_pipeline_and_takes_none(session, tmp_path):
    x = tf.cast(tf.data.make_one_shot_iterator(tf.data.Dataset.range(1, 6)).get_next(), tf.float64)
    w, seen = variable(1.0), []
    hook = spectrum.CurvatureHook(hvp_tf.Hessian(x * w**2 / 2, [w]), tmp_path, every_steps=2)
    with tf.train.MonitoredSession(hooks=[hook]) as monitored:
        while True:
            seen.append(monitored.run(x))
    events = [e for path in tmp_path.glob("events.*") for e in tf.train.summary_iterator(str(path))]
    assert seen == [1, 2, 3, 4, 5]
    assert [e.summary.value[0].simple_value for e in events if e.summary.value] == [1, 3, 5]
