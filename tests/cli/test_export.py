import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import export

ENDS = ["--input", "rows=data/x", "--output=prediction:0", "--constant", "training=False"]


@pytest.mark.parametrize("name", ["", "model-7", "model-7.meta", "model-7.data-00000-of-00001"])
def test_exports_from_any_name_of_a_checkpoint(command, checkpoint, tmp_path, name):
    np.savez(tmp_path / "samples.npz", rows=np.ones((3, 2)))
    command(
        "export", checkpoint / name, tmp_path / "a.pb", *ENDS, "--samples", tmp_path / "samples.npz"
    )
    assert export.load(tmp_path / "a.pb")(rows=[[3, 4]])["prediction"] == [11]


def test_inspects_a_checkpoint_and_its_exports(command, checkpoint, tmp_path):
    def lines(path):
        return [" ".join(line.split()) for line in command("inspect", path).splitlines()]

    expected = {"data/x [None, 2] float32", "loss [] float32", "prediction [None] float32"}
    assert {*expected, "layer/w [2] float32", "Variables (8 values):"} <= set(lines(checkpoint))
    for name, kind in (("a.pbtxt", "frozen graph"), ("folder", "SavedModel")):
        command("export", checkpoint, tmp_path / name, *ENDS)
        first, *rest = lines(tmp_path / name)
        assert f"{kind}, " in first
        assert [line for line in rest if "[" in line] == [
            "rows [None, 2] float32",
            "prediction [None] float32",
            "layer/w [2] float32",
        ]


def test_likely_outputs_are_the_networks_and_not_ours(command, session, tmp_path):
    def listed():
        tf.train.Saver().save(session, str(tmp_path / "model"))
        lines = command("inspect", tmp_path).partition("Variables")[0].splitlines()
        return {line.split()[0] for line in lines if line.startswith(" ")}

    x = tf.placeholder(tf.float32, [None, 2], "x")
    with tf.variable_scope("policy"):
        w = tf.get_variable("w", initializer=[[1.0], [2.0]])
        mean = tf.tanh(x @ w)
    loss = tf.reduce_mean(mean, name="loss")
    distance = tf.reduce_mean((mean - tf.stop_gradient(mean)) ** 2, name="distance")
    hvp_tf.initialize_uninitialized()
    before = listed()
    assert {"x", "policy/Tanh", "loss", "distance"} <= before
    assert "policy/matmul" not in before
    feeds = [{x: [[0.1, 0.2]]}, {x: [[0.3, 0.1]]}]
    hvp_tf.TrustRegion(loss, distance, [w], max_constraint=0.01).step(feeds)
    hvp_tf.Hessian(loss, [w]).bind(feeds) @ np.eye(2)
    assert any(op.name.startswith("step") for op in session.graph.get_operations())
    assert listed() == before


def test_mistakes_get_one_line(command, checkpoint, tmp_path):
    def error(*options, source=checkpoint):
        return command("export", source, tmp_path / "a.pb", *options, fails=True)

    assert "Did you mean prediction" in error("--output=predictions")
    assert "data/x" in error("--input=x", "--output=loss")
    assert "['training']" in error(*ENDS[:3])
    assert "TENSOR=VALUE" in error(*ENDS[:3], "--constant=training")
    assert "no checkpoint" in error(*ENDS, source=tmp_path / "absent")
    np.savez(tmp_path / "objects.npz", rows=np.array([{}], object))
    assert "Python objects" in error(*ENDS, "--samples", tmp_path / "objects.npz")
    assert "not a whole .npz" in error(*ENDS, "--samples", checkpoint / "checkpoint")
    assert "is damaged, or is not" in command("inspect", checkpoint / "checkpoint", fails=True)
    for suffix in ("data-00000-of-00001", "index", "meta"):
        file = checkpoint / f"model-7.{suffix}"
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        assert "is damaged" in error(*ENDS)
        assert "is damaged" in command("inspect", checkpoint, fails=True)
        file.write_bytes(whole)
    file.unlink()
    assert "no .meta file" in error(*ENDS)
    assert not (tmp_path / "a.pb").exists()


@pytest.mark.slow
def test_tensorflow_adds_nothing_to_the_line(checkpoint):
    (checkpoint / "model-7.index").write_text("cut")
    arguments = [sys.executable, "-m", "hvp_tf", "export", str(checkpoint), "a.pb", *ENDS]
    result = subprocess.run(
        ["env", "-u", "TF_CPP_MIN_LOG_LEVEL", *arguments], capture_output=True, check=False
    )
    # No setting silences oneDNN's notice, on the processors where that is on.
    lines = [n for n in result.stderr.splitlines() if not re.search(b"oneDNN|InitializeLog", n)]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr


def test_no_export_writes_over_its_source(command, checkpoint, tmp_path):
    trained, frozen = tmp_path / "trained", tmp_path / "a.pb"
    with tf.Graph().as_default(), tf.Session() as session:
        x, w = tf.placeholder(tf.float32, [None]), tf.Variable(2.0)
        session.run(w.initializer)
        tf.saved_model.simple_save(session, str(trained), {"x": x}, {"y": w * x})
    command("export", trained, frozen)
    (tmp_path / "link").symlink_to(trained)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for source, target, *options in [
        (trained, f"{trained}/"),
        (trained, tmp_path / "link"),
        (trained / "saved_model.pb", trained / "variables" / ".." / "saved_model.pb"),
        (frozen, frozen, "--output=y"),
        (checkpoint, checkpoint / "model-7.index", "--format=frozen", *ENDS),
    ]:
        assert "would destroy" in command("export", source, target, *options, fails=True)
    assert before == {path: path.read_bytes() for path in before}
    command("export", checkpoint, checkpoint / "model-7.pb", *ENDS)
