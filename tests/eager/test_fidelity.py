"""An answer is that of the eager call as it is now, whatever came before."""

import argparse
import functools
import importlib

import numpy as np
import pytest
import tensorflow as tf
from absl import flags

import hvp_tf
from hvp_tf import methods
from tests.eager.support import Regression, needs_eager
from tests.truth import assert_close, normal

pytestmark = needs_eager
SCALE = 1.0


def curvature(operator, *data):
    return (operator.bind(*data) @ [1.0])[0]


def test_steps_follow_a_rebound_target():
    w, y = tf.Variable(0.0), None
    newton = hvp_tf.HessianFree(lambda: tf.reduce_mean((w - y) ** 2), [w], damping=1e-6)
    for y in map(tf.constant, (1.0, 5.0, 9.0)):
        newton.step()
        assert_close(w.numpy(), y.numpy(), 1e-5)


def scale_of(settings):
    return settings.scale


class Slotted:
    __slots__ = ("scale",)


class Inheriting:
    scale = 1.0

    @property
    def doubled(self):
        return 2 * self.scale


def test_each_place_where_a_value_can_hide(monkeypatch):
    w, array, values = tf.Variable(1.0), np.ones(1, np.float32), flags.FlagValues()
    options, slotted, inheriting = argparse.Namespace(scale=1.0), Slotted(), Inheriting()
    table, slotted.scale = {"inner": [1.0]}, 1.0
    flags.DEFINE_float("scale", 1.0, "", flag_values=values)
    values.mark_as_parsed()
    layer = importlib.import_module("keras").layers.Rescaling(1.0)
    helper = functools.partial(scale_of, options)

    def loss():
        factors = SCALE * helper() * slotted.scale * table["inner"][0] * values.scale
        return factors * inheriting.doubled / 4 * array[0] * layer(w[None])[0] * w

    hessian = hvp_tf.Hessian(loss, [w])
    assert curvature(hessian) == 1
    for count, change in enumerate(
        [
            lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
            lambda: setattr(options, "scale", 2.0),
            lambda: setattr(slotted, "scale", 2.0),
            lambda: monkeypatch.setattr(Inheriting, "scale", 2.0),
            lambda: setattr(inheriting, "scale", 4.0),
            lambda: table["inner"].__setitem__(0, 2.0),
            lambda: setattr(values, "scale", 2.0),
            lambda: array.fill(2),
            lambda: setattr(layer, "scale", 2.0),
        ],
        1,
    ):
        change()
        assert curvature(hessian) == 2**count


def test_what_the_function_does_not_read_causes_no_trace():
    model = Regression()
    first, second = (hvp_tf.Hessian(model.loss, model.variables) for _ in "ab")
    for index in range(3):
        model.iteration, model.x = index, model.x + 1
        first.bind((model.x, model.y))
        second.bind((model.x, model.y))
    assert model.traces == 2


def test_a_size_that_python_reads():
    w, discounts = tf.Variable(1.0), 0.9 ** np.arange(20)
    hessian = hvp_tf.Hessian(
        lambda x: w**2 * tf.reduce_mean(x) / 2 / sum(discounts[: x.shape[1]]), [w]
    )
    for length in (3, 5, 3, 20, 4):
        assert_close(curvature(hessian, np.ones((2, length))), 1 / sum(discounts[:length]))
    with pytest.raises(
        hvp_tf.HvpError, match=r"loss is 0.18\d+ in an eager call, but 0.05.*tf.shape"
    ):
        hessian.bind([np.ones((2, 3)), np.ones((2, 5))])


def test_python_that_changes_from_call_to_call_is_refused():
    w, random = tf.Variable(1.0), np.random.RandomState(0)
    for operator in (
        hvp_tf.Hessian(lambda: random.rand() * w**2, [w]),
        methods.Objective(lambda: random.rand() * w**2, [w]),
    ):
        with pytest.raises(hvp_tf.HvpError, match="in an eager call"):
            operator.bind()


