"""What goes into a frozen graph, and what stays out."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import export
from legacy_compat import slim
from tests.export import models
from tests.truth import USUAL_PAIRS, assert_close, initialize, normal, variable

usual_pairs = pytest.mark.parametrize(("control_flow", "variable_kind"), USUAL_PAIRS, indirect=True)


def nodes(path):
    graph_def = tf.GraphDef.FromString(path.read_bytes())
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def assert_no(pattern, path):
    assert [node.op for node in nodes(path) if re.search(pattern, node.op)] == []


@usual_pairs
@pytest.mark.parametrize("model", [models.mlp, models.conv_net, models.recurrent])
def test_only_inference_is_left(tmp_path, control_flow, variable_kind, model):
    arguments, path = model(), tmp_path / "model.pb"
    export.save(path, **arguments)
    assert_no("Assign|Variable|VarHandle|Ref|Switch|If$|Random|Apply|Grad", path)
    assert not any("Adam" in node.name for node in nodes(path))
    found, expected = (
        export.load(path)(**arguments["samples"]),
        models.live(arguments, arguments["samples"]),
    )
    assert found.keys() == expected.keys()
    for name in found:
        assert_close(found[name], expected[name], 1e-5)


@usual_pairs
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_that_updates_in_place(session, tmp_path, control_flow, variable_kind, training):
    x, switch = tf.placeholder(tf.float32, [None, 1]), tf.placeholder(tf.bool, [])
    moments = {
        "moving_mean": tf.constant_initializer(2),
        "moving_variance": tf.constant_initializer(4),
    }
    y = slim.batch_norm(x, is_training=switch, updates_collections=None, param_initializers=moments)
    initialize()
    path, samples = tmp_path / "norm.pb", {"x": [[6], [4]]}
    export.save(path, {"x": x}, {"y": y}, constants={switch: training}, samples=samples)
    assert export.load(path)(**samples)["y"][0, 0] == pytest.approx(
        0.9995 if training else 1.99975, abs=1e-5
    )
    assert_no("Assign|Variable|Ref|Switch|Random", path)
    assert np.ravel(session.run(tf.global_variables()[1:])).tolist() == [2, 4]


def test_devices_go_and_a_monitored_graph_is_untouched(variable_kind, tmp_path):
    with tf.device(tf.train.replica_device_setter(1, "/job:localhost", "/job:localhost")):
        x, w = tf.placeholder(tf.float64, []), variable(3.0)
        with tf.colocate_with(w):
            y = w * x
    with tf.train.MonitoredSession() as monitored:
        before = monitored.graph.as_graph_def()
        for name in ("a.pb", "a.pbtxt", "folder"):
            export.save(
                tmp_path / name, {"x": x}, {"y": y, "w": w}, session=monitored, samples={x: 1}
            )
            assert export.load(tmp_path / name)(x=2) == {"y": 6, "w": 3}
        assert monitored.graph.finalized
        assert monitored.graph.as_graph_def() == before
    assert not any(node.device or "_class" in node.attr for node in nodes(tmp_path / "a.pb"))
    assert 'name: "y"' in (tmp_path / "a.pbtxt").read_text()


def test_names_may_be_those_of_other_ops_and_inputs_may_cut_the_graph(session, tmp_path):
    first = tf.py_func(lambda a: a, [tf.placeholder(tf.float64, name="Identity")], tf.float64)
    unused, second = tf.placeholder(tf.int32, [1]), tf.sin(tf.exp(first))
    inputs, outputs = {"Sin": first, "self": unused}, {"Exp": second, "exp": second, "a/b": first}
    export.save(tmp_path / "a.pb", inputs, outputs)
    found = export.load(tmp_path / "a.pb")(Sin=0.0, self=[1])
    assert found == {"Exp": pytest.approx(np.sin(1)), "exp": pytest.approx(np.sin(1)), "a/b": 0}


@pytest.mark.parametrize("name", ["tables.pb", "tables"])
def test_lookup_tables_carry_their_contents(session, tmp_path, name):
    words, vocabulary = tf.placeholder(tf.string, [None]), tmp_path / "words.txt"
    vocabulary.write_text("cat\ndog\n")
    lines = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
    pairs = tf.lookup.KeyValueTensorInitializer(["dog"], [2.5])
    outputs = {
        "line": tf.lookup.StaticHashTable(lines, -1).lookup(words),
        "weight": tf.lookup.StaticHashTable(pairs, 0.0).lookup(words),
    }
    session.run(tf.tables_initializer())
    export.save(tmp_path / name, {"words": words}, outputs, samples={"words": ["cat"]})
    with pytest.raises(export.ExportError, match="tflite export has no lookup tables"):
        export.save(tmp_path / "a.tflite", {"words": words}, outputs)
    vocabulary.unlink()
    found = export.load(tmp_path / name)(words=["dog", "eel"])
    assert {n: v.tolist() for n, v in found.items()} == {"line": [1, -1], "weight": [2.5, 0]}


def test_assertions_and_sampling_stay(session, tmp_path):
    x = tf.placeholder(tf.float32, [None])
    with tf.control_dependencies([tf.assert_positive(x)]):
        noisy = x + tf.random.normal(tf.shape(x))
    export.save(tmp_path / "a.pb", {"x": x}, {"y": noisy}, samples={"x": [1, 2]})
    model = export.load(tmp_path / "a.pb")
    assert model(x=[1])["y"] != model(x=[1])["y"]
    with pytest.raises(tf.errors.InvalidArgumentError):
        model(x=[-1])


@pytest.mark.parametrize("name", ["solve.pb", "solve"])
def test_products_and_solves(variable_kind, tmp_path, name):
    x, v, w = (
        tf.placeholder(tf.float64, [None, 3]),
        tf.placeholder(tf.float64, [3]),
        variable(normal(3)),
    )
    hessian = hvp_tf.Hessian(tf.reduce_sum(tf.exp(tf.reduce_sum(x * w, axis=1))), [w])
    outputs = {"product": hessian.matvec(v), "solved": hvp_tf.cg(hessian, v, tolerance=1e-12).x}
    initialize()
    export.save(tmp_path / name, {"x": x, "v": v}, outputs)
    rows, vector = normal(7, 3, seed=1), normal(3, seed=2)
    dense = rows.T @ (np.exp(rows @ normal(3))[:, None] * rows)
    found = export.load(tmp_path / name)(x=rows, v=vector)
    assert_close(found["product"], dense @ vector)
    assert_close(found["solved"], np.linalg.solve(dense, vector))


def test_what_is_missing_or_wrong_is_named(session, tmp_path):
    x, labels = (
        tf.placeholder(tf.float64, [None], "x"),
        tf.placeholder(tf.float64, [None], "labels"),
    )
    unset, batch = (
        variable(1.0, name="unset"),
        tf.data.make_one_shot_iterator(tf.data.Dataset.range(3)),
    )
    for message, inputs, outputs, options in (
        (r"placeholders \['labels'\]", {"x": x}, {"y": x - labels}, {}),
        (r"variables \['unset'\] have no value", {"x": x}, {"y": x * unset}, {}),
        ("runs Python", {"x": x}, {"y": tf.py_func(lambda a: a, [x], tf.float64)}, {}),
        ("input pipeline", {}, {"y": batch.get_next()}, {}),
        ("cannot name an op", {"x:0": x}, {"y": x}, {}),
        ("'x' is taken", {"x": x}, {"x": -x}, {}),
        ("is a variable", {"w": unset}, {"y": x * unset}, {}),
        ("must be a dict", [x], {"y": x}, {}),
        ("one tensor", {"a": x, "b": x}, {"y": x}, {}),
        ("both an input and a constant", {"x": x}, {"y": x}, {"constants": {x: [1]}}),
        ("has shape", {"x": x}, {"y": x}, {"constants": {labels: 1}}),
        (r"a value for each of \['x'\]", {"x": x}, {"y": x}, {"samples": {}}),
        ("format must be one of", {"x": x}, {"y": x}, {"format": "h5"}),
    ):
        with pytest.raises(hvp_tf.HvpError, match=message):
            export.save(tmp_path / "a.pb", inputs, outputs, **options)
    with pytest.raises(hvp_tf.HvpError, match="names no format"):
        export.save(tmp_path / "a.h5", {"x": x}, {"y": x})
    assert list(tmp_path.iterdir()) == []
