"""Files as other tools write them, and data as people save it."""

import json
import os
import resource
import signal
import zipfile

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from hvp_tf import cli, export
from hvp_tf.cli import arrays
from tests.truth import assert_close, normal

ROWS = normal(6, 2, dtype=np.float32)


def model(x=None, y=None):
    """loss = mean((x·w − y)²)/2, with w = [1, 2] and a loop on the way."""
    x = tf.placeholder(tf.float32, [None, 2], "x") if x is None else x
    y = tf.placeholder(tf.float32, [None, 1], "y") if y is None else y
    w = tf.get_variable("w", initializer=[[1.0], [2.0]])
    _, z = tf.while_loop(lambda i, _: i < 2, lambda i, z: (i + 1, -z), [0, tf.matmul(x, w)])
    z = tf.identity(z, "z")
    return x, z, tf.reduce_mean((z - y) ** 2 / 2, name="loss")


def save(session, prefix, **options):
    session.run(tf.global_variables_initializer())
    prefix.parent.mkdir(exist_ok=True)
    return tf.train.Saver(**options).save(session, str(prefix))


def edit_meta(prefix, change):
    with open(f"{prefix}.meta", "rb") as file:
        meta = tf.MetaGraphDef.FromString(file.read())
    change(meta)
    with open(f"{prefix}.meta", "wb") as file:
        file.write(meta.SerializeToString())


def stale_collections(session, folder):
    def change(meta):
        meta.collection_def["layer_tensor/gone"].node_list.value.append("gone:0")
        gone = VariableDef(variable_name="gone:0", snapshot_name="gone/read:0")
        meta.collection_def["variables"].bytes_list.value.append(gone.SerializeToString())

    edit_meta(save(session, folder / "model"), change)


def foreign_op(session, folder):
    def change(meta):
        meta.graph_def.node.add(name="shared", op="HorovodAllreduce", input=["loss"])
        meta.graph_def.node.add(name="after", op="Neg", input=["shared"]).attr["T"].type = 1
        restore = next(n for n in meta.graph_def.node if n.name == meta.saver_def.restore_op_name)
        restore.input.append("^shared")

    edit_meta(save(session, folder / "model"), change)


def saved_model(session, folder, tags=("serve",), has_signature=True):
    session.run(tf.global_variables_initializer())
    x, z = map(session.graph.get_tensor_by_name, ("x:0", "z:0"))
    signatures = {"serving_default": tf.saved_model.predict_signature_def({"x": x}, {"z": z})}
    builder = tf.saved_model.Builder(str(folder))
    builder.add_meta_graph_and_variables(session, tags, signatures if has_signature else None)
    builder.save()


def name_with_brackets(session, folder):
    save(session, folder / "model")
    (folder / "checkpoint").unlink()
    for path in list(folder.iterdir()):
        path.rename(folder / path.name.replace("model", "lr[1]"))


WRITERS = {
    "stale collections": stale_collections,
    "an op that is not installed": foreign_op,
    "SavedModel": saved_model,
    "SavedModel for training": lambda *both: saved_model(*both, ["train"], has_signature=False),
    "V1 format": lambda session, folder: save(session, folder / "model", write_version=1),
    "brackets in the name": name_with_brackets,
}


