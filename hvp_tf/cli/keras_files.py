"""A .keras or HDF5 model. Keras loads a private copy, whose config has been vetted."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import pathlib
import shutil
import tempfile
import zipfile
from typing import Any, Mapping

import numpy as np

from hvp_tf import checkpoint_files, compat
from hvp_tf.cli.arrays import BROKEN_ZIP, check_size
from hvp_tf.cli.keras_configs import ForeignCodeError, vetted
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.export.paths import AnyPath

_HDF5, _ZIP = b"\x89HDF", b"PK\x03\x04"
_WEIGHTS = "model.weights.h5"
_IN_PYTHON = "load it in Python, and call hvp_tf.keras.bind"


def is_keras_file(path: AnyPath) -> bool:
    if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        return not (path.is_dir() or checkpoint_files.exists(str(path)))
    return path.is_file() and _start(path) in (_HDF5, _ZIP)


def _start(path: AnyPath) -> bytes:
    with path.open("rb") as file:
        return bytes(file.read(len(_HDF5)))


def load_model(path: AnyPath, *, compiled: bool) -> Any:
    """If `compiled`, with the loss that it was saved with, if any."""
    is_hdf5 = _start(path) == _HDF5
    if compat.RELEASE < (2, 12):
        raise InputError(
            f"Keras's files, as {path}, need TensorFlow 2.12 or later. This is {tf.__version__}."
        )
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "model.h5" if is_hdf5 else "model.keras")
        try:
            version, training = (_copy_hdf5 if is_hdf5 else _copy_archive)(path, copy)
        except InputError:
            raise
        except ForeignCodeError as error:
            raise _refusal(path, error, f"If you trust it, {_IN_PYTHON}.") from None
        except (*BROKEN_ZIP, AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise InputError(
                f"{path} is damaged, or is not a Keras model ({cause(error)})."
            ) from None
        keras = _keras_for(version)
        try:
            model = keras.models.load_model(str(copy), compile=False, safe_mode=True)
            if compiled and training.get("loss"):
                loss = _losses(vetted(training["loss"], keras), keras)
                weights = _losses(vetted(training.get("loss_weights"), keras), keras)
                model.compile(loss=loss, loss_weights=weights)
            return model
        except ForeignCodeError as error:
            raise _refusal(path, error, f"Name a loss with --loss, or {_IN_PYTHON}.") from None
        except Exception as error:  # Each layer's own code may raise.
            while error.__context__:  # Keras quotes the whole model at each level.
                error = error.__context__  # type: ignore[assignment]
            lacks = version.startswith("2.") and not keras.__version__.startswith("2.")
            remedy = "Install tf-keras" if lacks else "Call hvp_tf.keras.bind where it is built"
            raise InputError(
                f"{keras.__name__} {keras.__version__} cannot open {path}, from Keras {version} "
                f"({cause(error)}). {remedy}."
            ) from None


def _refusal(path: AnyPath, error: ForeignCodeError, remedy: str) -> InputError:
    return InputError(
        f"{path} needs {error}, which is not among the standard parts of the installed Keras, and "
        f"this command runs no other code. {remedy}"
    )


def _keras_for(version: str) -> Any:
    is_older = version.startswith("2.") and importlib.util.find_spec("tf_keras")
    return importlib.import_module("tf_keras" if is_older else "keras")


def _copy_archive(path: AnyPath, copy: pathlib.Path) -> tuple[str, dict[str, Any]]:
    """Gives the release of Keras that the file claims, and its arguments of `compile`."""
    with path.open("rb") as file, zipfile.ZipFile(file) as old, zipfile.ZipFile(copy, "w") as new:
        check_size(path, sum(each.file_size for each in old.infolist()), "Use a larger machine.")
        missing = sorted({"config.json", "metadata.json", _WEIGHTS}.difference(old.namelist()))
        if missing:
            raise InputError(
                f"{path} is an archive with no {' or '.join(missing)}. Give a file that Keras's "
                'model.save("model.keras") wrote.'
            )
        version = str(json.loads(old.read("metadata.json"))["keras_version"])
        config = json.loads(old.read("config.json"))
        new.writestr("config.json", json.dumps(vetted(config, _keras_for(version))))
        for name in dict.fromkeys(old.namelist()):
            if name in ("metadata.json", _WEIGHTS) or name.startswith("assets/"):
                with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
    return version, dict(config.get("compile_config") or {})


def _copy_hdf5(path: AnyPath, copy: pathlib.Path) -> tuple[str, dict[str, Any]]:
    """As `_copy_archive`."""
    with path.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    try:
        file = importlib.import_module("h5py").File(copy, "r+")
    except OSError as error:  # Of the content, as the copy is ours.
        raise ValueError(error) from None
    with file:
        if "model_config" not in file.attrs:
            raise InputError(
                f"{path} holds no description of a model's layers, as save_weights writes none. "
                'Build the model in Python, call load_weights, and then model.save("model.keras").'
            )
        version = tf.compat.as_str(file.attrs.get("keras_version", "2.x"))
        config = vetted(json.loads(file.attrs["model_config"]), _keras_for(version))
        file.attrs["model_config"] = json.dumps(config)
        return version, dict(json.loads(file.attrs.get("training_config", "{}")))


def _losses(config: Any, keras: Any) -> Any:
    """A loss or a weight, or a list or dict of them."""
    if isinstance(config, list):
        return [_losses(each, keras) for each in config]
    if isinstance(config, str):
        with contextlib.suppress(ValueError):
            if callable(keras.losses.get(config)):
                return config
        raise ForeignCodeError(config)
    if not isinstance(config, dict):
        return config
    if config.get("class_name") == "__tuple__":
        items = config["items"] if "items" in config else config["config"]
        return _losses(items["value"] if isinstance(items, dict) else items, keras)
    if "class_name" in config:
        return keras.losses.deserialize(config)
    return {name: _losses(each, keras) for name, each in config.items()}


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
        used += [] if missing else names
    return [*found, data.get("sample_weight")], [name for name in data if name in used]
