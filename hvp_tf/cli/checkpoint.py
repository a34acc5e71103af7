"""A checkpoint and its meta graph, opened with no model code."""

from __future__ import annotations

import difflib
import pathlib
import re
from typing import Iterable

from google.protobuf import message

from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.runtime.folders import in_folder

_PARTS = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
_UNREADABLE = (message.DecodeError, tf.errors.OpError, KeyError, ValueError, RuntimeError, OSError)


def find_prefix(path: str) -> str | None:
    """The checkpoint that a folder, a prefix or one of its files stands for."""
    given = pathlib.Path(path).expanduser()
    if not given.is_dir():
        prefix = _PARTS.sub("", str(given))
        if pathlib.Path(f"{prefix}.index").is_file():
            return prefix
        # A graph that was written once, for all the checkpoints beside it.
        is_lone_graph = (
            given.suffix == ".meta" and given.is_file() and not re.search(r"-\d+$", prefix)
        )
        return find_prefix(str(given.parent)) if is_lone_graph else None
    prefixes = sorted(str(index)[: -len(".index")] for index in given.glob("*.index"))
    state = tf.train.get_checkpoint_state(str(given))
    if state:
        latest = str(pathlib.Path(in_folder(str(given), state.model_checkpoint_path)))
        if latest not in prefixes:
            raise InputError(
                f"The latest checkpoint, {latest}, is missing. Name one of {prefixes}."
            )
        return latest
    if len(prefixes) > 1:
        raise InputError(f"{path} holds several checkpoints. Name one of {prefixes}.")
    return prefixes[0] if prefixes else None


def find_meta_graph(path: str, prefix: str) -> pathlib.Path | None:
    for candidate in map(pathlib.Path, (path, f"{prefix}.meta")):
        if candidate.suffix == ".meta" and candidate.is_file():
            return candidate
    others = sorted(pathlib.Path(prefix).parent.glob("*.meta"))
    if len(others) > 1:
        raise InputError(
            f"{prefix}.meta is missing. Choose --meta_graph from {list(map(str, others))}."
        )
    return others[0] if others else None


def read_graph(meta_graph: pathlib.Path) -> tuple[tf.Graph, tf.train.Saver | None]:
    try:
        proto = tf.MetaGraphDef.FromString(meta_graph.read_bytes())
        if not proto.graph_def.node:
            raise ValueError("it holds no graph")
        with tf.Graph().as_default() as graph:
            return graph, tf.train.import_meta_graph(proto, clear_devices=True)
    except _UNREADABLE as error:
        raise damaged(meta_graph, "a meta graph", error) from None


def restore(path: str, meta_graph: str | None = None) -> tf.Session:
    """A session with the checkpoint's graph and values."""
    prefix = find_prefix(path)
    if prefix is None:
        raise InputError(
            f"There is no checkpoint at {path}. Give its folder, prefix or .meta file."
        )
    source = pathlib.Path(meta_graph) if meta_graph else find_meta_graph(path, prefix)
    if source is None:
        raise InputError(
            f"{prefix} has no .meta file, so it holds no graph. Save it with "
            "write_meta_graph=True, or give --meta_graph."
        )
    graph, saver = read_graph(source)
    session = tf.Session(graph=graph)
    try:
        with graph.as_default():
            (saver or tf.train.Saver()).restore(session, prefix)
    except _UNREADABLE as error:
        raise damaged(prefix, f"a checkpoint of the graph in {source}", error) from None
    return session


def damaged(path: object, kind: str, error: Exception) -> InputError:
    missing = re.search(r"Key \S+ not found", str(error))
    return InputError(
        f"{path} is damaged, or is not {kind} ({missing[0] if missing else cause(error)})."
    )


def find_tensor(graph: tf.Graph, name: str) -> tf.Tensor:
    """By its name or its op's. A wrong name raises, with those like it."""
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        names = [op.name for op in graph.get_operations() if op.outputs]
        raise InputError(
            f"There is no tensor {name!r}. {near(name.partition(':')[0], names)}"
        ) from None


def near(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the `names` most like `name`."""
    names = sorted(names, key=len)
    within = [each for each in names if name.lower() in each.lower().split("/")]
    matches = list(dict.fromkeys([*difflib.get_close_matches(name, names, 3, 0.7), *within]))[:6]
    matches = matches or difflib.get_close_matches(name, names, 3, 0.4)
    return f"Did you mean {', '.join(matches)}?" if matches else "`hvp-tf inspect` lists names."
