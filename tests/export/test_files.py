"""Nothing is lost by a write, and nothing bad is read."""

import pickle
import resource
import signal

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import HvpError, export
from tests.distributed.processes import Job, wait_for
from tests.truth import control_flow_version, initialize, variable

NAMES = ["model.pb", "model"]


def save(path, value, size=1, **options):
    with tf.Graph().as_default(), tf.Session():
        x = tf.placeholder(tf.float64, [])
        y = x * tf.reduce_max(variable(np.linspace(value, 0, size)))
        initialize()
        export.save(path, {"x": x}, {"y": y}, **options)


def value_in(path):
    return export.load(path)(x=1)["y"]


def save_onto_a_full_disk(_, path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    with pytest.raises(export.ExportError, match="Cannot write.*unchanged"):
        save(path, 2, size=1000)


def save_for_ever(_, path):
    while True:
        save(path, 3, size=1_000_000)


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_or_a_crash_leaves_the_old_export(tmp_path, name):
    path = tmp_path / name
    save(path, 1)
    before = sorted(tmp_path.rglob("*"))
    with Job(1, 1) as job:
        job.start("worker", 0, save_onto_a_full_disk, path).result()
        assert (value_in(path), sorted(tmp_path.rglob("*"))) == (1, before)
        task = job.start("worker", 0, save_for_ever, path)
        wait_for(lambda: list(tmp_path.glob("**/.hvp_tf-*/*")))
        task.kill()
    assert value_in(path) in (1, 3)


def test_only_an_export_is_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, format in (
        (tmp_path, None),
        (tmp_path, "frozen"),
        (tmp_path / "notes.txt", "saved_model"),
    ):
        with pytest.raises(export.ExportError, match="Choose"):
            save(path, 1, format=format)
    folder = tmp_path / "new" / "model-1.5"
    save(folder, 1)
    (folder / "notes.txt").write_text("mine too")
    (folder / "variables" / "variables.index").touch()
    save(folder / "saved_model.pb", 2)
    assert value_in(folder) == value_in(folder / "saved_model.pb") == 2
    assert sorted(p.name for p in folder.rglob("*")) == ["notes.txt", "saved_model.pb", "variables"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_export_that_disagrees_with_the_session_is_not_written(session, tmp_path):
    count = variable(0.0, use_resource=False)
    with tf.control_dependencies([count.assign_add(1.0)]):
        two = tf.constant(2.0, tf.float64)
    with control_flow_version(False):  # A ref variable's snapshot shares its memory.
        after = tf.cond(two > 0, lambda: count + two, lambda: two)
    initialize()
    with pytest.raises(export.ExportError, match="'count' is off by 1"):
        export.save(tmp_path / "a.pb", {}, {"count": after}, samples={})
    assert (session.run(count), list(tmp_path.iterdir())) == (0, [])


# A frozen graph as format 1 has it. Later releases must open this very text.
FORMAT_1 = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_DOUBLE } } }
node {
  name: "variables/w/value" op: "Const" attr { key: "dtype" value { type: DT_DOUBLE } }
  attr { key: "value" value { tensor { dtype: DT_DOUBLE tensor_shape {} double_val: 3 } } }
}
node {
  name: "mul" op: "Mul" input: "x" input: "variables/w/value"
  attr { key: "T" value { type: DT_DOUBLE } }
}
node { name: "y" op: "Identity" input: "mul" attr { key: "T" value { type: DT_DOUBLE } } }
versions { producer: 134 }
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_format_1_opens_however_an_editor_saved_it(tmp_path, encoding, newline):
    (tmp_path / "old.pbtxt").write_bytes(FORMAT_1.replace("\n", newline).encode(encoding))
    assert value_in(tmp_path / "old.pbtxt") == 3


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def test_a_foreign_or_cut_file_is_refused(tmp_path):
    path = tmp_path / "model.pb"
    save(path, 1)
    whole = path.read_bytes()
    foreign = [pickle.dumps(Trap()), b"text", b"\x1c\0\0\0TFL3junk", b"\x08\x07junk", b"\xff\xfe"]
    for content in (*foreign, *(whole[:end] for end in range(len(whole)))):
        path.write_bytes(content)
        with pytest.raises(export.ExportError):
            export.load(path)
    for absent, message in ((tmp_path / "absent", "no export"), (tmp_path, "not an export")):
        with pytest.raises(export.ExportError, match=message):
            export.load(absent)


def test_a_model_checks_its_inputs(tmp_path):
    save(tmp_path / "no suffix to go by", 1, format="frozen")
    model = export.load(tmp_path / "no suffix to go by")
    for inputs, message in (
        ({}, r"inputs \['x'\]"),
        ({"x": [1, 2]}, "shape"),
        ({"x": "a"}, "float64"),
    ):
        with pytest.raises(HvpError, match=message):
            model(**inputs)
