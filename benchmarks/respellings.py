"""The time of a Hessian product for each spelling of a recurrent network, over the plain one's."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, Mapping, Sequence

# For `rnn_cell`. It leaves the `keras` package as it is.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import hvp_tf
from benchmarks import spellings
from benchmarks.settings import print_row, ratio, take_turns, timer

FLAGS = flags.FLAGS
flags.DEFINE_integer("rows", 64, "In the batch.")
flags.DEFINE_integer("steps", 48, "In each sequence.")
flags.DEFINE_integer("width", 32, "Of the inputs and the states.")


def _in_graph(spelling: spellings.Spelling) -> Any:
    with tf.Graph().as_default():
        data, session = spellings.new_data(FLAGS.width, tf.float32), tf.Session()
        hessian = hvp_tf.Hessian(spelling(data), tf.trainable_variables())
        session.run(tf.global_variables_initializer())
        return hessian.bind(data.feed(FLAGS.rows, FLAGS.steps), session)


def _in_keras(spelling: spellings.Function) -> Any:
    import keras

    words = np.random.RandomState(0).randint(spellings.WORDS, size=(FLAGS.rows, FLAGS.steps))
    model = spelling(keras, FLAGS.width)
    return hvp_tf.keras.bind(model, np.int32(words), np.ones([len(words), 1], "f"), loss="mse")


def _compare(family: str, members: Mapping[str, Any], bind: Callable[[Any], Any]) -> None:
    sides = {}
    for name, spelling in members.items():
        bound = bind(spelling)
        bound.tune()
        sides[name] = timer(functools.partial(bound.dot, np.ones(bound.shape[0], np.float32)))
    take_turns(sides, 0, 2)
    times = take_turns(sides, 3)
    plain = next(iter(times.values()))
    for name, each in times.items():
        print_row(family, name, f"{1e3 * np.median(each):.1f}", ratio(each, plain))


def main(_: Sequence[str]) -> None:
    print_row("Network", "Spelling", "Product, ms", "Over the first", is_header=True)
    for family, members in spellings.FAMILIES.items():
        _compare(family, members, _in_graph)
    for family, models in spellings.KERAS_FAMILIES.items() if tf.executing_eagerly() else ():
        _compare(family, models, _in_keras)


if __name__ == "__main__":
    app.run(main)
