import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf.rules.table import RULES
from tests.truth import assert_close, normal

ROWS = normal(11, 2) * [1, 3]
OPTIONS = ["--loss=loss", "--constant=training=false"]


@pytest.fixture
def measure(command, checkpoint, tmp_path):
    def run(*options, fails=False, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        files = [f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out/result"]
        return command("spectrum", checkpoint, *files, *options, fails=fails)

    return run


@pytest.mark.parametrize(
    ("name", "options"), [("x", []), ("data/x:0", ["--batch_size=4", "--no_layers"])]
)
def test_a_table_json_and_a_picture(measure, tmp_path, name, options):
    printed = measure(*OPTIONS, *options, **{name: ROWS}, y=np.zeros(11, int), notes=np.ones(3))
    truth, found = ROWS.T @ ROWS / 11, json.loads((tmp_path / "out" / "result.json").read_text())
    assert_close(found["eigenvalues"], np.linalg.eigvalsh(truth)[::-1], 1e-5)
    assert found["trace"]["value"] == pytest.approx(np.trace(truth), rel=1e-5)
    assert found["loss"] == pytest.approx(np.mean((ROWS @ [1, 2]) ** 2) / 2, rel=1e-5)
    assert list(found["layers"]) == ([] if options else ["layer"])
    assert f"{found['eigenvalues'][0]:.4g}" in printed.splitlines()[-3]
    assert "does not use the arrays notes" in printed
    assert (tmp_path / "out" / "result.png").read_bytes().startswith(b"\x89PNG")


def test_anything_ambiguous_or_wrong_gets_one_line(measure):
    good = {"x": ROWS, "y": np.zeros(11)}
    for message, options, arrays in (
        ("needs y:0", OPTIONS, {"x": ROWS, "labels": np.zeros(11)}),
        ("needs training:0", OPTIONS[:1], good),
        ("are all for data/x", OPTIONS, {**good, "data/x": ROWS}),
        ("has shape", OPTIONS, {**good, "x": ROWS.T}),
        ("Incompatible shapes", OPTIONS, {**good, "y": np.zeros(5)}),
        ("equally many rows", [*OPTIONS, "--batch_size=2"], {**good, "y": np.zeros(5)}),
        ("not finite", OPTIONS, {**good, "x": ROWS * np.nan}),
        ("Did you mean loss", ["--loss=los"], good),
        ("must be one number", ["--loss=data/x"], good),
        ("Choose from ['layer/w']", [*OPTIONS, "--variables=conv"], good),
        ("Python objects", OPTIONS, {**good, "y": np.array([None])}),
    ):
        assert message in measure(*options, fails=True, **arrays)


def test_no_number_is_printed_before_the_check_passes(command, tmp_path, monkeypatch):
    with tf.Graph().as_default(), tf.Session() as session:
        w, x = tf.Variable([[2.0, 0], [0.5, 3]]), tf.placeholder(tf.float32, [], "x")
        tf.reduce_sum(tf.linalg.cholesky(x * w), name="loss")
        session.run(w.initializer)
        tf.train.Saver().save(session, str(tmp_path / "model"))
    np.savez(tmp_path / "data.npz", x=1.0)
    options = [tmp_path, "--loss=loss", f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out"]
    monkeypatch.delitem(RULES, "Cholesky")
    assert "at fault is Cholesky op" in command("spectrum", *options, fails=True)
    assert not (tmp_path / "out.json").exists()
    command("spectrum", *options, "--no_check")
    assert (tmp_path / "out.json").exists()


def test_batch_size_never_changes_the_loss(command, tmp_path, monkeypatch):
    with tf.Graph().as_default(), tf.Session() as session:
        x, w = tf.placeholder(tf.float32, [None], "x"), tf.Variable(1.0)
        squares, mask = (w * x) ** 2, tf.cast(x > 1, tf.float32)
        masked = tf.reduce_sum(mask * squares) / tf.reduce_sum(mask)
        tf.identity(tf.reduce_sum(squares) + masked + w**2, "mixed")
        tf.reduce_max(squares, name="largest")
        session.run(w.initializer)
        tf.train.Saver().save(session, str(tmp_path / "run" / "model"))
    np.savez(tmp_path / "data.npz", x=[1.0, 2, 3, 4])

    def top(*options, fails=False):
        files = f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out", "--top_only"
        printed = command("spectrum", tmp_path / "run", *files, *options, fails=fails)
        return printed if fails else json.loads((tmp_path / "out.json").read_text())["eigenvalues"]

    assert_close(top("--loss=mixed", "--batch_size=2"), [60 + 58 / 3 + 2])
    assert "Max op 'largest'" in top("--loss=largest", "--batch_size=2", fails=True)
    assert_close(top("--loss=largest", "--batch_size=2", "--reduction=mean"), [20])
    monkeypatch.setattr("hvp_tf.cli.cutting.most_rows", lambda *_: 3)
    assert_close(top("--loss=mixed") + top("--loss=largest"), [60 + 58 / 3 + 2, 32])


@pytest.mark.parametrize(("weight", "zeros"), [(0.0, 0), (1.0, 16)])
def test_zeros_do_not_hide_that_rows_interact(command, tmp_path, weight, zeros):
    with tf.Graph().as_default(), tf.Session() as session:
        x, w = tf.placeholder(tf.float32, [None], "x"), tf.Variable(weight)
        others = tf.gather(w * x, tf.size(x) - 1 - tf.range(tf.size(x)))
        tf.reduce_mean(w * x * others, name="loss")
        session.run(w.initializer)
        tf.train.Saver().save(session, str(tmp_path / "run" / "model"))
    np.savez(tmp_path / "data.npz", x=np.r_[np.zeros(zeros), np.arange(40.0)])
    options = f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out", "--batch_size=8"
    printed = command("spectrum", tmp_path / "run", "--loss=loss", *options, fails=True)
    assert "may change the loss" in printed
