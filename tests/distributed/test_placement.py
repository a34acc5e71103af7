"""Scopes and declarations. No server is started."""

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import HvpError, distributed

WORKER = "/job:worker/task:1"


@pytest.fixture
def cluster(variable_kind):
    return distributed.Cluster(ps_hosts="a:1,b:1", worker_hosts="c:1,d:1", task_index=1)


def test_variables_are_balanced_by_size_and_ops_stay_on_the_worker(cluster):
    with cluster.shared():
        sizes = [100, 30, 30, 30, 30, 1]
        variables = [tf.get_variable(f"w{i}", [size]) for i, size in enumerate(sizes)]
        total = tf.reduce_sum(variables[1])
        with cluster.local():
            own = tf.get_variable("own", [])
            with cluster.shared(1):
                chosen = tf.get_variable("chosen", [])
        optimizer = tf.train.MomentumOptimizer(1.0, 0.5)
        optimizer.minimize(total)
    assert [v.device for v in variables] == [f"/job:ps/task:{n}" for n in (0, 1, 1, 1, 1, 0)]
    assert (total.device, own.device, chosen.device) == (WORKER, WORKER, "/job:ps/task:1")
    assert optimizer.get_slot(variables[1], "momentum").device == variables[1].device
    with pytest.raises(HvpError, match="no server 2"):
        cluster.shared(2)


def test_a_declaration_lists_each_variable_or_all_that_is_wrong(cluster):
    with cluster.shared():
        weights, scratch = tf.get_variable("weights", [2, 3]), tf.get_variable("scratch", [])
    with cluster.local():
        own = tf.get_variable("own", [4], collections=[tf.GraphKeys.LOCAL_VARIABLES])
    lines = str(cluster.declare(local=[own], saved=[weights], unsaved=[scratch])).splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        f"own (4,) {WORKER} local",
        "weights (2, 3) /job:ps/task:0 shared, saved",
        "scratch () /job:ps/task:1 shared, not saved",
    ]
    for roles, messages in (
        ({"saved": [weights]}, ["scratch () on /job:ps/task:1 is undeclared", "own (4,)"]),
        ({"saved": [weights, scratch], "unsaved": [scratch], "local": [own]}, ["declared twice"]),
        ({"saved": [own, scratch], "local": [weights]}, ["in cluster.shared", "in cluster.local"]),
    ):
        with pytest.raises(HvpError) as caught:
            cluster.declare(**roles)
        assert all(message in str(caught.value) for message in messages)


def test_a_variable_outside_both_scopes_is_refused(cluster):
    tf.get_variable("stray", [])
    with pytest.raises(HvpError, match="stray .* is undeclared"):
        cluster.session()


def test_a_local_variable_that_others_could_reach_is_refused(cluster):
    with cluster.shared():
        shared, misplaced = tf.get_variable("shared", []), tf.get_variable("misplaced", [])
    for variable in (shared, misplaced, tf.get_variable("unplaced", [])):
        with pytest.raises(HvpError, match=variable.op.name):
            distributed.WorkerSessionCreator([shared], [variable], master="grpc://127.0.0.1:1")
