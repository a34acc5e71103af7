"""An evaluator follows a job's checkpoints in a process of its own, and writes nothing."""

from __future__ import annotations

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


class EvaluatorSession(ClusterSession):
    """It opens at the newest checkpoint, and its `repeat` makes one call for each later one."""

    def __init__(
        self, tasks: Tasks, creator: ChiefSessionCreator, hooks: Iterable[Any], save_seconds: float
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
        deadline, checkpoints = time.monotonic() + self._patience, self._reader._checkpoints
        while checkpoints and time.monotonic() < deadline:
            if self._signals.number:
                self._stop()
            path = checkpoints.latest()
            if path and path != checkpoints.restored:
                try:
                    self._reader._prepare_shared(self.team.session)
                    return True
                except tf.errors.NotFoundError:  # The chief has rotated it away.
                    pass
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
