"""examples/trpo.py, run as a user would."""

import json
import pathlib
import subprocess
import sys

import tensorflow.compat.v1 as tf

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "trpo.py"


def train(folder, *options):
    command = [sys.executable, str(SCRIPT), f"--out_dir={folder}", f"--metrics={folder}/m.jsonl"]
    return subprocess.run([*command, *options], stderr=subprocess.PIPE, text=True, check=False)


def metrics(folder, *options):
    result = train(folder, *options)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in (folder / "m.jsonl").read_text().splitlines()]
    assert [row["iteration"] for row in rows] == list(range(1, len(rows) + 1))
    assert rows[0]["step"] == "ACCEPTED"
    assert all(0 < row["kl"] <= 0.01 for row in rows if row["step"] == "ACCEPTED")
    return rows


def test_learns_cartpole_and_resumes(tmp_path):
    first, rows = metrics(tmp_path, "--iterations=2"), metrics(tmp_path, "--iterations=20")
    assert (rows[:2], len(rows)) == (first, 20)
    assert rows[0]["mean_return"] < 50
    assert max(row["mean_return"] for row in rows) >= 475
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    events = [e for path in tmp_path.glob("events.*") for e in tf.train.summary_iterator(str(path))]
    assert {event.step for event in events if event.summary.value} == set(range(1, 21))

    other = train(tmp_path, "--env=Pendulum-v1")
    assert other.returncode != 0
    assert "another task or policy" in other.stderr
    assert len((tmp_path / "m.jsonl").read_text().splitlines()) == 20


def test_continuous_actions_and_memory(tmp_path):
    options = "--env=Pendulum-v1", "--policy=gru", "--iterations=2", "--num_envs=2", "--steps=200"
    assert all(-2000 < row["mean_return"] < -100 for row in metrics(tmp_path, *options))
