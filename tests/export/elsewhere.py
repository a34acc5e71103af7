"""Runs exports on each format's own runtime, with no hvp_tf: `elsewhere.py FOLDER`.

Beside each export NAME lie NAME.inputs.npz and NAME.expected.npz.
"""

import pathlib
import sys

import numpy as np
import tensorflow as tf

v1, IS_TF1 = tf.compat.v1, tf.__version__.startswith("1.")


def frozen(path, inputs, outputs):
    graph_def = v1.GraphDef.FromString(path.read_bytes())
    feeds, fetches = ([f"{name}:0" for name in names] for names in (inputs, outputs))
    if IS_TF1:
        with tf.Graph().as_default(), v1.Session() as session:
            v1.import_graph_def(graph_def, name="")
            return session.run(fetches, dict(zip(feeds, inputs.values())))
    whole = v1.wrap_function(lambda: v1.import_graph_def(graph_def, name=""), [])
    return whole.prune(feeds, fetches)(*map(tf.constant, inputs.values()))


def saved_model(path, inputs, outputs):
    if IS_TF1:
        with tf.Graph().as_default(), v1.Session() as session:
            ports = v1.saved_model.load(session, ["serve"], str(path)).signature_def[
                "serving_default"
            ]
            feed = {ports.inputs[name].name: value for name, value in inputs.items()}
            return session.run([ports.outputs[name].name for name in outputs], feed)
    model = tf.saved_model.load(str(path))
    found = model.signatures["serving_default"](**{n: tf.constant(v) for n, v in inputs.items()})
    return [found[name] for name in outputs]


def tflite(path, inputs, outputs):
    if IS_TF1:
        interpreter = tf.lite.Interpreter(str(path))
    else:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path))
    index = {each["name"]: each["index"] for each in interpreter.get_input_details()}
    index.update((each["name"], each["index"]) for each in interpreter.get_output_details())
    for name, value in inputs.items():
        interpreter.resize_tensor_input(index[name], value.shape)
    interpreter.allocate_tensors()
    for name, value in inputs.items():
        interpreter.set_tensor(index[name], value)
    interpreter.invoke()
    found = [interpreter.get_tensor(index[name]) for name in outputs]
    if not IS_TF1:
        signed = Interpreter(str(path)).get_signature_runner("serving_default")(**inputs)
        np.testing.assert_equal(signed, dict(zip(outputs, found)))
    return found


def onnx(path, inputs, outputs):
    import onnxruntime

    return onnxruntime.InferenceSession(str(path)).run(outputs, inputs)


if __name__ == "__main__":
    runtimes = {".pb": frozen, "": saved_model, ".tflite": tflite, ".onnx": onnx}
    for file in sorted(pathlib.Path(sys.argv[1]).glob("*.inputs.npz")):
        path = file.with_name(file.name[: -len(".inputs.npz")])
        expected = dict(np.load(f"{path}.expected.npz"))
        found = runtimes[path.suffix](path, dict(np.load(file)), list(expected))
        for value, truth in zip(found, expected.values()):
            np.testing.assert_allclose(value, truth, rtol=0, atol=1e-5, err_msg=path.name)
        print(path.name)
    assert "hvp_tf" not in sys.modules
