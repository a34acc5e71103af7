"""Which id a row of a sharded embedding stands for.

A checkpoint holds the shards end to end. A "mod" lookup, which is TensorFlow's default, deals the
ids out among them in turn, so with another number of shards each id would get another's row.
"""

from __future__ import annotations

import collections
import itertools
import re
from typing import Any, Iterable, Iterator, Mapping

from hvp_tf.compat import tf
from hvp_tf.errors import InputError

_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_RELAYS = ("Identity", "Cast", "ReadVariableOp", "Enter", "RefEnter", "Switch", "RefSwitch")
_PART = re.compile(r"(.*)/part_\d+")


def check_order(graph: tf.Graph, path: str, prefix: str) -> None:
    """Raises if the checkpoint `path`, which is read at `prefix`, orders a table otherwise."""
    reader = tf.train.load_checkpoint(prefix)
    # Only this lists the slices, each under a key that holds its variable's name.
    listing = reader.debug_string()
    shards = {
        name: listing.count(b"\0%s\0\1" % name.encode()) or 1
        for name in reader.get_variable_to_shape_map()
    }
    is_sharded = any(_PART.fullmatch(v.op.name) for v in graph.get_collection("variables"))
    if not is_sharded and max(shards.values(), default=1) == 1:
        return
    now, then = _strides(graph.as_graph_def()), _saved_strides(prefix)
    for name in sorted(now.keys() & shards.keys()):
        # Where its graph does not tell, it may have been trained with the default.
        saved = then.get(name, shards[name])
        if saved != now[name]:
            raise InputError(
                f"The embedding {name} is looked up {_describe(saved)} in {path}, but "
                f"{_describe(now[name])} here, so its rows would be permuted. Keep its number of "
                f"shards, {shards[name]}, and its partition_strategy. Any servers can hold them."
            )


def _describe(stride: int) -> str:
    return f'by "mod" over {stride} shards' if stride > 1 else "in plain order"


def _saved_strides(prefix: str) -> dict[str, int]:
    if not tf.io.gfile.exists(f"{prefix}.meta"):
        return {}
    with tf.io.gfile.GFile(f"{prefix}.meta", "rb") as file:
        return _strides(tf.MetaGraphDef.FromString(file.read()).graph_def)


def _strides(graph: tf.GraphDef) -> dict[str, int]:
    """For each table that is looked up: among how many shards its ids are dealt, or 1."""
    parts = [_PART.fullmatch(node.name) for node in graph.node]
    shards = collections.Counter(part[1] for part in parts if part)
    strides: dict[str, int] = {}
    for table, stride in _lookups(graph.node):
        part = _PART.fullmatch(table)
        name = part[1] if part else table
        strides[name] = max(stride, strides.get(name, 1))
    # In a function a table is an argument, so it may be any that has that many shards.
    inner = itertools.chain(*(_lookups(each.node_def) for each in graph.library.function))
    hidden = {stride for _, stride in inner}
    return {**{name: count for name, count in shards.items() if count in hidden}, **strides}


def _lookups(nodes: Iterable[Any]) -> Iterator[tuple[str, int]]:
    by_name = {node.name: node for node in nodes}
    for node in by_name.values():
        if node.op in _GATHERS:
            table, ids = (_origin(name, by_name) for name in node.input[:2])
            is_dealt = (
                ids.op == "DynamicPartition" and _origin(ids.input[1], by_name).op == "FloorMod"
            )
            yield table.name, ids.attr["num_partitions"].i if is_dealt else 1


def _origin(tensor: str, nodes: Mapping[str, Any]) -> Any:
    node = nodes.get(tensor.partition(":")[0], tf.NodeDef())
    return _origin(node.input[0], nodes) if node.op in _RELAYS else node
