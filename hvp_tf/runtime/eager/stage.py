"""A private graph of some eager functions, in which each variable has a twin."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, UnsupportedOpError
from hvp_tf.graph.constructs import Reader
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.writes import written_by
from hvp_tf.runtime import sessions
from hvp_tf.runtime.eager.data import Form
from hvp_tf.runtime.params import FlatParams

_CHANGES = {"AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}


class Stage:
    """`results` has what each function gave for the placeholders `inputs`.

    The graph reaches no eager variable, so nothing that runs in it can change one.
    """

    def __init__(
        self, functions: Sequence[Callable[..., Any]], form: Form, layouts: Sequence[Layout]
    ) -> None:
        self.form, graph = form, compat.scratch_function()
        self.results: dict[Any, Any] = {}
        traces = []
        with graph.as_default():
            self.inputs = tf.nest.map_structure(_placeholder, form)
            for function in functions:
                start = len(graph.get_operations())
                self.results[function] = _traced(function, self.inputs)
                traces.append(graph.get_operations()[start:])
        captures, watched = list(graph.captures), list(graph.variables)
        if {id(v.handle) for each in layouts for v in each}.isdisjoint(id(t) for t, _ in captures):
            raise InputError(
                "The function uses none of the variables. It must call the model itself: a tensor "
                "that was computed before is a constant."
            )
        compat.make_plain(graph)
        # By the id of the eager handle.
        self._twins: dict[int, tf.Variable] = {}
        # What gives the twins the present values: ops, and their placeholders with a reader each.
        self._loads: list[tf.Operation] = []
        self._readers: list[tuple[Sequence[tf.Tensor], Callable[[], Sequence[tf.Tensor]]]] = []
        with graph.as_default():
            for layout in layouts:
                for variable, name in zip(layout, layout.names):
                    self._twin(variable.handle, name, is_trainable=True)
            for variable in watched:
                self._twin(variable.handle, variable.name[:-2], is_trainable=variable.trainable)
            for outer, inner in captures:
                compat.reroute(inner, self._stand_in(outer, graph))
            trainable = {variable.handle.op for variable in tf.trainable_variables()}
            for ops in traces:
                _follow_writes(ops, trainable)
        self.session = tf.Session(graph=graph)

    def twins(self, layout: Layout) -> FlatParams:
        return FlatParams([self._twins[id(variable.handle)] for variable in layout])

    def load(self) -> None:
        """Copies the eager variables' present values."""
        feed = {t: x.numpy() for ts, read in self._readers for t, x in zip(ts, read())}
        sessions.run(self.session, self._loads, feed)

    def _stand_in(self, outer: tf.Tensor, graph: tf.Graph) -> tf.Tensor:
        if not compat.is_eager(outer) or outer.dtype == tf.variant:
            raise InputError(
                f"The function uses {outer!r}, which is a dataset or belongs to another graph. "
                "Compute it in the function, or pass it as a part of the batch."
            )
        if outer.dtype != tf.resource:
            return tf.constant(outer.numpy(), outer.dtype)
        if compat.held_by(outer):
            return self._twin(outer, "state", is_trainable=False).handle
        return self._table(outer, graph)

    def _twin(self, handle: tf.Tensor, name: str, *, is_trainable: bool) -> tf.Variable:
        if id(handle) not in self._twins:
            spec: Any = compat.held_by(handle)
            value, name = (
                _placeholder(spec),
                re.sub(r"[^\w./-]|^[^a-zA-Z\d]", "x", name, flags=re.A),
            )
            twin = tf.Variable(value, is_trainable, name=name, use_resource=True, shape=value.shape)
            read = functools.partial(tf.raw_ops.ReadVariableOp, resource=handle, dtype=value.dtype)
            self._twins[id(handle)] = twin
            self._loads.append(twin.initializer)
            self._readers.append(([value], lambda: [read()]))
        return self._twins[id(handle)]

    def _table(self, handle: tf.Tensor, graph: tf.Graph) -> tf.Tensor:
        """A table does not tell its dtypes, so those of each lookup are tried."""
        reader = Reader()
        ops = [inner for op in graph.get_operations() for inner in reader.nested_ops(op)]
        for op in [op for op in ops if op.type == "LookupTableFindV2"]:
            keys, values = op.get_attr("Tin"), op.get_attr("Tout")
            export = tf.raw_ops.LookupTableExportV2
            read = functools.partial(export, table_handle=handle, Tkeys=keys, Tvalues=values)
            try:
                with compat.eager_mode():
                    if read()[1].shape.rank != 1:
                        continue
            except tf.errors.OpError:
                continue
            twin = tf.raw_ops.MutableHashTableV2(key_dtype=keys, value_dtype=values)
            fed = tf.placeholder(keys), tf.placeholder(values)
            load = tf.raw_ops.LookupTableImportV2(table_handle=twin, keys=fed[0], values=fed[1])
            self._loads.append(load)
            self._readers.append((fed, read))
            return twin
        raise UnsupportedOpError(
            "The function uses a resource that is neither a variable nor a lookup table, such as "
            "an iterator or a summary writer. Use it outside the function, and pass in the batch."
        )


def _placeholder(spec: tf.TensorSpec | None) -> Any:
    return None if spec is None else tf.placeholder(spec.dtype, spec.shape, name="batch")


def _traced(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    def own(value: Any) -> Any:
        value = value.value if compat.is_keras_variable(value) else value
        return tf.identity(value) if isinstance(value, compat.Variable) else value

    try:
        return tf.nest.map_structure(own, function(*inputs))
    except HvpError:
        raise
    except Exception as error:  # The user's code may raise anything.
        shapes = tf.nest.map_structure(lambda t: t if t is None else str(t.shape), inputs)
        raise InputError(
            f"The function fails on a batch with the shapes {shapes}. It gets the members of a "
            "tuple as its arguments, and is traced as by tf.function, with the number of rows left "
            f"open: write tf.shape(x)[0] for that. {type(error).__name__}: {error}"
        ) from error


def _follow_writes(ops: Sequence[tf.Operation], trainable: Container[tf.Operation]) -> None:
    """Writes never run. So a later read, as by a second call of a dropout layer, gets the value.

    Where that is not known, the read waits for the write, and a replay refuses it.
    """
    reader = Reader()
    last: dict[tf.Operation, tf.Operation] = {}
    values: dict[tf.Operation, tf.Tensor] = {}
    for op in ops:
        variables = [tensor.op for tensor in op.inputs if tensor.op in last]
        if op.type == "ReadVariableOp" and op.inputs[0].op in values:
            compat.reroute(op.outputs[0], values[op.inputs[0].op])
            continue
        for variable in variables:
            compat.make_wait(op, last[variable])
        for handle in written_by(op, reader):
            variable, value = handle.op, None
            if op.type == "AssignVariableOp":
                value = op.inputs[1]
            elif op.type in _CHANGES and (variable in values or variable not in last):
                start = values.get(variable)
                if start is None:
                    start = tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.inputs[1].dtype)
                value = _CHANGES[op.type](start, op.inputs[1])
            last[variable] = op
            values.pop(variable, None)
            if value is not None and variable not in trainable:
                values[variable] = tf.stop_gradient(value)
