"""Keras's files from any release: sound ones open, and none runs code."""

import importlib
import json
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from tests.eager.support import needs_eager
from tests.truth import IS_TF1, assert_close, normal

X, Y = normal(8, 3, dtype=np.float32), normal(8, 1, seed=1, dtype=np.float32)


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return pytest.importorskip(request.param)


def line(keras, path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.save(path)
    return model


def edit(path, change, training=False):
    """Of the config, or of the arguments of `compile`."""
    if path.suffix == ".h5":
        with importlib.import_module("h5py").File(path, "r+") as file:
            name = "training_config" if training else "model_config"
            config = json.loads(file.attrs[name])
            change(config)
            file.attrs[name] = json.dumps(config)
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    change(config["compile_config"] if training else config)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "config.json": json.dumps(config)}.items():
            archive.writestr(name, content)


@needs_eager
def test_an_hdf5_model_has_its_own_loss(keras, command, tmp_path):
    x = keras.Input((3,))
    output = keras.layers.Dense(1, use_bias=False)((x * 2 + x)[:, :2])
    model = keras.Model(x, output)
    model.compile("adam", ["mse"], loss_weights=[0.5])
    model.save(tmp_path / "model.h5")
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    files = f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out"
    command("spectrum", tmp_path / "model.h5", *files, "--top_only", "--no_check")
    found, rows = json.loads((tmp_path / "out.json").read_text()), 3 * X[:, :2]
    assert_close(found["loss"], np.mean((rows @ model.get_weights()[0] - Y) ** 2) / 2, 1e-5)
    assert_close(found["eigenvalues"], np.linalg.eigvalsh(rows.T @ rows / 8)[::-1], 1e-4)


@needs_eager
def test_any_name_opens_and_only_damage_is_called_so(keras, command, tmp_path, url):
    tf.io.gfile.makedirs(url)
    for name in ("a.keras", "a.h5"):
        model = line(keras, tmp_path / name)
        (tmp_path / f"{name}-link").symlink_to(tmp_path / name)
        tf.io.gfile.copy(str(tmp_path / name), f"{url}/old.keras", overwrite=True)
        for path in (tmp_path / f"{name}-link", f"{url}/old.keras"):
            assert "(4 values)" in command("inspect", path)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-2000])
        assert "is damaged" in command("inspect", tmp_path / name, fails=True)
    model.save_weights(tmp_path / "a.weights.h5")
    error = command("inspect", tmp_path / "a.weights.h5", fails=True)
    assert "no description of a model's layers" in error
    assert "damaged" not in error


@needs_eager
def test_an_initializer_under_its_name_of_keras_3_3(command, tmp_path):
    keras = pytest.importorskip("keras", "3")
    line(keras, tmp_path / "a.keras")
    old = {"module": "keras.initializers", "class_name": "OrthogonalInitializer"}
    old.update(config={"gain": 1.0, "seed": None}, registered_name=None)
    edit(tmp_path / "a.keras", lambda c: last_layer(c).update(kernel_initializer=old))
    assert "(4 values)" in command("inspect", tmp_path / "a.keras")


def last_layer(config):
    return config["config"]["layers"][-1]["config"]


def entry(module, name, config, registered=None):
    return {"module": module, "class_name": name, "config": config, "registered_name": registered}


def layer(name, **config):
    return {"class_name": name, "config": {"name": "added", **config}}


@needs_eager
@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_nothing_that_a_file_names_is_run(keras, suffix, command, tmp_path, monkeypatch):
    marker, path = tmp_path / "marker", tmp_path / f"model.{suffix}"
    (tmp_path / "marking.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "marking", raising=False)
    line(keras, path)
    whole = path.read_bytes()
    for added in (
        entry("marking", "Dense", {"units": 1}),
        layer("Dense", units=1, activation=entry("marking", "function", "relu", "mine")),
        layer("Dense", units=1, kernel_initializer=entry("marking", "Mine", {}, "Mine")),
        layer("Dense", units=1, kernel_initializer=entry("marking", "__slice__", {}, "Mine")),
        layer("Activation", activation=entry("builtins", "function", "relu", "print")),
        layer("Lambda", function=entry("keras.utils", "function", "set_random_seed")),
        layer("TFOpLambda", function="io.write_file"),
        layer("TensorFlowOpLayer", node_def={"op": "WriteFile"}),
        entry("keras.layers", "TFSMLayer", {"filepath": str(tmp_path)}),
    ):
        path.write_bytes(whole)
        edit(path, lambda config, added=added: config["config"]["layers"].append(added))
        error = command("inspect", path, fails=True)
        assert not marker.exists()
        assert "runs no other code" in error

    marks = eval(f"lambda x: (open({str(marker)!r}, 'w').close(), x)[1]")  # With no closure.
    for arguments in ([marks], [keras.activations.relu, marks]):  # The function, and the shape's.
        if arguments[1:] and keras.__version__ < "3" and suffix == "keras":
            continue  # It cannot write this one.
        keras.Sequential([keras.Input((3,)), keras.layers.Lambda(*arguments)]).save(path)
        marker.unlink(missing_ok=True)
        error = command("inspect", path, fails=True)
        assert not marker.exists()
        assert "runs no other code" in error

    path.write_bytes(whole)
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    options = f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out", "--top_only", "--no_check"
    for loss in ("mine", entry("marking", "Mine", {}, "Mine")):
        edit(path, lambda config, loss=loss: config.update(loss=loss), training=True)
        assert "Name a loss with --loss" in command("spectrum", path, *options, fails=True)
    assert "(4 values)" in command("inspect", path)
    assert not marker.exists()


@pytest.mark.skipif(not IS_TF1, reason="TensorFlow 2 opens it.")
def test_the_old_line_says_what_an_hdf5_model_needs(command, session, tmp_path):
    line(tf.keras, str(tmp_path / "model.h5"))
    assert "need TensorFlow 2" in command("inspect", tmp_path / "model.h5", fails=True)
