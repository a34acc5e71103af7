"""Reads from a .npz file the arrays that are asked for, and never unpickles."""

from __future__ import annotations

import zipfile
import zlib
from typing import Iterator, Mapping

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.export.paths import AnyPath, as_path
from hvp_tf.runtime.holding import physical_memory

# What zipfile raises for a bad archive. Through a URL, so does a seek to before its start.
BROKEN_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, tf.errors.InvalidArgumentError)


class ArrayFile(Mapping[str, np.ndarray]):
    def __init__(self, path: str) -> None:
        self.path = as_path(path)
        self._read: dict[str, np.ndarray] = {}
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
                members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        except BROKEN_ZIP:
            raise InputError(
                f"{path} is not a whole .npz file. Write it with np.savez(path, NAME=array)."
            ) from None
        self._members = {each.filename[: -len(".npy")]: each for each in members}
        if not members:
            raise InputError(f"{path} is not an archive of arrays. Write it with np.savez.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._read:
            names = [*self._read, name]
            size = sum(self._members[each].file_size for each in names)
            check_size(f"{', '.join(names)} in {self.path}", size, "Save a sample of the rows.")
            self._read[name] = self._array(name)
        return self._read[name]

    def _array(self, name: str) -> np.ndarray:
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
                return np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)
        except MemoryError as error:
            problem = f"is damaged, or needs more memory than is free ({cause(error)})"
        except RuntimeError as error:  # A password, or a compression that Python lacks.
            problem = f"cannot be unpacked ({cause(error)})"
        except BROKEN_ZIP as error:
            problem = "holds Python objects" if "pickle" in str(error) else f"is damaged ({error})"
        raise InputError(f"{name} in {self.path} {problem}. Save plain arrays, with np.savez.")


def check_size(what: str | AnyPath, size: int, remedy: str) -> None:
    if size > physical_memory():
        raise InputError(
            f"Unpacking {what} takes {size / 2**30:,.1f} GiB, and the limit is this machine's "
            f"memory, {physical_memory() / 2**30:,.1f} GiB. {remedy}"
        )
