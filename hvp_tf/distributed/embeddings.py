"""Which id a row of a sharded embedding stands for.

A checkpoint holds the shards end to end. A "mod" lookup, which is TensorFlow's default, deals the
ids out among them in turn, so with another number of shards each id would get another's row.
"""

from __future__ import annotations

import collections
import itertools
import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from google.protobuf.message import DecodeError

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.effects import VARIABLES

_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_RELAYS = ("Identity", "Cast", "ReadVariableOp", "Enter", "RefEnter", "Switch", "RefSwitch")
_PART = re.compile(r"/part_\d+$")


class _Table(NamedTuple):
    shards: int
    # Among how many shards its ids are dealt: 1 in plain order, and None if nothing looks it up.
    stride: int | None


def check_order(graph: tf.Graph, path: str, prefix: str) -> None:
    """Raises if the checkpoint `path`, which is read at `prefix`, orders a table otherwise."""
    reader = tf.train.NewCheckpointReader(prefix)
    # Only this lists the slices, each under a key that holds its variable's name.
    listing = reader.debug_string()
    shards = {
        name: listing.count(b"\0%s\0\1" % name.encode()) or 1
        for name in reader.get_variable_to_shape_map()
    }
    is_sharded = any(_PART.search(v.op.name) for v in graph.get_collection("variables"))
    if not is_sharded and max(shards.values(), default=1) == 1:
        return
    tables, saved_tables = _tables(graph.as_graph_def()), _saved_tables(prefix)
    for name in sorted(tables.keys() & shards.keys()):
        now, is_resharded = tables[name], tables[name].shards != shards[name]
        # Without its graph, it may have been trained with the default.
        guess = shards[name] if is_resharded and now.stride else None
        then = saved_tables[name].stride if name in saved_tables else guess
        if (is_resharded or (then and now.stride)) and (then or 1) != (now.stride or 1):
            raise InputError(
                f"The embedding {name} seems to be looked up {_describe(then)} in {path}, but "
                f"{_describe(now.stride)} here, so its rows would be permuted. Keep its number of "
                f"shards, {shards[name]}, and its partition_strategy. Any servers can hold them."
            )


def _describe(stride: int | None) -> str:
    return f'by "mod" over {stride} shards' if (stride or 1) > 1 else "in plain order"


def _saved_tables(prefix: str) -> dict[str, _Table]:
    try:
        with tf.io.gfile.GFile(f"{prefix}.meta", "rb") as file:
            return _tables(tf.MetaGraphDef.FromString(file.read()).graph_def)
    except (tf.errors.NotFoundError, DecodeError):
        return {}


def _tables(graph: tf.GraphDef) -> dict[str, _Table]:
    """Each variable, with its shards taken together."""
    shards = collections.Counter(_PART.sub("", n.name) for n in graph.node if n.op in VARIABLES)
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    by_name: dict[str, int] = {}
    # A table in a function, or behind another op, may be any that has that many shards.
    by_shards: dict[int, int] = {}
    for table, count, stride in itertools.chain(*map(_lookups, bodies)):
        if table.op in VARIABLES:
            name = _PART.sub("", table.name)
            by_name[name] = max(stride, by_name.get(name, 1))
        elif count > 1:
            by_shards[count] = max(stride, by_shards.get(count, 1))
    return {name: _Table(n, by_name.get(name, by_shards.get(n))) for name, n in shards.items()}


def _lookups(nodes: Iterable[Any]) -> Iterator[tuple[Any, int, int]]:
    """For each gather: the node that it reads, the number of shards, and the stride."""
    by_name = {node.name: node for node in nodes}
    for node in by_name.values():
        if node.op in _GATHERS:
            table, ids = (_origin(name, by_name) for name in node.input[:2])
            count = ids.attr["num_partitions"].i if ids.op == "DynamicPartition" else 1
            if count > 1 and _origin(ids.input[0], by_name).op == "Range":
                continue  # A lookup's gradient, which gathers by position.
            is_dealt = count > 1 and _origin(ids.input[1], by_name).op == "FloorMod"
            yield table, count, count if is_dealt else 1


def _origin(tensor: str, nodes: Mapping[str, Any]) -> Any:
    node = nodes.get(tensor.partition(":")[0], tf.NodeDef())
    return _origin(node.input[0], nodes) if node.op in _RELAYS else node
