"""The contents of variables and lookup tables, read without adding to the user's graph."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import cause
from hvp_tf.export import graph_defs
from hvp_tf.export.ends import ExportError, plain_read
from hvp_tf.graph.walk import needed
from hvp_tf.runtime import sessions
from hvp_tf.runtime.initialize import table_initializers


def is_table(op: tf.Operation) -> bool:
    return "HashTable" in op.type


def variable_values(variables: Sequence[tf.Operation], session: Any) -> dict[str, np.ndarray]:
    """In one run, so that they belong together. One with no value is left out."""
    reads = {op.name: plain_read(op) for op in variables}
    unset = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)
    try:
        return dict(sessions.run(session, reads))
    except unset:
        values = {}
    for name, read in reads.items():  # Those that only dead branches read may do without.
        try:
            values[name] = sessions.run(session, read)
        except unset:
            continue
    return values


def table_contents(table: tf.Operation, session: Any) -> tuple[np.ndarray, np.ndarray]:
    """Keys and values: a mutable table's from the session, a fixed one's from its initialiser."""
    for op in table.outputs[0].consumers():
        if op.type == "LookupTableExportV2" and table.type.startswith("MutableHashTable"):
            return tuple(sessions.run(session, op.outputs))
    initializers = [op for op in table_initializers(table.graph) if op.inputs[0].op is table]
    if table.type != "HashTableV2" or not initializers:
        raise ExportError(
            f"The contents of the table {table.name} ({table.type}) cannot be read. Use a "
            "StaticHashTable, or a MutableHashTable with checkpoint=True."
        )
    graph = graph_defs.imported(graph_defs.cut(table.graph, needed(initializers)))
    with graph.as_default(), tf.Session() as scratch:
        contents = tf.raw_ops.LookupTableExportV2(
            table_handle=graph.get_operation_by_name(table.name).outputs[0],
            Tkeys=table.get_attr("key_dtype"),
            Tvalues=table.get_attr("value_dtype"),
        )
        try:
            scratch.run([op.name for op in initializers])
        except tf.errors.OpError as error:
            raise ExportError(
                f"The table {table.name} must be filled from constants or from a file that can be "
                f"read here: {cause(error)}."
            ) from None
        return tuple(scratch.run(list(contents)))


def load_variables(session: tf.Session, values: dict[str, np.ndarray]) -> None:
    """Writes the variables of a scratch graph."""
    for name, value in values.items():
        variable = session.graph.get_operation_by_name(name)
        if variable.type == "VarHandleOp":
            session.run(tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=value))
        else:
            session.run(tf.assign(variable.outputs[0], value).op)
