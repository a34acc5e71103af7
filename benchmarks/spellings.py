"""Ordinary ways to write one recurrent network. The first of each family is the plain one.

A spelling takes `Data`, makes its variables in the default graph, and gives a loss.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

WORDS = 5


class Data(NamedTuple):
    """Inputs of [rows, steps, width], and a word and a mask for each row and step."""

    x: tf.Tensor
    words: tf.Tensor
    mask: tf.Tensor

    @property
    def width(self) -> int:
        return int(self.x.shape.as_list()[2])

    @property
    def steps(self) -> tf.Tensor:
        return tf.shape(self.x)[1]

    @property
    def by_steps(self) -> tf.Tensor:
        return tf.transpose(self.x, [1, 0, 2])

    def start(self) -> tf.Tensor:
        return tf.zeros([tf.shape(self.x)[0], self.width], self.x.dtype)

    def weights(self, *shape: int) -> tf.Variable:
        random = np.random.RandomState(len(tf.global_variables()))
        return tf.Variable(random.standard_normal(shape) / self.width**0.5, dtype=self.x.dtype)

    def feed(self, rows: int, steps: int) -> dict[tf.Tensor, np.ndarray]:
        random = np.random.RandomState(0)
        x = random.standard_normal((rows, steps, self.width))
        mask = np.arange(steps) <= random.randint(steps, size=(rows, 1))
        return dict(zip(self, [x, random.randint(WORDS, size=(rows, steps)), mask]))


def new_data(width: int, dtype: tf.DType) -> Data:
    shapes = [(dtype, [None, None, width]), (tf.int32, [None, None]), (dtype, [None, None])]
    return Data(*(tf.placeholder(*each) for each in shapes))


Spelling = Callable[[Data], tf.Tensor]
Function = Callable[..., Any]


def _loss(states: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.sin(states + 1))


def _cell(
    data: Data,
    times: Function = tf.matmul,
    halves: Function = lambda z: tf.split(z, 2, 1),
    gate: Function = tf.sigmoid,
) -> Function:
    w, u = (data.weights(data.width, 2 * data.width) for _ in "wu")

    def cell(h: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        keep, new = halves(times(x, w) + times(h, u))
        keep = gate(keep)
        return keep * h + (1 - keep) * tf.tanh(new)

    return cell


def scan(data: Data, reverse: bool = False, **options: Function) -> tf.Tensor:
    return _loss(tf.scan(_cell(data, **options), data.by_steps, data.start(), reverse=reverse))


def _sliced(data: Data) -> tf.Tensor:
    return scan(data, halves=lambda z: (z[:, : data.width], z[:, data.width :]))


def _softmax(z: tf.Tensor) -> tf.Tensor:
    return tf.exp(z - tf.reduce_logsumexp(z, 1, keepdims=True))


def _branch(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cond(tf.placeholder_with_default(True, []), lambda: tf.sin(tensor), lambda: tensor)


def _branch_before(data: Data) -> tf.Tensor:
    return scan(data._replace(x=_branch(data.x * data.weights(data.width))))


def _branch_after(data: Data) -> tf.Tensor:
    return _loss(_branch(tf.scan(_cell(data), data.by_steps, data.start())[-1]))


def _lookup(data: Data) -> tf.Tensor:
    cell, table = _cell(data), data.weights(WORDS, data.width)
    words = tf.transpose(data.words)
    return _loss(tf.scan(lambda h, i: cell(h, tf.gather(table, i)), words, data.start()))


def _counted(data: Data, step: Function, *starts: Any) -> list[Any]:
    """`step` takes the cell, the count and the states."""
    cell = _cell(data)

    def advance(t: tf.Tensor, *states: Any) -> list[Any]:
        return [t + 1, *tf.nest.flatten(step(cell, t, *states))]

    return tf.while_loop(lambda t, *_: t < data.steps, advance, [0, data.start(), *starts])[1:]


def _indexed(read: Function) -> Spelling:
    return lambda data: _loss(_counted(data, lambda cell, t, h: cell(h, read(data, t)))[0])


def _masked(data: Data) -> tf.Tensor:
    def step(cell: Function, t: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
        mask = data.mask[:, t : t + 1]
        return mask * cell(h, data.x[:, t]) + (1 - mask) * h

    return _loss(_counted(data, step)[0])


def _accumulated(data: Data) -> tf.Tensor:
    def step(cell: Function, t: tf.Tensor, h: tf.Tensor, total: tf.Tensor) -> list[tf.Tensor]:
        h = cell(h, data.x[:, t])
        return [h, total + _loss(h)]

    return _counted(data, step, tf.zeros([], data.x.dtype))[1]


def _growing(data: Data, kept: Function = lambda h: h) -> tf.Tensor:
    def step(cell: Function, t: tf.Tensor, h: tf.Tensor, array: Any) -> list[Any]:
        h = cell(h, data.x[:, t])
        return [h, array.write(t, kept(h))]

    return _loss(_counted(data, step, tf.TensorArray(data.x.dtype, 0, True))[1].stack())


def _dynamic(data: Data, has_lengths: bool = False, time_major: bool = False) -> tf.Tensor:
    lengths = tf.cast(tf.reduce_sum(data.mask, 1), tf.int32) if has_lengths else None
    cell, x = tf.nn.rnn_cell.GRUCell(data.width), data.by_steps if time_major else data.x
    return _loss(tf.nn.dynamic_rnn(cell, x, lengths, dtype=x.dtype, time_major=time_major)[0])


FAMILIES: dict[str, dict[str, Spelling]] = {
    "A gated cell": {
        "scan": scan,
        "einsum": functools.partial(scan, times=functools.partial(tf.einsum, "bi,ij->bj")),
        "tensordot": functools.partial(scan, times=lambda a, b: tf.tensordot(a, b, 1)),
        "sliced gates": _sliced,
        "logsumexp": functools.partial(scan, gate=_softmax),
        "a lookup": _lookup,
        "cond before": _branch_before,
        "cond after": _branch_after,
        "reverse scan": functools.partial(scan, reverse=True),
        "scan with no start": lambda data: _loss(tf.scan(_cell(data), data.by_steps)),
        "foldr": lambda data: _loss(tf.foldr(_cell(data), data.by_steps, data.start())),
        "x[:, t]": _indexed(lambda data, t: data.x[:, t]),
        "x[:, -1 - t]": _indexed(lambda data, t: data.x[:, -1 - t]),
        "x[:, t, ::-1]": _indexed(lambda data, t: data.x[:, t, ::-1]),
        "tf.slice": _indexed(lambda data, t: tf.slice(data.x, [0, t, 0], [-1, 1, -1])[:, 0]),
        "mask[:, t:t+1]": _masked,
        "a running total": _accumulated,
        "a growing array": _growing,
        "an array of losses": functools.partial(_growing, kept=_loss),
    },
    "dynamic_rnn": {
        "batch major": _dynamic,
        "time major": functools.partial(_dynamic, time_major=True),
        "lengths": functools.partial(_dynamic, has_lengths=True),
    },
}


def _recurrent(kind: str, masks: bool = False, layers: int = 1, **options: Any) -> Function:
    def model(keras: Any, width: int) -> Any:
        stack = [keras.layers.Embedding(WORDS, width, mask_zero=masks)]
        for _ in range(layers):
            layer = getattr(keras.layers, kind)(width, return_sequences=True, **options)
            stack.append(keras.layers.Bidirectional(layer) if layers > 1 else layer)
        stack += [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        return keras.Sequential([keras.Input((None,), dtype="int32"), *stack])

    return model


# Each takes Keras and a width, and gives a model from words to one number.
KERAS_FAMILIES: dict[str, dict[str, Function]] = {
    **{
        kind: {
            "plain": _recurrent(kind),
            "masked": _recurrent(kind, True),
            "backwards, masked": _recurrent(kind, True, go_backwards=True),
            "with dropout, off": _recurrent(kind, dropout=0.1, recurrent_dropout=0.1),
        }
        for kind in ("SimpleRNN", "GRU", "LSTM")
    },
    "Two bidirectional GRUs": {
        "plain": _recurrent("GRU", layers=2),
        "masked": _recurrent("GRU", True, 2),
        "reset before": _recurrent("GRU", layers=2, reset_after=False),
    },
}
