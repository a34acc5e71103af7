"""Small float64 models, each a network and a head, that every operator is tested on."""

import tensorflow.compat.v1 as tf

from tests.truth import normal, weights


def dense(x, width):
    return tf.nn.bias_add(tf.matmul(x, weights(int(x.shape[-1]), width)), weights(width))


def classify(logits):
    labels = [index % int(logits.shape[1]) for index in range(int(logits.shape[0]))]
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_mean(losses)


def regress(outputs):
    return tf.reduce_mean(tf.square(outputs - normal(*outputs.shape.as_list(), seed=3)))


def mlp():
    return dense(tf.tanh(dense(tf.constant(normal(5, 2)), 2)), 3), classify


def shared_weights_and_skip():
    matrix, gain = weights(3, 3), weights()
    hidden = tf.sigmoid(tf.matmul(normal(4, 3), matrix))
    return tf.matmul(hidden, matrix, transpose_b=True) * gain + hidden, regress


def embedding():
    rows = tf.nn.embedding_lookup(weights(4, 2), [[1, 1], [3, 0], [1, 3]])
    return dense(tf.nn.softplus(tf.reduce_mean(rows, axis=1)), 2), classify


def convolution():
    maps = tf.nn.conv2d(normal(3, 4, 4, 1), weights(2, 2, 1, 2), [1, 1, 1, 1], "VALID")
    return dense(tf.reduce_logsumexp(tf.tanh(maps), axis=[1, 2]), 2), classify


def layer_norm():
    hidden = dense(tf.constant(normal(4, 2)), 3)
    mean, variance = tf.nn.moments(hidden, [1], keep_dims=True)
    return (hidden - mean) * tf.rsqrt(variance + 0.1) * weights(3), regress


def recurrent():
    matrix = weights(2, 2)
    inputs = tf.einsum("tbi,io->tbo", tf.constant(normal(3, 4, 2)), weights(2, 2))
    states = tf.scan(lambda state, x: tf.tanh(tf.matmul(state, matrix) + x), inputs)
    return tf.reshape(states, [12, 2]), classify


MODELS = [mlp, shared_weights_and_skip, embedding, convolution, layer_norm, recurrent]
