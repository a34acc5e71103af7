"""Runs a script as a cluster on this machine."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time

from hvp_tf.cli import network
from hvp_tf.cli.tasks import Task, say, stop, threads_each
from hvp_tf.errors import InputError
from hvp_tf.waiting import ECHO_SECONDS

# A server that only joins never ends by itself.
_SERVER_SECONDS = 15.0
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_EXPOSED = (
    b"Warning: this system gives no network namespace. TensorFlow's servers listen on every "
    b"interface, and run whatever they are sent. Use a firewall, or a network that you trust."
)


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ps_tasks", type=int, default=1, help="parameter servers (1)")
    parser.add_argument("--worker_tasks", type=int, default=2, help="workers (2)")
    parser.add_argument(
        "--restarts", type=int, default=0, help="how many times to restart a failed task (0)"
    )
    parser.add_argument(
        "--host_network",
        action="store_true",
        help="let the tasks reach the network, and the network reach them",
    )
    parser.add_argument("script", help="a Python file that calls distributed.define_flags()")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for the script, after --")


def run(options: argparse.Namespace) -> int:
    for name, least in (("ps_tasks", 1), ("worker_tasks", 1), ("restarts", 0)):
        if getattr(options, name) < least:
            raise InputError(f"--{name} must be {least} or more, got {getattr(options, name)}.")
    if not os.path.isfile(options.script):
        raise InputError(f"There is no script {options.script}.")
    flags = options.flags[1:] if options.flags[:1] == ["--"] else options.flags
    if not options.host_network:
        if network.can_confine():
            counts = [
                f"--{n}={getattr(options, n)}" for n in ("ps_tasks", "worker_tasks", "restarts")
            ]
            again = [sys.executable, "-m", "hvp_tf", "launch", "--host_network", *counts]
            os.execv(sys.executable, network.confined([*again, options.script, "--", *flags]))
        say("launch", _EXPOSED)

    received: list[tuple[int, float]] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, lambda number, _: received.append((number, time.monotonic())))
    tasks: list[Task] = []
    try:
        for name, command in _commands(options, flags).items():
            tasks.append(Task(name, command, threads_each(options.worker_tasks)))
        return _supervise(tasks, tasks[options.ps_tasks :], options.restarts, received)
    finally:
        stop(tasks)


def _commands(options: argparse.Namespace, flags: list[str]) -> dict[str, list[str]]:
    ports = network.free_ports(options.ps_tasks + options.worker_tasks)
    hosts = [f"127.0.0.1:{port}" for port in ports]
    jobs = {"ps": hosts[: options.ps_tasks], "worker": hosts[options.ps_tasks :]}
    start = [sys.executable, options.script]
    start += [f"--{job}_hosts={','.join(members)}" for job, members in jobs.items()]
    return {
        f"{job} {index}": [*start, f"--job_name={job}", f"--task_index={index}", *flags]
        for job, members in jobs.items()
        for index in range(len(members))
    }


def _supervise(
    tasks: list[Task], workers: list[Task], restarts: int, received: list[tuple[int, float]]
) -> int:
    """Waits for the tasks, and returns the exit status that a shell would give.

    A stopped job may take as long as it needs to save, unless a second signal comes.
    """
    running, last_work, stopped = list(tasks), time.monotonic(), 0
    is_passed_on = False
    while running and time.monotonic() < last_work + _SERVER_SECONDS:
        time.sleep(0.05)
        if received:
            number, moment = received[0]
            stopped = 128 + number
            if received[-1][1] > moment + ECHO_SECONDS:
                break
            if not is_passed_on:
                is_passed_on = True
                for task in running:
                    task.ask_to_stop(signal.SIGTERM if number == signal.SIGHUP else number)
        # A stopped server has outlived the workers that had come. The others wait for it in vain.
        is_unserved = stopped and any(t.status in _STOPPED for t in tasks if t not in workers)
        if any(task in running for task in workers) and not is_unserved:
            last_work = time.monotonic()
        for task, status in [(task, task.status) for task in running]:
            if status is None:
                continue
            task.clear()
            ending = f"by signal {-status}" if status < 0 else f"with status {status}"
            say("launch", f"{task.name} ended {ending}.".encode())
            if status in _STOPPED:
                stopped = stopped or status
            if status == 0 or stopped:
                running.remove(task)
            elif restarts:
                restarts -= 1
                task.start()
            else:
                return status if status > 0 else 128 - status
    return stopped
