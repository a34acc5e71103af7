"""Lets a saved config through only if all that it names is a plain part of Keras.

Keras's loaders import modules, call functions and unmarshal code that a config names, and what
their safe mode stops depends on the release and the format. So none sees a config but from here.
"""

from __future__ import annotations

import re
import sys
from typing import Any

# Values that are written as if they were classes.
_DATA = re.compile(r"TensorShape|__(bytes|ellipsis|keras_tensor|numpy|slice|tensor|tuple)__")
# Where, in any release, the parts are defined. Layers that load or wrap other code lie elsewhere.
_CLASSES = re.compile(
    r"(constraints|dtype_policies|initializers|layers|legacy\.layers|losses|metrics|mixed_precision"
    r"|models|ops|quantizers|random|regularizers|utils\.feature_space"
    r"|engine\.(functional|input_layer|sequential|training))\."
    r"|engine\.base_layer\.(AddLoss|AddMetric|TensorFlowOpLayer)$"
)
_FUNCTIONS = re.compile(r"(activations|losses|metrics|ops)\b(?!.*\.(get|(de)?serialize)$)")
# Where a name is looked for if the config gives no module, as in an HDF5 file.
_CLASS_HOMES = (
    "layers models initializers regularizers constraints losses metrics mixed_precision "
    "src.models src.engine.functional src.engine.base_layer src.layers.core.tf_op_layer"
)
_FUNCTION_HOMES = "activations losses metrics"
_OP_HOMES = "src.ops.numpy src.ops.nn src.ops.core src.ops.math src.ops.linalg"
# In Keras 2, `x + y` and the like are layers that run whichever function or op they name.
_TENSORFLOW = re.compile(
    r"(compat\.v[12]\.)?((__operators__|linalg|math|nn)\.\w+|broadcast_to|cast|clip_by_value|concat"
    r"|convert_to_tensor|einsum|expand_dims|fill|gather|gather_nd|identity|norm|one_hot|ones"
    r"|ones_like|pad|range|repeat|reshape|reverse|roll|shape|slice|split|squeeze|stack"
    r"|stop_gradient|strided_slice|tensordot|tile|transpose|unstack|where|zeros|zeros_like)"
)
_OPS = re.compile(
    r"Abs|Add|AddV2|BatchMatMulV2|Cast|ConcatV2|Exp|ExpandDims|Log|MatMul|Max|Maximum|Mean|Minimum"
    r"|Mul|Neg|Pack|Pad|Pow|RealDiv|Relu6?|Reshape|Shape|Sigmoid|Softmax|Split|Sqrt|Square|Squeeze"
    r"|StridedSlice|Sub|Sum|Tanh|Tile|Transpose"
)
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_METHOD_LAYERS = ("ClassMethod", "InstanceMethod", "InstanceProperty")


class ForeignCodeError(Exception):
    """Its message is what the config names."""


def vetted(config: Any, keras: Any) -> Any:
    """A copy that is safe for `keras` to load, without optimisers and metrics."""
    if isinstance(config, list):
        return [vetted(each, keras) for each in config]
    if not isinstance(config, dict):
        return config
    for key, value in config.items():  # Keras 2 says so of marshalled code.
        if key.endswith("_type") and (value == "lambda" or isinstance(value, (dict, list))):
            raise ForeignCodeError("a Python lambda")
    # A release that does not know one of these values would look for it in the module.
    is_data = _DATA.fullmatch(str(config.get("class_name"))) and "module" not in config
    if "class_name" in config and not is_data:
        config = {**config, **_checked_name(config, keras.__name__.partition(".")[0])}
    return {key: vetted(value, keras) for key, value in config.items() if key != "compile_config"}


def _checked_name(entry: dict[str, Any], package: str) -> dict[str, str]:
    """Raises unless the entry's class or function is allowed. Gives what a loader needs changed."""
    kind, inner = entry["class_name"], entry.get("config")
    if kind == "__lambda__":
        raise ForeignCodeError("a Python lambda")
    is_function = kind == "function"
    name = inner if is_function else kind
    # A loader falls back on the registered name, so that must lead nowhere else.
    if not isinstance(name, str) or entry.get("registered_name") not in (None, name, kind):
        raise ForeignCodeError(str(entry.get("registered_name") or name))
    spaces = [vars(sys.modules[each]) for each in _homes(entry, package) if each in sys.modules]
    space: dict[str, Any] = next((each for each in spaces if name in each), {})
    found: type = space.get(name, object)
    origin = f"{getattr(found, '__module__', '')}.{getattr(found, '__name__', '')}"
    place = re.sub(rf"^{package}\.(src\.)?", "", origin)
    is_allowed = place != origin and (_FUNCTIONS if is_function else _CLASSES).match(place)
    if not is_allowed or isinstance(found, type) == is_function:
        module = entry.get("module")
        raise ForeignCodeError(name if module in (None, "builtins") else f"{module}.{name}")
    if is_function:
        return {}
    _check_call(found.__name__, inner if isinstance(inner, dict) else {})
    if place.startswith("ops."):  # Keras 3 writes these to HDF5 with no module, and then needs it.
        return {"module": found.__module__}
    # Keras 3 keeps a renamed class's old name, as OrthogonalInitializer, but does not load by it.
    return {"class_name": found.__name__} if space.get(found.__name__) is found else {}


def _homes(entry: dict[str, Any], package: str) -> list[str]:
    """The modules of Keras where the entry's name may be. None is imported for it."""
    module, inner = entry.get("module"), entry.get("config")
    inside = re.fullmatch(r"(?:tf_)?keras(\.[\w.]+)?", str(module))
    if inside:
        return [package + (inside[1] or "")]
    if entry["class_name"] == "function":
        homes = _FUNCTION_HOMES if module in (None, "builtins") else ""
    else:
        is_op = "inbound_nodes" in entry and isinstance(inner, dict) and "trainable" not in inner
        homes = f"{_OP_HOMES if is_op else ''} {_CLASS_HOMES}" if module is None else ""
    return [f"{package}.{each}" for each in homes.split()]


def _check_call(layer: str, config: dict[str, Any]) -> None:
    """For the layers that run what their config names."""
    function, node = config.get("function"), config.get("node_def")
    op = node.get("op") if isinstance(node, dict) else None
    if layer in _METHOD_LAYERS:
        raise ForeignCodeError(f"a method of TensorFlow's, in a layer {layer}")
    if layer in _OP_LAYERS and not _TENSORFLOW.fullmatch(str(function)):
        raise ForeignCodeError(f"tf.{function}")
    if layer == "TensorFlowOpLayer" and not _OPS.fullmatch(str(op)):
        raise ForeignCodeError(f"the op {op}")
    is_named = isinstance(function, dict) and function.get("class_name") == "function"
    if layer == "Lambda" and not is_named:
        raise ForeignCodeError("a Lambda layer's Python function")
