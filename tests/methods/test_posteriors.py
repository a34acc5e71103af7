import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import stats

import hvp_tf
from hvp_tf import HvpError, methods
from tests import models
from tests.truth import assert_close, initialize, normal, variable


def test_bayesian_gradient_descent_by_samples_and_in_one_run(session, variable_kind):
    x, w = tf.placeholder(tf.float64, [None, 3]), variable([0.1, 0.2, 0.3])
    loss = tf.reduce_mean(tf.exp(tf.reduce_sum(x * w, axis=1)))
    learner = methods.BayesianGradientDescent(
        loss, [w], std_init=0.2, mean_eta=0.7, mc_iters=3, seed=1
    )
    train, rows = learner.train_op(tf.shape(x)[0]), normal(5, 3)
    initialize()
    session.graph.finalize()
    mean, std = np.array([0.1, 0.2, 0.3]), np.full(3, 0.2)
    for _ in range(2):
        slopes, noises = [], []
        for _ in range(3):
            with pytest.raises(HvpError, match="Call randomize_weights"):
                learner.aggregate_grads(5, {x: rows})
            with pytest.raises(HvpError, match="needs mc_iters = 3"):
                learner.step()
            learner.randomize_weights()
            learner.aggregate_grads(5, {x: rows})
            slopes.append(np.exp(rows @ session.run(w)) @ rows)
            noises.append((session.run(w) - mean) / std)
        learner.step()
        half = std * np.mean(np.multiply(slopes, noises), axis=0) / 2
        mean, std = (
            mean - 0.7 * std**2 * np.mean(slopes, axis=0),
            std * (np.sqrt(1 + half**2) - half),
        )
        assert_close(session.run([w, learner.std]), [mean, std])
    learner.randomize_weights()
    learner.randomize_weights(0)
    assert_close(session.run(w), mean)
    with pytest.raises(HvpError, match="without force_std"):
        learner.aggregate_grads(5, {x: rows})

    session.run([v.initializer for v in tf.global_variables()])
    with pytest.raises(tf.errors.InvalidArgumentError, match="gradient"):
        session.run(train, {x: rows * np.nan})
    for _ in range(2):
        session.run(train, {x: rows})
    assert_close(session.run([w, learner.std]), [mean, std])


@pytest.mark.slow
def test_bayesian_gradient_descent_forgets_less_than_sgd(session, digits):
    x, y = tf.placeholder(tf.float64, [None, 64]), tf.placeholder(tf.int64, [None])
    logits = models.dense(tf.nn.relu(models.dense(x / 4, 48)) / 4, 10)
    loss, variables = tf.losses.sparse_softmax_cross_entropy(y, logits), tf.trainable_variables()
    learner = methods.BayesianGradientDescent(loss, variables, std_init=0.4, mc_iters=4, seed=0)
    steps = {
        "bgd": learner.train_op(32),
        "sgd": tf.train.GradientDescentOptimizer(4.0).minimize(loss),
    }
    images, labels = digits
    tasks = [images[:, np.random.RandomState(seed).permutation(64)] for seed in range(4)]

    def accuracy(task):
        return np.mean(session.run(logits, {x: task[1400:]}).argmax(axis=1) == labels[1400:])

    forgotten = {}
    for name, step in steps.items():
        initialize()
        learnt = []
        for task in tasks:
            for rows in np.random.RandomState(0).randint(1400, size=(400, 32)):
                session.run(step, {x: task[rows], y: labels[rows]})
            learnt.append(accuracy(task))
        assert min(learnt) > 0.88, name
        forgotten[name] = np.mean(np.subtract(learnt, list(map(accuracy, tasks)))[:-1])
    assert forgotten["bgd"] < 0.6 * forgotten["sgd"]


@pytest.fixture
def line(variable_kind):
    x, w = tf.placeholder(tf.float64, [None, 3]), variable([1.0, -2, 0.5])
    initialize()
    return x, w, tf.reduce_sum(x * w, axis=1), normal(4, 3), np.array([4.0, 1, 25])


def test_diagonal_fisher(session, line):
    x, w, outputs, rows, _ = line
    slopes = (rows @ [1, -2, 0.5])[:, None] * rows
    found = session.run(methods.diagonal_fisher(outputs**2 / 2, [w]), {x: rows})
    assert_close(found, np.mean(slopes**2, axis=0))


def test_monte_carlo_predictions(session, line):
    x, w, outputs, _, precision = line
    natural, options = np.array([0.5, -1, 0]), {"samples": 3000, "seed": 0}
    gaussian, binary, signs = session.run(
        [
            methods.gaussian_predictions({"y": outputs}, [w], precision, **options)["y"],
            methods.binary_predictions(outputs, [w], natural, **options),
            methods.sign_predictions(outputs, [w], natural),
        ],
        {x: np.eye(3)},
    )
    scores = (gaussian - [1, -2, 0.5]) * np.sqrt(precision)
    assert stats.kstest(scores.ravel(), "norm").pvalue > 1e-3
    assert_close(np.cov(scores.T), np.eye(3), 0.1)
    assert set(binary.ravel()) == {-1, 1}
    assert_close(binary.mean(axis=0), np.tanh(natural), 0.08)
    assert (signs.tolist(), session.run(w).tolist()) == ([1, -1, 1], [1, -2, 0.5])


def test_the_noisy_loss_and_its_gradients(session):
    w, mean, log_std = variable(np.zeros(4000)), variable(np.full(4000, 2.0)), variable(np.log(0.5))
    loss = methods.noisy_loss(tf.reduce_mean(w**2), [w], mean, log_std, samples=3, seed=0)
    initialize()
    value, by_mean, by_log_std = session.run([loss, *tf.gradients(loss, [mean, log_std])])
    assert [value, by_mean.sum(), by_log_std] == pytest.approx([4.25, 4, 0.5], abs=0.06)


@pytest.mark.parametrize("options", [{}, {"mean": [0.0, 1, 2]}, {"samples": 3}])
def test_linearised_predictions_are_bayesian_linear_regressions(session, line, options):
    x, w, outputs, rows, precision = line
    found = session.run(
        methods.linearised_predictions(outputs, [w], precision, **options), {x: rows}
    )
    assert_close(found.mean, rows @ options.get("mean", [1, -2, 0.5]))
    assert_close(found.variance, np.diag(rows @ np.diag(1 / precision) @ rows.T))


def test_linearised_predictions_average_over_their_samples(session):
    w, scales = variable([0.3]), np.array([[1.0, 2.0]])
    prediction = methods.linearised_predictions(tf.exp(w * scales), [w], 4.0, samples=2000, seed=0)
    initialize()
    found, values = session.run(prediction), np.exp(0.3 * scales + scales**2 / 8)
    # By Stein's lemma, E[J·(θ − μ)] is the variance times E[f″].
    assert_close(found.mean, values * (1 - scales**2 / 4), 0.3)
    assert_close(found.variance, (scales * values) ** 2 / 4, 0.2)


def test_the_error_bound():
    allowed = np.log(2 / 0.05) / 200
    assert methods.error_bound(0, 200, delta=0.05) == pytest.approx(1 - np.exp(-allowed))
    p = methods.error_bound(0.1, 200, delta=0.05)
    assert p > 0.1
    assert stats.entropy([0.1, 0.9], [p, 1 - p]) == pytest.approx(allowed)
    assert methods.error_bound(1, 200) == 1
    with pytest.raises(hvp_tf.HvpError, match="at most 1"):
        methods.error_bound(10, 200)
