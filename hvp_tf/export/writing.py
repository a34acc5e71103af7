"""Puts an export in place in one step, so that a failure leaves the previous one whole."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import tempfile
from typing import Iterator

from hvp_tf.export.ends import ExportError
from hvp_tf.export.loading import SAVED_MODEL

# The parts of another program's SavedModel, which would mislead a loader of ours.
_STALE = ("variables", "fingerprint.pb", "keras_metadata.pb", "saved_model.pbtxt")


def check_target(path: pathlib.Path, *, as_folder: bool) -> None:
    if path.is_dir() and not as_folder:
        raise ExportError(f"{path} is a folder, and this format is one file. Choose another path.")
    if as_folder and path.is_file():
        raise ExportError(f"{path} is a file, and a SavedModel is a folder. Choose another path.")
    if path.is_dir() and any(path.iterdir()) and not (path / SAVED_MODEL).is_file():
        raise ExportError(f"{path} holds files, and is not an export. Choose a new folder.")


@contextlib.contextmanager
def staged(
    path: pathlib.Path, content: bytes, *, as_folder: bool = False
) -> Iterator[pathlib.Path]:
    """Gives a copy on disk to be tested. If that raises nothing, the copy becomes `path`."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # An existing folder may be a mount point, or all that the user can write in.
        beside = path if (path / SAVED_MODEL).is_file() else path.parent
        with tempfile.TemporaryDirectory(prefix=".hvp_tf-", dir=beside) as folder:
            draft = pathlib.Path(folder, path.name)
            if as_folder:
                (draft / "variables").mkdir(parents=True)
            with open(draft / SAVED_MODEL if as_folder else draft, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield draft
            if as_folder and path.is_dir():
                _replace_model(draft, path)
            else:
                os.replace(draft, path)
    except OSError as error:
        raise ExportError(
            f"Cannot write {path}: {error.strerror or error}. What was there is unchanged."
        ) from error


def _replace_model(draft: pathlib.Path, folder: pathlib.Path) -> None:
    """Our SavedModel is all in one file. Whatever else the user keeps in the folder stays."""
    os.replace(draft / SAVED_MODEL, folder / SAVED_MODEL)
    for stale in (folder / name for name in _STALE):
        with contextlib.suppress(OSError):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    (folder / "variables").mkdir(exist_ok=True)
