"""What a checkpoint or an export holds."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Iterable, Sequence

import numpy as np

import hvp_tf
from hvp_tf import checkpoint_files
from hvp_tf.cli import keras_files, sources
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.export import loading
from hvp_tf.export.graph_defs import frozen_variable, missing_ops
from hvp_tf.export.paths import AnyPath, as_path, size_of
from hvp_tf.export.runtimes import GraphModel, Port, port_of
from hvp_tf.graph.effects import VARIABLES, consumes_input, writes_variable
from hvp_tf.graph.layout import numbered
from hvp_tf.graph.walk import ancestors, descendants
from hvp_tf.keras.binding import Weights

# The scopes of ops that only train or save, or that one of our classes made.
_TRAINING = re.compile(r"(^|/)(gradients|save)(_\d+)?/")
_CLASSES = "|".join(name for name in hvp_tf.__all__ if name[0].isupper())
_OURS = re.compile(rf"(^|/)({_CLASSES}|Objective|ClusterSession|\w+SessionCreator)(_\d+)?/")
# Those of the ops that they add when they run. In a graph without them, these are the user's words.
_LATER = re.compile(
    r"(^|/)(check|counts|draft|fallback|gram|kfac|matmat|probe|rows|shares|step|stored|tuned)(_\d+)?/"
)
_IN_LOOP = re.compile(r"(^|/)while(_\d+)?/")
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
    given = as_path(path)
    if keras_files.is_keras_file(given):
        return _of_keras(given)
    prefix = None if (given / loading.SAVED_MODEL).is_file() else sources.find_prefix(path)
    if prefix:
        size = sum(map(size_of, sources.parts_of(prefix)))
        if sources.find_meta_graph(path, prefix):
            return _of_source(prefix, sources.open_source(path), size)
        return Contents(prefix, "checkpoint with no graph", size, _values(prefix))
    if not given.exists() or (given.is_dir() and not (given / loading.SAVED_MODEL).is_file()):
        raise InputError(f"There is no checkpoint or export at {path}.")
    size = size_of(given)
    folder = given.parent if given.name == loading.SAVED_MODEL else given
    if (folder / "variables").is_dir() and not checkpoint_files.present_checkpoints(str(given)):
        source = sources.open_source(path)
        if source.meta_graph.HasField("object_graph_def"):
            return _of_signatures(path, source, size)
    try:
        model = loading.open_any(given)
    except loading.UnsuitedError:
        return _of_source(path, sources.open_source(path), size)
    sections = {"Inputs": model.inputs, "Outputs": model.outputs}
    if isinstance(model, GraphModel):
        ops = model.session.graph.get_operations()
        constants = {frozen_variable(op.name): op for op in ops if op.type == "Const"}
        sections["Variables"] = {
            **{name: port_of(op.outputs[0]) for name, op in constants.items() if name is not None},
            **{op.name: _variable_port(op) for op in ops if op.type in VARIABLES},
        }
        if model.format == "saved_model" and any(op.type in VARIABLES for op in ops):
            ends = _ends(model.session.graph).items()
            sections.update({f"In the graph, {title.lower()}": ports for title, ports in ends})
    return Contents(path, _KINDS[model.format], size, sections)


def _of_keras(path: AnyPath) -> Contents:
    model = keras_files.load_model(path, compiled=False)

    def ports(named: Iterable[tuple[str, Any]]) -> dict[str, Port]:
        return {name: _port(tensor.shape, tensor.dtype) for name, tensor in named}

    inputs, outputs = (ports(each.items()) for each in keras_files.ends_of(model))
    sections = {"Inputs": inputs, "Outputs": outputs}
    weights = Weights(model) if model.trainable_variables else None
    if weights:
        sections[f"Trainable variables ({weights.size:,} values)"] = ports(
            zip(weights.names, weights)
        )
    return Contents(str(path), "Keras model", size_of(path), sections)


def _of_signatures(path: str, source: sources.Source, size: int) -> Contents:
    """TensorFlow 2 keeps its ops in functions, and names only a signature's ends."""
    sections = {
        role.title(): {
            name: _port(tensor.tensor_shape, tensor.dtype)
            for name, (_, _, tensor) in sources.signature_ends(source.meta_graph, role).items()
        }
        for role in ("inputs", "outputs")
    }
    sources.check_values(str(source.file.parent / "variables" / "variables"))
    nodes = source.meta_graph.object_graph_def.nodes
    variables = [node.variable for node in nodes if node.HasField("variable")]
    names = numbered(variable.name for variable in variables)
    sections["Variables"] = {n: _port(v.shape, v.dtype) for n, v in zip(names, variables)}
    missing = sorted(set(missing_ops(source.meta_graph.graph_def).values()))
    return Contents(path, source.kind, size, sections, missing)


