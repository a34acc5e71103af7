"""The chief restores or initialises the shared variables, and says when they are ready."""

from __future__ import annotations

import os
import secrets
from typing import Any, Iterable

from hvp_tf.compat import tf
from hvp_tf.distributed.checkpoints import Checkpoints
from hvp_tf.distributed.creator import NEW, NO_CHECKPOINT, PREPARING, RESUMED, Creator
from hvp_tf.distributed.faults import ClusterError, logger
from hvp_tf.distributed.folder_lock import FolderLock
from hvp_tf.graph.layout import plain_variables
from hvp_tf.runtime import initialize
from hvp_tf.runtime.initialize import Initializer
from hvp_tf.runtime.team import Memo


class ChiefSessionCreator(Creator):
    """The session creator for the chief's `MonitoredSession`.

    It restores `remote_vars` from `checkpoint_dir`, or initialises them if there is no checkpoint.
    It then initialises the shared `unsaved_vars` and runs `reset_op`, and only then lets the
    workers start. It also takes the options of `WorkerSessionCreator`.
    """

    def __init__(
        self,
        remote_vars: Iterable[Any],
        local_vars: Iterable[Any],
        *,
        unsaved_vars: Iterable[Any] = (),
        checkpoint_dir: Any = None,
        reset_op: Any = None,
        **options: Any,
    ) -> None:
        self._unsaved = plain_variables(unsaved_vars)
        unsaved = set(map(id, self._unsaved))
        self._saved = [v for v in plain_variables(remote_vars) if id(v) not in unsaved]
        super().__init__([*self._saved, *self._unsaved], local_vars, **options)
        self._checkpoint_dir = checkpoint_dir
        self._reset_op = [] if reset_op is None else reset_op
        # Set by a cluster. A checkpoint may lack them, so they first start as unsaved variables do.
        self._memos: list[Memo] = []
        # Set by a cluster, which is what saves.
        self._is_saved_to = False
        self._max_to_keep: int | None = 5
        self._lock: FolderLock | None = None

    def _add_ops(self) -> None:
        super()._add_ops()
        self._transient = Initializer(self._unsaved).build()
        self._checkpoints = None
        if self._checkpoint_dir:
            if self._is_saved_to and not self._lock:
                self._lock = FolderLock(os.fspath(self._checkpoint_dir))
            saver = getattr(self._scaffold, "saver", None)
            self._checkpoints = Checkpoints(
                self._checkpoint_dir, self._saved, saver, self._memos, self._max_to_keep
            )

    def _prepare_shared(self, session: tf.Session) -> None:
        signal, has_saved = self._signal.get(session, [0, 1])
        signal = self._seen or (b"" if signal == PREPARING else signal)
        path = self._checkpoints.latest() if self._checkpoints else None
        # A chief that was lost before its first checkpoint has left nothing to keep.
        is_new = not signal or bool(self._lock and not (self._seen or has_saved))
        if not (is_new or path) and self._keep(session):
            self._seen = signal
        else:
            self._signal.put(session, {0: PREPARING})
            if self._checkpoints and path:
                self._checkpoints.restore(session, path, self._init_feed)
            elif is_new:
                self._initialize(session)
            if path or not is_new:
                initialize.reset(self._transient, session, self._init_feed)
            if self._checkpoints and path:
                self._checkpoints.restore_memos(session, path)
            session.run(self._reset_op)
            self._seen = RESUMED if path else signal or NEW + secrets.token_bytes(8)
        self._signal.put(session, {0: self._seen})

    def _note_saved(self, session: tf.Session) -> None:
        self._signal.put(session, {1: b"saved"})

    def _initialize(self, session: tf.Session) -> None:
        initialize.reset(self._shared, session, self._init_feed)
        if self._scaffold and self._scaffold.init_fn:
            self._scaffold.init_fn(session)

    def _keep(self, session: tf.Session) -> bool:
        """With no checkpoint to go back to: whether all the servers' values are still there."""
        missing = set(map(id, initialize.missing(self._shared, session)))
        lost = [variable.op.name for variable in self._saved if id(variable) in missing]
        if lost:
            raise ClusterError(
                f"A parameter server was reset and has lost {', '.join(lost)}, and there is no "
                f"checkpoint to restore. {NO_CHECKPOINT}"
            )
        if self._is_saved_to and not self._seen:
            raise ClusterError(
                "The parameter servers hold an earlier chief's variables, and there is no "
                "checkpoint to restore. Either they are left from another job, or the chief was "
                f"lost, perhaps with a step half written. Stop every task. {NO_CHECKPOINT}"
            )
        logger.warning("There is no checkpoint. Going on from the servers' present values.")
        return not missing
