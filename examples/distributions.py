"""Distributions over actions. The last axis of each tensor is the action's."""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf


class Categorical:
    def __init__(self, logits: tf.Tensor) -> None:
        self.log_p = tf.nn.log_softmax(logits)

    def stopped(self) -> Categorical:
        return Categorical(tf.stop_gradient(self.log_p))

    def log_probability(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.one_hot(actions, self.log_p.shape[-1]) * self.log_p, axis=-1)

    def kl(self, other: Categorical) -> tf.Tensor:
        return tf.reduce_sum(tf.exp(self.log_p) * (self.log_p - other.log_p), axis=-1)

    def mode(self) -> tf.Tensor:
        return tf.argmax(self.log_p, axis=-1)

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform(tf.shape(self.log_p), seed)
        return tf.argmax(self.log_p - tf.log(-tf.log(uniform)), axis=-1)


class Gaussian:
    def __init__(self, mean: tf.Tensor, log_std: tf.Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def stopped(self) -> Gaussian:
        return Gaussian(tf.stop_gradient(self.mean), tf.stop_gradient(self.log_std))

    def log_probability(self, actions: tf.Tensor) -> tf.Tensor:
        scores = (actions - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum((tf.square(scores) + np.log(2 * np.pi)) / 2 + self.log_std, axis=-1)

    def kl(self, other: Gaussian) -> tf.Tensor:
        spread = tf.exp(2 * self.log_std) + tf.square(self.mean - other.mean)
        terms = other.log_std - self.log_std + (spread * tf.exp(-2 * other.log_std) - 1) / 2
        return tf.reduce_sum(terms, axis=-1)

    def mode(self) -> tf.Tensor:
        return self.mean

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        noise = tf.random.stateless_normal(tf.shape(self.mean), seed)
        return self.mean + tf.exp(self.log_std) * noise
