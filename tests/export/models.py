"""Graphs to export. Each gives the arguments of `export.save`, samples included."""

import numpy as np
import tensorflow.compat.v1 as tf

from hvp_tf import heads
from legacy_compat import slim
from tests.truth import initialize, normal


def _trained(loss, feed):
    """So that the graph has slots and updates to leave out, and statistics that have moved."""
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train = tf.train.AdamOptimizer(0.05).minimize(loss)
    initialize()
    for _ in range(3):
        tf.get_default_session().run(train, feed)


def mlp():
    x, legal = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 3])
    keep = tf.placeholder(tf.float32, [])
    hidden = tf.nn.dropout(slim.fully_connected(x, 8, tf.tanh), rate=1 - keep)
    logits = slim.linear(hidden, 3)
    samples = {"x": normal(5, 4), "legal": normal(5, 3, seed=1) > -0.5}
    _trained(tf.reduce_mean(logits**2), {x: samples["x"], keep: 0.5})
    return {
        "inputs": {"x": x, "legal": legal},
        "outputs": {"policy": heads.masked_softmax(logits, legal), "hidden": hidden},
        "constants": {keep: 1.0},
        "samples": samples,
    }


def conv_net():
    images, training = tf.placeholder(tf.float32, [None, 6, 6, 2]), tf.placeholder(tf.bool, [])
    norm = {
        "normalizer_fn": slim.batch_norm,
        "normalizer_params": {"is_training": training, "decay": 0.5},
    }
    maps = slim.max_pool2d(slim.conv2d(images, 4, 3, **norm), 2)
    hidden = slim.fully_connected(tf.reshape(maps, [-1, 36]), 8, **norm)
    logits = slim.linear(slim.dropout(hidden, 0.5, is_training=training), 3)
    samples = {"images": 1 + normal(5, 6, 6, 2)}
    _trained(tf.reduce_mean(logits**2), {images: samples["images"], training: True})
    return {
        "inputs": {"images": images},
        "outputs": {"logits": logits},
        "constants": {training: False},
        "samples": samples,
    }


def recurrent():
    """An embedding, and a loop with a training branch and variables inside it."""
    ids, training = tf.placeholder(tf.int32, [None, None]), tf.placeholder_with_default(False, [])
    table = tf.get_variable("table", [6, 3], partitioner=tf.fixed_size_partitioner(2))
    matrix, rate = tf.get_variable("matrix", [3, 3]), tf.placeholder_with_default(0.0, [])

    def step(state, row):
        row = tf.cond(training, lambda: tf.nn.dropout(row, rate=0.5), lambda: row)
        return tf.tanh(tf.matmul(state, matrix) + tf.nn.dropout(row, rate=rate))

    states = tf.scan(step, tf.nn.embedding_lookup(table, ids))
    initialize()
    samples = {"ids": np.arange(12).reshape(4, 3) % 6}
    return {"inputs": {"ids": ids}, "outputs": {"state": states[-1]}, "samples": samples}


def live(arguments, samples):
    feed = {arguments["inputs"][name]: value for name, value in samples.items()}
    return tf.get_default_session().run(
        arguments["outputs"], {**feed, **arguments.get("constants", {})}
    )
