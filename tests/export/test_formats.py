"""Each format, in a fresh process, on its own runtime."""

import pathlib
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import export
from tests.export import models
from tests.truth import IS_TF1, assert_close, initialize

ELSEWHERE = pathlib.Path(__file__).with_name("elsewhere.py")
CURRENT_PYTHON = pathlib.Path(__file__).parents[2] / ".venv" / "bin" / "python"


def write(folder, name, arguments, *, tested=True):
    """Leaves the export with other inputs than those that `save` saw, and the session's outputs."""
    samples = arguments["samples"]
    export.save(folder / name, **{**arguments, "samples": samples if tested else None})
    dtypes = {n: tensor.dtype.as_numpy_dtype for n, tensor in arguments["inputs"].items()}
    inputs = {n: np.array(value[:1:-1], dtypes[n]) for n, value in samples.items()}
    np.savez(folder / f"{name}.inputs.npz", **inputs)
    np.savez(folder / f"{name}.expected.npz", **models.live(arguments, inputs))


def run_elsewhere(folder, python=sys.executable):
    output = subprocess.check_output([str(python), "-I", str(ELSEWHERE), str(folder)], text=True)
    assert len(output.split()) == len(list(folder.glob("*.inputs.npz")))


@pytest.mark.slow
def test_every_format_matches_the_session(session, tmp_path):
    # Both networks in one file, since each conversion starts a process.
    mlp = models.mlp()
    with tf.variable_scope("second"):
        conv_net = models.conv_net()
    both = {key: {**mlp[key], **conv_net[key]} for key in mlp}
    for suffix in (".pb", "", ".tflite", ".onnx"):
        write(tmp_path, f"model{suffix}", both, tested=suffix != ".onnx")
        model = export.load(tmp_path / f"model{suffix}")
        assert model.inputs["images"] == export.Port((None, 6, 6, 2), np.dtype("float32"))
        for name, value in models.live(both, both["samples"]).items():
            assert_close(model(**both["samples"])[name], value, 1e-5)
    run_elsewhere(tmp_path)


@pytest.mark.skipif(not IS_TF1, reason="TensorFlow 1.15 writes, and the current one reads.")
@pytest.mark.skipif(not CURRENT_PYTHON.exists(), reason="`make test` installs the reader.")
def test_what_the_old_line_wrote_loads_in_the_current_one(tmp_path):
    for model in (models.mlp, models.conv_net, models.recurrent):
        with tf.Graph().as_default(), tf.Session():
            arguments = model()
            for suffix in (".pb", ""):
                write(tmp_path, model.__name__ + suffix, arguments)
    run_elsewhere(tmp_path, CURRENT_PYTHON)


@pytest.mark.slow
def test_a_converters_limit_is_named_and_the_old_file_stays(session, tmp_path):
    x = tf.placeholder(tf.float32, [2, 2])
    initialize()
    path = tmp_path / ("model.tflite" if IS_TF1 else "model.onnx")
    path.write_text("old")
    with pytest.raises(export.ExportError, match="no counterpart.* Cholesky. A frozen graph"):
        export.save(path, {"x": x}, {"y": tf.linalg.cholesky(x)})
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]
