"""Who waits for what, and who initialises what."""

import contextlib
import time

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import distributed
from tests.distributed.processes import Failed, Job, run, wait_for

COLLECTIONS = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)


def variables(shared_scope, local_scope, index):
    with shared_scope:
        shared = tf.get_variable("shared", initializer=5)
    with local_scope:
        own = [tf.get_variable(c, initializer=10 + index, collections=[c]) for c in COLLECTIONS]
        own.append(tf.get_variable("copy", initializer=shared.read_value()))
    return shared, own


def read_then_write(cluster):
    shared, own = variables(cluster.shared(), cluster.local(), cluster.task_index)
    write = shared.assign(7)
    with cluster.session() as session:
        values = session.run([shared, *own])
        if cluster.task_index == 1:
            session.run(write)
        return values


def read(cluster):
    shared, own = variables(cluster.shared(), cluster.local(), cluster.task_index)
    with cluster.session() as session:
        return session.run([shared, *own])


@pytest.mark.slow
def test_all_finish_and_the_servers_last():
    assert run(2, 2, read) == [[5, 10, 10, 5], [5, 11, 11, 5]]


@pytest.mark.slow
def test_late_tasks_reset_nothing_and_absent_ones_hold_up_nobody():
    with Job(1, 4, task_timeout=3) as job:
        (server,) = job.servers()
        early = job.start("worker", 1, read_then_write)
        time.sleep(1)
        assert job.start("worker", 0, read).result()[1] == 10
        assert early.result() == [5, 11, 11, 5]
        assert job.start("worker", 2, read).result() == [7, 12, 12, 7]
        with pytest.raises(Failed, match=r"Workers \[3\] did not finish"):
            server.result(timeout=20)


@pytest.mark.slow
def test_without_a_chief_or_a_server_the_error_says_what_is_missing():
    with Job(1, 2, start_timeout=3) as job, Job(1, 1, start_timeout=2) as serverless:
        job.start("ps", 0, hold)
        worker, (chief,) = job.start("worker", 1, read), serverless.workers(read)
        with pytest.raises(Failed, match="chief did not get ready within 3 s.*no value: shared"):
            worker.result()
        with pytest.raises(Failed, match="server 0 .* has not answered.*--start_timeout"):
            chief.result()


def own_server(cluster):
    tasks = cluster._tasks
    jobs = {"ps": list(tasks.ps_hosts), "worker": list(tasks.worker_hosts)}
    return tf.train.Server(jobs, tasks.job_name, tasks.task_index)


def hold(cluster):
    own_server(cluster).join()


def with_creators(cluster, folder=None, **options):
    """As a program does that starts its own servers."""
    master, worker = own_server(cluster).target, f"/job:worker/task:{cluster.task_index}"
    shared, own = variables(tf.device("/job:ps/task:0"), tf.device(worker), cluster.task_index)
    tf.add_to_collection(tf.GraphKeys.LOCAL_INIT_OP, own[1].assign_add(100).op)
    with tf.device(worker):
        double, slow_reset = own[0].assign_add(own[0]), tf.py_func(lambda: time.sleep(1), [], [])
    with tf.control_dependencies([slow_reset]):
        reset = shared.assign_add(1)
    if not cluster.is_chief:
        creator = distributed.WorkerSessionCreator(
            [shared], own, master=master, state_fn=lambda s: s.run(double), **options
        )
    else:
        creator = distributed.ChiefSessionCreator([shared], own, master=master, reset_op=reset)
    with tf.train.MonitoredSession(creator) as session:
        values = session.run([shared, *own[:2]])
        if folder:
            (folder / "read").touch()
            wait_for((folder / "restarted").exists)
            session.run(shared)
        return values


def impatient(cluster):
    return with_creators(cluster, max_wait_secs=2)


def with_tensorflows_chief(cluster):
    master = own_server(cluster).target
    with tf.device("/job:ps/task:0"):
        tf.get_variable("shared", initializer=5)
    config = tf.ConfigProto(device_filters=["/job:ps"])
    with contextlib.closing(tf.train.MonitoredTrainingSession(master, config=config)):
        pass


@pytest.mark.slow
def test_a_worker_waits_for_the_chiefs_signal_and_notices_a_start_from_nothing(tmp_path):
    with Job(1, 3) as job:
        server = job.start("ps", 0, hold)
        waiting = job.start("worker", 1, with_creators)
        staying = job.start("worker", 2, with_creators, tmp_path)
        chief = job.start("worker", 0, with_creators)
        assert [chief.result(), waiting.result()] == [[6, 10, 110], [6, 22, 111]]
        wait_for((tmp_path / "read").exists)
        for task in (server, chief):
            task.kill()
            task.start()
        (tmp_path / "restarted").touch()
        with pytest.raises(Failed, match="have started from nothing"):
            staying.result()


@pytest.mark.slow
def test_a_worker_times_out_by_name_and_starts_beside_tensorflows_chief():
    with Job(1, 3) as job:
        job.start("ps", 0, hold)
        with pytest.raises(Failed, match="ClusterError: The chief has not initialised shared"):
            job.start("worker", 1, impatient).result()
        job.start("worker", 0, with_tensorflows_chief).result()
        assert job.start("worker", 2, with_creators).result() == [5, 24, 112]


def resume(cluster, folder):
    with cluster.shared():
        tf.get_variable("w", [2])
    cluster.session(checkpoint_dir=folder).close()


def test_all_stop_with_the_chiefs_reason_when_it_refuses_a_checkpoint(tmp_path):
    (tmp_path / "model.ckpt-1.index").write_text("cut")
    (tmp_path / "model.ckpt-1.data-00000-of-00001").write_text("cut")
    with Job(1, 2) as job:
        (server,), workers = job.servers(), job.workers(resume, tmp_path)
        for task, start in zip(workers, ("", "The chief cannot start. ")):
            with pytest.raises(Failed, match=f"{start}.*model.ckpt-1 is damaged"):
                task.result(timeout=30)
        with pytest.raises(Failed, match="did not finish"):
            server.result(timeout=20)
