"""Opens an export, whose format is told by its content. Nothing is unpickled."""

from __future__ import annotations

import codecs
from typing import Any

from google.protobuf import message, text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from hvp_tf.checkpoint_files import plain_folder
from hvp_tf.compat import tf
from hvp_tf.errors import cause
from hvp_tf.export import formats, graph_defs
from hvp_tf.export.ends import TABLES_INIT, ExportError
from hvp_tf.export.paths import AnyPath, as_path
from hvp_tf.export.runtimes import GraphModel, LiteModel, Model, OnnxModel
from hvp_tf.graph.effects import VARIABLES

SAVED_MODEL = "saved_model.pb"

UNREADABLE = (
    message.DecodeError,
    text_format.ParseError,
    tf.errors.OpError,
    IndexError,  # How TensorFlow 2 reports a read past the end of a cut file.
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
)
# These say nothing of a file's content.
UNREACHABLE = (
    OSError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnavailableError,
)
# Field 1 of an ONNX model is a number, and of a GraphDef a message.
_ONNX_START = b"\x08"


class UnsuitedError(ExportError):
    """A whole model, which cannot be run as it is."""


def load(path: Any) -> Model:
    """Opens the export at `path`, and returns a `Model` that maps named arrays to named arrays."""
    model = open_any(as_path(path))
    if model.format == "trainable":
        raise ExportError(
            f"{path} has variables and no values for them. Import it with tf.import_graph_def, "
            "and run its init op."
        )
    return model


def open_any(path: AnyPath) -> Model:
    """Also opens a trainable graph, to be looked at."""
    if path.name == SAVED_MODEL and path.is_file() and path.read_bytes().startswith(b"\x08"):
        path = path.parent
    if not path.exists():
        raise ExportError(f"There is no export at {path}.")
    if path.is_dir() and not (path / SAVED_MODEL).is_file():
        raise ExportError(f"{path} is a folder with no {SAVED_MODEL}, so it is not an export.")
    try:
        return _saved_model(path) if path.is_dir() else _file(path.read_bytes())
    except UnsuitedError as error:
        raise UnsuitedError(f"{path} {error}") from None
    except UNREACHABLE as error:
        raise ExportError(f"Cannot read {path}: {cause(error)}.") from None
    except UNREADABLE as error:
        raise ExportError(
            f"{path} is damaged, or is not a frozen graph, SavedModel, TFLite or ONNX model that "
            f"this TensorFlow can open ({cause(error)})."
        ) from None


def read_graph_def(content: bytes) -> tf.GraphDef:
    """From the binary form or the text."""
    graph_def = tf.GraphDef()
    try:
        graph_def.ParseFromString(content)
    except message.DecodeError:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
        graph_def = text_format.Parse(text, tf.GraphDef())
    if not (graph_def.node and (graph_def.HasField("versions") or _is_anothers(graph_def))):
        raise ValueError("it holds no whole graph")
    return graph_def


def _is_anothers(graph_def: tf.GraphDef) -> bool:
    """The versions come last, so a cut file of ours lacks them. But TensorFlow 1 wrote none."""
    names = {node.name: node.op for node in graph_def.node}
    read = {names.get(graph_defs.node_name(text)) for node in graph_def.node for text in node.input}
    is_ours = any(graph_defs.frozen_variable(name) is not None for name in names)
    return not is_ours and (graph_def.HasField("library") or "Placeholder" in read)


def _check_installed(graph_def: tf.GraphDef) -> None:
    missing = sorted(set(graph_defs.missing_ops(graph_def).values()))
    if missing:
        raise UnsuitedError(
            f"uses the ops {missing}, which this TensorFlow lacks. Load their library first, or "
            "cut them off with `hvp-tf export`."
        )


def _file(content: bytes) -> Model:
    if content[4:8] == b"TFL3":
        return LiteModel(content)
    if content.startswith(_ONNX_START):
        formats.require("onnxruntime")
        return OnnxModel(content)
    graph_def = read_graph_def(content)
    _check_installed(graph_def)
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


def read_meta_graphs(folder: AnyPath) -> list[tf.MetaGraphDef]:
    """Those of a SavedModel, of which there is at least one."""
    graphs = SavedModel.FromString((folder / SAVED_MODEL).read_bytes()).meta_graphs
    if not graphs:
        raise ValueError("it holds no graph")
    return list(graphs)


def _saved_model(folder: AnyPath) -> Model:
    graphs = read_meta_graphs(folder)
    name, tags = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY, [tf.saved_model.SERVING]
    serving = [g for g in graphs if g.meta_info_def.tags == tags and name in g.signature_def]
    if not serving:
        raise UnsuitedError(f"has no signature {name}. Name its tensors to `hvp-tf export`.")
    _check_installed(serving[0].graph_def)
    with tf.Graph().as_default(), plain_folder(str(folder)) as plain:
        session = tf.Session()
        meta_graph = tf.saved_model.load(session, tags, plain)
    signature = meta_graph.signature_def[name]
    named = (
        {n: port.name for n, port in each.items()} for each in (signature.inputs, signature.outputs)
    )
    return GraphModel("saved_model", session, *named)
