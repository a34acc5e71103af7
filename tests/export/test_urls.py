"""Where an export goes, and who may read it there."""

import os
import pathlib
import tempfile

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import HvpError, export
from hvp_tf.export import saving, writing
from tests.export.test_files import NAMES, save, value_in

NOBODY = 65534


def read(url):
    with tf.io.gfile.GFile(url, "rb") as file:
        return file.read()


@pytest.mark.parametrize("name", NAMES)
def test_a_url_is_written_and_read_there(url, name, monkeypatch):
    def files():
        return [each for _, _, names in tf.io.gfile.walk(url) for each in names]

    path = f"{url}/new/{name}"
    for value in (1, 2):
        save(path, value)
        assert value_in(path) == value
    monkeypatch.setattr(saving, "_agree", lambda *_: False)
    with pytest.raises(export.ExportError, match="Nothing was written"):
        save(path, 3, samples={"x": 1})
    assert (value_in(path), files()) == (2, [name if "." in name else "saved_model.pb"])


def test_only_a_models_own_files_are_replaced_at_a_url(url):
    tf.io.gfile.makedirs(f"{url}/model/variables")
    save(f"{url}/new.pb", 1)
    for name in ("saved_model.pb", "variables/variables.index", "variables.txt"):
        tf.io.gfile.copy(f"{url}/new.pb", f"{url}/model/{name}")
    for name in ("model", "new"):
        save(f"{url}/{name}", 2)
        assert value_in(f"{url}/{name}") == 2
    assert not tf.io.gfile.exists(f"{url}/model/variables/variables.index")
    assert read(f"{url}/model/variables.txt") == read(f"{url}/new.pb")


def test_a_trainable_graph_goes_to_a_url(url, session):
    w = tf.Variable(1.0)
    export.save_trainable(f"{url}/a.pb", {}, {"w": w * 1}, train_op=w.assign_add(1.0))
    assert "train" in [node.name for node in tf.GraphDef.FromString(read(f"{url}/a.pb")).node]


def test_what_is_no_usable_url_never_becomes_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, message in (
        ("nowhere://bucket/a.pb", "no file system for nowhere://"),
        (pathlib.Path("ram://bucket/a.pb"), "lost a slash"),
        ("file://runs/a.pb", "names a host"),
    ):
        for use in (lambda path: save(path, 1), export.load):
            with pytest.raises(HvpError, match=message):
                use(path)
    assert not os.listdir()
    save("./ram:/a.pb", 1)
    assert value_in("./ram:/a.pb") == 1


@pytest.mark.parametrize("name", NAMES)
def test_a_replaced_export_keeps_its_mode_and_owner(tmp_path, name):
    save(tmp_path / name, 1)
    (file,) = tmp_path.rglob("*.pb")
    file.chmod(0o600)
    os.chown(file, os.getuid() or NOBODY, -1)
    save(tmp_path / name, 2)
    assert (file.stat().st_mode & 0o777, file.stat().st_uid) == (0o600, os.getuid() or NOBODY)
    assert value_in(tmp_path / name) == 2


def test_a_lack_of_permission_is_found_before_the_work():
    with tempfile.TemporaryDirectory() as name:
        folder, user = pathlib.Path(name), os.geteuid()
        folder.chmod(0o777)
        (folder / "closed").mkdir(0o555)
        (folder / "protected.pb").touch(0o444)
        os.setresuid(user or NOBODY, user or NOBODY, user)
        try:
            writing.check_target(folder / "new" / "a.pb", as_folder=False)
            for path in ("closed/new/a.pb", "protected.pb"):
                with pytest.raises(export.ExportError, match="Cannot write.*(denied|protected)"):
                    writing.check_target(folder / path, as_folder=False)
        finally:
            os.setresuid(user, user, user)
        assert sorted(os.listdir(name)) == ["closed", "protected.pb"]
