"""Kills or stops a task at a random moment, restarts the job, and checks the training.

    python -m tests.distributed.soak --rounds=100

The training is deterministic. So every iteration, on every worker, must start from the very state
that one undisturbed process has at that step, and never from before the last checkpoint. After
SIGTERM, to one task or to all, every task must exit with 143, and no step may be taken twice.
"""

import argparse
import collections
import json
import pathlib
import signal
import tempfile
import time

import numpy as np
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import distributed
from tests.distributed.problem import Problem, shard
from tests.distributed.processes import Job, wait_for
from tests.truth import variable

VICTIMS = ("server 0", "server 1", "chief", "worker")
MOMENTS = ("solve", "checkpoint", "any")


class _StopOnFile(tf.train.SessionRunHook):
    def __init__(self, path):
        self._path = path

    def after_run(self, context, _):
        if self._path.exists():
            context.request_stop()


def _train(cluster, folder, until=None):
    with cluster.shared():
        tf.train.get_or_create_global_step()
        problem = Problem(cg_iterations=4, max_constraint=1e-3, exact=True)
        problem.region.build()
        # Each worker has a part in the step besides the policy's, on a server of its own.
        marks = []
        for index in range(2):
            with cluster.shared(index):
                marks.append(variable(0.0, name="mark", trainable=False))
        # Large enough for a kill to land inside a checkpoint.
        tf.get_variable("ballast", initializer=tf.zeros([500_000]), trainable=False)
    mine = tf.group(
        [mark.assign_add(1.0) for mark in marks[cluster.task_index :: cluster.num_workers]]
    )
    state = hvp_tf.FlatParams([*problem.params, *marks])
    tick = tf.no_op()

    def note(name, value):
        with (folder / f"{name}-{cluster.task_index}").open("a") as file:
            file.write(f"\n{json.dumps(value)}")

    def iterate(step):
        note("starts", [step, state.get(session).tolist()])
        session.mean([0.0])  # Nobody writes until all have looked.
        session.run(mine)
        note("solves", step)
        problem.region.step(problem.feed(shard(cluster), seed=step), session)
        if cluster.is_chief:
            session.run(tick)

    hooks = [_StopOnFile(folder / "stop")] if cluster.is_chief else []
    with cluster.session(checkpoint_dir=folder / "run", save_seconds=0, hooks=hooks) as session:
        session.repeat(iterate, until=until)


def _starts(folder, worker):
    path, found = folder / f"starts-{worker}", []
    for line in path.read_text().splitlines() if path.exists() else []:
        if line.endswith("]]"):  # A kill may cut one short.
            found.append(json.loads(line))
    return found


def _saved_step(folder):
    return int(tf.train.latest_checkpoint(str(folder / "run")).rpartition("-")[2])


def _await_moment(moment, folder, random):
    if moment == "any":
        return time.sleep(random.uniform(0, 0.3))

    def mark():
        if moment == "solve":
            return (folder / "solves-1").stat().st_size
        return max(path.name for path in (folder / "run").glob("*.meta")), len(
            list((folder / "run").glob("*.meta"))
        )

    before = mark()
    wait_for(lambda: mark() != before)
    time.sleep(random.uniform(0, 0.05 if moment == "solve" else 0.01))


def _kill(tasks, victim, folder, random):
    tasks[victim].kill()
    time.sleep(random.uniform(0.2, 0.6))
    return [tasks[victim]]


def _stop(tasks, victim, folder, random):
    for task in tasks.values() if victim == "all" else [tasks[victim]]:
        task.signal(signal.SIGTERM)
    assert [task.status() for task in tasks.values()] == [143] * len(tasks)
    assert _saved_step(folder) == _starts(folder, 0)[-1][0] + 1 == _starts(folder, 1)[-1][0] + 1
    return list(tasks.values())


BLOWS = {"SIGKILL": _kill, "SIGTERM": _stop}


def soak(plan, folder, seed=0):
    """Plays each (blow, victim, moment) of `plan`. Returns the steps lost and seconds in each."""
    random, results = np.random.RandomState(seed), []
    with Job(2, 2) as job:
        tasks = dict(zip(VICTIMS, [*job.servers(), *job.workers(_train, folder)]))
        wait_for(lambda: len(_starts(folder, 1)) > 2)
        for blow, victim, moment in plan:
            _await_moment(moment, folder, random)
            saved = _saved_step(folder)
            ended = BLOWS[blow](tasks, victim, folder, random)
            seen, restarted = _starts(folder, 1), time.monotonic()
            for task in ended:
                task.start()
            wait_for(lambda seen=seen: _starts(folder, 1)[-1][0] > seen[-1][0] + 1)
            resumed = min(step for step, _ in _starts(folder, 1)[len(seen) :])
            assert resumed >= saved, f"Went back to {resumed}, past the checkpoint at {saved}."
            assert blow == "SIGKILL" or resumed == seen[-1][0] + 1
            results.append((max(seen[-1][0] - resumed, 0), time.monotonic() - restarted))
        (folder / "stop").touch()
        for task in tasks.values():
            task.result()

    starts = [*_starts(folder, 0), *_starts(folder, 1)]
    alone = folder / "alone"
    alone.mkdir()
    with tf.Graph().as_default():
        _train(distributed.Cluster(), alone, until=max(step for step, _ in starts) + 1)
    truth = dict(_starts(alone, 0))
    assert np.abs(np.subtract(truth[1], truth[2])).min() > 0, "The steps must move every value."
    for step, state in starts:
        np.testing.assert_allclose(state, truth[step], rtol=0, atol=1e-7, err_msg=f"Step {step}")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random = np.random.RandomState(options.seed)
    victims = {"SIGKILL": VICTIMS, "SIGTERM": (*VICTIMS, "all", "all")}
    blows = random.choice(list(BLOWS), options.rounds)
    plan = [(blow, random.choice(victims[blow]), random.choice(MOMENTS)) for blow in blows]
    with tempfile.TemporaryDirectory() as folder:
        lost, seconds = zip(*soak(plan, pathlib.Path(folder), options.seed))
    print(f"TensorFlow {tf.__version__}: all {len(plan)} rounds went on from a whole step.")
    for column in zip(*plan):
        print(", ".join(f"{name}: {n}" for name, n in sorted(collections.Counter(column).items())))
    print(f"Whole steps lost in a round: at most {max(lost)}.")
    print(
        f"Seconds from restart to progress: {np.median(seconds):.1f}, at most {max(seconds):.1f}."
    )


if __name__ == "__main__":
    main()
