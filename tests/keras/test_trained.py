"""Three kinds of network, trained by fit, against nested tapes."""

import json

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from benchmarks.keras_models import MODELS, trained
from hvp_tf import cli, spectrum
from tests.eager.support import taped_product
from tests.truth import assert_close, normal

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("name", MODELS)
def test_products_and_eigenvalues_by_the_call_and_from_a_file(name, keras, tmp_path):
    model, x, y = trained(name, keras, rows=48, width=3, epochs=5)
    state = [variable.numpy() for variable in model.variables]

    def product(v, training=False):
        def loss():
            return model.compute_loss(x, tf.constant(y), model(x, training=training))

        return taped_product(loss, model.trainable_variables, v)

    bound, in_training = (hvp_tf.keras.bind(model, x, y, training=t) for t in (False, True))
    bound.tune()
    v = normal(bound.shape[0])
    found = in_training @ v
    assert_close(in_training @ (2 * v), 2 * found)
    assert all(np.array_equal(*pair) for pair in zip(state, model.variables))

    traced = tf.function(product, [tf.TensorSpec([None], tf.float32)])
    matrix = np.array([traced(row) for row in np.eye(len(v), dtype=np.float32)])
    expected = np.linalg.eigvalsh(matrix)[-3:]
    assert_close(bound @ v, matrix @ v, 1e-4)
    assert_close(spectrum.eigenpairs(bound, 3)[0], expected, 1e-4)
    in_function = tf.function(
        lambda x, y: hvp_tf.hvp(model.compute_loss(x, y, model(x)), model.trainable_variables, v)
    )
    assert_close(in_function(x, y).numpy(), matrix @ v, 1e-4)

    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    options = [f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out", "--top=3", "--top_only"]
    assert cli.main(["spectrum", f"{tmp_path}/model.keras", *options]) == 0
    assert_close(
        json.loads((tmp_path / "out.json").read_text())["eigenvalues"][::-1], expected, 1e-4
    )

    if keras.__name__ == "keras" or name == "lstm":  # Only Keras 3's masks follow from a state.
        assert_close(found, product(v, training=True).numpy(), 1e-4)
