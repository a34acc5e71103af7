"""A user's path: a local one, or a URL that one of TensorFlow's file systems serves."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import posixpath
import re
from typing import Any, Iterator, Union

from hvp_tf.compat import tf
from hvp_tf.errors import InputError

# One letter would be a drive of Windows.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(//?)(.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Url:
    """The part of pathlib's interface that we use, on tf.io.gfile."""

    scheme: str
    rest: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.rest}"

    def __truediv__(self, name: str) -> Url:
        return Url(self.scheme, posixpath.join(self.rest, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.rest)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.rest)[1]

    @property
    def parent(self) -> Url:
        return Url(self.scheme, posixpath.dirname(self.rest))

    def resolve(self) -> Url:
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return bool(tf.io.gfile.exists(str(self)) and not tf.io.gfile.isdir(str(self)))

    def is_dir(self) -> bool:
        if not tf.io.gfile.isdir(str(self)):
            return False
        return any(self.iterdir()) or not tf.io.gfile.listdir(str(self))

    def iterdir(self) -> Iterator[Url]:
        """On ram://, TensorFlow takes "model.pb" for the entry ".pb" of a folder "model"."""
        listed = (self / name.rstrip("/") for name in tf.io.gfile.listdir(str(self)))
        return (each for each in listed if tf.io.gfile.exists(str(each)))

    def open(self, mode: str) -> Any:
        if "r" in mode and not self.is_file():  # TensorFlow's own error may be blank.
            raise FileNotFoundError(f"No such file: {self}")
        return tf.io.gfile.GFile(str(self), mode)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())


AnyPath = Union[pathlib.Path, Url]


def as_path(path: Any) -> AnyPath:
    """With ~ expanded. A file:// URL becomes local, so that it is written and compared as such."""
    text = str(path) if isinstance(path, Url) else os.fsdecode(path)
    url = _SCHEME.fullmatch(text)
    if not url:
        return pathlib.Path(os.path.expanduser(text))
    scheme, slashes, rest = url.groups()
    if slashes == "/":
        raise InputError(
            f"{text} looks like a URL that has lost a slash, as pathlib makes it. Give a string "
            f"that starts with {scheme}://, or ./{text} for a local path."
        )
    if scheme == "file":
        if not rest.startswith(("/", "localhost/")):
            raise InputError(f"{text} names a host. Write file:///, and then an absolute path.")
        return pathlib.Path(rest[rest.index("/") :])
    try:
        tf.io.gfile.exists(text)
    except tf.errors.UnimplementedError:
        raise InputError(
            f"TensorFlow {tf.__version__} has no file system for {scheme}://, so it cannot reach "
            f"{text}. Use a local path, and copy the files yourself."
        ) from None
    return Url(scheme, rest and posixpath.normpath(rest))


def files_in(path: AnyPath) -> list[AnyPath]:
    """The file itself, or those in the folder at any depth."""
    if isinstance(path, pathlib.Path) and path.is_dir():  # Follows no link, which may be a circle.
        return [each for each in path.rglob("*") if each.is_file()]
    if path.is_dir():
        return [file for each in path.iterdir() for file in files_in(each)]
    return [path] if path.exists() else []


def size_of(path: AnyPath) -> int:
    return sum(tf.io.gfile.stat(str(file)).length for file in files_in(path))
