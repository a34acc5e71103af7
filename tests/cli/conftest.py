import warnings

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import cli
from tests.export.conftest import url  # noqa: F401


@pytest.fixture
def command(capsys):
    """Runs hvp-tf in this process. Returns what it printed, or with `fails` its one line."""

    def run(*arguments, fails=False):
        with warnings.catch_warnings():
            status = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        assert not fails or err.count("\n") == 1
        return err if fails else out

    return run


@pytest.fixture
def checkpoint(tmp_path):
    """Of loss = mean((x·w − y)²)/2 with w = [1, 2], and dropout on x behind a switch."""
    folder = tmp_path / "my run"
    with tf.Graph().as_default(), tf.Session() as session:
        x, y = (
            tf.placeholder(tf.float32, [None, 2], "data/x"),
            tf.placeholder(tf.float32, [None], "y"),
        )
        training = tf.placeholder(tf.bool, [], "training")
        kept = tf.cond(training, lambda: tf.nn.dropout(x, rate=0.5), lambda: x)
        w = tf.get_variable("layer/w", initializer=[1.0, 2.0])
        prediction = tf.reduce_sum(kept * w, axis=1, name="prediction")
        tf.train.AdamOptimizer().minimize(tf.reduce_mean((prediction - y) ** 2 / 2, name="loss"))
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(tmp_path / "first" / "model"), 7)
    (tmp_path / "first").rename(folder)
    return folder
