import numpy as np

import hvp_tf
from hvp_tf import spectrum


def column(*values):
    return np.float32(values)[:, None]


def line(keras, loss="mse", kind=None, before=(), shape=(1,), **options):
    """One weight, which is 1."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)
    outputs = inputs = keras.Input(shape)
    for layer in (*before, dense):
        outputs = layer(outputs)
    model = (kind or keras.Model)(inputs, outputs)
    model.compile("sgd", loss)
    return model


def matrix_of(*arguments, **options):
    return np.squeeze(spectrum.dense(hvp_tf.keras.bind(*arguments, **options)))


def loss_of(bound):
    return spectrum.loss_along(bound, np.zeros(bound.shape[0]), [0])[0, 0]


def batch_count(bound):
    return len(list(bound.binding.setting.feeds.feeds))
