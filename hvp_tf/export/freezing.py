"""A graph for inference: a replay with constants for the variables, in a graph of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.export import graph_defs, state
from hvp_tf.export.ends import TABLES_INIT, Ends, ExportError, check_self_contained
from hvp_tf.export.folding import Folding
from hvp_tf.graph import effects
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.stand_ins import stand_in
from hvp_tf.graph.walk import ancestors, key, needed, nested_ops
from hvp_tf.rules.ops.sampling import is_random
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feed

_MOST_BYTES = 2**31 - 2**24
_UNFED = "Name each in inputs, or give it a value in constants."


class Frozen:
    """`graph_def` computes the outputs from the inputs alone, and has their names."""

    def __init__(self, ends: Ends, constants: Feed, session: Any) -> None:
        self._ends, self._constants, self._session = ends, constants, session
        given = [*ends.inputs.values(), *constants]
        self._used = ancestors(ends.outputs.values(), set(map(key, given)))
        self._values = state.variable_values(
            [op for op in self._used if op.type in effects.VARIABLES], session
        )
        if sum(np.asarray(value).nbytes for value in self._values.values()) > _MOST_BYTES:
            raise ExportError("The variables take over 2 GB, which is more than a graph can hold.")
        everything = needed(t.op for t in (*ends.outputs.values(), *given))
        self._graph = graph_defs.imported(
            _with_defaults(graph_defs.cut(ends.graph, everything, shapes=True))
        )
        with self._graph.as_default():
            self._freeze()

    def expected(self, samples: Feed) -> dict[str, np.ndarray]:
        """What the user's own ops give. If they would update a variable, a copy of them runs."""
        feed = {**samples, **self._constants}
        if not any(map(effects.writes_variable, nested_ops(self._used))):
            return dict(sessions.run(self._session, self._ends.outputs, feed))
        with self._graph.as_default(), tf.Session() as scratch:
            state.load_variables(scratch, self._values)
            scratch.run(self._fill_tables)
            fetches = {name: tensor.name for name, tensor in self._ends.outputs.items()}
            return dict(scratch.run(fetches, {tensor.name: v for tensor, v in feed.items()}))

    def _freeze(self) -> None:
        graph, ends = self._graph, self._ends

        def twin(tensor: tf.Tensor) -> tf.Tensor:
            return graph.get_tensor_by_name(tensor.name)

        inputs = {n: tf.placeholder(t.dtype.base_dtype, t.shape) for n, t in ends.inputs.items()}
        substitutes = [(twin(ends.inputs[name]), tensor) for name, tensor in inputs.items()]
        for tensor, value in self._constants.items():
            substitutes.append((twin(tensor), tf.constant(value, tensor.dtype.base_dtype)))
        for name, value in self._values.items():
            source = graph.get_operation_by_name(name).outputs[0]
            substitutes.append(
                (source, stand_in(source, tf.constant(value, name=f"variables/{name}/value")))
            )
        results = Replay(list(map(twin, ends.outputs.values())), substitutes, Folding()).results
        outputs = {name: tf.identity(result) for name, result in zip(ends.outputs, results)}

        named = {tensor.op: name for name, tensor in (*inputs.items(), *outputs.items())}
        ops = needed(named)
        self._check(ops, list(inputs.values()))
        self._fill_tables = [self._fill(op) for op in ops if state.is_table(op)]
        if self._fill_tables:
            named[tf.group(self._fill_tables)] = TABLES_INIT
        self.graph_def = graph_defs.cut(graph, needed(named))
        graph_defs.rename(self.graph_def, {op.name: name for op, name in named.items()})
        final = graph_defs.imported(self.graph_def)
        self.random_outputs = {n for n in outputs if _is_random(final.get_tensor_by_name(f"{n}:0"))}

    def _check(self, ops: list[tf.Operation], inputs: list[tf.Tensor]) -> None:
        inner = [each for op in ops for each in nested_ops([op]) if each is not op]
        check_self_contained(
            [*ops, *(op for op in inner if op.type != "Placeholder")], inputs, _UNFED
        )
        unset = [op.name for op in ops if op.type in effects.VARIABLES]
        if unset:
            raise ExportError(f"The variables {unset} have no value. Initialise or restore them.")

    def _fill(self, table: tf.Operation) -> tf.Operation:
        original = self._ends.graph.get_operation_by_name(table.name)
        keys, values = state.table_contents(original, self._session)
        return tf.raw_ops.LookupTableImportV2(
            table_handle=table.outputs[0],
            keys=tf.constant(keys, table.get_attr("key_dtype")),
            values=tf.constant(values, table.get_attr("value_dtype")),
        )


def _with_defaults(graph_def: tf.GraphDef) -> tf.GraphDef:
    """A placeholder with a default stands for that default, unless it is replaced."""
    for node in graph_defs.all_nodes(graph_def):
        if node.op == "PlaceholderWithDefault":
            node.op = "Identity"
            node.attr["T"].CopyFrom(node.attr["dtype"])
            del node.attr["dtype"], node.attr["shape"]
    return graph_def


def _is_random(tensor: tf.Tensor) -> bool:
    return any(map(is_random, nested_ops(ancestors([tensor]))))
