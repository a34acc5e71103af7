"""Three Keras models, each trained by `fit` on digits."""

import numpy as np
from sklearn.datasets import load_digits


def conv(keras, images, width):
    layers = keras.layers
    stack = [keras.Input((8, 8, 1))]
    for filters in (width, 2 * width):
        stack += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization()]
        stack += [layers.ReLU(), layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dropout(0.25), layers.Dense(10, "softmax")]
    return keras.Sequential(stack), images[..., None]


def transformer(keras, images, width):
    """An image's rows are its tokens."""
    layers, tokens = keras.layers, keras.Input((8, 8))
    h, dropout = layers.Dense(2 * width)(tokens), layers.Dropout(0.1)
    attended = layers.MultiHeadAttention(2, width, dropout=0.1)(h, h)
    h = layers.LayerNormalization()(h + dropout(attended))
    fed = layers.Dense(2 * width)(layers.Dense(4 * width, "gelu")(h))
    h = layers.LayerNormalization()(h + dropout(fed))
    outputs = layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(h))
    return keras.Model(tokens, outputs), images


def lstm(keras, images, width):
    """It reads the places of the darkest pixels: up to 20, padded with zeros."""
    places = [1 + np.flatnonzero(image > 0.7)[:20] for image in images]
    layers = keras.layers
    stack = [keras.Input((20,), dtype="int32"), layers.Embedding(65, width, mask_zero=True)]
    stack += [layers.LSTM(2 * width), layers.Dense(10, "softmax")]
    return keras.Sequential(stack), np.int32([np.pad(p, (0, 20 - len(p))) for p in places])


MODELS = {"conv": conv, "transformer": transformer, "lstm": lstm}


def trained(name, keras, *, rows, width, epochs):
    """The model, and its x and y."""
    keras.utils.set_random_seed(0)
    digits = load_digits()
    model, x = MODELS[name](keras, np.float32(digits.images[:rows] / 16), width)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy())
    model.fit(x, digits.target[:rows], epochs=epochs, verbose=0)
    return model, x, digits.target[:rows]
