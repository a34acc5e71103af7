"""The time and memory that the top eigenvalue of slim's ResNet-50 takes."""

from __future__ import annotations

import time
from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import hvp_tf
from benchmarks.peer import peak_mebibytes
from legacy_compat import slim
from legacy_compat.slim.nets import resnet_v2

flags.DEFINE_integer("batch", 4, "Random images.")
flags.DEFINE_integer("side", 224, "Their height and width.")


def main(_: Sequence[str]) -> None:
    shape, random = (
        [flags.FLAGS.batch, flags.FLAGS.side, flags.FLAGS.side, 3],
        np.random.RandomState(0),
    )
    with tf.Graph().as_default(), tf.Session():
        tf.set_random_seed(0)
        images = tf.placeholder(tf.float32, shape)
        with slim.arg_scope(resnet_v2.resnet_arg_scope()):
            logits = tf.reshape(
                resnet_v2.resnet_v2_50(images, 1000, is_training=True)[0], [-1, 1000]
            )
        loss = tf.losses.sparse_softmax_cross_entropy(random.randint(1000, size=shape[0]), logits)
        hvp_tf.initialize_uninitialized()
        began = time.perf_counter()
        bound = hvp_tf.Hessian(loss, tf.trainable_variables()).bind({images: random.randn(*shape)})
        ready = time.perf_counter()
        values, vectors = hvp_tf.spectrum.eigenpairs(bound)
        found = time.perf_counter()
        residual = np.linalg.norm((bound @ vectors - vectors * values).astype(np.float64))
    print(f"TensorFlow {tf.__version__}, {bound.shape[0]:,} parameters, images {shape}.")
    print(
        f"Top eigenvalue {values[0]:.6g}, with a relative residual of {residual / values[0]:.0e}."
    )
    print(f"Building and binding {ready - began:.0f} s, solving {found - ready:.0f} s.")
    print(f"Peak memory {peak_mebibytes() / 1024:.1f} GiB.")


if __name__ == "__main__":
    app.run(main)
