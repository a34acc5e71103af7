"""Paths as people write them, and the files that a command must leave alone."""

import json
import os
import zipfile

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import export
from hvp_tf.cli import arrays, subjects
from tests.cli.test_export import ENDS
from tests.cli.test_spectrum import OPTIONS, ROWS
from tests.export.test_urls import read
from tests.truth import assert_close

QUICK = [*OPTIONS, "--top_only", "--no_check"]
TRUTH = np.linalg.eigvalsh(ROWS.T @ ROWS / 11)[::-1]


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=ROWS, y=np.zeros(11), rows=ROWS)
    return tmp_path / "data.npz"


def simple_save(folder):
    with tf.Graph().as_default(), tf.Session() as session:
        x, w = tf.placeholder(tf.float32, [None], "x"), tf.Variable(np.float32([2] * 100))
        session.run(w.initializer)
        loss = tf.reduce_mean(w[0] * x, name="loss")
        tf.saved_model.simple_save(session, str(folder), {"x": x}, {"y": loss})


def test_every_path_may_be_a_url(command, checkpoint, data, url):
    tf.io.gfile.makedirs(f"{url}/run")
    for file in (*checkpoint.iterdir(), data):
        tf.io.gfile.copy(str(file), f"{url}/run/{file.name}")
    run = f"{url}/run"
    assert command("inspect", run).split(":")[-1] == command("inspect", checkpoint).split(":")[-1]
    command("export", run, f"{url}/saved", *ENDS, f"--samples={run}/data.npz")
    command("export", f"{url}/saved", f"{url}/a.pb")
    assert export.load(f"{url}/a.pb")(rows=[[3, 4]])["prediction"] == [11]
    assert f"{len(read(f'{url}/a.pb')):,} bytes" in command("inspect", f"{url}/a.pb")
    files = f"--data={run}/data.npz", f"--out={url}/new/out", f"--meta_graph={run}/model-7.meta"
    command("spectrum", f"{run}/model-7", *QUICK, *files)
    assert_close(json.loads(read(f"{url}/new/out.json"))["eigenvalues"], TRUTH, 1e-5)
    assert "would destroy" in command("export", f"{url}/saved", f"{run}/../saved/", fails=True)
    assert "not a whole .npz" in command("spectrum", run, f"--data={url}/a.pb", fails=True)
    assert "none.npz" in command("spectrum", run, f"--data={url}/none.npz", fails=True)


def test_an_unknown_scheme_is_one_line(command, checkpoint, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in (
        ["inspect", "nowhere://a"],
        ["export", checkpoint, "nowhere://a/b.pb", *ENDS],
        ["spectrum", checkpoint, "--data=nowhere://a/b.npz"],
        ["spectrum", checkpoint, f"--data={data}", "--out=nowhere://a/b"],
    ):
        assert "no file system for nowhere://" in command(*arguments, fails=True)
    assert sorted(os.listdir()) == ["data.npz", "my run"]


def test_home_is_expanded_and_a_mode_is_kept(command, checkpoint, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "out.json").touch(0o600)
    graph = "--meta_graph=~/my run/model-7.meta"
    command("spectrum", "~/my run", *QUICK, graph, "--data=~/data.npz", "--out=~/out")
    assert_close(json.loads((tmp_path / "out.json").read_text())["eigenvalues"], TRUTH, 1e-5)
    assert (tmp_path / "out.json").stat().st_mode & 0o777 == 0o600
    command("export", "~/my run", "~/a.pb", *ENDS, "--samples=~/data.npz")
    assert (tmp_path / "a.pb").is_file()


def test_no_command_writes_over_what_it_reads(command, checkpoint, data, tmp_path):
    trained = tmp_path / "trained"
    simple_save(trained)
    inner = trained / "variables" / "inner"
    checkpoint.rename(inner)
    (tmp_path / "model.json").symlink_to(trained / "saved_model.pb")
    (tmp_path / "data.json").symlink_to(data)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for arguments in (
        ["export", trained, f"file://{trained}"],
        ["export", f"file://{trained}", tmp_path / "absent" / ".." / "trained"],
        ["export", inner, trained, *ENDS],
        ["export", inner, data, "--format=frozen", f"--samples={data}", *ENDS],
        ["spectrum", trained, "--loss=loss", f"--data={data}", f"--out=file://{tmp_path}/model"],
        ["spectrum", trained, "--loss=loss", f"--data={data}", f"--out={tmp_path}/data"],
    ):
        assert "would destroy" in command(*arguments, fails=True)
    assert before == {path: path.read_bytes() for path in before}


def test_an_unwritable_output_is_found_before_the_work(command, data, tmp_path, monkeypatch):
    monkeypatch.setattr(subjects, "opened", lambda *_: pytest.fail("The work began."))
    (tmp_path / "folder.json").mkdir()
    os.mkfifo(tmp_path / "pipe.json")
    for out, message in (
        (data / "below" / "out", "Cannot write"),
        (tmp_path / "folder", "is a folder"),
        (tmp_path / "pipe", "not a regular file"),
    ):
        assert message in command("spectrum", "model", f"--out={out}", fails=True)


def test_only_the_arrays_in_use_are_read(command, checkpoint, tmp_path, monkeypatch):
    path, unused = tmp_path / "data.npz", {"large": np.zeros(10_000), "objects": np.array([{}])}
    np.savez_compressed(path, x=ROWS, y=np.zeros(11), rows=ROWS, **unused)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "notes")
    monkeypatch.setattr(arrays, "physical_memory", lambda: 1000)
    printed = command("spectrum", checkpoint, *QUICK, f"--data={path}", f"--out={tmp_path}/out")
    assert "does not use the arrays rows, large, objects" in printed
    assert_close(json.loads((tmp_path / "out.json").read_text())["eigenvalues"], TRUTH, 1e-5)
    command("export", checkpoint, tmp_path / "a.pb", *ENDS, f"--samples={path}")


def test_a_cut_data_file_of_a_saved_model_is_one_line(command, data, tmp_path):
    folder = tmp_path / "trained"
    simple_save(folder)
    values = next(folder.glob("variables/*.data-*"))
    values.write_bytes(values.read_bytes()[:100])
    for name, *options in (
        ["inspect"],
        ["export", tmp_path / "a.pb"],
        ["spectrum", "--loss=loss", f"--data={data}", f"--out={tmp_path}/out"],
    ):
        assert "is damaged" in command(name, folder, *options, fails=True)
    with pytest.raises(export.ExportError, match="is damaged"):
        export.load(folder)
