"""Writes a board game's policy and value network as a graph that a C++ program can train.

The host runs `init` once. It then feeds `board` and `legal` to fetch `policy`, `value` or `move`,
and feeds `target_policy`, `target_value` and `training` as well to run `train`.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import hvp_tf
from hvp_tf import heads
from legacy_compat import slim

flags.DEFINE_string("out", "runs/board_game.pb", "The file: .pb, or .pbtxt for text.")
flags.DEFINE_integer("size", 9, "Points along the board's side.", lower_bound=2)
flags.DEFINE_integer("planes", 3, "Features of each point.", lower_bound=1)
flags.DEFINE_integer("blocks", 2, "Residual blocks.", lower_bound=0)
flags.DEFINE_float("learning_rate", 0.01, "Unless the host feeds another.", lower_bound=0)
FLAGS = flags.FLAGS


def network(board: tf.Tensor, training: tf.Tensor, moves: int) -> tuple[tf.Tensor, tf.Tensor]:
    norm = {"is_training": training, "decay": 0.9}
    with slim.arg_scope([slim.conv2d], normalizer_fn=slim.batch_norm, normalizer_params=norm):
        maps = slim.conv2d(board, 32, 3)
        for _ in range(FLAGS.blocks):
            change = slim.conv2d(slim.conv2d(maps, 32, 3), 32, 3, activation_fn=None)
            maps = tf.nn.relu(maps + change)
        features = tf.reshape(slim.conv2d(maps, 2, 1), [-1, 2 * FLAGS.size**2])
    return slim.linear(features, moves), slim.fully_connected(features, 1, tf.tanh)[:, 0]


def main(_: Sequence[str]) -> None:
    moves = FLAGS.size**2 + 1  # The last is to pass.
    shapes = {
        "board": [FLAGS.size, FLAGS.size, FLAGS.planes],
        "legal": [moves],
        "target_policy": [moves],
        "target_value": [],
    }
    with tf.Graph().as_default():
        inputs = {
            name: tf.placeholder(tf.float32, [None, *shape]) for name, shape in shapes.items()
        }
        inputs["training"] = tf.placeholder_with_default(False, [])
        inputs["learning_rate"] = tf.placeholder_with_default(FLAGS.learning_rate, [])
        logits, value = network(inputs["board"], inputs["training"], moves)
        legal = inputs["legal"]
        fit = inputs["target_policy"] * heads.masked_log_softmax(logits, legal)
        loss = tf.reduce_mean(
            tf.square(value - inputs["target_value"]) - tf.reduce_sum(fit, axis=1)
        )
        step = tf.train.MomentumOptimizer(inputs["learning_rate"], 0.9).minimize(loss)
        outputs = {
            "policy": heads.masked_softmax(logits, legal),
            "move": heads.masked_sample(logits, legal),
            "value": value,
            "loss": loss,
        }
        samples = {name: np.ones([2, *shape]) for name, shape in shapes.items()}
        hvp_tf.export.save_trainable(
            FLAGS.out,
            inputs,
            outputs,
            train_op=[step, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)],
            samples={**samples, "training": True, "learning_rate": 0.01},
        )
    print(f"Wrote {FLAGS.out}. `hvp-tf inspect {FLAGS.out}` lists its names.")


if __name__ == "__main__":
    app.run(main)