@pytest.fixture
def measure(command, tmp_path):
    def run(source, *options, fails=False, **data):
        np.savez(tmp_path / "data.npz", **data)
        files = [f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out", "--loss=loss"]
        printed = command("spectrum", source, *files, "--no_layers", *options, fails=fails)
        return printed if fails else json.loads((tmp_path / "out.json").read_text())["eigenvalues"]

    return run


def assert_is_the_spectrum(values):
    assert_close(values, np.linalg.eigvalsh(ROWS.T @ ROWS / 6)[::-1], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_every_command_works(name, command, measure, tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        model()
        WRITERS[name](session, tmp_path / "first")
    folder = tmp_path / "sizes[64,64]"
    (tmp_path / "first").rename(folder)
    listing = " ".join(command("inspect", folder).split())
    assert "x [None, 2] float32" in listing
    assert "w [2, 1] float32" in listing
    assert "loss [] float32" in listing
    assert ("HorovodAllreduce" in listing) == (name == "an op that is not installed")
    command("export", folder, tmp_path / "a.pb", "--input=x", "--output=z")
    assert export.load(tmp_path / "a.pb")(x=[[3, 4]])["z"] == [[11]]
    assert_is_the_spectrum(measure(folder, "--no_check", x=ROWS, y=np.zeros((6, 1))))


def test_what_needs_a_missing_op_names_it(command, session, tmp_path):
    model()
    foreign_op(session, tmp_path)
    error = command("export", tmp_path, tmp_path / "a.pb", "--output=after", fails=True)
    assert "HorovodAllreduce, which this TensorFlow lacks" in error


def test_a_graph_from_tensorflows_own_freezer(command, measure, session, tmp_path):
    x = tf.placeholder(tf.float32, [None, 2], "x")
    w = tf.Variable([[1.0], [2.0]], use_resource=False)
    tf.reduce_sum(tf.identity(tf.matmul(x, w), "z"), name="loss")
    session.run(w.initializer)
    frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["loss"])
    frozen.ClearField("versions")
    path = tmp_path / "frozen.pb"
    for field in ("versions", "library"):  # The graph transform tool writes neither.
        frozen.ClearField(field)
        path.write_bytes(frozen.SerializeToString())
        assert export.load(path)(x=[[3, 4]])["loss"] == 11
    assert "the checkpoint that it was made from" in measure(path, x=ROWS, fails=True)

    frozen.node.add(name="boxes", op="SomebodysOp", input=["z"])
    path.write_bytes(frozen.SerializeToString())
    with pytest.raises(export.ExportError, match="uses the ops ..SomebodysOp"):
        export.load(path)
    assert "needs the ops SomebodysOp" in command("inspect", path)
    command("export", path, tmp_path / "a.pb", "--input=x", "--output=z")
    assert export.load(tmp_path / "a.pb")(x=[[3, 4]])["z"] == [[11]]


def test_a_checkpoint_of_another_model_is_not_called_damaged(command, session, tmp_path):
    model()
    prefix = save(session, tmp_path / "model")
    with tf.Graph().as_default(), tf.Session() as other:
        tf.get_variable("another", [])
        save(other, tmp_path / "other" / "model")
    options = [tmp_path / "a.pb", "--input=x", "--output=z", f"--meta_graph={prefix}.meta"]
    error = command("export", tmp_path / "other", *options, fails=True)
    assert "does not fit the graph" in error
    assert "Key w not found" in error


def test_a_checkpoint_without_its_values_is_not_called_damaged(command, session, tmp_path):
    model()
    save(session, tmp_path / "model")
    (tmp_path / "checkpoint").write_text("")
    assert "w  [2, 1]" in command("inspect", tmp_path)
    next(tmp_path.glob("*.data-*")).unlink()
    for arguments in (["inspect", tmp_path], ["export", tmp_path, "a.pb", "--output=z"]):
        assert "has no .data file" in command(*arguments, fails=True)
    (tmp_path / "model.index").unlink()
    assert "only a part of one" in command("inspect", tmp_path / "model.meta", fails=True)


def from_dataset():
    pairs = tf.data.Dataset.from_tensor_slices((ROWS * 9, ROWS[:, :1])).batch(2)
    return tf.data.make_initializable_iterator(pairs).get_next()


def from_queue():
    return tf.FIFOQueue(9, [tf.float32] * 2, [[2], [1]]).dequeue_up_to(4, "batch")


def with_defaults():
    pairs = zip(from_dataset(), "xy")
    return [tf.placeholder_with_default(each, each.shape, name) for each, name in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipeline", "names"),
    [
        (from_dataset, ["IteratorGetNext:0", "IteratorGetNext:1"]),
        (from_queue, ["batch:0", "batch:1"]),
        (with_defaults, ["x", "y"]),
    ],
)
def test_arrays_replace_a_pipeline(pipeline, names, command, measure, tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        model(*pipeline())
        save(session, tmp_path / "run" / "model")
    listed = {line.split()[0] for line in command("inspect", tmp_path / "run").split("\n") if line}
    assert {*names, "loss"} <= listed
    assert_is_the_spectrum(measure(tmp_path / "run", **dict(zip(names, [ROWS, ROWS[:, :1]]))))


def test_bad_arrays_are_named(measure, session, tmp_path, monkeypatch):
    model(y=tf.placeholder(tf.float32, name="y"))
    run = save(session, tmp_path / "run" / "model")
    assert "array x is empty" in measure(run, x=ROWS[:0], y=np.zeros((0, 1)), fails=True)
    error = measure(run, x=ROWS, y=np.full((6, 1), np.nan), fails=True)
    assert "array y has numbers that are not finite" in error
    assert not (tmp_path / "out.json").exists()
    monkeypatch.setattr(arrays, "physical_memory", lambda: 100)
    assert "the limit is this machine's memory" in measure(run, x=ROWS, y=ROWS, fails=True)
    monkeypatch.undo()
    lying = tmp_path / "lying.npz"
    np.savez(lying, y=ROWS)
    with zipfile.ZipFile(lying, "a") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**45,)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "is damaged" in measure(run, f"--data={lying}", fails=True)


@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_labels_that_would_cross_the_outputs(shape, session, tmp_path, capsys):
    model(y=tf.placeholder(tf.float32, name="y"))
    run = save(session, tmp_path / "run" / "model")
    np.savez(tmp_path / "data.npz", x=ROWS, y=np.zeros(shape))
    options = ["--loss=loss", f"--data={tmp_path}/data.npz", f"--out={tmp_path}/out", "--no_check"]
    assert cli.main(["spectrum", run, *options]) == 0
    assert ("the array y makes 6 rows into 6×6" in capsys.readouterr().err) == (shape == (6,))


@pytest.mark.slow
def test_a_full_disk_leaves_the_old_results_whole(measure, session, tmp_path):
    model()
    run, data = save(session, tmp_path / "run" / "model"), {"x": ROWS, "y": np.zeros((6, 1))}
    measure(run, "--no_check", **data)
    for suffix in ("json", "png"):
        (tmp_path / f"out.{suffix}").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # Room for the JSON alone.
    try:
        error = measure(run, "--no_check", fails=True, **data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "Cannot write" in error
    assert [(tmp_path / f"out.{suffix}").read_text() for suffix in ("json", "png")] == ["old"] * 2
    assert sorted(os.listdir(tmp_path)) == ["data.npz", "out.json", "out.png", "run"]


@pytest.mark.thorough
def test_a_small_export_from_a_graph_of_over_two_gigabytes(session, tmp_path):
    for _ in range(3):
        tf.constant(np.ones(2**28 * 3, np.uint8))
    x, z, _ = model()
    session.run(tf.global_variables_initializer())
    export.save(tmp_path / "a.pb", {"x": x}, {"z": z})
    assert export.load(tmp_path / "a.pb")(x=[[3, 4]])["z"] == [[11]]
