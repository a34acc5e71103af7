"""Whole jobs: who belongs to one, and what goes on around it."""

import os
import socket
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from absl import flags

from hvp_tf import HvpError, distributed
from hvp_tf.cli import network
from tests.distributed.processes import Failed, Job, run, wait_for
from tests.distributed.test_flags import slurm_variables


def descend(cluster, until=30, folder=None):
    """Each worker's reading of w before and after each step of w -= (w - mean of indices) / 2."""
    with cluster.shared():
        tf.train.get_or_create_global_step()
        with tf.device("/gpu:0"):  # Servers have none.
            w = tf.get_variable("w", initializer=np.float64(8))
    gradient = tf.placeholder(tf.float64, [])
    apply, seen = tf.train.GradientDescentOptimizer(0.5).apply_gradients([(gradient, w)]), []

    def iterate(_):
        mean = session.mean(session.run(w) - cluster.task_index)
        before = session.run(w)
        assert session.run_once(apply, {gradient: mean}) is None
        seen.append((before, session.run(w)))

    config = tf.ConfigProto(allow_soft_placement=True)
    with cluster.session(checkpoint_dir=folder, config=config) as session:
        session.repeat(iterate, until=until)
        return seen, session.run_once(w)


@pytest.mark.slow
def test_every_worker_reads_the_old_weights_before_run_once_and_the_new_after():
    path = 1 + 7 / 2 ** np.arange(31)
    seen, values = zip(*run(1, 3, descend))
    np.testing.assert_allclose(seen, [np.transpose([path[:-1], path[1:]])] * 3, rtol=1e-14)
    assert values == (pytest.approx(path[-1]), None, None)


@pytest.mark.slow
@pytest.mark.parametrize("odd_one", [0, 1])
def test_host_lists_that_differ_are_refused_by_all(odd_one):
    with Job(1, 2) as job:
        longer = {"worker_hosts": [*job.hosts["worker_hosts"], "127.0.0.1:1"]}
        tasks = job.servers()
        tasks += [
            job.start("worker", w, descend, **(longer if w == odd_one else {})) for w in (0, 1)
        ]
        for task in tasks:
            with pytest.raises(Failed, match=f"Worker {odd_one} has .*127.0.0.1:1, but the param"):
                task.result(timeout=25)


def read_weights(cluster, value, folder, mark):
    with cluster.shared():
        w = tf.get_variable("w", initializer=value)
    with cluster.session(checkpoint_dir=folder) as session:
        (mark / f"read {session.run(w)} on {cluster.task_index}").touch()
        threading.Event().wait()


@pytest.mark.slow
@pytest.mark.parametrize("folders", [("old", "new"), (None, None)])
def test_a_server_left_from_another_job_is_refused(tmp_path, folders):
    old, new = (name and tmp_path / name for name in folders)
    with Job(1, 2) as job:
        job.servers()
        workers = job.workers(read_weights, 1, old, tmp_path)
        wait_for(lambda: len(list(tmp_path.glob("read *"))) == 2)
        for worker in workers:
            worker.kill()
        for path in tmp_path.glob("read *"):
            path.unlink()
        for worker in [job.start("worker", w, read_weights, 2, new, tmp_path) for w in (1, 0)]:
            with pytest.raises(Failed, match="left from another job"):
                worker.result(timeout=25)
    assert not list(tmp_path.glob("read *"))


def die_in_the_first_save(cluster, folder):
    if cluster.is_chief and not (folder / "died").exists():
        (folder / "died").touch()
        distributed.ClusterSession.save = lambda _: os._exit(9)
    return descend(cluster, 1, folder / "run")[0]


@pytest.mark.slow
def test_a_chief_that_is_lost_before_its_first_checkpoint_starts_again(tmp_path):
    with Job(1, 2) as job:
        job.servers()
        chief, worker = job.workers(die_in_the_first_save, tmp_path)
        assert chief.status() == 9
        chief.start()
        assert chief.result() == worker.result() == [(8, 4.25)]


def in_slurm(_, variables, port):
    with socket.socket() as deaf:  # A proxy that refuses every call.
        deaf.bind(("127.0.0.1", 0))
        os.environ.update(variables, http_proxy=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_proxy", "https_proxy", "no_grpc_proxy"):
            os.environ.pop(name, None)
        values = flags.FlagValues()
        distributed.define_flags(values)
        values(["program", "--ps_tasks=1", f"--slurm_port={port}", "--start_timeout=20"])
        cluster = distributed.Cluster.from_flags(values)
        return cluster.serve() if cluster.is_server else descend(cluster, until=1)[0]


@pytest.mark.slow
def test_a_slurm_step_trains_behind_a_proxy(tmp_path):
    (port,) = network.free_ports(1)
    steps = [slurm_variables(tmp_path, ["127.0.0.1"], 3, "127.0.0.1", rank) for rank in range(3)]
    with Job(1, 1) as job:
        tasks = [job.start("worker", 0, in_slurm, each, port - 20_000) for each in steps]
        assert [task.result() for task in tasks] == [None, [(8, 4.25)], [(8, 4.25)]]


def test_an_evaluator_follows_the_checkpoints_and_writes_nothing(tmp_path):
    def train(until):
        with tf.Graph().as_default():
            descend(distributed.Cluster(), until, tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    cluster, seen, files = distributed.Cluster(job_name="evaluator", task_timeout=0.2), [], []
    train(1)
    with tf.Graph().as_default():
        with cluster.shared():
            tf.train.get_or_create_global_step()
            w = tf.get_variable("w", initializer=np.float64(0))
        with cluster.local():
            copy = tf.get_variable("copy", initializer=w.read_value())
        spoil = w.assign(-1)

        def evaluate(step):
            seen.append((step, session.run(copy)))
            session.run(spoil)
            files.append(train(3))

        with pytest.raises(HvpError, match="Give it the checkpoint_dir"):
            cluster.session()
        with cluster.session(checkpoint_dir=tmp_path, save_seconds=0) as session:
            session.repeat(evaluate, until=3)
            with pytest.raises(distributed.ClusterError, match="No checkpoint has followed step 3"):
                session.repeat(lambda _: None, until=4)
    assert seen == [(1, 4), (3, 1)]
    assert files[0] == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