def _of_source(path: str, source: sources.Source, size: int) -> Contents:
    values = _values(source.prefix) if source.prefix else {}
    missing = sorted(set(missing_ops(source.meta_graph.graph_def).values()))
    sections = {**_ends(source.imported()[0]), **values}
    return Contents(path, source.kind, size, sections, missing)


def _values(prefix: str) -> dict[str, dict[str, Port]]:
    entries = sources.check_values(prefix)
    count = sum(int(np.prod(shape)) for shape, _ in entries.values())
    ports = {n: Port(tuple(shape), np.dtype(t.as_numpy_dtype)) for n, (shape, t) in entries.items()}
    return {f"Variables ({count:,} values)": ports}


def _ends(graph: tf.Graph) -> dict[str, dict[str, Port]]:
    """A training graph names no outputs. Likely ones depend on an input, and end the model."""
    ops = graph.get_operations()
    hidden = (
        (_TRAINING, _OURS, _LATER) if any(_OURS.search(op.name) for op in ops) else (_TRAINING,)
    )
    ops = [op for op in ops if not any(scope.search(op.name) for scope in hidden)]
    inputs = [op for op in ops if op.type.startswith("Placeholder") or consumes_input(op)]
    computed = descendants(inputs, ops) - descendants(filter(writes_variable, ops), ops)
    trainable = graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    learnt = descendants([variable.op for variable in trainable], ops) if trainable else computed
    heads = _heads(trainable, [op for op in ops if op in computed], learnt)
    outputs = [
        op
        for op in ops
        if op in computed and op.outputs and op not in inputs
        if op.outputs[0].dtype not in (tf.variant, tf.resource)
        if not op.type.endswith(("Switch", "Merge", "Exit", "Enter", "Shape"))
        if not _IN_LOOP.search(op.name)
        if op in heads or (op in learnt and _is_named(op)) or not _readers(op) & computed
    ]
    fed = [t for op in inputs for t in op.outputs if t.dtype not in (tf.variant, tf.resource)]
    return {
        "Inputs": {t.name if consumes_input(t.op) else t.op.name: port_of(t) for t in fed},
        "Likely outputs": {op.name: port_of(op.outputs[0]) for op in outputs},
    }


def _heads(trainable: Sequence[Any], ops: Sequence[tf.Operation], learnt: Any) -> set[tf.Operation]:
    """The last ops in the scopes that hold the weights: a network's outputs, before any loss."""
    scopes = {variable.op.name.split("/")[0] for variable in trainable}
    inside = {op for op in ops if op in learnt and op.name.split("/")[0] in scopes}
    return inside.difference(ancestors([tensor for op in inside for tensor in op.inputs]))


def _readers(op: tf.Operation) -> set[tf.Operation]:
    return {reader for tensor in op.outputs for reader in tensor.consumers()}


def _is_named(op: tf.Operation) -> bool:
    """Whether the user seems to have chosen the name, as they do for what they mean to fetch."""
    plain = re.sub(r"_\d+$", "", op.name).replace("_", "").lower()
    return "/" not in plain and plain not in (op.type.lower(), "add", "truediv", "concat", "stack")


def _variable_port(op: tf.Operation) -> Port:
    return _port(op.get_attr("shape"), op.get_attr("dtype"))


def _port(shape: Any, dtype: Any) -> Port:
    shape, dtype = tf.TensorShape(shape), tf.as_dtype(dtype)
    kind = dtype.as_numpy_dtype if dtype.is_numpy_compatible else object
    return Port(None if shape.rank is None else tuple(shape.as_list()), np.dtype(kind))
