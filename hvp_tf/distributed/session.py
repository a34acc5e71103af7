"""The monitored session of a cluster's worker."""

from __future__ import annotations

import functools
import threading
import time
from typing import Any, Callable, ContextManager, Iterable, NoReturn

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed.checkpoints import Checkpoints
from hvp_tf.distributed.chief_creator import ChiefSessionCreator
from hvp_tf.distributed.faults import ClusterError
from hvp_tf.distributed.link import FAILED, FINISHED, GAVE_UP, STOPPED
from hvp_tf.distributed.signals import Signals, Stopped
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.distributed.worker_creator import WorkerSessionCreator
from hvp_tf.distributed.workers import Workers
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.scopes import hoisted
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime import sessions
from hvp_tf.runtime.team import TeamSession

_FAREWELL_SECONDS = 30.0
_END_OF_INPUT = (tf.errors.OutOfRangeError, StopIteration)


class ClusterSession(tf.train.MonitoredSession, TeamSession):
    """A worker's `MonitoredSession`, which `Cluster.session` returns.

    Closing it tells the servers that this worker has finished.
    """

    def __init__(
        self,
        tasks: Tasks,
        creator: ChiefSessionCreator | WorkerSessionCreator,
        hooks: Iterable[Any],
        save_seconds: float,
    ) -> None:
        self._creator, self._tasks = creator, tasks
        self._save_seconds, self._saved_at, self._is_saved = save_seconds, time.monotonic(), True
        self._is_open, self._is_mid_iteration, self._runs = False, False, 0
        self._global_step = tf.train.get_global_step(creator._graph)
        if self._global_step is not None:
            with hoisted(creator._graph, "ClusterSession"):
                self._advance = tf.group(tf.assign_add(self._global_step, 1))
        self._signals, self._is_stopping = Signals(), False
        # Other threads only end at a signal. This one then saves, and raises.
        self._owner, self._has_ended_threads = threading.current_thread(), False
        self.team: Workers = Workers(
            tasks,
            creator,
            self._signals,
            recover=functools.partial(sessions.run, self, []),
            before_work=self._stop_if_signalled,
            after_work=self._save_if_due,
        )
        self._signals.catch()
        try:
            super().__init__(self.team, list(hooks))
            self._is_open = True
            if self._checkpoints and not self._checkpoints.is_current():
                self.save()
            if isinstance(creator, ChiefSessionCreator) and self._checkpoints:
                compat.past_hooks(self, creator._note_saved)
        except BaseException as error:
            if self._is_open:
                self._is_open = False
                super().__exit__(type(error), error, None)
            self._leave(type(error))
            raise

    def as_default(self) -> ContextManager[Any]:
        """Makes this the default session, as the `legacy_compat` optimizers require."""
        return compat.default_session(self)

    def should_stop(self) -> bool:
        try:
            self._stop_if_signalled()
        except Stopped:
            if threading.current_thread() is self._owner:
                raise
            return True
        return bool(super().should_stop())

    def run(self, *arguments: Any, **options: Any) -> Any:
        self._stop_if_signalled()
        self._is_saved, self._runs = False, self._runs + 1
        if self.team.is_busy and self.should_stop():  # An iteration is never left half done.
            return compat.past_hooks(self, lambda inner: inner.run(*arguments, **options))
        result = super().run(*arguments, **options)
        self._save_if_due()
        return result

    def run_step_fn(self, step_fn: Callable[..., Any]) -> Any:
        self._stop_if_signalled()
        self._is_saved = False
        return super().run_step_fn(step_fn)

    def run_once(self, fetches: Any, feed_dict: Any = None) -> Any:
        """Waits until all the workers have called this, then runs `fetches` on the chief only.

        Every worker returns after that run. The chief gets the values, and the others get None.
        """

        def work() -> Any:
            self.team.meet("run something once")
            values = self.run(fetches, feed_dict) if self._tasks.task_index == 0 else None
            self.team.meet("see it run")
            return values

        values = self.team.attempt(work)
        self._save_if_due()
        return values

    def repeat(self, iteration: Callable[[int], Any], *, until: int | None = None) -> None:
        """Calls `iteration(global_step)` on all the workers in lockstep, and advances the step.

        The loop ends when the global step reaches `until`, or when a hook on any worker asks to
        stop. Checkpoints are written between iterations. After a fault, the workers resume from the
        last checkpoint. After SIGTERM or Ctrl-C, they finish the iteration, the chief saves, and
        every worker raises `Stopped`.
        """
        if until is not None:
            check_count(until, "until")
        if not any(variable is self._global_step for variable in self._creator._remote):
            raise InputError(
                "repeat counts in the global step. Call tf.train.get_or_create_global_step() "
                "inside cluster.shared(), before opening the session."
            )
        self._signals.catch()  # The program may have set a handler since the session opened.
        self.team.retry_after_faults(
            lambda: self._repeat(iteration, np.inf if until is None else until)
        )

    def mean(self, vector: Any, *, weight: float = 1.0) -> np.ndarray:
        """Returns Σ weight·vector / Σ weight over the workers. Every worker must call this."""
        check_number(weight, "weight")
        array = np.asarray(vector)
        if array.dtype.kind not in "biuf":
            raise InputTypeError(f"mean takes an array of real numbers, got {vector!r}.")
        flat = array.astype(np.float32 if array.dtype == np.float32 else np.float64).ravel()
        purpose = f"take a mean of shape {array.shape}"
        combine = functools.partial(self.team.combine, flat, float(weight), purpose)
        return (self.team.attempt(combine) if flat.size else flat).reshape(array.shape)

    def save(self) -> str | None:
        """Writes a checkpoint and returns its path on the chief. Other workers get None."""
        if not self._tasks.is_chief:
            return None
        checkpoints = self._checkpoints
        if checkpoints is None:
            raise InputError("There is nowhere to save. Open the session with a checkpoint_dir.")
        path = self._saving(checkpoints.save)
        self._saved_at, self._is_saved = time.monotonic(), True
        return str(path)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if not self._is_open:
            return kind is None
        self._is_open = False
        if kind in _END_OF_INPUT:
            kind = error = traceback = None
        self._is_stopping |= self._has_ended_threads
        may_save = kind is None or (isinstance(error, Stopped) and error.may_save)
        # Hooks are told only of an orderly end, at which they may save too.
        as_told = (kind or ClusterError) if self._is_mid_iteration or not may_save else None
        try:
            try:
                if may_save:
                    self._save_if_changed()
            finally:
                super().__exit__(as_told, error, traceback)
        except BaseException as late:
            self._leave(type(late))
            raise
        self._leave(None if isinstance(error, SystemExit) and not error.code else kind)
        is_unheeded = self._signals.came_here and not self._is_stopping
        if kind is None and (is_unheeded or self._has_ended_threads):
            raise Stopped(self._signals.number)
        return kind is None

    def _repeat(self, iteration: Callable[[int], Any], until: float) -> None:
        team, self._is_mid_iteration = self.team, False
        # A task that was restarted at the very end has nobody left to meet.
        if team.anyone_finished() and self._step() >= until:
            return
        while not team.anyone(self.should_stop() or self._signals.number > 0, "start an iteration"):
            step = self._step()
            if step >= until:
                break
            runs = self._runs
            self._iterate(iteration, step)
            if self._tasks.is_chief and self._step() == step:
                team.session.run(self._advance)
            if self._runs == runs:  # Hooks do not see our steps, and would never be called.
                self.run([])
            self._is_saved = False
            if self._is_due():
                self.save()
        self._save_if_changed()
        number = team.share_signal("stop repeating")
        if number:
            self._signals.hear(number)
            self._stop()

    def _iterate(self, iteration: Callable[[int], Any], step: int) -> None:
        self._is_mid_iteration = True
        try:
            iteration(step)
        except _END_OF_INPUT as error:
            raise ClusterError(
                f"The input ran out in the middle of iteration {step}, which is not saved. Let the "
                "dataset repeat, and end the training with `until`."
            ) from error
        self.team.meet("end an iteration")
        self._is_mid_iteration = False

    def _step(self) -> int:
        return int(self.team.session.run(self._global_step))

    @property
    def _checkpoints(self) -> Checkpoints | None:
        return getattr(self._creator, "_checkpoints", None) if self._tasks.is_chief else None

    def _is_due(self) -> bool:
        return bool(self._checkpoints) and time.monotonic() >= self._saved_at + self._save_seconds

    def _save_if_due(self) -> None:
        if not self.team.is_busy and self._is_due():
            self._save_if_changed()

    def _save_if_changed(self) -> None:
        if self._checkpoints and not (self._is_saved or self._is_mid_iteration):
            if not self._saving(self._checkpoints.holds_present_values):
                self.save()
            self._saved_at, self._is_saved = time.monotonic(), True

    def _saving(self, call: Callable[[tf.Session], Any]) -> Any:
        def patiently(session: tf.Session) -> Any:
            self.team.is_saving = True
            try:
                return call(session)
            finally:
                self.team.is_saving = False

        return compat.past_hooks(self, patiently)

    def _stop_if_signalled(self) -> None:
        """Outside `repeat`, a worker stops where it could save: between two calls."""
        if self._signals.number and self._is_open and not self.team.is_busy:
            if threading.current_thread() is not self._owner:
                self._has_ended_threads = True
                raise Stopped(self._signals.number, may_save=True)
            if not self._is_stopping:
                self._stop()

    def _stop(self) -> NoReturn:
        self._is_stopping = True
        self._has_ended_threads |= threading.current_thread() is not self._owner
        self._save_if_changed()
        self._announce()
        raise Stopped(self._signals.number, may_save=True)

    def _announce(self) -> None:
        path = self._checkpoints and self._checkpoints.latest()
        self._signals.announce(f" The job will resume from {path}." if path else "")

    def _leave(self, failure: type[BaseException] | None) -> None:
        """After any error but the cluster's own, the servers wait for this task to restart."""
        signals = self._signals
        if signals.number and (failure or self._is_stopping):
            word = STOPPED
        elif failure is None:
            word = FINISHED
        else:
            word = GAVE_UP if issubclass(failure, ClusterError) or self.team.has_refused else FAILED
        try:
            is_orderly = failure is None or self._is_stopping
            self.team.leave(word, wait=_FAREWELL_SECONDS if is_orderly else 1.0)
        finally:
            if isinstance(self._creator, ChiefSessionCreator) and self._creator._lock:
                self._creator._lock.release()
            signals.release()
        if word == STOPPED or signals.came_here:
            self._announce()
