"""What a checkpoint or an export holds."""

from __future__ import annotations

import dataclasses
import glob
import os
import pathlib
import re
from typing import Iterable

import numpy as np

from hvp_tf.cli import checkpoint
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.export import loading
from hvp_tf.export.runtimes import GraphModel, Port, port_of
from hvp_tf.graph.effects import VARIABLES, writes_variable
from hvp_tf.graph.walk import descendants

# The scopes of ops that only train, save or are ours.
_MACHINERY = re.compile(r"(^|/)(gradients|save|TrustRegion|FlatParams|\w+SessionCreator)(_\d+)?/")
_KINDS = {
    "frozen": "frozen graph",
    "trainable": "trainable graph, with the ops init, train and save/...",
    "saved_model": "SavedModel",
    "tflite": "TFLite model",
    "onnx": "ONNX model",
}


@dataclasses.dataclass(frozen=True)
class Contents:
    path: str
    kind: str
    size: int
    sections: dict[str, dict[str, Port]]


def read_contents(path: str) -> Contents:
    given = pathlib.Path(path).expanduser()
    prefix = None if (given / loading.SAVED_MODEL).is_file() else checkpoint.find_prefix(path)
    if prefix:
        return _of_checkpoint(path, prefix)
    if not given.exists() or (given.is_dir() and not (given / loading.SAVED_MODEL).is_file()):
        raise InputError(f"There is no checkpoint or export at {path}.")
    model = loading.open_any(given)
    sections = {"Inputs": model.inputs, "Outputs": model.outputs}
    if isinstance(model, GraphModel):
        ops = model.session.graph.get_operations()
        frozen = [op for op in ops if op.type == "Const" and op.name.endswith("/value")]
        frozen = [op for op in frozen if op.name.startswith("variables/")]
        sections["Variables"] = {
            **{
                op.name[len("variables/") : -len("/value")]: port_of(op.outputs[0]) for op in frozen
            },
            **{op.name: _variable_port(op) for op in ops if op.type in VARIABLES},
        }
    files = given.rglob("*") if given.is_dir() else [given]
    return Contents(path, _KINDS[model.format], _size(map(str, files)), sections)


def _of_checkpoint(path: str, prefix: str) -> Contents:
    try:
        reader = tf.train.load_checkpoint(prefix)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        for name in shapes:  # Only reading finds a data file that was cut short.
            reader.get_tensor(name)
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise checkpoint.damaged(prefix, "a checkpoint", error) from None
    meta_graph = checkpoint.find_meta_graph(path, prefix)
    sections = _ends(checkpoint.read_graph(meta_graph)[0]) if meta_graph else {}
    count = sum(int(np.prod(shape)) for shape in shapes.values())
    sections[f"Variables ({count:,} values)"] = {
        name: Port(tuple(shapes[name]), np.dtype(dtypes[name].as_numpy_dtype))
        for name in sorted(shapes)
    }
    kind = "checkpoint" if meta_graph else "checkpoint with no graph"
    return Contents(prefix, kind, _size(glob.glob(glob.escape(prefix) + ".*")), sections)


def _ends(graph: tf.Graph) -> dict[str, dict[str, Port]]:
    """A training graph names no outputs. Likely ones depend on an input, and end the model."""
    ops = [op for op in graph.get_operations() if not _MACHINERY.search(op.name)]
    inputs = [op for op in ops if op.type.startswith("Placeholder")]
    computed = descendants(inputs, ops) - descendants(filter(writes_variable, ops), ops)
    outputs = [
        op
        for op in ops
        if op in computed and op.outputs and op not in inputs
        if op.outputs[0].dtype not in (tf.variant, tf.resource)
        if not op.type.endswith(("Switch", "Merge", "Exit", "Enter", "Shape"))
        if _is_named(op) or not any(c in computed for t in op.outputs for c in t.consumers())
    ]
    named = {"Inputs": inputs, "Likely outputs": outputs}
    return {
        title: {op.name: port_of(op.outputs[0]) for op in each} for title, each in named.items()
    }


def _is_named(op: tf.Operation) -> bool:
    """Whether the user seems to have chosen the name, as they do for what they mean to fetch."""
    plain = re.sub(r"_\d+$", "", op.name).replace("_", "").lower()
    return "/" not in plain and plain not in (op.type.lower(), "add", "truediv", "concat", "stack")


def _variable_port(op: tf.Operation) -> Port:
    shape = tf.TensorShape(op.get_attr("shape"))
    sizes = None if shape.rank is None else tuple(shape.as_list())
    return Port(sizes, np.dtype(op.get_attr("dtype").as_numpy_dtype))


def _size(files: Iterable[str]) -> int:
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
