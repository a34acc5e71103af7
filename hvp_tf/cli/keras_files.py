"""A .keras file, opened in Keras's safe mode."""

from __future__ import annotations

import importlib
import importlib.util
import json
import pathlib
import zipfile
import zlib
from typing import Any, Mapping

import numpy as np

from hvp_tf import compat
from hvp_tf.cli.arrays import check_size
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause


def is_keras_file(path: pathlib.Path) -> bool:
    return path.suffix == ".keras" and not path.is_dir()


def load_model(path: pathlib.Path, *, compiled: bool) -> Any:
    if compat.IS_TF1:
        raise InputError(f"{path} needs TensorFlow 2, and this is {tf.__version__}.")
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(str(path), sum(each.file_size for each in archive.infolist()))
            version = str(json.loads(archive.read("metadata.json"))["keras_version"])
            if archive.testzip():
                raise ValueError("a checksum is wrong")
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not a .keras file ({cause(error)}). An HDF5 file, which "
            "Keras wrote before 2.13, must be loaded and saved anew."
        ) from None
    is_older = version.startswith("2.") and importlib.util.find_spec("tf_keras")
    keras = importlib.import_module("tf_keras" if is_older else "keras")
    try:
        return keras.models.load_model(str(path.resolve()), compile=compiled, safe_mode=True)
    except Exception as error:  # Each layer's own code may raise.
        while error.__context__:  # Keras quotes the whole model at each level.
            error = error.__context__  # type: ignore[assignment]
        raise InputError(
            f"Keras {keras.__version__} cannot open {path}, from Keras {version}, in safe mode "
            f"({cause(error)}). If it needs code of yours, such as a custom layer, a custom loss "
            "or a lambda, load it in Python and call hvp_tf.keras.bind."
        ) from None


def ends_of(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its symbolic inputs and outputs by name. A subclassed model has none."""
    found = []
    for role, names in (("input", "input_names"), ("output", "output_names")):
        tensors = getattr(model, f"{role}s", None) or []
        whole = getattr(model, role, None) if tensors else None
        labels = getattr(model, names, None) or [tensor.name for tensor in tensors]
        found.append(dict(whole if isinstance(whole, Mapping) else zip(labels, tensors)))
    return found[0], found[1]


def arguments(model: Any, data: Mapping[str, np.ndarray]) -> tuple[list[Any], list[str]]:
    """x, y and the sample weights, and the names of the arrays that they hold."""
    used = ["sample_weight"]
    found: list[Any] = []
    for short, role, ends in zip("xy", ("input", "output"), ends_of(model)):
        names = [short] if short in data and len(ends) <= 1 else list(ends)
        missing = [name for name in names or [short] if name not in data]
        if missing and (short == "x" or len(missing) < len(names) or "y" in data):
            choice = f"{missing}" + (f", or {short}" if len(ends) == 1 else "")
            raise InputError(
                f"The model's {role}s need the arrays {choice}, and --data has "
                f"{list(data) or 'nothing'}. Save them under those names."
            )
        arrays = [] if missing else [data[name] for name in names]
        if arrays and ends and isinstance(getattr(model, role, None), Mapping):
            found.append(dict(zip(ends, arrays)))
        else:
            found.append(arrays[0] if len(arrays) == 1 else arrays or None)
        used += names
    return [*found, data.get("sample_weight")], [name for name in data if name in used]
