"""The named inputs and outputs of an export."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Iterable, Mapping

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph import effects
from hvp_tf.graph.layout import check_graph
from hvp_tf.graph.walk import key

_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/]*(?<!/)")
_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")

_EAGER = (
    "An export is cut from a graph and its session, and eager code and tf.function have neither. "
    "Write a SavedModel with Keras's model.export(folder), or with tf.saved_model.save(module, "
    "folder, signatures). Then `hvp-tf export FOLDER model.pb` makes any of the formats from it."
)

TABLES_INIT = "init_all_tables"


class ExportError(HvpError):
    """The graph cannot be exported as requested, or the file is not a readable export."""


@dataclasses.dataclass(frozen=True)
class Ends:
    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]
    graph: tf.Graph

    @classmethod
    def checked(cls, inputs: Any, outputs: Any, reserved: Iterable[str] = ()) -> Ends:
        is_eager = tf.executing_eagerly() or tf.get_default_graph().building_function
        if is_eager and not any(map(_is_in_plain_graph, tf.nest.flatten(outputs))):
            raise InputTypeError(_EAGER)
        for role, named in (("inputs", inputs), ("outputs", outputs)):
            if not isinstance(named, Mapping):
                raise InputTypeError(f'{role} must be a dict like {{"x": tensor}}, got {named!r}.')
        if not outputs:
            raise InputError("outputs is empty. Name at least one tensor.")
        # An input that is a variable is refused below, by its op.
        inputs = {
            n: compat.variable_source(v) if isinstance(v, compat.Variable) else v
            for n, v in inputs.items()
        }
        inputs, outputs = (
            {n: _tensor(n, t) for n, t in each.items()} for each in (inputs, outputs)
        )
        graph = next(iter(outputs.values())).graph
        for name, tensor in (*inputs.items(), *outputs.items()):
            check_graph(tensor, f"The tensor for {name!r}", graph)
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise InputError(
                    f"{name!r} cannot name an op. Use letters, digits, and after the first _ . - /"
                )
            if name in inputs and tensor.op.type in effects.VARIABLES:
                raise InputTypeError(
                    f"Input {name!r} is a variable. Build the model on a placeholder."
                )
            if name in (TABLES_INIT, *reserved) or (name in inputs and name in outputs):
                raise InputError(f"The name {name!r} is taken in the file. Choose another.")
        if len(set(map(key, inputs.values()))) < len(inputs):
            raise InputError(f"Two of the inputs {list(inputs)} are one tensor. List it once.")
        return cls(inputs, outputs, graph)


def check_self_contained(
    ops: Iterable[tf.Operation], inputs: Iterable[tf.Tensor], fix: str
) -> None:
    """Raises if `ops` need anything of this process but the `inputs`."""
    ops, given = list(ops), {tensor.op for tensor in inputs}
    unfed = [op.name for op in ops if op.type == "Placeholder" and op not in given]
    if unfed:
        raise ExportError(f"The export needs the placeholders {unfed}. {fix}")
    for op in ops:
        if op.type in _PYTHON or effects.consumes_input(op):
            raise ExportError(
                f"{op.name} ({op.type}) runs Python or reads an input pipeline, which a file "
                "cannot hold. Make its result an input, or write it with TensorFlow's ops."
            )


def _is_in_plain_graph(value: Any) -> bool:
    value = value.value if compat.is_keras_variable(value) else value
    return compat.is_symbolic(value) and not value.graph.building_function


def _tensor(name: Any, value: Any) -> tf.Tensor:
    value = value.value if compat.is_keras_variable(value) else value
    if isinstance(value, compat.Variable) and not compat.is_eager(compat.variable_source(value)):
        return plain_read(compat.variable_source(value).op)
    if not isinstance(value, tf.Tensor) or compat.is_eager(value):
        raise InputTypeError(
            f"{name!r} must be one dense graph tensor, got {value!r}. Name each part of a "
            "sparse tensor or a Solution by itself."
        )
    return value


def plain_read(variable: tf.Operation) -> tf.Tensor:
    """A variable's value by an op that is there already, since the graph may be finalised."""
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    for op in variable.outputs[0].consumers():
        if op.type == "ReadVariableOp" and not op.control_inputs and op.graph.is_fetchable(op):
            return op.outputs[0]
    raise ExportError(f"No op reads {variable.name} by itself. Call its read_value() first.")
