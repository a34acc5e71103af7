import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import HvpError, methods
from tests.truth import assert_close, initialize, normal, variable

SGD = tf.train.GradientDescentOptimizer
norm = np.linalg.norm


def particle_rule(rule, x, g, weight):
    differences = x[:, None] - x
    d = (differences**2).sum(axis=2)
    h = np.sort(d.ravel())[(d.size - 1) // 2] / max(np.log(len(x)), 1) or 1
    kernel = np.exp(-d / h)
    push = weight * 2 / h * (kernel[:, :, None] * differences).sum(axis=1)
    if rule == "svgd":
        return (kernel @ g - push) / len(x)
    return g - np.linalg.solve(kernel + 1e-5 * np.eye(len(x)), push)


@pytest.mark.parametrize("rule", ["svgd", "gfsf"])
def test_particle_formulas(session, rule):
    x, g = tf.placeholder(tf.float64, [None, 3]), tf.placeholder(tf.float64, [None, 3])
    found = getattr(methods, f"{rule}_gradient")(x, g, repulsive_weight=0.7)
    for rows in (*(1e3 + normal(n, 3) for n in (1, 2, 6)), normal(2, 3)[[0, 0, 0, 1]]):
        slopes = normal(len(rows), 3, seed=1)
        assert_close(
            session.run(found, {x: rows, g: slopes}), particle_rule(rule, rows, slopes, 0.7)
        )


@pytest.mark.parametrize("rule", ["svgd", "gfsf"])
def test_particles_recover_a_gaussian(session, rule):
    mean, covariance = np.array([1.0, -2]), np.array([[1, 0.6], [0.6, 2]])
    x = variable(normal(100, 2))
    loss = tf.reduce_sum(tf.matmul(x - mean, np.linalg.inv(covariance)) * (x - mean)) / 2
    first = {"svgd": 2.0, "gfsf": 0.02}[rule]  # SVGD divides by the number of particles.
    rate = tf.train.polynomial_decay(first, tf.train.get_or_create_global_step(), 1000, first / 10)
    optimizer = methods.OptimizerWrapper(SGD(rate), particle_groups=[[x]], particle_rule=rule)
    train = optimizer.minimize(loss, tf.train.get_global_step())
    initialize()
    for _ in range(1000):
        session.run(train)
    assert_close(session.run(x).mean(axis=0), mean, 0.02)
    assert_close(np.cov(session.run(x).T), covariance, 0.1)


@pytest.mark.parametrize("clipping", ["clip_norm", "clip_global_norm"])
def test_every_option_in_its_order_around_adam(session, variable_kind, clipping):
    values = [normal(4, 2), normal(4, seed=1), normal(3, 2, seed=2)]
    a, b, table = variables = [variable(value) for value in values]
    loss = (
        tf.reduce_sum(a**3) + tf.reduce_sum(b**2) + tf.reduce_sum(tf.gather(table, [1, 1, 2]) ** 2)
    )
    rates, step = [0.0], tf.train.get_or_create_global_step()
    optimizer = methods.OptimizerWrapper(
        tf.train.AdamOptimizer(epsilon=0.1),
        learning_rate=lambda: rates[-1],
        weight_decay=lambda v: 0 if v is b else 0.3,
        fixed_norm=[table],
        particle_groups=[[a, b]],
        **{clipping: 3.0},
    )
    train, summaries = optimizer.minimize(loss, step), tf.summary.merge_all()
    initialize()
    first_norm, moments = norm(values[2]), np.zeros((2, 18))
    for t in (1, 2, 3):
        rates.append(0.2 / t)
        logged = [
            v.simple_value for v in tf.Summary.FromString(session.run([summaries, train])[0]).value
        ]
        g = [3 * values[0] ** 2, 2 * values[1], 2 * values[2] * [[0], [2], [1]]]
        total = norm([norm(each) for each in g])
        assert logged == pytest.approx([rates[-1], total])
        g = [each * min(1, 3 / (norm(each) if clipping == "clip_norm" else total)) for each in g]
        repelled = particle_rule("svgd", np.c_[values[0], values[1]], np.c_[g[0], g[1]], 1)
        flat = np.r_[repelled[:, :2].ravel(), repelled[:, 2], g[2].ravel()]
        moments = [[0.9], [0.999]] * moments + [0.1 * flat, 0.001 * flat**2]
        move = (
            rates[-1]
            * np.sqrt(1 - 0.999**t)
            / (1 - 0.9**t)
            * moments[0]
            / (np.sqrt(moments[1]) + 0.1)
        )
        for index, (part, decay) in enumerate(zip(np.split(move, [8, 12]), (0.3, 0, 0.3))):
            values[index] = values[index] * (1 - rates[-1] * decay) - part.reshape(
                values[index].shape
            )
        values[2] *= first_norm / norm(values[2])
        for found, expected in zip(session.run(variables), values):
            assert_close(found, expected, 1e-4)
    assert session.run(step) == 3
    assert_close(session.run(optimizer.get_slot(b, "m")), moments[0][8:12], 1e-4)
    assert len(optimizer.variables()) == 9


def test_lars_scales_even_an_update_below_the_variables_rounding(session, variable_kind):
    large, small = variable([3e3, 4e3], np.float32), variable([1e-3, 0], np.float32)
    optimizer = methods.OptimizerWrapper(tf.train.MomentumOptimizer(0.1, 0.5), lars=True)
    slope = tf.placeholder(tf.float32, [2])
    train = optimizer.minimize(tf.reduce_sum(slope * (large + small)))
    initialize()
    expected, velocity = np.array([[3e3, 4e3], [1e-3, 0]]), np.zeros(2)
    for g in ([1e-4, 0], [0, 2e-4]):
        session.run(train, {slope: g})
        velocity = 0.5 * velocity + g
        u = 0.1 * velocity
        expected -= [u * 0.1 * norm(expected[0]) / (norm(u) + 1e-9), u]
    for found, truth in zip(session.run([large, small]), expected):
        assert_close(found, truth, 1e-5)
    assert_close(session.run(optimizer.get_slot(large, "momentum")), velocity, 1e-5)


@pytest.mark.parametrize("lars", [False, True])
def test_constraints_hold_and_a_gradient_may_be_its_variable(session, variable_kind, lars):
    w = variable([3.0, 4.0], constraint=lambda value: tf.maximum(value, 2.5))
    optimizer = methods.OptimizerWrapper(SGD(0.1), weight_decay=1, lars=lars)
    train = optimizer.apply_gradients([(tf.identity(w), w)])
    initialize()
    session.run(train)
    assert_close(session.run(w), [2.5, 3.2])


def test_nero(session, variable_kind):
    values = [normal(2, 3, 2), np.zeros(2), np.array([1.0, -3])]
    variables = [variable(value) for value in values]
    loss = sum(tf.reduce_sum(tf.exp(v)) for v in variables[:2]) + tf.gather(variables[2], 1) ** 2
    nero = methods.Nero(0.1, beta=0.9)
    train, project = nero.minimize(loss), nero.project(variables)
    initialize()

    def projected(w):
        w = w - w.mean(axis=(0, 1))
        return w / np.sqrt((w**2).sum(axis=(0, 1)))

    session.run(project)
    values[0], squares = projected(values[0]), np.zeros((3, 2))
    for t in (1, 2, 3):
        session.run(train)
        g = [np.exp(values[0]), np.exp(values[1]), [0, 2] * values[2]]
        squares = 0.9 * squares + 0.1 * np.array(
            [(g[0] ** 2).sum(axis=(0, 1)), g[1] ** 2, g[2] ** 2]
        )
        for i, size in enumerate((1, 0.01, 2)):
            values[i] = values[i] - 0.1 * size * g[i] / np.sqrt(squares[i] / (1 - 0.9**t) + 1e-300)
        values[0] = projected(values[0])
    for found, expected in zip(session.run(variables), values):
        assert_close(found, expected)


def test_bad_hyperparameters_raise_when_the_object_is_made(session):
    a, b = variable(np.ones((2, 3))), variable(np.ones(3))
    for message, options in (
        ("learning_rate must be", {"learning_rate": -1}),
        ("takes no arguments", {"learning_rate": lambda step: 1}),
        ("not both", {"clip_norm": 1, "clip_global_norm": 1}),
        ("clip_norm must be", {"clip_norm": 0}),
        ("weight_decay must be", {"weight_decay": np.nan}),
        ("one number of particles", {"particle_groups": [[a, b]]}),
        ("twice", {"particle_groups": [[a], [a]]}),
        ("particle_rule must be", {"particle_rule": "stein"}),
    ):
        with pytest.raises(HvpError, match=message):
            methods.OptimizerWrapper(SGD(0.1), **options)
    loss = tf.reduce_sum(b)
    for message, make in (
        ("LARS cannot", lambda: methods.OptimizerWrapper(tf.train.FtrlOptimizer(1), lars=True)),
        ("instance", lambda: methods.OptimizerWrapper(SGD)),
        ("beta must be", lambda: methods.Nero(beta=1)),
        ("std_init must be", lambda: methods.BayesianGradientDescent(loss, [b], std_init=0)),
        (
            "mc_iters must be",
            lambda: methods.BayesianGradientDescent(loss, [b], std_init=1, mc_iters=0),
        ),
        ("must be even", lambda: methods.EvolutionStrategy([b], size=5)),
        ("std must be", lambda: methods.EvolutionStrategy([b], std=0)),
        ("precision must be", lambda: methods.gaussian_predictions(loss, [b], [1, 0, 1])),
    ):
        with pytest.raises(HvpError, match=message):
            make()


@pytest.mark.parametrize("by_neuron", [False, True])
def test_nero_plus(by_neuron, session, variable_kind):
    values = [normal(2, 3, 2), np.array([1.0, -3]), np.array([[0.1, 3], [0.2, 4]]), np.ones(3)]
    matrix, bias, capped, gain = variables = [variable(value) for value in values]
    loss = sum(tf.reduce_sum(tf.exp(v)) for v in (matrix, capped, gain)) + tf.gather(bias, 1) ** 2
    overrides = {
        capped: {"zero_mean": False, "fixed_norm": False, "max_norm": 2, "learning_rate": 0.01},
        gain: {"max_norm": 3, "l2": 0},
    }
    options = {"by_neuron": by_neuron, "weight_decay": 0.2, "l2": 0.3, "overrides": overrides}
    train = methods.NeroPlus(0.1, **options).minimize(loss)
    initialize()
    means, squares = [0] * 4, [0] * 4
    for t in (1, 2, 3):
        session.run(train)
        for i, w in enumerate(values):
            g = (np.array([0, 2]) * w if i == 1 else np.exp(w)) + (0.3 * w if i < 3 else 0)
            pooled = (g**2).reshape(-1, 2).mean(axis=0) if by_neuron and w.ndim > 1 else g**2
            means[i], squares[i] = 0.9 * means[i] + 0.1 * g, 0.999 * squares[i] + 0.001 * pooled
            step = means[i] / (1 - 0.9**t) / (np.sqrt(squares[i] / (1 - 0.999**t)) + 1e-7)
            values[i] = w - (0.01 if i == 2 else 0.1) * (step + 0.2 * w)
        values[0] -= values[0].mean(axis=(0, 1))
        values[0] /= np.linalg.norm(values[0], axis=(0, 1))
        values[2] *= np.minimum(1, 2 / np.linalg.norm(values[2], axis=0))
        values[3] *= 3 / np.linalg.norm(values[3])
        for found, expected in zip(session.run(variables), values):
            assert_close(found, expected)


def test_nero_plus_at_zero_and_with_bad_options(session):
    zeros, long, single = variable(np.zeros((2, 2))), variable([[3.0], [1.0]]), variable([[1.0, 2]])
    optimizer = methods.NeroPlus(epsilon=0)
    steps = optimizer.project([zeros, long]), optimizer.minimize(0 * zeros[0, 0], var_list=[zeros])
    initialize()
    for step in steps:
        session.run(step)
    assert not session.run(zeros).any()
    assert_close(session.run(long), [[0.5**0.5], [-(0.5**0.5)]])
    for make, message in (
        (lambda: optimizer.project([single]), "has one weight"),
        (lambda: methods.NeroPlus(beta2=1), "beta2 must be below 1"),
        (lambda: methods.NeroPlus(overrides={long: {"norm": 2}}), "'norm' is no option"),
        (lambda: methods.NeroPlus(overrides={long: {"max_norm": 0}}), "max_norm must be"),
    ):
        with pytest.raises(ValueError, match=message):
            make()
