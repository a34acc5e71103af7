"""TRPO problems to time: float32 policies, with the old policy's outputs fed."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from scipy.signal import lfilter


@dataclasses.dataclass(frozen=True)
class Problem:
    loss: tf.Tensor
    kl: tf.Tensor
    variables: list[tf.Variable]
    feed: dict[tf.Tensor, np.ndarray]


def correlated(rows: int, width: int, random: np.random.RandomState) -> np.ndarray:
    """Like a rollout, smooth in time and with a few strong directions: white noise is too easy."""
    mixing = random.randn(width, width) / np.arange(1, width + 1)[:, None]
    mixing /= np.linalg.norm(mixing, axis=0)
    pieces = [  # Piece by piece, so that making the data is not the peak of memory.
        (lfilter([0.44], [1, -0.9], random.randn(200, width), axis=0) @ mixing).astype(np.float32)
        for _ in range(rows // 200)
    ]
    return np.concatenate(pieces)


def _weights(*shape: int) -> tf.Variable:
    random = np.random.RandomState(len(tf.trainable_variables()))
    value = random.randn(*shape) / np.sqrt(np.prod(shape[:-1])) if shape[1:] else np.zeros(shape)
    return tf.Variable(value.astype(np.float32))


def _dense(x: tf.Tensor, width: int) -> tf.Tensor:
    return tf.nn.bias_add(tf.matmul(x, _weights(x.shape.as_list()[-1], width)), _weights(width))


def mlp(widths: Sequence[int], x: tf.Tensor, unroll: bool) -> tf.Tensor:
    for width in widths:
        x = tf.tanh(_dense(x, width))
    return x


def _convolutions(x: tf.Tensor, unroll: bool) -> tf.Tensor:
    x = tf.reshape(x, [-1, 16, 16, 2])
    for shape in ((4, 4, 2, 16), (3, 3, 16, 32)):
        x = tf.nn.conv2d(x, _weights(*shape), [1, 2, 2, 1], "SAME")
        x = tf.tanh(tf.nn.bias_add(x, _weights(shape[-1])))
    return tf.tanh(_dense(tf.reshape(x, [-1, 4 * 4 * 32]), 64))


def _recurrence(steps: int, width: int, x: tf.Tensor, unroll: bool) -> tf.Tensor:
    matrix = _weights(width, 2 * width)
    inputs = tf.reshape(_dense(x, 2 * width), [steps, -1, 2 * width])

    def step(state: tf.Tensor, driven: tf.Tensor) -> tf.Tensor:
        gate, proposal = tf.split(driven + tf.matmul(state, matrix), 2, axis=1)
        return state + tf.sigmoid(gate) * (tf.tanh(proposal) - state)

    states = [tf.zeros_like(inputs[0, :, :width])]
    if not unroll:
        return tf.reshape(tf.scan(step, inputs, states[0]), [-1, width])
    for driven in tf.unstack(inputs):
        states.append(step(states[-1], driven))
    return tf.concat(states[1:], axis=0)


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int
    inputs: int
    body: Callable[[tf.Tensor, bool], tf.Tensor]
    actions: int
    gaussian: bool = True

    def build(self, session: tf.Session | None, *, unroll: bool = False) -> Problem:
        """`unroll` is for a peer that cannot differentiate a loop twice. No session, no data."""
        random = np.random.RandomState(0)
        observations = tf.placeholder(tf.float32, [None, self.inputs])
        actions = tf.placeholder(tf.float32, [None, self.actions])
        advantages = tf.placeholder(tf.float32, [None])
        new = [_dense(self.body(observations, unroll), self.actions)]
        if self.gaussian:
            new.append(tf.tile(_weights(self.actions)[None], [tf.shape(observations)[0], 1]))
        old = [tf.placeholder(tf.float32, [None, self.actions]) for _ in new]
        log_ratio, kl = (_gaussian if self.gaussian else _categorical)(actions, *old, *new)
        loss, kl = -tf.reduce_mean(tf.exp(log_ratio) * advantages), tf.reduce_mean(kl)

        if session is None:
            inputs = dict.fromkeys([observations, *old, actions, advantages])
            return Problem(loss, kl, tf.trainable_variables(), inputs)
        session.run(tf.global_variables_initializer())
        feed: dict[Any, Any] = {observations: correlated(self.rows, self.inputs, random)}
        feed.update(zip(old, session.run(new, feed)))
        noise = (random.normal if self.gaussian else random.gumbel)(size=feed[old[0]].shape)
        drawn = feed[old[0]] + noise
        feed[actions] = drawn if self.gaussian else np.eye(self.actions)[drawn.argmax(axis=1)]
        signal = feed[observations][:, 0] * noise[:, 0] + random.randn(self.rows)
        feed[advantages] = (signal - signal.mean()) / signal.std()
        feed = {tensor: np.asarray(value, np.float32) for tensor, value in feed.items()}
        return Problem(loss, kl, tf.trainable_variables(), feed)


def _gaussian(actions: tf.Tensor, *parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    old_mean, old_log_std, mean, log_std = parameters
    old_std, std = tf.exp(old_log_std), tf.exp(log_std)
    old_score, score = (actions - old_mean) / old_std, (actions - mean) / std
    log_ratio = (tf.square(old_score) - tf.square(score)) / 2 + old_log_std - log_std
    spread = tf.square(old_mean - mean) + tf.square(old_std)
    kl = spread / (2 * tf.square(std)) - 0.5 + log_std - old_log_std
    return tf.reduce_sum(log_ratio, axis=1), tf.reduce_sum(kl, axis=1)


def _categorical(actions: tf.Tensor, *logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    old, new = map(tf.nn.log_softmax, logits)
    return tf.reduce_sum(actions * (new - old), 1), tf.reduce_sum(tf.exp(old) * (old - new), 1)


WORKLOADS = {
    "small": Workload(4_000, 17, functools.partial(mlp, (32, 32)), 6),
    "medium": Workload(25_000, 17, functools.partial(mlp, (64, 64)), 6),
    "large": Workload(20_000, 376, functools.partial(mlp, (256, 256)), 17),
    "categorical": Workload(25_000, 17, functools.partial(mlp, (64, 64)), 6, gaussian=False),
    "convolutional": Workload(2_000, 512, _convolutions, 6, gaussian=False),
    "recurrent": Workload(4_000, 17, functools.partial(_recurrence, 200, 32), 6),
    "wide": Workload(5_000, 17, functools.partial(_recurrence, 25, 64), 6),
}


def _residual(count: int, x: tf.Tensor, unroll: bool) -> tf.Tensor:
    for _ in range(count):
        x += tf.tanh(_dense(x, x.shape.as_list()[-1])) / count
    return x


def deep(count: int) -> Workload:
    """`count` narrow layers on few rows, so that nearly all the time goes into the graph."""
    return Workload(200, 8, functools.partial(_residual, count), 2)


def maml(session: tf.Session, tasks: int = 4, rows: int = 400, rate: float = 0.1) -> Problem:
    """MAML-TRPO: the loss and the KL are those of policies that took a gradient step on a task."""
    random, inputs, actions = np.random.RandomState(0), 17, 6
    shapes = [(inputs, 32), (32,), (32, 32), (32,), (32, actions), (actions,), (actions,)]
    variables = [_weights(*shape) for shape in shapes]
    session.run(tf.global_variables_initializer())
    feed: dict[tf.Tensor, np.ndarray] = {}

    def fed(value: np.ndarray) -> tf.Tensor:
        tensor = tf.placeholder(tf.float32, [None, *value.shape[1:]])
        feed[tensor] = value.astype(np.float32)
        return tensor

    def rollout(weights: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The surrogate loss and the KL, on fresh samples of this policy."""
        x = fed(correlated(rows, inputs, random))
        for matrix, bias in (weights[:2], weights[2:4]):
            x = tf.tanh(tf.nn.bias_add(tf.matmul(x, matrix), bias))
        mean = tf.nn.bias_add(tf.matmul(x, weights[4]), weights[5])
        new = [mean, tf.tile(weights[6][None], [tf.shape(x)[0], 1])]
        old = session.run(new, feed)
        drawn = fed(old[0] + random.randn(rows, actions))
        log_ratio, kl = _gaussian(drawn, *map(fed, old), *new)
        return -tf.reduce_mean(tf.exp(log_ratio) * fed(random.randn(rows))), tf.reduce_mean(kl)

    outcomes = []
    for _ in range(tasks):
        slopes = tf.gradients(rollout(variables)[0], variables)
        outcomes.append(rollout([w - rate * slope for w, slope in zip(variables, slopes)]))
    loss, kl = (tf.add_n(each) / tasks for each in zip(*outcomes))
    return Problem(loss, kl, variables, feed)
