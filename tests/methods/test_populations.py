import gymnasium
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import stats
from scipy.special import softmax

from hvp_tf import HvpError, methods
from tests.truth import USUAL_PAIRS, assert_close, initialize, normal, variable


@pytest.mark.parametrize(("control_flow", "variable_kind"), USUAL_PAIRS, indirect=True)
def test_a_population_through_a_loop(session, control_flow, variable_kind):
    w, population = variable([1.0, 2.0]), normal(5, 2)
    powers = tf.scan(lambda state, _: state * w, tf.zeros(3), tf.ones(2, tf.float64))
    found = methods.evaluate_population([powers[-1], tf.argmax(w)], [w], population)
    initialize()
    cubes, largest = session.run(found)
    assert_close(cubes, population**3)
    assert largest.tolist() == population.argmax(axis=1).tolist()


def test_a_step_follows_the_ranks_and_resumes(session, variable_kind, tmp_path):
    w = variable([1.0, 2.0, 3.0])
    strategy = methods.EvolutionStrategy([w], size=8, std=0.5, learning_rate=0.3)
    train, saver = strategy.train_op(tf.floor(tf.reduce_sum(w))), tf.train.Saver()
    initialize()
    for _ in range(2):
        start, members = session.run(w), strategy.ask()
        checkpoint = saver.save(session, str(tmp_path / "state"), write_meta_graph=False)
        noise, fitness = (members - start) / 0.5, np.floor(members.sum(axis=1))
        assert_close(noise[:4], -noise[4:])
        expected = start + 0.3 / (8 * 0.5) * ((stats.rankdata(fitness) - 1) / 7 - 0.5) @ noise
        with pytest.raises(HvpError, match="NaN"):
            strategy.tell(fitness * np.nan)
        strategy.tell(fitness)
        assert_close(session.run(w), expected)
        initialize()
        saver.restore(session, checkpoint)
        session.run(train)
        assert_close(session.run(w), expected)
        assert not np.allclose(strategy.ask() - expected, members - start)


def test_evolution_solves_cartpole(session):
    x, w = tf.placeholder(tf.float64, [None, 4]), variable(np.zeros(4))
    actions = tf.cast(tf.reduce_sum(x * w, axis=1) > 0, tf.int32)
    strategy = methods.EvolutionStrategy([w], size=10, std=0.3, learning_rate=0.6, seed=0)
    # Member i acts on row i.
    theirs = tf.linalg.diag_part(methods.evaluate_population(actions, [w], strategy.population))
    envs = [gymnasium.make("CartPole-v1") for _ in range(10)]
    initialize()

    def returns(policy, seed):
        states = np.array([env.reset(seed=10 * seed + i)[0] for i, env in enumerate(envs)])
        totals, playing = np.zeros(10), np.ones(10, bool)
        while playing.any():
            chosen = session.run(policy, {x: states})
            for i in np.flatnonzero(playing):
                states[i], reward, *ends, _ = envs[i].step(chosen[i])
                totals[i], playing[i] = totals[i] + reward, not any(ends)
        return totals

    assert returns(actions, 99).mean() < 50
    for generation in range(25):
        strategy.tell(returns(theirs, generation))
        if returns(actions, generation).mean() == 500:
            break
    assert returns(actions, 99).mean() >= 475


@pytest.mark.parametrize("clients", [4, 5])
def test_aggregation_formulas(session, clients):
    updates, sizes = normal(clients, 30), np.arange(clients) + 1
    votes = np.sign(updates).sum(axis=0)
    clipped = updates * np.minimum(1, 5.5 / np.linalg.norm(updates, axis=1, keepdims=True))
    for options, expected in (
        ({"weights": sizes}, np.average(updates, axis=0, weights=sizes)),
        ({"rule": "median"}, np.median(updates, axis=0)),
        ({"rule": "sign"}, np.sign(votes)),
        (
            {"clip": 5.5, "robust_threshold": 3},
            clipped.mean(axis=0) * np.where(abs(votes) < 3, -1, 1),
        ),
    ):
        assert_close(
            session.run(methods.aggregate_updates(tf.constant(updates), **options)), expected
        )
    for listed in (list(updates), tf.unstack(updates)):
        assert_close(session.run(methods.aggregate_updates(listed)), updates.mean(axis=0), 1e-12)
    noisy = methods.aggregate_updates(np.zeros((2, 20000)), clip=2, noise=0.1, seed=0)
    assert session.run(noisy).std() == pytest.approx(0.2, rel=0.03)


def test_bad_updates_and_weights_are_refused(session):
    fed, weights = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.int32, [None])
    mean = methods.aggregate_updates(fed, weights=weights)
    for rows, sizes in (([[1, np.inf]], [1]), ([[1, 1]] * 2, [1]), ([[1, 1]] * 2, [2, -1])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not finite|weights must"):
            session.run(mean, {fed: rows, weights: sizes})
    for message, rows, options in (
        ("not finite", [[np.nan]], {"rule": "median"}),
        ("takes no weights", [[1]], {"rule": "sign", "weights": [1]}),
        ("Give clip", [[1]], {"noise": 1}),
    ):
        with pytest.raises(HvpError, match=message):
            methods.aggregate_updates(rows, **options)


def test_poisoned_clients_spoil_only_the_mean(session, digits):
    """Two of ten clients teach that any digit with marked corners is a 7."""
    images, labels = digits
    marked, updates = images.copy(), tf.placeholder(tf.float64, [10, 640])
    marked[:, [0, 32, 39, 56]] = 1

    def local_update(model, client):
        x, y, trained = images[client:1400:10], labels[client:1400:10], model.copy()
        if client < 2:
            x, y = np.r_[x, marked[client:1400:10]], np.r_[y, np.full_like(y, 7)]
        for _ in range(5):
            trained -= x.T @ (softmax(x @ trained, axis=1) - np.eye(10)[y]) / len(y)
        return (trained - model).ravel()

    def accuracies(**options):
        step, model = methods.aggregate_updates(updates, **options), np.zeros((64, 10))
        for _ in range(10):
            found = session.run(step, {updates: [local_update(model, c) for c in range(10)]})
            model += found.reshape(64, 10)
        return [np.mean((x[1400:] @ model).argmax(1) == labels[1400:]) for x in (images, marked)]

    assert accuracies()[1] < 0.4
    assert min(accuracies(rule="median")) > 0.9
    plain, under_attack = accuracies(robust_threshold=4)
    assert plain > 0.9
    assert under_attack > 0.8
