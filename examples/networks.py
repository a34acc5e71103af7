"""The policy and its value baseline. Batches are laid out [step, environment, ...]."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
import tensorflow.compat.v1 as tf
from distributions import Categorical, Gaussian

import hvp_tf
from legacy_compat import slim

WIDTH = 64
MEMORY = 32
MINIBATCH = 256


class Alone:
    """The joint calls of a cluster's session, for one process that has all the rows."""

    size = 1

    def mean(self, array: Any) -> Any:
        return array

    def run_once(self, fetches: Any, feed: dict[tf.Tensor, Any]) -> None:
        tf.get_default_session().run(fetches, feed)


class Normalizer:
    """A running mean and variance, kept in variables so that checkpoints hold them."""

    def __init__(self, name: str, size: int) -> None:
        with tf.variable_scope(name):
            count = tf.get_variable("count", initializer=1e-4, trainable=False)
            self._mean = tf.get_variable("mean", initializer=tf.zeros(size), trainable=False)
            variance = tf.get_variable("variance", initializer=tf.ones(size), trainable=False)
        self._std = tf.sqrt(variance + 1e-8)
        self._new = [tf.placeholder(tf.float32, shape) for shape in ([], [size], [size])]
        rows, mean, spread = self._new
        share, shift = rows / (count + rows), mean - self._mean
        merged = {
            count: count + rows,
            self._mean: self._mean + share * shift,
            variance: (1 - share) * (variance + share * shift**2) + share * spread,
        }
        with tf.control_dependencies(list(merged.values())):
            self._merge = tf.group([variable.assign(new) for variable, new in merged.items()])
        self.variables = list(merged)

    def normalize(self, x: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value((x - self._mean) / self._std, -10, 10)

    def denormalize(self, x: tf.Tensor) -> tf.Tensor:
        return x * self._std + self._mean

    def update(self, batch: np.ndarray, total: int, team: Any) -> None:
        """`batch` is this worker's part of `total` rows."""
        rows = batch.reshape(-1, self._mean.shape[0])
        mean = team.mean(rows.mean(axis=0))
        spread = team.mean(np.square(rows - mean).mean(axis=0))
        team.run_once(self._merge, dict(zip(self._new, (total, mean, spread))))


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
        weights = hvp_tf.FlatParams(scope.trainable_variables())
        error = tf.reduce_mean(tf.square(scaled - self._scale.normalize(returns)))
        self._predict = hvp_tf.compile_function([features], self._scale.denormalize(scaled))
        gradient = weights.flatten(tf.gradients(error, list(weights)))
        self._gradient = hvp_tf.compile_function([features, returns], gradient)
        self._mean_gradient = tf.placeholder(tf.float32, gradient.shape)
        self._descend = tf.train.AdamOptimizer(1e-3).apply_gradients(
            zip(weights.unflatten(self._mean_gradient), weights)
        )

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._predict(np.concatenate(features)).reshape(features.shape[:2])

    def fit(
        self,
        features: np.ndarray,
        returns: np.ndarray,
        total: int,
        team: Any,
        random: np.random.RandomState,
    ) -> None:
        """Each step of Adam is on a minibatch from every worker, and is taken once."""
        minibatches = min(
            total // (MINIBATCH * team.size) + 1, len(features)
        )  # No worker's may be empty.
        features, returns = np.concatenate(features), returns.ravel()
        self._scale.update(returns, total, team)
        for _ in range(5):
            for rows in np.array_split(random.permutation(len(returns)), minibatches):
                gradient = team.mean(self._gradient(features[rows], returns[rows]))
                team.run_once(self._descend, {self._mean_gradient: gradient})
