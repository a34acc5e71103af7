"""Reads a .npz file, and never unpickles."""

from __future__ import annotations

import zipfile
import zlib

import numpy as np

from hvp_tf.errors import InputError
from hvp_tf.runtime.memory import physical_memory


def read_arrays(path: str) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(
                f"{path} is not a whole .npz file. Write it with np.savez(path, NAME=array)."
            )
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                check_size(path, sum(each.file_size for each in archive.zip.infolist()))
                arrays = {name: archive[name] for name in archive.files}
        except InputError:
            raise
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            cause = "holds Python objects" if "pickle" in str(error) else f"is damaged ({error})"
            raise InputError(f"{path} {cause}. Save plain arrays, with np.savez.") from None
    if not (arrays and all(isinstance(array, np.ndarray) for array in arrays.values())):
        raise InputError(f"{path} is not an archive of arrays. Write it with np.savez.")
    return arrays


def check_size(path: str, size: int) -> None:
    if size > physical_memory():
        raise InputError(
            f"{path} unpacks to {size / 2**30:,.1f} GiB, and the limit is this machine's memory, "
            f"{physical_memory() / 2**30:,.1f} GiB. Save a sample of its rows."
        )
