"""The launcher, on scripts without TensorFlow. The examples' tests run a real cluster."""

import os
import re
import signal
import subprocess
import sys

import pytest

from hvp_tf.cli import network
from tests.distributed.processes import wait_for

PRELUDE = """
import os, pathlib, socket, subprocess, sys, time
flags = dict(each[2:].split("=") for each in sys.argv[1:])
name = flags["job_name"] + flags["task_index"]
folder = pathlib.Path(__file__).parent
def linger():
    child = subprocess.Popen(["sleep", "100"])
    print("child process", child.pid)
    (folder / name).touch()
    time.sleep(100)
"""


def launch(folder, body, *options, flags=(), env=None, prefix=()):
    script = folder / "my script.py"
    script.write_text(PRELUDE + body)
    command = [sys.executable, "-m", "hvp_tf", "launch", *options, str(script), "--", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*prefix, *command], text=True, env=env, **pipes)


def assert_all_gone(log, pattern=r"process (\d+)"):
    def is_gone(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, check=False)
        return state.stdout.strip()[:1] in (b"", b"Z")

    pids = re.findall(pattern, log)
    assert len(pids) >= 3
    wait_for(lambda: all(map(is_gone, pids)), timeout=10)


def test_each_task_gets_its_flags_and_a_prefix(tmp_path):
    body = "print(name, flags['ps_hosts'].count(':'), flags['worker_hosts'].count(':'), flags['x'])"
    process = launch(tmp_path, body, "--ps_tasks=2", "--worker_tasks=3", flags=["--x=a b"])
    log = process.communicate(timeout=30)[0]
    assert process.returncode == 0
    for job, index in [("ps", 0), ("ps", 1), ("worker", 0), ("worker", 1), ("worker", 2)]:
        assert f"[{job} {index}] {job}{index} 2 3 a b\n" in log


@pytest.mark.skipif(not network.can_confine(), reason="This system gives no network namespace.")
@pytest.mark.parametrize("chosen", [{}, {"TF_NUM_INTRAOP_THREADS": "77"}])
def test_the_workers_divide_the_cores_unless_told_otherwise(tmp_path, chosen):
    body = "print('threads', os.environ['TF_NUM_INTRAOP_THREADS'])"
    log = launch(tmp_path, body, env={**os.environ, **chosen}).communicate(timeout=30)[0]
    (threads,) = set(map(int, re.findall(r"threads (\d+)", log)))
    assert threads == 77 if chosen else 1 <= threads <= max(os.cpu_count() // 2, 1)


def test_the_cluster_is_confined_unless_told_or_unable(tmp_path):
    body = "print('namespace', os.readlink('/proc/self/ns/net'), socket.if_nameindex()[0][1])"
    ours = os.readlink("/proc/self/ns/net")
    confined, opened, unable = (
        launch(tmp_path, body, *options, env=env).communicate(timeout=30)[0]
        for options, env in (
            ((), None),
            (["--host_network"], None),
            ((), {**os.environ, "PATH": ""}),
        )
    )
    assert [ours in log for log in (confined, opened, unable)] == [False, True, True]
    assert "] lo\n" in confined
    assert ["Warning" in log for log in (confined, opened, unable)] == [False, False, True]


def test_a_failure_ends_everything(tmp_path):
    body = "if name != 'worker1': linger()\nwhile not (folder / 'ps0').exists(): pass\nsys.exit(3)"
    process = launch(tmp_path, body)
    log = process.communicate(timeout=30)[0]
    assert process.returncode == 3
    assert_all_gone(log)


def test_a_failed_task_is_restarted_as_often_as_allowed(tmp_path):
    body = "if not (folder / name).exists(): (folder / name).touch(); os.kill(os.getpid(), 9)"
    for restarts, status in ((3, 0), (2, 137)):
        folder = tmp_path / str(restarts)
        folder.mkdir()
        process = launch(folder, body, f"--restarts={restarts}")
        process.communicate(timeout=30)
        assert process.returncode == status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_every_task(tmp_path, number):
    body = "import signal\nsignal.signal(2, signal.default_int_handler)\n"
    body += "(folder / name).touch(); time.sleep(100)" if number == signal.SIGKILL else "linger()"
    process = launch(tmp_path, body)
    wait_for(lambda: len(list(tmp_path.iterdir())) == 4)
    process.send_signal(number)
    log = process.communicate(timeout=30)[0]
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    assert len(re.findall("KeyboardInterrupt", log)) == (3 if number == signal.SIGINT else 0)
    assert_all_gone(log)


def test_a_stopped_job_has_time_to_save_and_keeps_its_simulators(tmp_path):
    body = """
import signal
simulator = subprocess.Popen(["sleep", "100"])
def stop(*_):
    time.sleep(1 if name == "worker0" else 0)
    print(name, "simulator", simulator.poll())
    sys.exit(143)
signal.signal(15, stop)
(folder / name).touch()
time.sleep(100)
"""
    process = launch(tmp_path, body, "--restarts=3")
    wait_for(lambda: len(list(tmp_path.iterdir())) == 4)
    process.terminate()
    log = process.communicate(timeout=30)[0]
    assert (process.returncode, log.count("Started")) == (143, 3)
    assert "worker0 simulator None" in log


def test_a_second_signal_ends_tasks_that_take_too_long(tmp_path):
    process = launch(tmp_path, "import signal\nsignal.signal(2, signal.SIG_IGN)\nlinger()")
    wait_for(lambda: len(list(tmp_path.iterdir())) == 4)
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.send_signal(signal.SIGINT)
    assert_all_gone(process.communicate(timeout=30)[0])
    assert process.returncode == 130


@pytest.mark.skipif(not network.can_confine(), reason="This system gives no network namespace.")
def test_a_script_gains_no_rights(tmp_path):
    (tmp_path / "protected").touch(0o444)
    body = "print('rights', os.getuid(), os.access(folder / 'protected', os.W_OK))"
    # Root, too, is bound by a file's mode once it lacks this capability.
    plain = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override,-sys_admin"]
    log = launch(tmp_path, body, prefix=plain).communicate(timeout=30)[0]
    assert log.count(f"rights {os.getuid()} False") == 3
    assert "Warning" not in log


def test_bad_arguments_get_one_line():
    for arguments, message in (
        (["missing.py"], "no script"),
        (["--ps_tasks=0", __file__], "--ps_"),
    ):
        command = [sys.executable, "-m", "hvp_tf", "launch", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert message in result.stderr
