"""A frozen graph as the bytes of each format."""

from __future__ import annotations

import importlib.util
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import tempfile

from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.export import graph_defs
from hvp_tf.export.ends import TABLES_INIT, Ends, ExportError
from hvp_tf.export.paths import AnyPath
from hvp_tf.graph.constructs import MERGE
from hvp_tf.graph.walk import needed

SUFFIXES = {".pb": "frozen", ".pbtxt": "frozen", ".tflite": "tflite", ".onnx": "onnx"}
CONVERTED = ("tflite", "onnx")
MAIN_OP = "saved_model_main_op"

_FORMATS = ("frozen", "saved_model", *CONVERTED)
_CONVERTER = pathlib.Path(__file__).with_name("converter.py")


def choose(path: AnyPath, format: str | None) -> str:
    if format is None:
        # A folder may be named like model-1.5.
        is_folder = path.is_dir() or not re.fullmatch(r"\.[A-Za-z]\w*", path.suffix)
        format = SUFFIXES.get(path.suffix.lower(), "saved_model" if is_folder else None)
        if format is None:
            raise InputError(
                f"The suffix of {path} names no format. Use {', '.join(SUFFIXES)}, or none for a "
                "SavedModel, or give the format."
            )
    if format not in _FORMATS:
        raise InputError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}.")
    if format == "onnx":
        require("tf2onnx", "onnxruntime")
    return format


def require(*packages: str) -> None:
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if missing:
        raise ExportError(f"ONNX needs {' and '.join(missing)}. Install hvp-tf's onnx extra.")


def encode(graph_def: tf.GraphDef, ends: Ends, format: str, path: AnyPath) -> bytes:
    if format == "frozen":
        return as_file(graph_def, path)
    if format == "saved_model":
        return _saved_model(graph_def, ends)
    return _convert(graph_def, ends, format)


def as_file(graph_def: tf.GraphDef, path: AnyPath) -> bytes:
    if path.suffix.lower() == ".pbtxt":
        return text_format.MessageToString(graph_def).encode()
    return bytes(graph_def.SerializeToString(deterministic=True))


def _saved_model(graph_def: tf.GraphDef, ends: Ends) -> bytes:
    with tf.Graph().as_default():
        meta_graph = tf.train.export_meta_graph(graph_def=graph_def, strip_default_attrs=True)
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    signature = meta_graph.signature_def[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY]
    signature.method_name = tf.saved_model.PREDICT_METHOD_NAME
    for ports, tensors in ((signature.inputs, ends.inputs), (signature.outputs, ends.outputs)):
        for name, tensor in tensors.items():
            ports[name].name, ports[name].dtype = (
                f"{name}:0",
                tensor.dtype.base_dtype.as_datatype_enum,
            )
            ports[name].tensor_shape.CopyFrom(tensor.shape.as_proto())
    if any(node.name == TABLES_INIT for node in graph_def.node):
        meta_graph.collection_def[MAIN_OP].node_list.value.append(TABLES_INIT)
    model = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    return bytes(model.SerializeToString(deterministic=True))


def _convert(graph_def: tf.GraphDef, ends: Ends, format: str) -> bytes:
    """In another process: the converters reset the default graph, log freely, and can abort."""
    way_out = "A frozen graph or a SavedModel can hold it."
    if any(node.name == TABLES_INIT for node in graph_def.node):
        raise ExportError(f"The {format} export has no lookup tables. {way_out}")
    names = [",".join(ends.inputs), ",".join(ends.outputs)]
    environment = {
        **os.environ,
        "TF_CPP_MIN_LOG_LEVEL": "2",
        # TensorFlow 1.15 converts by a program of its own, which it looks for here.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "model")
        file.write_bytes(
            _without_assertions(graph_def, [*ends.inputs, *ends.outputs]).SerializeToString()
        )
        command = [sys.executable, str(_CONVERTER), format, str(file), *names]
        result = subprocess.run(command, env=environment, capture_output=True, check=False)
        if result.returncode == 0:
            return file.read_bytes()
    reason = _reason((result.stdout + result.stderr).decode(errors="replace"))
    raise ExportError(f"The graph does not convert to {format}: {reason}. {way_out}")


def _without_assertions(graph_def: tf.GraphDef, names: list[str]) -> tf.GraphDef:
    if any(node.op in MERGE for node in graph_def.node):  # It needs its control edges.
        return graph_def
    bare = tf.GraphDef()
    bare.CopyFrom(graph_def)
    for node in bare.node:
        node.input[:] = [text for text in node.input if not text.startswith("^")]
    graph = graph_defs.imported(bare)
    return graph_defs.cut(graph, needed(map(graph.get_operation_by_name, names)))


def _reason(log: str) -> str:
    """The ops that a converter lacks, or else the gist of its last words."""
    lists = re.findall(
        r"(?:TF Select ops|Custom ops|need custom implementations): ([\w, ]+)"
        r"|Tensorflow op \[.*: (\w+)\] is not supported|'tf\.(\w+)' op",
        log,
    )
    ops = sorted({op.strip() for groups in lists for op in ",".join(groups).split(",")} - {""})
    if ops:
        return f"it has no counterpart, at these types and shapes, of {', '.join(ops)}"
    lines = re.findall(r": F \S+\] (.*)", log) or re.findall(r".*(?:Error\b|error:).*", log)
    return str((lines or ["the converter crashed"])[-1]).strip().rstrip(".")[:400]
