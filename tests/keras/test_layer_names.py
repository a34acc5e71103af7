import numpy as np
import pytest

import hvp_tf
from hvp_tf import spectrum
from hvp_tf.keras.models import Weights
from tests.keras.support import column, line


def sizes(model, variables=None):
    found, weights = {}, Weights(model, variables)
    for name, variable in zip(weights.layers, weights):
        found[name] = found.get(name, 0) + variable.shape.num_elements()
    return found


def block_of(keras, parts, name, base=None):
    class Block(base or keras.layers.Layer):
        def __init__(self):
            super().__init__(name=name)
            self.parts = parts

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    return Block()


def test_inner_layers_with_one_name_have_their_own_blocks(keras):
    def scale(name, value):
        start = keras.initializers.Constant(value)
        return keras.layers.Dense(1, use_bias=False, kernel_initializer=start, name=name)

    inner = block_of(keras, [scale("d", 1), scale("d", 2), scale("d_1", 4)], "block")
    model = block_of(keras, [inner, scale("out", 0.5), scale("out", 0.25)], "model", keras.Model)
    model(column(1))
    bound = hvp_tf.keras.bind(model, column(1), column(0), loss="mse")
    # The weights' product is 1, so the curvature in each is 2 / w².
    truth = {"block/d": 2, "block/d_2": 0.5, "block/d_1": 0.125, "out": 8, "out_1": 32}
    assert {n: e.value for n, e in spectrum.layer_traces(bound).items()} == pytest.approx(truth)
    assert list(spectrum.layers(bound)) == list(truth)
    assert sizes(model, inner.parts[1].weights) == {"block/d_2": 1}


def test_attention_wrappers_and_shared_layers(keras):
    layers, inputs = keras.layers, keras.Input((3, 2))
    shared = layers.Dense(2, name="shared")
    x = layers.MultiHeadAttention(1, 2, name="attend")(shared(inputs), inputs)
    x = block_of(keras, [shared, layers.Dense(2, name="own")], "block")(x)
    x = layers.TimeDistributed(layers.Dense(1), name="each")(x)
    found = sizes(keras.Model(inputs, layers.SimpleRNN(1, name="rnn")(x)))
    parts = {f"attend/{name}": 6 for name in ("query", "key", "value", "attention_output")}
    assert found == {"shared": 6, **parts, "block/own": 6, "each": 3, "rnn": 3}


def test_the_callback_without_its_trace(keras):
    model, x = line(keras), column(1, 3)
    callback = hvp_tf.keras.CurvatureCallback(x, x, trace=False)
    history = model.fit(x, x, epochs=2, callbacks=[callback], verbose=0).history
    assert sorted(history) == ["loss", "sharpness"]
    assert history["sharpness"] == pytest.approx([2 * np.mean(x**2)] * 2)
