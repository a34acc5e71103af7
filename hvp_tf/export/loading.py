"""Opens an export, whose format is told by its content. Nothing is unpickled."""

from __future__ import annotations

import codecs
import pathlib
from typing import Any

from google.protobuf import message, text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from hvp_tf.compat import tf
from hvp_tf.errors import cause
from hvp_tf.export import formats, graph_defs
from hvp_tf.export.ends import TABLES_INIT, ExportError
from hvp_tf.export.runtimes import GraphModel, LiteModel, Model, OnnxModel
from hvp_tf.graph.effects import VARIABLES

SAVED_MODEL = "saved_model.pb"

_UNREADABLE = (
    message.DecodeError,
    text_format.ParseError,
    tf.errors.OpError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
)
# Field 1 of an ONNX model is a number, and of a GraphDef a message.
_ONNX_START = b"\x08"


def load(path: Any) -> Model:
    """The export at `path`, as a function from named arrays to a dict of them."""
    model = open_any(pathlib.Path(path).expanduser())
    if model.format == "trainable":
        raise ExportError(
            f"{path} has variables and no values for them. Import it with tf.import_graph_def, "
            "and run its init op."
        )
    return model


def open_any(path: pathlib.Path) -> Model:
    """Also opens a trainable graph, to be looked at."""
    if path.name == SAVED_MODEL and path.is_file() and path.read_bytes().startswith(b"\x08"):
        path = path.parent
    if not path.exists():
        raise ExportError(f"There is no export at {path}.")
    if path.is_dir() and not (path / SAVED_MODEL).is_file():
        raise ExportError(f"{path} is a folder with no {SAVED_MODEL}, so it is not an export.")
    try:
        return _saved_model(path) if path.is_dir() else _file(path.read_bytes())
    except _UNREADABLE as error:
        raise ExportError(
            f"{path} is damaged, or is not a frozen graph, SavedModel, TFLite or ONNX model that "
            f"this TensorFlow can open ({cause(error)})."
        ) from None


def _file(content: bytes) -> Model:
    if content[4:8] == b"TFL3":
        return LiteModel(content)
    if content.startswith(_ONNX_START):
        formats.require("onnxruntime")
        return OnnxModel(content)
    graph_def = tf.GraphDef()
    try:
        graph_def.ParseFromString(content)
    except message.DecodeError:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
        graph_def = text_format.Parse(text, tf.GraphDef())
    # The versions come last, so a file that was cut between two nodes lacks them.
    if not (graph_def.node and graph_def.HasField("versions")):
        raise ValueError("it holds no whole graph")
    graph = graph_defs.imported(graph_def)
    ops, session = graph.get_operations(), tf.Session(graph=graph)
    read = {graph_defs.node_name(text) for node in graph_def.node for text in node.input}
    is_trainable = any(op.type in VARIABLES for op in ops)
    kinds = ("Placeholder", "PlaceholderWithDefault") if is_trainable else ("Placeholder",)
    inputs = [op for op in ops if op.type in kinds and not op.name.startswith("save/")]
    outputs = [op for op in ops if op.name not in read and op.outputs and op not in inputs]
    if is_trainable:
        outputs = [op for op in outputs if op.type == "Identity" and "/" not in op.name]
    elif any(op.name == TABLES_INIT for op in ops):
        session.run(TABLES_INIT)
    named = ({op.name: op.outputs[0].name for op in each} for each in (inputs, outputs))
    return GraphModel("trainable" if is_trainable else "frozen", session, *named)


def _saved_model(folder: pathlib.Path) -> Model:
    if not SavedModel.FromString((folder / SAVED_MODEL).read_bytes()).meta_graphs:
        raise ValueError("it holds no graph")
    with tf.Graph().as_default():
        session = tf.Session()
        meta_graph = tf.saved_model.load(session, [tf.saved_model.SERVING], str(folder))
    name = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    if name not in meta_graph.signature_def:
        raise ValueError(f"it has no signature {name}")
    signature = meta_graph.signature_def[name]
    named = (
        {n: port.name for n, port in each.items()} for each in (signature.inputs, signature.outputs)
    )
    return GraphModel("saved_model", session, *named)
