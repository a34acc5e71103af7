"""Tasks that are killed, and come back or do not."""

import time

import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import distributed
from tests.distributed.processes import Failed, Job, wait_for
from tests.distributed.soak import MOMENTS, VICTIMS, soak

pytestmark = pytest.mark.slow


def test_training_goes_on_from_a_whole_step(tmp_path):
    plan = [("SIGKILL", *each) for each in zip(VICTIMS, [*MOMENTS, "checkpoint"])]
    plan.insert(2, ("SIGTERM", "all", "solve"))
    assert [lost for lost, _ in soak(plan, tmp_path)] == [0] * len(plan)


def count_to_seven(cluster, folder, checkpoint_dir):
    with cluster.shared():
        step = tf.train.get_or_create_global_step()
        unsaved, resets = (tf.Variable(1, collections=[tf.GraphKeys.LOCAL_VARIABLES]) for _ in "ab")
    advance = [step.assign_add(1), unsaved.assign_add(1)]
    reset = resets.assign_add(10)
    with cluster.session(checkpoint_dir=checkpoint_dir, reset_op=reset) as session:
        for count in range(1, 8):
            session.run(advance)
            if count == 5 and checkpoint_dir:
                session.save()
        (folder / "at seven").touch()
        wait_for((folder / "restarted").exists)
        return session.run([step, unsaved, resets])


def restart_the_server(job, folder, checkpoint_dir):
    (server,), (chief,) = job.servers(), job.workers(count_to_seven, folder, checkpoint_dir)
    wait_for((folder / "at seven").exists)
    server.kill()
    server.start()
    (folder / "restarted").touch()
    return chief


def test_a_restarted_server_resumes_at_the_checkpoint_and_says_so(tmp_path):
    with Job(1, 1) as job:
        chief = restart_the_server(job, tmp_path, tmp_path / "run")
        assert chief.result() == [5, 1, 11]
        assert chief.log[-1].endswith("model.ckpt-5, at step 5.")


def test_with_no_checkpoint_a_restarted_server_is_an_error(tmp_path):
    with Job(1, 1) as job, pytest.raises(Failed, match="ClusterError.*lost global_step.*no checkp"):
        restart_the_server(job, tmp_path, None).result()


def go_on_for_ever(cluster, folder, until=None):
    with cluster.shared():
        tf.train.get_or_create_global_step()

    def iterate(step):
        session.mean([1.0])
        (folder / f"step {step}").touch()

    with cluster.session() as session:
        session.repeat(iterate, until=until)


@pytest.mark.parametrize(
    ("victim", "message"),
    [(0, "Parameter server 0 .* for 2 s"), (1, "The chief did not"), (2, "Worker 1 did not")],
)
def test_a_task_that_never_returns_ends_all_the_others(tmp_path, victim, message):
    with Job(1, 2, task_timeout=2) as job:
        tasks = [*job.servers(), *job.workers(go_on_for_ever, tmp_path)]
        wait_for((tmp_path / "step 2").exists)
        tasks[victim].kill()
        for index, task in enumerate(tasks):
            if index != victim:
                with pytest.raises(
                    Failed, match=f"ClusterError: {message if index else 'Workers'}"
                ):
                    task.result(timeout=20)


def test_with_no_checkpoint_a_worker_rejoins_and_a_chief_is_refused(tmp_path):
    with Job(1, 2) as job:
        job.servers()
        chief, worker = job.workers(go_on_for_ever, tmp_path)
        wait_for((tmp_path / "step 2").exists)
        worker.kill()
        (tmp_path / "step 0").unlink()
        reached = len(list(tmp_path.iterdir()))
        worker.start()
        wait_for((tmp_path / f"step {reached + 3}").exists)
        assert not (tmp_path / "step 0").exists()
        chief.kill()
        chief.start()
        with pytest.raises(Failed, match="half written"):
            chief.result()


def average_outside_repeat(cluster, folder):
    with cluster.session() as session:
        if not cluster.is_chief and not (folder / "met").exists():
            session.mean([1.0])
            (folder / "met").touch()
            time.sleep(60)
        if cluster.is_chief:
            session.mean([1.0])
            with pytest.raises(distributed.Interrupted, match="Worker 1 was lost"):
                session.mean([1.0])
        return session.mean([cluster.task_index])[0]


def test_a_mean_outside_repeat_reports_the_fault_and_the_session_goes_on(tmp_path):
    with Job(1, 2) as job:
        job.servers()
        chief, worker = job.workers(average_outside_repeat, tmp_path)
        wait_for((tmp_path / "met").exists)
        worker.kill()
        worker.start()
        assert [chief.result(), worker.result()] == [0.5, 0.5]