def test_timestamps_keep_their_digits():
    w = tf.Variable([[1.0]])

    def loss(t, x):
        return tf.reduce_sum((tf.cast(t - t[0], tf.float32) * (x @ w)) ** 2) / 2

    hessian, t = hvp_tf.Hessian(loss, [w]), np.c_[[0.0, 1, 2]]
    for start in (0, 1.7e9, 0):
        assert_close(curvature(hessian, (start + t, np.ones((3, 1)))), 5)
    blurred = hvp_tf.Hessian(lambda x: tf.reduce_sum((x @ w) ** 2) / 2, [w])
    assert_close(curvature(blurred, 1e6 + t), np.sum((1e6 + t) ** 2))


def test_each_step_has_its_own_dropout_mask():
    dropout, w = importlib.import_module("keras").layers.Dropout(0.5), tf.Variable(1.0)
    generator, x = tf.random.Generator.from_seed(0), normal(64, dtype=np.float32)
    state = np.array(dropout.seed_generator.state), generator.state.numpy()
    for noise in (lambda x: dropout(x, training=True), lambda x: generator.normal(tf.shape(x))):
        newton = hvp_tf.HessianFree(lambda x, noise=noise: tf.reduce_sum((w * noise(x)) ** 2), [w])
        losses = []
        for _ in range(3):
            w.assign(1)
            losses.append(newton.step(x).loss_before)
        assert len(set(losses)) == 3
    assert np.array_equal(state[0], dropout.seed_generator.state)
    assert np.array_equal(state[1], generator.state)


def test_state_passes_from_batch_to_batch():
    w, total = tf.Variable(1.0), tf.Variable(0.0, trainable=False)

    def loss(x):
        total.assign_add(1)
        return total * tf.reduce_mean(x) * w**2 / 2

    assert curvature(hvp_tf.Hessian(loss, [w]), [np.ones(1), np.ones(1), np.ones(1)]) == 2
    assert total.numpy() == 0


def test_a_loss_that_cancels_or_is_random_is_not_refused():
    w, x = tf.Variable(1.0), normal(1000, dtype=np.float32)

    def surrogate(x):
        return (
            tf.reduce_mean(tf.exp(w - tf.stop_gradient(w)) * (x - tf.reduce_mean(x)) * 1e4) + 0 * w
        )

    assert abs(curvature(hvp_tf.Hessian(surrogate, [w]), x)) < 1e-2
    noisy = hvp_tf.Hessian(lambda x: tf.reduce_mean((w * tf.random.normal(tf.shape(x))) ** 2), [w])
    assert_close(curvature(noisy, x), 2, 0.25)


def test_a_summed_loss_on_a_dataset():
    w, dataset = tf.Variable(1.0), tf.data.Dataset.from_tensor_slices([1.0, 2, 3, 4]).batch(2)
    hessian = hvp_tf.Hessian(lambda x: tf.reduce_sum((w * x) ** 2), [w])
    with pytest.raises(hvp_tf.HvpError, match='reduction="sum"'):
        hessian.bind(dataset)
    assert curvature(hessian, hvp_tf.Batches(dataset, reduction="sum")) == 60


class Agent(tf.Module):
    def __init__(me):
        me.w, me.settings, me.rate, me.buffer = (
            tf.Variable(1.0),
            {"beta": 1.0, "step": 0},
            None,
            [0],
        )
        me.traces = 0

    def __len__(me):
        return len(me.buffer)

    def loss(me, batch):
        me.traces += not tf.executing_eagerly()
        me.rate = me.rate or 1.0
        scale = me.settings["beta"] * me.rate * len(me) * getattr(me, "extra", 1.0)
        me.settings["last"] = 0.0
        return scale * me.w**2 * tf.reduce_mean(batch["obs"])


@pytest.mark.slow
def test_steps_follow_an_agent_and_ignore_the_rest_of_it():
    agent, batch = Agent(), {"obs": np.ones(2)}
    newton = hvp_tf.HessianFree(agent.loss, [agent.w])

    def loss():
        agent.w.assign(1)
        return newton.step(batch).loss_before

    assert loss() == 1
    agent.iteration, agent.settings["step"] = 5, 1
    assert (loss(), agent.traces) == (1, 1)
    agent.settings["beta"] = 2.0
    assert loss() == 2
    agent.rate = 2.0
    assert loss() == 4
    agent.buffer.append(0)
    assert loss() == 8
    agent.extra = 2.0
    assert loss() == 16
