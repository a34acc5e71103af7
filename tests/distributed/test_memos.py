"""`HessianFree` goes on after a restart as if there had been none."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import distributed
from tests.distributed.problem import Problem, shard
from tests.distributed.processes import Job, run, wait_for
from tests.truth import assert_close


def train(cluster, folder, until, way="scopes", damping=None):
    """The parameters and the damping. So few iterations make the warm start matter."""
    with cluster.shared():
        tf.train.get_or_create_global_step()
        problem = Problem()
    newton = hvp_tf.HessianFree(problem.loss, problem.params, damping=9, cg_iterations=2).build()
    if damping:
        newton.damping = damping
    options = {"checkpoint_dir": folder / "run", "save_seconds": 0}
    if way == "declared":
        options["variables"] = cluster.declare(saved=tf.global_variables())
    if way == "own saver":
        options["scaffold"] = tf.train.Scaffold(saver=tf.train.Saver())

    def iterate(step):
        newton.step(problem.feed(shard(cluster)), session)
        if way == "killed" and step == 2 and not (folder / "restarted").exists():
            (folder / "midway").touch()
            wait_for((folder / "restarted").exists)

    with cluster.session(**options) as session:
        session.repeat(iterate, until=until)
        return np.append(problem.params.get(session), newton.damping)


def alone(*arguments):
    with tf.Graph().as_default():
        return train(distributed.Cluster(), *arguments)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return alone(tmp_path_factory.mktemp("alone"), 4)


@pytest.mark.slow
def test_a_new_job_goes_on_from_the_checkpoint(tmp_path, undisturbed):
    alone(tmp_path, 2)
    for found in run(1, 2, train, tmp_path, 4, "declared"):
        assert_close(found, undisturbed, 1e-8)


@pytest.mark.slow
def test_the_survivors_go_back_to_the_checkpoint(tmp_path, undisturbed):
    with Job(1, 2) as job:
        (server,), workers = job.servers(), job.workers(train, tmp_path, 4, "killed")
        wait_for((tmp_path / "midway").exists)
        server.kill()
        server.start()
        (tmp_path / "restarted").touch()
        for worker in workers:
            assert_close(worker.result(), undisturbed, 1e-8)


def test_a_checkpoint_without_them_opens_and_a_damping_that_is_set_counts(tmp_path):
    alone(tmp_path, 1, "own saver")
    assert not any("memo" in name for name, _ in tf.train.list_variables(str(tmp_path / "run")))
    assert alone(tmp_path, 2)[-1] == 9 / 2
    # The name is part of the checkpoints' format.
    assert ("HessianFree_memo_03f06d87", [45]) in tf.train.list_variables(str(tmp_path / "run"))
    assert alone(tmp_path, 3, "scopes", 100)[-1] == 100 / 2
