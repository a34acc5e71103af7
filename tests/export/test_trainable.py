import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import HvpError, export
from legacy_compat import slim
from tests.truth import normal


def test_trains_saves_and_restores_by_names_alone(session, variable_kind, tmp_path):
    with tf.device("/job:elsewhere"):
        x, y = (
            tf.placeholder(tf.float32, [None, 2], "a"),
            tf.placeholder(tf.float32, [None, 1], "x"),
        )
        prediction = slim.linear(slim.batch_norm(x), 1)
        loss = tf.reduce_mean((prediction - y) ** 2, name="train")
        step = tf.train.AdamOptimizer(0.1).minimize(loss)
        tf.get_variable("unrelated", [])
    train_op = [step, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
    path, rows = tmp_path / "graph.pb", normal(20, 2)
    samples = {"x": rows, "target": rows @ [[1], [-2]]}
    export.save_trainable(
        path, {"x": x, "target": y}, {"loss": loss}, train_op=train_op, samples=samples
    )

    feed, checkpoint = (
        {f"{n}:0": v for n, v in samples.items()},
        {"save/Const:0": str(tmp_path / "ckpt")},
    )
    with tf.Graph().as_default(), tf.Session() as host:
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        host.run("init")
        losses = [host.run(["loss:0", "train"], feed)[0] for _ in range(150)]
        assert losses[-1] < 1e-3 < 0.1 < losses[0]
        host.run("save/control_dependency", checkpoint)
        host.run("init")
        assert host.run("loss:0", feed) > 0.1
        host.run("save/restore_all", checkpoint)
        assert host.run("loss:0", feed) < 1e-3
    saved = dict(tf.train.list_variables(str(tmp_path / "ckpt")))
    assert set(saved) == {variable.op.name for variable in tf.global_variables()}
    assert np.abs(tf.train.load_variable(str(tmp_path / "ckpt"), "BatchNorm/moving_mean")).min() > 0

    with pytest.raises(HvpError, match="run its init op"):
        export.load(path)
    with pytest.raises(HvpError, match=r"placeholders \['x'\]"):
        export.save_trainable(path, {"rows": x}, {"out": prediction}, train_op=step)
