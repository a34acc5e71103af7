"""Runs functions as the tasks of a cluster: real processes, in a loopback-only namespace.

They are forked from one process that has imported TensorFlow, so that each starts at once.
"""

import functools
import logging
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import forkserver, spawn

import tensorflow.compat.v1 as tf

from hvp_tf import distributed
from hvp_tf.cli import network


@functools.lru_cache(maxsize=None)
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "hvp_tf._api", "pytest"])
    if not network.can_confine():
        warnings.warn("No network namespace: test servers listen on every interface.", stacklevel=1)
        return context
    python = spawn.get_executable()
    with tempfile.TemporaryDirectory() as folder:
        wrapper = os.path.join(folder, "python")
        with open(wrapper, "w") as file:
            command = " ".join(map(shlex.quote, network.confined([sys.executable])))
            file.write(f'#!/bin/sh\nexec {command} "$@"\n')
        os.chmod(wrapper, 0o700)
        context.Event()  # Starts the helper that need not be confined.
        spawn.set_executable(wrapper)
        try:
            forkserver.ensure_running()
            first = context.Process(target=int)
            first.start()
            first.join()
        finally:
            spawn.set_executable(python)
    return context


class Failed(Exception):
    """Holds the name and text of a task's exception."""


def _main(pipe, function, options, arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    log = []
    handler = logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    logging.getLogger("hvp_tf").addHandler(handler)
    tf.logging.set_verbosity(tf.logging.ERROR)
    try:
        with tf.Graph().as_default():
            outcome = function(distributed.Cluster(**options), *arguments)
    except SystemExit as error:
        pipe.send((f"exit {error.code}", log, time.monotonic()))
        raise
    except Exception as error:
        traceback.print_exc()
        outcome = Failed(f"{type(error).__name__}: {error}")
    pipe.send((outcome, log, time.monotonic()))


class Task:
    def __init__(self, function, options, arguments):
        self._arguments = function, options, arguments
        self.start()

    def start(self):
        self._pipe, theirs = _context().Pipe(duplex=False)
        self._process = _context().Process(target=_main, args=(theirs, *self._arguments))
        self._process.start()
        theirs.close()

    def kill(self):
        self._process.kill()
        self._process.join()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def status(self, timeout=60):
        self._process.join(timeout)
        return self._process.exitcode

    def result(self, timeout=60):
        """What the function returned. Also sets `log`, the library's messages, and `ended`."""
        assert self._pipe.poll(timeout), "The task hangs."
        outcome, self.log, self.ended = self._pipe.recv()
        if isinstance(outcome, Failed):
            raise outcome
        return outcome


class Job:
    """Starts tasks on demand, and kills those that are left."""

    def __init__(self, servers, workers, **timeouts):
        hosts = [f"127.0.0.1:{port}" for port in network.free_ports(servers + workers)]
        self.hosts = {"ps_hosts": hosts[:servers], "worker_hosts": hosts[servers:]}
        self._options = {**self.hosts, "start_timeout": 40, "task_timeout": 30, **timeouts}
        self._tasks = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for task in self._tasks:
            task.kill()

    def start(self, job_name, index, function, *arguments, **changes):
        options = {**self._options, "job_name": job_name, "task_index": index, **changes}
        self._tasks.append(Task(function, options, arguments))
        return self._tasks[-1]

    def servers(self):
        count = len(self.hosts["ps_hosts"])
        return [self.start("ps", index, distributed.Cluster.serve) for index in range(count)]

    def workers(self, function, *arguments):
        count = len(self.hosts["worker_hosts"])
        return [self.start("worker", index, function, *arguments) for index in range(count)]


def run(servers, workers, function, *arguments):
    """Each worker's result, once all the tasks have ended well."""
    with Job(servers, workers) as job:
        serving, working = job.servers(), job.workers(function, *arguments)
        results = [task.result() for task in working]
        for server in serving:
            server.result()
            assert server.ended > max(task.ended for task in working)
        return results


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.005)


def loopback_bytes():
    with open("/proc/self/net/dev") as file:
        return next(int(line.split()[1]) for line in file if line.strip().startswith("lo:"))
