"""Progress, and Ctrl-C, during a first call."""

import fcntl
import gc
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
import types

import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import waiting
from tests.policies import trpo_problem
from tests.truth import assert_close, initialize, variable


def interrupt_inside_the_lock(turn):
    """Sends Ctrl-C at that turn of holding a graph's lock. Returns a list of the turns so far."""
    turns = []

    def trace(frame, event, _):
        if frame.f_code.co_name == "notify_all" and "lock_util" in frame.f_back.f_code.co_filename:
            turns.append(None)
            if len(turns) == turn:
                os.kill(os.getpid(), signal.SIGINT)

    sys.settrace(trace)
    return turns


def main():
    def first_call(turn):
        with tf.Graph().as_default(), tf.Session():
            problem = trpo_problem(gaussian=False)
            region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables)
            start, turns = region.params.get(), interrupt_inside_the_lock(turn)
            if turn:
                with pytest.raises(KeyboardInterrupt):
                    region.step(problem.feed)
                sys.settrace(None)
                assert (region.params.get() == start).all()
            assert region.step(problem.feed).accepted
            sys.settrace(None)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            return region.params.get(), len(turns)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    first_call(0)  # The first in a process also audits the ops.
    expected, count = first_call(0)
    # While it copies, differentiates, builds the solver's loop, and prepares each of three runs.
    for turn in (30, count // 2, count - 4, count - 3, count - 2, count - 1, count):
        assert_close(first_call(turn)[0], expected)


@pytest.mark.slow
def test_an_interrupted_first_call_can_be_repeated_and_the_process_ends():
    folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-m", __name__]
    assert subprocess.run(command, cwd=folder, timeout=300, check=False).returncode == 0


def test_the_garbage_collector_is_left_alone():
    with waiting.lengthy("building", int):
        assert gc.isenabled()


def test_a_second_interrupt_is_not_held_back(session):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread gets signals.")
    reached = []

    def build():
        for count in (1, 2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
            reached.append(count)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        hvp_tf.compile_function([], build).build()
    signal.signal(signal.SIGINT, before)
    assert reached == [1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_build_shows_progress_on_a_terminal(is_terminal, session, monkeypatch):
    def slow(v):
        time.sleep(0.6)
        return v

    w = variable([1.0])
    region = hvp_tf.TrustRegion(-w[0], (w[0] - 1) ** 2, [w], preconditioner=slow)
    initialize()
    reading, writing = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(writing, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(waiting, "_QUIET_SECONDS", 0.1)
        patch.setattr(sys, "stderr", stream)
        assert region.step().accepted
        print("end", file=stream, flush=True)
        shown = os.read(reading, 10_000).decode()
    os.close(reading)
    assert ("hvp_tf: building TrustRegion" in shown) == is_terminal


def test_a_logger_can_stand_for_stderr(session, monkeypatch):
    w = variable([3.0])
    initialize()
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=print, flush=lambda: None))
    assert_close(session.run(hvp_tf.flat_gradient(w[0] ** 2, [w])), [6])


if __name__ == "__main__":
    main()
