"""Puts an export in place in one step, so that a failure leaves the previous one whole."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import tempfile
import uuid
from typing import Iterable, Iterator

from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.export.ends import ExportError
from hvp_tf.export.loading import SAVED_MODEL
from hvp_tf.export.paths import AnyPath, Url, files_in

# The parts of another program's SavedModel, which would mislead a loader of ours.
_STALE = ("variables", "fingerprint.pb", "keras_metadata.pb", "saved_model.pbtxt")
_DRAFT = ".hvp_tf-"


def model_files(folder: AnyPath) -> list[AnyPath]:
    """Those of a SavedModel that writing another there replaces or removes."""
    return [file for name in (SAVED_MODEL, *_STALE) for file in files_in(folder / name)]


def check_spared(target: AnyPath, sources: Iterable[AnyPath]) -> None:
    """Raises if writing `target`, in any format, would change one of these files."""
    folder = target.parent if target.name == SAVED_MODEL else target
    lost = {each.resolve() for each in (target, *model_files(folder.resolve()))}
    local = [each for each in lost if isinstance(each, pathlib.Path) and each.exists()]
    for source in (each for each in sources if each.exists()):
        # Two mounts of a disk, or one that ignores case, give a file several resolved paths.
        if source in lost if isinstance(source, Url) else any(map(source.samefile, local)):
            raise InputError(
                f"Writing {target} would destroy {source}, which it is made from. Choose another "
                "path."
            )


def check_target(path: AnyPath, *, as_folder: bool) -> None:
    """Finds, before the work, what would stop `path` from being written."""
    with reported(path):
        path = path.resolve()
        if path.is_dir() and not as_folder:
            raise ExportError(
                f"{path} is a folder, and this format is one file. Choose another path."
            )
        if path.exists() and not path.is_dir() and (as_folder or not path.is_file()):
            kind = "folder, as a SavedModel is" if as_folder else "regular file"
            raise ExportError(f"{path} is not a {kind}. Choose another path.")
        file = path / SAVED_MODEL if as_folder else path
        is_new_use = path.is_dir() and not file.is_file()
        if is_new_use and any(not each.name.startswith(_DRAFT) for each in path.iterdir()):
            raise ExportError(f"{path} holds files, and is not an export. Choose a new folder.")
        if isinstance(file, Url):
            with _uploaded(file, b""):
                return
        if file.exists() and not os.access(file, os.W_OK):
            raise PermissionError("it is write-protected")
        with tempfile.TemporaryFile(dir=next(each for each in file.parents if each.exists())):
            return


@contextlib.contextmanager
def staged(path: AnyPath, content: bytes, *, as_folder: bool = False) -> Iterator[pathlib.Path]:
    """Gives a copy on disk to be tested. If that raises nothing, the copy becomes `path`."""
    path = path.resolve()
    file, beside = path / SAVED_MODEL if as_folder else path, None
    with reported(path), contextlib.ExitStack() as stack:
        if isinstance(path, pathlib.Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            # An existing folder may be a mount point, or all that the user can write in.
            beside = path if path.is_dir() else path.parent
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=_DRAFT, dir=beside))
        draft = pathlib.Path(folder, path.name)
        if as_folder:
            (draft / "variables").mkdir(parents=True)
        written = draft / SAVED_MODEL if as_folder else draft
        with written.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        upload = stack.enter_context(_uploaded(file, content)) if isinstance(file, Url) else None
        yield draft
        if isinstance(file, Url):
            tf.io.gfile.rename(upload, str(file), overwrite=True)
        elif path.exists():
            _replace(written, file)
        else:
            os.replace(draft, str(path))
    if as_folder:
        _remove_stale(path)


@contextlib.contextmanager
def reported(path: AnyPath) -> Iterator[None]:
    """Turns a file system's errors into ours."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        reason = getattr(error, "strerror", None) or cause(error)
        raise ExportError(f"Cannot write {path}: {reason}. What was there is unchanged.") from error


@contextlib.contextmanager
def _uploaded(file: Url, content: bytes) -> Iterator[str]:
    """A draft beside `file`, which is removed unless it has been renamed."""
    draft = file.parent / f"{_DRAFT}{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(str(file.parent))
    try:
        with draft.open("wb") as stream:
            stream.write(content)
        yield str(draft)
    finally:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.remove(str(draft))


def _replace(draft: pathlib.Path, file: pathlib.Path) -> None:
    """Who may read the file stays as it was."""
    if file.exists():
        for owner in ({"group": file.stat().st_gid}, {"user": file.stat().st_uid}):
            with contextlib.suppress(OSError, AttributeError):  # Not ours to give; or Windows.
                shutil.chown(draft, **owner)
        shutil.copymode(file, draft)
    os.replace(draft, file)


def _remove_stale(folder: AnyPath) -> None:
    """Our SavedModel is all in one file. Whatever else the user keeps in the folder stays."""
    for stale in (folder / name for name in _STALE):
        with contextlib.suppress(OSError, tf.errors.OpError):
            if isinstance(stale, Url):  # On ram://, rmtree would take "variables.txt" too.
                for file in files_in(stale):
                    tf.io.gfile.remove(str(file))
            else:
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    with contextlib.suppress(tf.errors.OpError):
        tf.io.gfile.makedirs(str(folder / "variables"))
