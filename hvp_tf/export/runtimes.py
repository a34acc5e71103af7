"""An export as a function of arrays, on its format's own runtime."""

from __future__ import annotations

import abc
import dataclasses
import importlib.util
import warnings
from typing import Any, Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.export.ends import ExportError
from hvp_tf.runtime.feeds import checked_array

_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}


@dataclasses.dataclass(frozen=True)
class Port:
    """The shape and dtype of a model's input or output.

    An unknown dimension is None. If the rank is unknown, `shape` itself is None.
    """

    shape: tuple[int | None, ...] | None
    dtype: np.dtype


class Model(abc.ABC):
    """A loaded export. Call it with a keyword argument for each input, to get a dict of arrays."""

    format: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def __call__(*positional: Any, **inputs: Any) -> dict[str, np.ndarray]:
        self = positional[0]  # An input may be named "self".
        if positional[1:] or set(inputs) != set(self.inputs):
            raise InputTypeError(
                f"Expected the inputs {list(self.inputs)}, by name, but got {list(inputs)}."
            )
        arrays = {
            name: checked_array(
                inputs[name], name, tf.as_dtype(port.dtype), tf.TensorShape(port.shape)
            )
            for name, port in self.inputs.items()
        }
        return {name: np.asarray(value) for name, value in self._run(arrays).items()}

    @abc.abstractmethod
    def _run(self, arrays: dict[str, Any]) -> Mapping[str, Any]: ...


class GraphModel(Model):
    def __init__(
        self,
        format: str,
        session: tf.Session,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        self.format, self.session = format, session
        self._feeds, self._fetches = (
            {
                name: session.graph.get_tensor_by_name(tensor)
                for name, tensor in sorted(each.items())
            }
            for each in (inputs, outputs)
        )
        self.inputs = {name: port_of(tensor) for name, tensor in self._feeds.items()}
        self.outputs = {name: port_of(tensor) for name, tensor in self._fetches.items()}

    def _run(self, arrays: dict[str, Any]) -> Mapping[str, Any]:
        return dict(self.session.run(self._fetches, {self._feeds[n]: a for n, a in arrays.items()}))


class LiteModel(Model):
    format = "tflite"

    def __init__(self, content: bytes) -> None:
        if importlib.util.find_spec("ai_edge_litert"):
            interpreter = importlib.import_module("ai_edge_litert.interpreter").Interpreter
        else:
            interpreter = tf.lite.Interpreter
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the first of the two is now preferred.
            self._lite = interpreter(model_content=content)
        self._lite.allocate_tensors()
        self._inputs, self._outputs = (
            self._lite.get_input_details(),
            self._lite.get_output_details(),
        )
        self.inputs, self.outputs = (
            {each["name"]: _lite_port(each) for each in details}
            for details in (self._inputs, self._outputs)
        )

    def _run(self, arrays: dict[str, Any]) -> Mapping[str, Any]:
        try:
            for each in self._lite.get_input_details():
                shape = np.array(np.shape(arrays[each["name"]]), np.int32)
                if not np.array_equal(shape, each["shape"]):
                    self._lite.resize_tensor_input(each["index"], shape)
            self._lite.allocate_tensors()
            for each in self._inputs:
                self._lite.set_tensor(each["index"], np.array(arrays[each["name"]], order="C"))
            self._lite.invoke()
        except (RuntimeError, ValueError) as error:
            raise InputError(f"The TFLite interpreter cannot run these inputs: {error}") from None
        return {each["name"]: self._lite.get_tensor(each["index"]) for each in self._outputs}


class OnnxModel(Model):
    format = "onnx"

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised too.
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base of their own.
            raise ExportError(f"ONNX Runtime cannot load it: {error}") from None
        self.inputs, self.outputs = (
            {each.name: _onnx_port(each.shape, each.type) for each in ports}
            for ports in (self._session.get_inputs(), self._session.get_outputs())
        )

    def _run(self, arrays: dict[str, Any]) -> Mapping[str, Any]:
        return dict(zip(self.outputs, self._session.run(list(self.outputs), arrays)))


def _lite_port(details: dict[str, Any]) -> Port:
    if compat.RELEASE < (2, 3):  # These record no free sizes, and write 1 for the batch.
        sizes = [-1, *details["shape"][1:]][: len(details["shape"])]
    else:
        sizes = details["shape_signature"]
    return Port(
        tuple(None if size < 0 else int(size) for size in sizes), np.dtype(details["dtype"])
    )


def _onnx_port(sizes: Sequence[Any], kind: str) -> Port:
    name = kind[len("tensor(") : -1]
    shape = tuple(size if isinstance(size, int) else None for size in sizes)
    return Port(shape, np.dtype(_ONNX_TYPES.get(name, name)))


def port_of(tensor: tf.Tensor) -> Port:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return Port(shape, np.dtype(tensor.dtype.as_numpy_dtype))
