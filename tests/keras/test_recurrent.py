"""Keras's recurrent layers have their loops opened, and the right product."""

import numpy as np
import pytest

import hvp_tf
from benchmarks.spellings import KERAS_FAMILIES, WORDS
from tests import truth
from tests.autodiff.test_sequences import has_loop_of_ours
from tests.keras.random_models import in_float64

MODELS = {f"{kind}, {name}": m for kind, each in KERAS_FAMILIES.items() for name, m in each.items()}


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_layer(keras, name):
    words = np.int32(np.arange(1, 10).reshape(3, 3) % WORDS)
    with in_float64(keras):
        model = MODELS[name](keras, 3)
        bound = hvp_tf.keras.bind(model, words, np.ones([3, 1]), loss="mse")
        params = hvp_tf.FlatParams(model.trainable_variables)

        def loss(flat):
            params.set(flat)
            return np.mean((np.asarray(model(words)) - 1) ** 2)

        u, v = truth.normal(2, params.size) / 9
        found = u @ (bound @ v)
        truth.assert_close(found, truth.bend(loss, params.get(), u, v, 1e-2), 1e-4)
    operator = bound.binding[0]
    with operator.params.graph.as_default():
        assert has_loop_of_ours(operator)
