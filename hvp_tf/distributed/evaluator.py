"""An evaluator follows a job's checkpoints in a process of its own, and writes nothing."""

from __future__ import annotations

import functools
import os
import time
from typing import Any, Callable, Iterable

from hvp_tf import checkpoint_files as files
from hvp_tf.compat import tf
from hvp_tf.distributed.chief_creator import ChiefSessionCreator
from hvp_tf.distributed.faults import POLL_SECONDS, ClusterError
from hvp_tf.distributed.session import ClusterSession
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.errors import InputError


class EvaluatorCreator(ChiefSessionCreator):
    """It reads the folder while the chief rotates its checkpoints."""

    def _add_ops(self) -> None:
        self._despite_rotation(super()._add_ops)

    def _prepare_shared(self, session: tf.Session) -> None:
        self._despite_rotation(functools.partial(super()._prepare_shared, session))

    def has_newer(self) -> bool:
        latest = self._checkpoints and self._despite_rotation(self._checkpoints.latest)
        return bool(self._checkpoints and latest != self._checkpoints.restored)

    def _despite_rotation(self, read: Callable[[], Any]) -> Any:
        folder = os.fspath(self._checkpoint_dir)
        while True:
            named = files.named_checkpoints(folder)
            try:
                return read()
            except (tf.errors.OpError, ValueError, ClusterError):
                if files.named_checkpoints(folder) == named:
                    raise


class EvaluatorSession(ClusterSession):
    """It opens at the newest checkpoint, and its `repeat` makes one call for each later one."""

    def __init__(
        self, tasks: Tasks, creator: EvaluatorCreator, hooks: Iterable[Any], save_seconds: float
    ) -> None:
        self._reader, self._patience = creator, save_seconds + tasks.task_timeout
        super().__init__(tasks, creator, hooks, save_seconds)

    def _repeat(self, iteration: Callable[[int], Any], until: float) -> None:
        while not self.should_stop():
            step = self._step()
            iteration(step)
            if step >= until:
                return
            if not self._load_next():
                if until == float("inf"):
                    return
                raise ClusterError(
                    f"No checkpoint has followed step {step} for {self._patience:g} s. See that "
                    "the job still runs, or raise --task_timeout."
                )

    def _load_next(self) -> bool:
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            if self._signals.number:
                self._stop()
            if self._reader.has_newer():
                self._reader._prepare(self.team.session)
                return True
            time.sleep(POLL_SECONDS)
        return False


def await_checkpoint(folder: Any, seconds: float) -> None:
    if not folder:
        raise InputError("An evaluator reads the job's checkpoints. Give it the checkpoint_dir.")
    deadline = time.monotonic() + seconds
    while not files.named_checkpoints(os.fspath(folder)):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"No checkpoint came to {folder} within {seconds:g} s. See that the evaluator "
                "shares that folder with the chief, or raise --start_timeout."
            )
        time.sleep(POLL_SECONDS)
