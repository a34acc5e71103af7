import numpy as np
import pytest
import tensorflow as tf

from tests.truth import IS_TF1, normal

needs_eager = pytest.mark.skipif(IS_TF1, reason="TensorFlow 1 is not eager")


class Regression:
    """tanh(x·w + b), whose derivatives are known in closed form."""

    def __init__(self, rows=10):
        self.w, self.b = tf.Variable(normal(3, seed=1)), tf.Variable(np.float64(0.2))
        self.variables = [self.w, self.b]
        self.x, self.y, self.traces = normal(rows, 3), normal(rows, seed=2), 0

    def outputs(self, x, y):
        return tf.tanh(tf.linalg.matvec(x, self.w) + self.b)

    def losses(self, x, y):
        return tf.square(self.outputs(x, y) - y) / 2

    def loss(self, x, y):
        self.traces += not tf.executing_eagerly()
        return tf.reduce_mean(self.losses(x, y))

    def truth(self, x=None, y=None):
        x, y = (self.x, self.y) if x is None else (x, y)
        x = np.c_[x, np.ones(len(x))]
        out = np.tanh(x @ np.r_[self.w.numpy(), self.b.numpy()])
        jacobian = (1 - out**2)[:, None] * x
        gradients, gauss_newton = (out - y)[:, None] * jacobian, jacobian.T @ jacobian / len(x)
        return {
            "jacobian": jacobian,
            "gradients": gradients,
            "gauss_newton": gauss_newton,
            "empirical_fisher": gradients.T @ gradients / len(x),
            "hessian": gauss_newton - 2 * (out[:, None] * gradients).T @ x / len(x),
        }


def flat(parts):
    return tf.concat([tf.reshape(tf.convert_to_tensor(part), [-1]) for part in parts], 0)


def taped_product(loss, variables, v):
    """H·v by nested tapes."""
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            value = loss()
        gradient = flat(inner.gradient(value, variables, unconnected_gradients="zero"))
        slope = tf.reduce_sum(gradient * tf.cast(v, gradient.dtype))
    return flat(outer.gradient(slope, variables, unconnected_gradients="zero"))
