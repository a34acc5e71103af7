""".keras files, and SavedModels of TensorFlow 2."""

import json

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from tests.eager.support import needs_eager
from tests.truth import assert_close, normal

pytestmark = needs_eager
X, Y = normal(12, 3, dtype=np.float32), np.arange(12) % 2
# Of the mean squared error of a linear model, with a bias.
EIGENVALUES = np.linalg.eigvalsh(np.c_[X, np.ones(12)].T @ np.c_[X, np.ones(12)] / 6)[::-1]


@pytest.fixture
def keras():
    import keras

    return keras


@pytest.fixture
def measure(command, tmp_path):
    def run(path, *options, fails=False, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        files = f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out"
        printed = command("spectrum", path, *files, *options, fails=fails)
        return printed if fails else json.loads((tmp_path / "out.json").read_text())

    return run


def test_a_keras_file(keras, measure, command, tmp_path):
    inputs = [keras.Input((2,), name="left"), keras.Input((1,), name="right")]
    output = keras.layers.Dense(1, name="price")(keras.layers.Concatenate()(inputs))
    model, path = keras.Model(inputs, output), tmp_path / "my [model].keras"
    model.save(path)
    arrays = {"left": X[:, :2], "right": X[:, 2:], "y": Y}
    assert "saved with no loss" in measure(path, fails=True, **arrays)
    assert "no loss 'msd'" in measure(path, "--loss=msd", fails=True, **arrays)
    found = measure(path, "--loss=mse", "--top_only", "--variables=price/k", **arrays)
    assert_close(found["eigenvalues"], np.linalg.eigvalsh(X.T @ X / 6)[::-1], 1e-4)

    model.compile(loss="mse")
    model.save(path)
    assert "['left', 'right']" in measure(path, fails=True, x=X, y=Y)
    found = measure(path, "--batch_size=5", left=X[:, :2], right=X[:, 2:], price=Y)
    assert_close(found["eigenvalues"], EIGENVALUES, 1e-4)
    assert_close(found["loss"], model.evaluate([X[:, :2], X[:, 2:]], Y, verbose=0), 1e-5)
    assert list(found["layers"]) == ["price"]
    listed = " ".join(command("inspect", path).split())
    assert "right [None, 1] float32 Outputs: price [None, 1]" in listed
    assert "(4 values): price/kernel [3, 1]" in listed
    assert "model.export" in command("export", path, tmp_path / "a.pb", fails=True)


def test_a_file_runs_no_code_and_damage_is_named(keras, command, tmp_path):
    path = tmp_path / "model.keras"
    keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: 2 * x)]).save(path)
    assert "runs no other code" in command("inspect", path, fails=True)
    path.write_bytes(path.read_bytes()[:-100])
    assert "damaged" in command("inspect", path, fails=True)
    assert "No such file" in command("inspect", tmp_path / "other.keras", fails=True)


@pytest.mark.slow
def test_a_saved_model(measure, command, tmp_path):
    module, path = tf.Module(), tmp_path / "saved"
    module.w, module.b = tf.Variable([[1.0], [2], [3]], name="w"), tf.Variable(1.0, name="b")
    module.scale = tf.Variable(1.0, trainable=False)
    rows, targets = tf.TensorSpec([None, 3], name="rows"), tf.TensorSpec([None], name="targets")
    predict = tf.function(lambda rows: {"out": module.scale * rows @ module.w + module.b}, [rows])

    @tf.function(input_signature=[rows, targets])
    def train(rows, targets):
        return {"loss": tf.reduce_mean((predict(rows)["out"][:, 0] - targets) ** 2)}

    tf.saved_model.save(module, str(path), {"serving_default": predict, "train": train})
    listed = " ".join(command("inspect", path).split())
    assert "Outputs: out [None, 1] float32 train/loss [] float32 Variables: w [3, 1]" in listed
    for options, arrays in [
        (["--loss=train/loss", "--batch_size=5"], {"rows": X, "targets": Y}),
        (["--loss=mse", "--top_only"], {"x": X.astype(np.float64), "y": Y[:, None]}),
    ]:
        assert_close(measure(path, *options, **arrays)["eigenvalues"], EIGENVALUES, 1e-4)
    assert "train/loss" in measure(path, fails=True, x=X)
    assert "['y']" in measure(path, "--loss=mse", fails=True, x=X)

    for name, options in [("rows", []), ("x", ["--input=x=rows", "--output=out"])]:
        command("export", path, tmp_path / "model.pb", *options)
        exported = hvp_tf.export.load(tmp_path / "model.pb")
        assert_close(exported(**{name: X})["out"], X @ [[1], [2], [3]] + 1)


def test_eager_code_is_told_a_route_that_works(keras, command, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    module = tf.Module()
    module.w = tf.Variable(np.ones((3, 1), np.float32))

    def save(x, y):
        with pytest.raises(hvp_tf.HvpError, match="model.export.*saved_model.save.*hvp-tf export"):
            hvp_tf.export.save(tmp_path / "model.pb", {"x": x}, {"y": y})

    save(tf.constant(X), model(X))
    save(model.inputs[0], model.outputs[0])
    tf.function(lambda x: save(x, x @ module.w), autograph=False)(X)
    model.export(tmp_path / "keras")
    predict = tf.function(lambda x: x @ module.w, [tf.TensorSpec([None, 3])])
    tf.saved_model.save(module, str(tmp_path / "module"), predict)
    for folder in ("keras", "module"):
        command("export", tmp_path / folder, tmp_path / "model.pb")
        exported = hvp_tf.export.load(tmp_path / "model.pb")
        (found,) = exported(**dict.fromkeys(exported.inputs, X)).values()
        assert_close(found, X.sum(1, keepdims=True), 1e-5)

    values = next(tmp_path.glob("module/variables/*.data-*"))
    values.write_bytes(values.read_bytes()[:20])
    for name, *options in (["inspect"], ["spectrum", "--loss=mse", f"--out={tmp_path}/out"]):
        assert "is damaged" in command(name, tmp_path / "module", *options, fails=True)


def test_logits_are_not_taken_for_probabilities(keras, measure, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, kernel_initializer="ones")])
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved", verbose=False)
    loss = "--loss=sparse_categorical_crossentropy"
    for name in ("model.keras", "saved"):
        assert f"use {loss}_from_logits" in measure(tmp_path / name, loss, fails=True, x=X, y=Y)
    found = measure(tmp_path / "saved", f"{loss}_from_logits", "--top_only", "--top=1", x=X, y=Y)
    assert_close(found["eigenvalues"], EIGENVALUES[:1] / 4, 1e-4)
