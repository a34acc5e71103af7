"""TRPO on CartPole in eager code, with a Keras policy."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from environments import make_environments

import hvp_tf

flags.DEFINE_integer("iterations", 20, "Steps of the policy.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "For the weights, the actions and the task.", lower_bound=0)
FLAGS = flags.FLAGS
EPISODES, DISCOUNT = 16, 0.99


def play(environments: Any, act: Callable[[np.ndarray], tf.Tensor], seed: int) -> list[np.ndarray]:
    """One episode in each: the observations, the actions and which of them count, by step."""
    observations, steps = environments.reset(seed=seed)[0], []
    is_alive = np.ones(EPISODES, bool)
    while is_alive.any():
        actions = act(observations).numpy()
        steps.append((observations, actions, is_alive))
        observations, _, has_fallen, is_timed_out, _ = environments.step(actions)
        is_alive = is_alive & ~has_fallen & ~is_timed_out
    return list(map(np.array, zip(*steps)))


def advantages_of(is_alive: np.ndarray) -> np.ndarray:
    """Each step earns 1. The baseline is the mean return from that step on."""
    steps_left = np.cumsum(is_alive[::-1], axis=0)[::-1]
    returns = (1 - DISCOUNT**steps_left) / (1 - DISCOUNT)
    return returns - returns.mean(axis=1, keepdims=True)


def main(_: Sequence[str]) -> None:
    keras.utils.set_random_seed(FLAGS.seed)
    environments = make_environments("CartPole-v1", EPISODES, hide_velocities=False)
    hidden, logits = keras.layers.Dense(32, "tanh"), keras.layers.Dense(2)
    policy = keras.Sequential([keras.Input((4,)), hidden, logits])

    @tf.function
    def act(observations: tf.Tensor) -> tf.Tensor:
        return tf.random.categorical(policy(observations), 1)[:, 0]

    def loss(observations: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
        log_p = tf.gather(tf.nn.log_softmax(policy(observations)), actions, batch_dims=1)
        return -tf.reduce_mean(tf.exp(log_p - tf.stop_gradient(log_p)) * advantages)

    def kl(observations: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        log_p = tf.nn.log_softmax(policy(observations))
        old = tf.stop_gradient(log_p)
        return tf.reduce_mean(tf.reduce_sum(tf.exp(old) * (old - log_p), axis=1))

    region = hvp_tf.TrustRegion(loss, kl, policy.trainable_variables, max_constraint=0.01)
    for iteration in range(1, FLAGS.iterations + 1):
        observations, actions, is_alive = play(environments, act, np.random.randint(2**31))
        batch = tuple(each[is_alive] for each in (observations, actions, advantages_of(is_alive)))
        report, mean_return = region.step(batch), is_alive.sum() / EPISODES
        print(f"{iteration}: return {mean_return:.1f}, KL {report.constraint:.4f}")


if __name__ == "__main__":
    app.run(main)
