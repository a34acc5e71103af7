"""Run as a script: `converter.py FORMAT FILE INPUTS OUTPUTS` converts a frozen graph in place."""

from __future__ import annotations

import pathlib
import sys

import tensorflow.compat.v1 as tf


def _to_tflite(graph_def: tf.GraphDef, inputs: list[str], outputs: list[str]) -> bytes:
    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.import_graph_def(graph_def, name="")
        ends = ([graph.get_tensor_by_name(f"{n}:0") for n in names] for names in (inputs, outputs))
        return bytes(tf.lite.TFLiteConverter.from_session(session, *ends).convert())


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
