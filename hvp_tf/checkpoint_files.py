"""Where a folder's checkpoints are. TensorFlow takes their paths for globs, and we never do."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import tempfile
from typing import Iterator

from hvp_tf.compat import tf

_GLOB = re.compile(r"[*?\[\\]")
_DATA = re.compile(r"\.data-\d+-of-\d+$")
# A checkpoint in the V1 format is one table file, which ends with this.
_TABLE_END = bytes.fromhex("57fb808b247547db")


def in_folder(folder: str, named: str) -> str:
    """The folder's own copy of a checkpoint that its `checkpoint` file names.

    A plain `Saver` writes absolute paths there, which in a copied folder lead to the original.
    """
    return posixpath.join(folder, re.split(r"[/\\]", named)[-1])


def named_checkpoints(folder: str) -> list[str]:
    """Those in the folder's `checkpoint` file, the latest last; none if that cannot be read."""
    try:
        state = tf.train.get_checkpoint_state(folder)
    except ValueError:
        return []
    return [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []


def present_checkpoints(folder: str) -> list[str]:
    """The prefixes of the folder's checkpoint files, the newest last."""
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    paths = [posixpath.join(folder, name) for name in names]
    found = {path[: -len(".index")]: path for path in paths if path.endswith(".index")}
    found.update((path, path) for path in paths if is_v1_checkpoint(path))

    def age(prefix: str) -> tuple[int, int]:
        step = re.search(r"-(\d+)$", prefix)
        return int(step[1]) if step else -1, tf.io.gfile.stat(found[prefix]).mtime_nsec

    return sorted(found, key=age)


def latest_checkpoint(folder: str) -> str | None:
    """The one that the `checkpoint` file names: elsewhere only if the folder has no copy of it."""
    paths = [
        p for named in named_checkpoints(folder)[-1:] for p in (in_folder(folder, named), named)
    ]
    return next(filter(exists, paths), None)


def exists(prefix: str) -> bool:
    if "?????-of-" in posixpath.basename(prefix):  # A sharded Saver's name for its V1 files.
        return bool(tf.train.checkpoint_exists(prefix))
    return bool(tf.io.gfile.exists(f"{prefix}.index") or is_v1_checkpoint(prefix))


def lacks_data(prefix: str) -> bool:
    """Whether there is an index, and no file of values beside it."""
    folder, name = posixpath.split(prefix)
    stems = {
        _DATA.split(each)[0] for each in tf.io.gfile.listdir(folder or ".") if _DATA.search(each)
    }
    return bool(tf.io.gfile.exists(f"{prefix}.index")) and name not in stems


def is_v1_checkpoint(path: str) -> bool:
    if path.endswith(".index") or _DATA.search(path) or ".tempstate" in path:
        return False
    if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
        return False
    with tf.io.gfile.GFile(path, "rb") as file:
        file.seek(max(file.size() - len(_TABLE_END), 0))
        return bool(file.read() == _TABLE_END)


@contextlib.contextmanager
def plain_folder(folder: str) -> Iterator[str]:
    """Another path to the folder, if TensorFlow would take this one for a glob."""
    if not (_GLOB.search(folder.replace(os.sep, "/")) and os.path.isdir(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        os.symlink(os.path.abspath(folder), os.path.join(links, "folder"))
        yield os.path.join(links, "folder")


@contextlib.contextmanager
def plain_prefix(prefix: str) -> Iterator[str]:
    """The same for a checkpoint that is to be read."""
    folder, name = os.path.split(prefix)
    if not _GLOB.search(name) or "?????-of-" in name or not os.path.isdir(folder or "."):
        with plain_folder(folder) as plain:
            yield prefix if plain == folder else os.path.join(plain, name)
        return
    with tempfile.TemporaryDirectory() as links:
        for each in os.listdir(folder or "."):
            if each == name or each.startswith(f"{name}."):
                link = os.path.join(links, f"model{each[len(name) :]}")
                os.symlink(os.path.abspath(os.path.join(folder, each)), link)
        yield os.path.join(links, "model")
