"""A refusal names a line that the user wrote."""

import re

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from tests.eager.support import needs_eager

pytestmark = needs_eager


@pytest.mark.parametrize("is_own_layer", [False, True])
def test_a_refusal_from_a_keras_model(keras, is_own_layer):
    def quantised(x):
        return tf.quantization.fake_quant_with_min_max_args(x)

    function = quantised if is_own_layer else tf.quantization.fake_quant_with_min_max_args
    layers = [keras.Input([1]), keras.layers.Dense(1), keras.layers.Lambda(function)]
    model = keras.Sequential(layers)
    model.compile(loss="mse")
    with pytest.raises(hvp_tf.UnsupportedOpError) as caught:
        hvp_tf.keras.bind(model, np.ones((2, 1)), np.ones((2, 1)))
    path, line = re.search(r"created at (.*?):(\d+)\)", str(caught.value)).groups()
    assert path == __file__
    assert int(line) == (
        quantised.__code__.co_firstlineno + 1 if is_own_layer else caught.tb.tb_lineno
    )
