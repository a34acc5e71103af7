"""TRPO problems, written in each of the ways that users write the old policy."""

import dataclasses

import numpy as np
import tensorflow.compat.v1 as tf

from tests.truth import initialize, normal, variable

ROWS = 60


def network(observations, dtype, *, gaussian, layer_norm=False, recurrent=False):
    def parameter(*shape):
        return variable(0.5 * normal(*shape, seed=sum(shape)), dtype)

    hidden = tf.matmul(observations, parameter(3, 5)) + parameter(5)
    if layer_norm:
        mean, variance = tf.nn.moments(hidden, [1], keep_dims=True)
        hidden = (hidden - mean) * tf.rsqrt(variance + 1e-3)
    if recurrent:
        matrix = parameter(5, 5)
        steps = tf.reshape(hidden, [3, -1, 5])
        hidden = tf.reshape(tf.scan(lambda h, x: tf.tanh(tf.matmul(h, matrix) + x), steps), [-1, 5])
    outputs = tf.matmul(tf.tanh(hidden), parameter(5, 2)) + parameter(2)
    return [outputs, parameter(2) + tf.zeros_like(outputs)] if gaussian else [outputs]


def log_likelihood(outputs, actions):
    if len(outputs) == 1:
        chosen = tf.one_hot(tf.argmax(actions, axis=1), 2, dtype=actions.dtype)
        return tf.reduce_sum(chosen * tf.nn.log_softmax(outputs[0]), axis=1)
    mean, log_std = outputs
    return -tf.reduce_sum(tf.square((actions - mean) / tf.exp(log_std)) / 2 + log_std, axis=1)


def divergence(old, new):
    if len(old) == 1:
        old_log, new_log = tf.nn.log_softmax(old[0]), tf.nn.log_softmax(new[0])
        terms = tf.exp(old_log) * (old_log - new_log)
    else:
        spread = tf.exp(2 * old[1]) + tf.square(old[0] - new[0])
        terms = new[1] - old[1] + spread / (2 * tf.exp(2 * new[1])) - 0.5
    return tf.reduce_mean(tf.reduce_sum(terms, axis=1))


@dataclasses.dataclass
class Problem:
    loss: tf.Tensor
    kl: tf.Tensor
    outputs: list
    variables: list
    feed: dict

    def rows(self, start, stop):
        return {tensor: value[start:stop] for tensor, value in self.feed.items()}


def trpo_problem(old="fed", dtype=np.float64, *, gaussian=True, **options):
    """`old` is "fed", "copy" or "stopped". The variables are initialised."""
    observations, actions = (tf.placeholder(dtype, [None, width]) for width in (3, 2))
    advantages = tf.placeholder(dtype, [None])
    feed = {
        observations: normal(ROWS, 3, seed=1),
        actions: normal(ROWS, 2, seed=2),
        advantages: normal(ROWS, seed=3),
    }
    known = len(tf.trainable_variables())
    new = network(observations, dtype, gaussian=gaussian, **options)
    variables = tf.trainable_variables()[known:]
    if old == "copy":
        before = network(observations, dtype, gaussian=gaussian, **options)
    elif old == "stopped":
        before = [tf.stop_gradient(output) for output in new]
    else:
        before = [tf.placeholder(dtype, [None, 2]) for _ in new]
    ratio = tf.exp(log_likelihood(new, actions) - log_likelihood(before, actions))
    problem = Problem(
        -tf.reduce_mean(ratio * advantages), divergence(before, new), new, variables, feed
    )
    initialize()
    if old == "fed":
        feed.update(zip(before, tf.get_default_session().run(new, feed)))
    return problem
