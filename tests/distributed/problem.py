"""A small float64 policy problem, and the rows that each worker gets."""

import numpy as np
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.models import dense
from tests.truth import normal, variable


class Problem:
    def __init__(self, hidden_cost=0.0, exact=False, **options):
        self.x = tf.placeholder(tf.float64, [None, 3])
        self.gains = tf.placeholder(tf.float64, [None, 4])
        self.shift = variable([0.1, -0.2, 0.3], name="shift", trainable=False)
        log_p = tf.nn.log_softmax(dense(tf.tanh(dense(self.x - self.shift, 5)), 4))
        old = tf.stop_gradient(log_p)
        self.loss = -tf.reduce_mean(tf.reduce_sum(tf.exp(log_p) * self.gains, axis=1))
        kl = tf.reduce_sum(tf.exp(old) * (old - log_p), axis=1)
        # The second term has no curvature, so only the line search finds it.
        self.kl = tf.reduce_mean(kl + hidden_cost * kl**2)
        self.params = hvp_tf.FlatParams(tf.trainable_variables())
        options.setdefault("damping", 0.1)
        if exact:  # One route builds in half the time of two.
            options["curvature"] = hvp_tf.Hessian(self.kl, self.params)
        self.region = hvp_tf.TrustRegion(self.loss, self.kl, self.params, **options)

    def feed(self, rows=slice(None), seed=0):
        return {
            self.x: normal(60, 3, seed=seed)[rows],
            self.gains: normal(60, 4, seed=seed + 1)[rows],
        }


def shard(cluster, ends=(7, 30)):
    """Unequal parts of the 60 rows."""
    return np.split(np.arange(60), ends[: cluster.num_workers - 1])[cluster.task_index]
