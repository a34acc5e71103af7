"""Lets one job at a time hold a checkpoint folder. The system frees it when a process dies."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import threading
import weakref

from hvp_tf.errors import InputError

_NAME = ".lock"
# A POSIX lock is not inherited by the simulators that a job forks, but it admits its own process.
_HELD: weakref.WeakValueDictionary[str, FolderLock] = weakref.WeakValueDictionary()
_TURN = threading.Lock()


class FolderLock:
    """It holds nothing for a URL, on Windows, or where the file system has no locks."""

    def __init__(self, folder: str) -> None:
        self._path, self._closing = os.path.realpath(folder), contextlib.ExitStack()
        if "://" in folder or os.name != "posix":
            return
        with _TURN:
            if self._path in _HELD or not self._acquire():
                raise InputError(
                    f"Another job is using {folder}, and each would resume and delete the other's "
                    "checkpoints. Stop it, or choose another checkpoint_dir."
                )
            _HELD[self._path] = self
            self._closing.callback(_HELD.pop, self._path, None)

    def release(self) -> None:
        self._closing.close()

    def _acquire(self) -> bool:
        fcntl = importlib.import_module("fcntl")
        try:
            os.makedirs(self._path, exist_ok=True)
            file = self._closing.enter_context(open(os.path.join(self._path, _NAME), "ab"))  # noqa: SIM115
        except OSError:  # Then nothing can be saved there either.
            return True
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True
