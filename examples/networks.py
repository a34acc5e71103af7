"""The policy and its value baseline. Batches are laid out [step, environment, ...]."""

from __future__ import annotations

import gymnasium
import numpy as np
import tensorflow.compat.v1 as tf
from distributions import Categorical, Gaussian

import hvp_tf
from legacy_compat import slim

WIDTH = 64
MEMORY = 32


class Normalizer:
    """A running mean and variance, kept in variables so that checkpoints hold them."""

    def __init__(self, name: str, size: int) -> None:
        with tf.variable_scope(name):
            count = tf.get_variable("count", initializer=1e-4, trainable=False)
            self._mean = tf.get_variable("mean", initializer=tf.zeros(size), trainable=False)
            variance = tf.get_variable("variance", initializer=tf.ones(size), trainable=False)
        self._std = tf.sqrt(variance + 1e-8)
        self.variables = [count, self._mean, variance]
        self._state = hvp_tf.FlatParams(self.variables).build()

    def normalize(self, x: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value((x - self._mean) / self._std, -10, 10)

    def denormalize(self, x: tf.Tensor) -> tf.Tensor:
        return x * self._std + self._mean

    def update(self, batch: np.ndarray) -> None:
        count, mean, variance = self._state.unflatten(self._state.get())
        rows = batch.reshape(-1, len(mean))
        share, shift = len(rows) / (count + len(rows)), rows.mean(axis=0) - mean
        variance = (1 - share) * (variance + share * shift**2) + share * rows.var(axis=0)
        self._state.set(self._state.flatten([count + len(rows), mean + share * shift, variance]))


def _mlp(x: tf.Tensor) -> tf.Tensor:
    return slim.stack(x, slim.fully_connected, [WIDTH, WIDTH], activation_fn=tf.tanh)


def _gru(inputs: tf.Tensor, starts: tf.Tensor, memory: tf.Tensor) -> tf.Tensor:
    recurrence = tf.get_variable("recurrence", [MEMORY, 3 * MEMORY])

    def step(state: tf.Tensor, now: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        state *= 1 - now[1][:, None]  # A new episode remembers nothing.
        seen, recalled = (tf.split(x, 3, axis=1) for x in (now[0], tf.matmul(state, recurrence)))
        reset, keep = (tf.sigmoid(seen[i] + recalled[i]) for i in (0, 1))
        return keep * state + (1 - keep) * tf.tanh(seen[2] + reset * recalled[2])

    return tf.scan(step, (slim.linear(inputs, 3 * MEMORY), starts), memory)


class Policy:
    def __init__(
        self, observed: gymnasium.Space, acted: gymnasium.Space, *, recurrent: bool
    ) -> None:
        (size,) = observed.shape
        self.observations = tf.placeholder(tf.float32, [None, None, size], name="observations")
        self.starts = tf.placeholder(tf.float32, [None, None], name="starts")
        self.memory = tf.placeholder(tf.float32, [None, MEMORY if recurrent else 0], name="memory")
        self.normalizer = Normalizer("observations", size)
        inputs = self.normalizer.normalize(self.observations)
        steps_and_envs = tf.shape(inputs)[:2]

        with tf.variable_scope("policy") as scope:
            if recurrent:
                states = _gru(inputs, self.starts, self.memory)
                hidden, memory = tf.reshape(states, [-1, MEMORY]), states[-1]
            else:
                hidden, memory = _mlp(tf.reshape(inputs, [-1, size])), tf.identity(self.memory)
            discrete = isinstance(acted, gymnasium.spaces.Discrete)
            width = int(acted.n) if discrete else acted.shape[0]
            small = tf.random_normal_initializer(stddev=0.01)
            outputs = slim.linear(hidden, width, weights_initializer=small)
            outputs = tf.reshape(outputs, [steps_and_envs[0], steps_and_envs[1], width])
            if discrete:
                self.distribution = Categorical(outputs)
            else:
                log_std = tf.get_variable("log_std", initializer=tf.fill([width], -0.5))
                self.distribution = Gaussian(outputs, log_std)
        self.variables = scope.trainable_variables()

        self.likeliest, self.next_memory = self.distribution.mode(), memory
        seed = tf.placeholder(tf.int64, [2], name="seed")
        sample = self.distribution.sample(seed)
        self.actions = tf.placeholder(sample.dtype, sample.shape, name="actions")
        # What the baseline may know: all that the policy has seen.
        self.features = tf.concat([inputs[-1], memory], axis=1)
        self.act = hvp_tf.compile_function(
            [self.observations, self.starts, self.memory, seed], (sample[-1], memory, self.features)
        )


class ValueFunction:
    def __init__(self, policy: Policy) -> None:
        features = tf.placeholder(tf.float32, policy.features.shape, name="features")
        returns = tf.placeholder(tf.float32, [None], name="returns")
        self._scale = Normalizer("returns", 1)
        with tf.variable_scope("value") as scope:
            scaled = slim.linear(_mlp(features), 1)[:, 0]
        self.variables = [*self._scale.variables, *scope.trainable_variables()]
        error = tf.reduce_mean(tf.square(scaled - self._scale.normalize(returns)))
        self._predict = hvp_tf.compile_function([features], self._scale.denormalize(scaled))
        self._descend = hvp_tf.compile_function(
            [features, returns], tf.train.AdamOptimizer(1e-3).minimize(error)
        )

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._predict(np.concatenate(features)).reshape(features.shape[:2])

    def fit(self, features: np.ndarray, returns: np.ndarray, random: np.random.RandomState) -> None:
        features, returns = np.concatenate(features), returns.ravel()
        self._scale.update(returns)
        for _ in range(5):
            for rows in np.array_split(random.permutation(len(returns)), len(returns) // 256 + 1):
                self._descend(features[rows], returns[rows])
