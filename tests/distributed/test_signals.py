"""SIGTERM and Ctrl-C."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import distributed
from tests.distributed.processes import Failed, Job, wait_for


def saved(folder):
    return [tf.train.load_variable(str(folder), name) for name in ("global_step", "halves")]


def count(cluster, folder, inside=lambda step: None, has_hook=False):
    """Each iteration adds its two halves, so a torn checkpoint shows."""
    with cluster.shared():
        tf.train.get_or_create_global_step()
        add = tf.Variable(0, name="halves").assign_add(1)

    def iterate(step):
        session.run_once(add)
        (folder / f"step {step}").touch()
        inside(step)
        session.run_once(add)

    hooks = [tf.train.CheckpointSaverHook(str(folder / "run"), 1000)] if has_hook else []
    with cluster.session(checkpoint_dir=folder / "run", hooks=hooks) as session:
        (folder / f"open {cluster.task_index}").touch()
        session.repeat(iterate, until=10_000)


def send_at_three(number, times=1):
    def inside(step):
        for _ in range(times if step == 3 else 0):
            os.kill(os.getpid(), number)
            time.sleep(0.6 if times > 1 else 0)

    return inside


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_one_process_saves_a_whole_step_and_then_calls_its_own_handler(
    session, tmp_path, caplog, number
):
    seen = []

    def own(*_):
        seen.append(saved(tmp_path / "run"))

    before = signal.signal(number, own)
    try:
        with pytest.raises(distributed.Stopped) as stop:
            count(distributed.Cluster(), tmp_path, send_at_three(number))
        assert signal.getsignal(number) is own
    finally:
        signal.signal(number, before)
    assert (stop.value.code, seen) == (128 + number, [[4, 8]])
    (line,) = [record.getMessage() for record in caplog.records if record.name == "hvp_tf"]
    assert line.startswith(f"Stopped by {number.name}.")
    assert line.endswith("model.ckpt-4.")


def test_a_second_signal_does_not_wait(session, tmp_path):
    with pytest.raises(distributed.Stopped):
        count(distributed.Cluster(), tmp_path, send_at_three(signal.SIGTERM, times=2))
    assert saved(tmp_path / "run") == [0, 0]


def test_a_signal_is_not_swallowed_by_a_session_that_ends(session):
    with pytest.raises(distributed.Stopped), distributed.Cluster().session():
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_forked_simulator_can_still_be_ended(session):
    context = multiprocessing.get_context("fork")
    is_up = context.Event()
    with distributed.Cluster().session():
        child = context.Process(target=lambda: [is_up.set(), *map(time.sleep, [0.1] * 200)])
        child.start()
        is_up.wait()
        child.terminate()
        child.join(10)
    assert child.exitcode == -signal.SIGTERM


def test_threads_end_and_their_training_is_saved(session, tmp_path):
    advance, seen = tf.train.get_or_create_global_step().assign_add(1), []

    def work():
        while not monitored.should_stop():
            seen.append(monitored.run(advance))
            if len(seen) == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    thread, monitored = (
        threading.Thread(target=work),
        distributed.Cluster().session(checkpoint_dir=tmp_path),
    )
    with pytest.raises(distributed.Stopped), monitored:  # noqa: PT012
        thread.start()
        while thread.is_alive():
            thread.join(0.01)
    assert tf.train.load_variable(str(tmp_path), "global_step") == seen[-1] >= 3


def test_a_run_that_waits_on_a_queue_is_given_up(session, tmp_path, monkeypatch):
    monkeypatch.setattr("hvp_tf.distributed.workers._QUEUE_SECONDS", 0.1)
    advance = tf.train.get_or_create_global_step().assign_add(1)
    blocked = tf.FIFOQueue(1, tf.int32).dequeue()
    monitored = distributed.Cluster().session(checkpoint_dir=tmp_path)
    monitored.run(advance)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    with pytest.raises(distributed.Stopped), monitored:
        monitored.run(blocked)
    assert tf.train.load_variable(str(tmp_path), "global_step") == 1


def test_a_long_run_beside_our_own_staging_maps_is_finished(session, tmp_path, monkeypatch):
    def linger():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)

    monkeypatch.setattr("hvp_tf.distributed.workers._QUEUE_SECONDS", 0.1)
    w, step = tf.Variable([2.0]), tf.train.get_or_create_global_step()
    hvp_tf.Hessian(tf.reduce_sum(w**4), [w]).build()
    assert any(op.type == "MapStage" for op in session.graph.get_operations())
    with tf.control_dependencies([tf.py_func(linger, [], [])]):
        advance = step.assign_add(1)
    monitored = distributed.Cluster().session(checkpoint_dir=tmp_path)
    with pytest.raises(distributed.Stopped), monitored:
        monitored.run(advance)
    assert tf.train.load_variable(str(tmp_path), "global_step") == 1


def assert_stopped(tasks, number=signal.SIGTERM):
    for task in tasks:
        assert task.result(timeout=25) == f"exit {128 + number}"
        assert task.status() == 128 + number
        assert len(task.log) == 1
        assert task.log[0].startswith(f"Stopped by {number.name}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victims", "number"),
    [
        ([2], signal.SIGINT),
        ([0], signal.SIGTERM),
        pytest.param([0, 1, 2], signal.SIGTERM, marks=pytest.mark.thorough),
    ],
)
def test_a_cluster_stops_after_a_whole_step(tmp_path, victims, number):
    with Job(1, 2) as job:
        tasks = [*job.servers(), *job.workers(count, tmp_path)]
        wait_for((tmp_path / "step 3").exists)
        for victim in victims:
            tasks[victim].signal(number)
        assert_stopped(tasks, number)
        assert tasks[0].ended > tasks[1].ended
    steps = len(list(tmp_path.glob("step *")))
    assert saved(tmp_path / "run") == [steps, 2 * steps]


def loop_by_hand(cluster, folder, is_joint):
    with cluster.shared():
        advance = tf.train.get_or_create_global_step().assign_add(1)
    with cluster.session(checkpoint_dir=folder / "run") as session:
        while True:
            step = session.run_once(advance) if is_joint else session.run(advance)
            (folder / f"worker {cluster.task_index}").touch()
            if cluster.is_chief:
                (folder / "last").write_text(str(step))


@pytest.mark.slow
@pytest.mark.parametrize("is_joint", [False, True])
def test_a_loop_of_ones_own_stops_between_two_calls(tmp_path, is_joint):
    with Job(1, 3) as job:
        tasks = [*job.servers(), *job.workers(loop_by_hand, tmp_path, is_joint)]
        wait_for(lambda: len(list(tmp_path.glob("worker *"))) == 3)
        tasks[2].signal(signal.SIGTERM)
        assert_stopped(tasks)
    last = int((tmp_path / "last").read_text())
    assert tf.train.load_variable(str(tmp_path / "run"), "global_step") >= last > 0


def fail(step):
    if step == 3:
        raise ZeroDivisionError


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["absent", "failed", "killed", "killed server"])
def test_nobody_waits_for_a_task_that_is_gone_or_saves_half_a_step(tmp_path, fate):
    with Job(1, 3) as job:
        tasks = job.servers()
        tasks += [job.start("worker", w, count, tmp_path, int, w == 0) for w in range(2)]
        wait_for(lambda: len(list(tmp_path.glob("open *"))) == 2)
        if fate != "absent":
            tasks.append(job.start("worker", 2, count, tmp_path, fail if fate == "failed" else int))
            wait_for((tmp_path / "step 3").exists)
        if fate == "failed":
            with pytest.raises(Failed, match="ZeroDivisionError"):
                tasks.pop().result()
        elif fate != "absent":
            tasks.pop(0 if fate == "killed server" else -1).kill()
        for task in tasks:
            task.signal(signal.SIGTERM)
        for task in tasks:
            assert task.status(timeout=25) == 143
    steps, halves = saved(tmp_path / "run")
    assert halves == 2 * steps
