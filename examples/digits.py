"""scikit-learn's 8×8 digits, and a small network to read them."""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

import hvp_tf
from legacy_compat import slim

TRAINING_ROWS = 1400


def load() -> tuple[np.ndarray, np.ndarray]:
    """Images in [0, 1] and their labels, shuffled. The first `TRAINING_ROWS` are for training."""
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    return (digits.images[order, :, :, None] / 16).astype(np.float32), digits.target[order]


class Classifier:
    def __init__(self, *, convolutional: bool, weight_decay: float = 0.0) -> None:
        self.images = tf.placeholder(tf.float32, [None, 8, 8, 1], name="images")
        self.labels = tf.placeholder(tf.int64, [None], name="labels")
        features = self.images
        if convolutional:
            features = slim.conv2d(features, 8, 3, scope="conv1")
            features = slim.conv2d(features, 16, 3, stride=2, scope="conv2")
        features = tf.reshape(features, [-1, features.shape[1:].num_elements()])
        hidden = slim.fully_connected(features, 32, tf.tanh, scope="hidden")
        self.logits = slim.linear(hidden, 10, scope="logits")
        self.params = hvp_tf.FlatParams(tf.trainable_variables())
        self.losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=self.labels, logits=self.logits
        )
        decay = weight_decay * tf.add_n([tf.nn.l2_loss(variable) for variable in self.params])
        self.loss = tf.add(tf.reduce_mean(self.losses), decay, name="loss")

    def feed(self, images: np.ndarray, labels: np.ndarray) -> dict[tf.Tensor, np.ndarray]:
        return {self.images: images, self.labels: labels}
