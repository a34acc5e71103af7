"""What a checkpoint or an export holds."""

from __future__ import annotations

import dataclasses
import glob
import os
import pathlib
import re
from typing import Iterable, Sequence

import numpy as np

from hvp_tf.cli import sources
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.export import loading
from hvp_tf.export.graph_defs import frozen_variable, missing_ops
from hvp_tf.export.runtimes import GraphModel, Port, port_of
from hvp_tf.graph.effects import VARIABLES, consumes_input, writes_variable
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
    missing_ops: Sequence[str] = ()


def read_contents(path: str) -> Contents:
    given = pathlib.Path(path).expanduser()
    prefix = None if (given / loading.SAVED_MODEL).is_file() else sources.find_prefix(path)
    if prefix:
        files = filter(os.path.isfile, [prefix, *glob.glob(glob.escape(prefix) + ".*")])
        if sources.find_meta_graph(path, prefix):
            return _of_source(prefix, sources.open_source(path), files)
        return Contents(prefix, "checkpoint with no graph", _size(files), _values(prefix))
    if not given.exists() or (given.is_dir() and not (given / loading.SAVED_MODEL).is_file()):
        raise InputError(f"There is no checkpoint or export at {path}.")
    paths = list(map(str, given.rglob("*") if given.is_dir() else [given]))
    try:
        model = loading.open_any(given)
    except loading.UnsuitedError:
        return _of_source(path, sources.open_source(path), paths)
    sections = {"Inputs": model.inputs, "Outputs": model.outputs}
    if isinstance(model, GraphModel):
        ops = model.session.graph.get_operations()
        constants = {frozen_variable(op.name): op for op in ops if op.type == "Const"}
        sections["Variables"] = {
            **{name: port_of(op.outputs[0]) for name, op in constants.items() if name is not None},
            **{op.name: _variable_port(op) for op in ops if op.type in VARIABLES},
        }
        if model.format == "saved_model" and any(op.type in VARIABLES for op in ops):
            # The commands take tensors by their names in the graph, not in the signature.
            ends = _ends(model.session.graph).items()
            sections.update({f"In the graph, {title.lower()}": ports for title, ports in ends})
    return Contents(path, _KINDS[model.format], _size(paths), sections)


def _of_source(path: str, source: sources.Source, files: Iterable[str]) -> Contents:
    values = _values(source.prefix) if source.prefix else {}
    missing = sorted(set(missing_ops(source.meta_graph.graph_def).values()))
    sections = {**_ends(source.imported()[0]), **values}
    return Contents(path, source.kind, _size(files), sections, missing)


def _values(prefix: str) -> dict[str, dict[str, Port]]:
    entries = sources.check_values(prefix)
    count = sum(int(np.prod(shape)) for shape, _ in entries.values())
    ports = {n: Port(tuple(shape), np.dtype(t.as_numpy_dtype)) for n, (shape, t) in entries.items()}
    return {f"Variables ({count:,} values)": ports}


def _ends(graph: tf.Graph) -> dict[str, dict[str, Port]]:
    """A training graph names no outputs. Likely ones depend on an input, and end the model."""
    ops = [op for op in graph.get_operations() if not _MACHINERY.search(op.name)]
    inputs = [op for op in ops if op.type.startswith("Placeholder") or consumes_input(op)]
    computed = descendants(inputs, ops) - descendants(filter(writes_variable, ops), ops)
    outputs = [
        op
        for op in ops
        if op in computed and op.outputs and op not in inputs
        if op.outputs[0].dtype not in (tf.variant, tf.resource)
        if not op.type.endswith(("Switch", "Merge", "Exit", "Enter", "Shape"))
        if _is_named(op) or not any(c in computed for t in op.outputs for c in t.consumers())
    ]
    fed = [t for op in inputs for t in op.outputs if t.dtype not in (tf.variant, tf.resource)]
    return {
        "Inputs": {t.name if consumes_input(t.op) else t.op.name: port_of(t) for t in fed},
        "Likely outputs": {op.name: port_of(op.outputs[0]) for op in outputs},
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
