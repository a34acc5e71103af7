"""Run as a script: `converter.py FORMAT FILE INPUTS OUTPUTS` converts a frozen graph in place."""

from __future__ import annotations

import pathlib
import sys

import tensorflow.compat.v1 as tf


def _to_tflite(graph_def: tf.GraphDef, inputs: list[str], outputs: list[str]) -> bytes:
    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.import_graph_def(graph_def, name="")
        ends = ([graph.get_tensor_by_name(f"{n}:0") for n in names] for names in (inputs, outputs))
        content = bytes(tf.lite.TFLiteConverter.from_session(session, *ends).convert())
    has_signatures = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 7)
    return _with_signature(content) if has_signatures else content


def _with_signature(content: bytes) -> bytes:
    """Added afterwards: from a SavedModel, the converter would rename the tensors."""
    from tensorflow.lite.python import schema_py_generated as schema
    from tensorflow.lite.tools import flatbuffer_utils

    model = flatbuffer_utils.convert_bytearray_to_object(content)
    main, signature = model.subgraphs[0], schema.SignatureDefT()

    def port(index: int) -> object:
        entry = schema.TensorMapT()
        entry.name, entry.tensorIndex = main.tensors[index].name, index
        return entry

    signature.signatureKey = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    signature.inputs, signature.outputs = (
        list(map(port, main.inputs)),
        list(map(port, main.outputs)),
    )
    model.signatureDefs = [signature]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _to_onnx(graph_def: tf.GraphDef, inputs: list[str], outputs: list[str]) -> bytes:
    from tf2onnx import convert, logging

    logging.basicConfig(level=logging.WARNING)
    model, _ = convert.from_graph_def(
        graph_def,
        input_names=[f"{name}:0" for name in inputs],
        output_names=[f"{name}:0" for name in outputs],
        tensors_to_rename={f"{name}:0": name for name in (*inputs, *outputs)},
    )
    # tf2onnx only logs an op that it lacks, and leaves it in.
    import onnx

    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


if __name__ == "__main__":
    file = pathlib.Path(sys.argv[2])
    names = ([name for name in listed.split(",") if name] for listed in sys.argv[3:])
    to_format = {"tflite": _to_tflite, "onnx": _to_onnx}[sys.argv[1]]
    file.write_bytes(to_format(tf.GraphDef.FromString(file.read_bytes()), *names))
