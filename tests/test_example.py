"""The examples, run as a user would."""

import json
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.eager.support import needs_eager
from tests.truth import IS_TF1, normal

pytestmark = pytest.mark.slow
EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
CLUSTER = ["-m", "hvp_tf", "launch", str(EXAMPLES / "distributed_trpo.py"), "--"]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=400)


def train(folder, *options, script=(EXAMPLES / "trpo.py",)):
    return python(*script, f"--out_dir={folder}", f"--metrics={folder}/m.jsonl", *options)


def played(folder):
    result = python(EXAMPLES / "play.py", folder / "policy.pb", "--episodes=2")
    assert result.returncode == 0, result.stderr
    return float(re.search(r"mean return (\S+)", result.stdout)[1])


def metrics(folder, *options, **how):
    result = train(folder, *options, **how)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in (folder / "m.jsonl").read_text().splitlines()]
    assert [row["iteration"] for row in rows] == list(range(1, len(rows) + 1))
    assert rows[0]["step"] == "ACCEPTED"
    assert all(0 < row["kl"] <= 0.01 for row in rows if row["step"] == "ACCEPTED")
    return rows


@pytest.mark.thorough(IS_TF1)
def test_a_cluster_improves_and_its_export_plays(tmp_path):
    rows = metrics(tmp_path, "--num_envs=8", "--steps=200", "--iterations=6", script=CLUSTER)
    assert min(rows[-1]["mean_return"], played(tmp_path)) > 2 * rows[0]["mean_return"]


@pytest.mark.thorough
def test_a_cluster_learns_cartpole_and_its_export_plays(tmp_path):
    rows = metrics(tmp_path, "--iterations=15", script=CLUSTER)
    assert rows[0]["mean_return"] < 50
    assert max(row["mean_return"] for row in rows) >= 475
    assert played(tmp_path) >= 475


@pytest.mark.thorough(IS_TF1)
def test_one_process_resumes_its_own_task_only(tmp_path):
    small = "--num_envs=8", "--steps=200"
    first, rows = (metrics(tmp_path, *small, f"--iterations={count}") for count in (2, 8))
    assert (rows[:2], len(rows)) == (first, 8)
    assert rows[-1]["mean_return"] > 3 * rows[0]["mean_return"]
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    events = [e for path in tmp_path.glob("events.*") for e in tf.train.summary_iterator(str(path))]
    assert {event.step for event in events if event.summary.value} == set(range(1, 9))

    other = train(tmp_path, "--env=Pendulum-v1")
    assert other.returncode != 0
    assert "another task or policy" in other.stderr
    assert len((tmp_path / "m.jsonl").read_text().splitlines()) == 8


@pytest.mark.thorough(IS_TF1)
def test_continuous_actions_and_memory(tmp_path):
    options = "--env=Pendulum-v1", "--policy=gru", "--iterations=1", "--num_envs=2", "--steps=200"
    assert all(-2000 < row["mean_return"] < -100 for row in metrics(tmp_path, *options))
    assert -2000 < played(tmp_path) < -100


@pytest.mark.thorough(not IS_TF1)
def test_the_board_game_graph_learns_a_legal_move_by_op_names(tmp_path):
    result = python(
        EXAMPLES / "export_graph.py", f"--out={tmp_path}/game.pb", "--size=3", "--blocks=1"
    )
    assert result.returncode == 0, result.stderr
    feed = {"board:0": normal(4, 3, 3, 3), "legal:0": [[0, 1] * 5] * 4}
    targets = {"target_policy:0": np.eye(10)[[1, 3, 5, 7]], "target_value:0": [0.5] * 4}
    with tf.Graph().as_default(), tf.Session() as host:
        tf.import_graph_def(tf.GraphDef.FromString((tmp_path / "game.pb").read_bytes()), name="")
        host.run("init")
        for _ in range(100):
            host.run("train", {**feed, **targets, "training:0": True})
        policy = host.run("policy:0", feed)
    assert policy.argmax(axis=1).tolist() == [1, 3, 5, 7]
    assert not policy[:, ::2].any()


@pytest.mark.thorough(IS_TF1)
def test_training_sharpens_the_spectrum(tmp_path):
    result = python(
        EXAMPLES / "spectrum.py", f"--out_dir={tmp_path}", "--rows=64", "--steps=20", "--probes=1"
    )
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"eigenvalues \[ ?([\d.]+)", result.stdout))
    assert 0 < before < after
    assert (tmp_path / "spectrum.png").read_bytes().startswith(b"\x89PNG")


@needs_eager
def test_self_influence_ranks_wrong_labels_first(tmp_path):
    result = python(EXAMPLES / "influence.py", f"--out={tmp_path}/rows.png", "--epochs=10")
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"30 rows .*, (\d+) have", result.stdout)[1]) > 20
    assert len(re.findall(r": -\d", result.stdout)) == 7


@needs_eager
def test_an_eager_agent_learns_cartpole():
    result = python(EXAMPLES / "eager_trpo.py", "--iterations=14")
    assert result.returncode == 0, result.stderr
    returns, kls = np.float64(re.findall(r"return (\S+), KL (\S+)", result.stdout)).T
    assert returns[0] < 50
    assert returns.max() >= 400
    assert kls.max() <= 0.01


@needs_eager
@pytest.mark.thorough
def test_the_callback_and_the_call_agree_on_a_keras_model(tmp_path):
    options = f"--out_dir={tmp_path}", "--rows=64", "--epochs=2"
    result = python(EXAMPLES / "keras_sharpness.py", *options)
    assert result.returncode == 0, result.stderr
    logged = float(re.findall(r"sharpness: (\S+)", result.stdout)[-1])
    measured = float(re.search(r"eigenvalues: \[ ?([\d.]+)", result.stdout)[1])
    assert logged == pytest.approx(measured, rel=0.01)
    assert re.findall(r"Trace of (\w+)", result.stdout) == ["conv", "norm", "head"]


@pytest.mark.thorough(not IS_TF1)
def test_a_cost_stays_near_the_bound_that_plain_steps_break():
    result = python(EXAMPLES / "constrained.py")
    assert result.returncode == 0, result.stderr
    plain, limited = np.split(np.float64(re.findall(r"miss (.*), effort (.*)", result.stdout)), 2)
    assert plain[-1, 1] > 1.8
    assert limited[:, 1].max() < 1.1
    # The best is a gain of √½, with no noise.
    assert limited[-1, 0] < 1.3 * 2 * (1 - 0.5**0.5) ** 2 < limited[0, 0] / 5


@needs_eager
@pytest.mark.thorough
def test_a_network_solves_burgers_equation(tmp_path):
    options = "--viscosity=0.1", "--points=300", "--steps=30"
    result = python(EXAMPLES / "burgers.py", f"--out={tmp_path}/u.png", *options)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Relative error (\S+)", result.stdout)[1]) < 0.02
    assert (tmp_path / "u.png").read_bytes().startswith(b"\x89PNG")
