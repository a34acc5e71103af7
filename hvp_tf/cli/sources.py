"""A checkpoint, a SavedModel or a frozen graph, opened with no model code."""

from __future__ import annotations

import dataclasses
import difflib
import re
from typing import Any, Iterable

from hvp_tf import checkpoint_files as files
from hvp_tf.cli.keras_files import is_keras_file
from hvp_tf.cli.pruning import pruned
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.export import loading, writing
from hvp_tf.export.graph_defs import node_name
from hvp_tf.export.paths import AnyPath, as_path, files_in
from hvp_tf.graph.effects import VARIABLES
from hvp_tf.graph.stand_ins import detached

_PARTS = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Source:
    """A graph, read from `file`, and the checkpoint that has its variables' values."""

    kind: str
    file: AnyPath
    meta_graph: tf.MetaGraphDef
    prefix: str | None = None

    def own_files(self) -> list[AnyPath]:
        """All that make it up, which no output may replace."""
        if self.file.name == loading.SAVED_MODEL:
            return [*writing.model_files(self.file.parent), *files_in(self.file.parent / "assets")]
        if not self.prefix:
            return [self.file]
        return [self.file, *parts_of(self.prefix), as_path(self.prefix).parent / "checkpoint"]

    def imported(self, wanted: Iterable[str] | None = None) -> tuple[tf.Graph, tf.train.Saver]:
        """The part that the `wanted` tensors need, or all that can run here."""
        names = [node.name for node in self.meta_graph.graph_def.node]
        chosen = None if wanted is None else {node_name(name): name for name in wanted}
        for name in set(chosen or ()).difference(names):
            raise InputError(f"There is no tensor {name!r}. {near(name, names)}")
        try:
            part = pruned(self.meta_graph, chosen)
            with tf.Graph().as_default() as graph:
                return graph, tf.train.import_meta_graph(part, clear_devices=True)
        except InputError:
            raise
        except loading.UNREADABLE as error:
            raise InputError(
                f"TensorFlow {tf.__version__} cannot import the graph in {self.file} "
                f"({cause(error)}). Use the release that wrote it."
            ) from None

    def session(self, wanted: Iterable[str]) -> tf.Session:
        """With that part of the graph, and its values."""
        graph, saver = self.imported(wanted)
        with graph.as_default():  # An export needs a read of each, which the file may lack.
            for op in [op for op in graph.get_operations() if op.type == "VarHandleOp"]:
                detached(op.outputs[0])
        session = tf.Session(graph=graph)
        if any(op.type in VARIABLES for op in graph.get_operations()):
            if not (self.prefix and saver):
                raise InputError(
                    f"{self.file} has variables, and no values for them. Give a checkpoint."
                )
            try:
                with graph.as_default(), files.plain_prefix(self.prefix) as prefix:
                    saver.restore(session, prefix)
            except loading.UNREADABLE as error:
                check_values(self.prefix)
                missing = re.search(r"Key \S+ not found|Tensor name \S+ not found", str(error))
                raise InputError(
                    f"{self.prefix} does not fit the graph in {self.file} "
                    f"({missing[0] if missing else cause(error)}). Give --meta_graph."
                ) from None
        return session


def open_source(path: str, meta_graph: str | None = None) -> Source:
    given = as_path(path)
    folder = given.parent if given.name == loading.SAVED_MODEL else given
    if (folder / loading.SAVED_MODEL).is_file() and not files.present_checkpoints(str(given)):
        return _saved_model(folder)
    if is_keras_file(given):
        raise InputError(f"Keras exports {path} itself: load it, and call model.export(folder).")
    prefix = find_prefix(path)
    if prefix is None and given.is_file() and given.suffix != ".meta":
        try:
            graph_def = loading.read_graph_def(given.read_bytes())
        except loading.UNREADABLE as error:
            raise damaged(given, "a frozen graph or a checkpoint", error) from None
        return Source("frozen graph", given, tf.MetaGraphDef(graph_def=graph_def))
    if prefix is None:
        raise InputError(
            f"There is no checkpoint at {path}. Give its folder, prefix or .meta file, or a "
            "SavedModel or a frozen graph."
        )
    file = as_path(meta_graph) if meta_graph else find_meta_graph(path, prefix)
    if file is None:
        raise InputError(
            f"{prefix} has no .meta file, so it holds no graph. Save it with "
            "write_meta_graph=True, or give --meta_graph."
        )
    try:
        proto = tf.MetaGraphDef.FromString(file.read_bytes())
        if not proto.graph_def.node:
            raise ValueError("it holds no graph")
    except loading.UNREADABLE as error:
        raise damaged(file, "a meta graph", error) from None
    return Source("checkpoint", file, proto, prefix)


def _saved_model(folder: AnyPath) -> Source:
    file, prefix = folder / loading.SAVED_MODEL, str(folder / "variables" / "variables")
    try:
        graphs = loading.read_meta_graphs(folder)
    except loading.UNREADABLE as error:
        raise damaged(file, "a SavedModel", error) from None
    serving = [each for each in graphs if tf.saved_model.SERVING in each.meta_info_def.tags]
    meta_graph = [*serving, *graphs][0]
    return Source("SavedModel", file, meta_graph, prefix if files.exists(prefix) else None)


def signature_ends(meta_graph: tf.MetaGraphDef, role: str) -> dict[str, tuple[str, str, Any]]:
    """The "inputs" or "outputs" of a SavedModel: the signature, the name there, and the tensor.

    Each is called SIGNATURE/NAME. Those of the default signature, or the only one, are NAME.
    """
    names = sorted(name for name in meta_graph.signature_def if not name.startswith("__"))
    default = names[0] if len(names) == 1 else tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    return {
        name if signature == default else f"{signature}/{name}": (signature, name, tensor)
        for signature in names
        for name, tensor in sorted(getattr(meta_graph.signature_def[signature], role).items())
    }


def find_prefix(path: str) -> str | None:
    """The checkpoint that a folder, a prefix or one of its files stands for."""
    given = as_path(path)
    if not given.is_dir():
        prefix = _PARTS.sub("", str(given))
        if files.exists(prefix):
            return prefix
        # A graph that was written once, for all the checkpoints beside it.
        is_lone_graph = given.suffix == ".meta" and not re.search(r"-\d+$", prefix)
        found = find_prefix(str(given.parent)) if is_lone_graph and given.is_file() else None
        if not found and given.is_file() and _PARTS.search(given.name):
            raise InputError(
                f"There is no checkpoint at {prefix}: {given.name} is only a part of one. Put its "
                ".index and .data files beside it, or in the older format the file of that name."
            )
        return found
    prefixes = files.present_checkpoints(str(given))
    for named in files.named_checkpoints(str(given))[-1:]:
        latest = files.in_folder(str(given), named)
        if not files.exists(latest):
            others = f"Name one of {prefixes}." if prefixes else "The folder holds no other."
            raise InputError(f"The latest checkpoint, {latest}, is missing. {others}")
        return latest
    if len(prefixes) > 1:
        raise InputError(f"{path} holds several checkpoints. Name one of {prefixes}.")
    return prefixes[0] if prefixes else None


def parts_of(prefix: str) -> list[AnyPath]:
    path = as_path(prefix)
    return [each for each in path.parent.iterdir() if _PARTS.sub("", each.name) == path.name]


def find_meta_graph(path: str, prefix: str) -> AnyPath | None:
    for candidate in map(as_path, (path, f"{prefix}.meta")):
        if candidate.suffix == ".meta" and candidate.is_file():
            return candidate
    others = [each for each in as_path(prefix).parent.iterdir() if each.suffix == ".meta"]
    if len(others) > 1:
        raise InputError(
            f"{prefix}.meta is missing. Choose --meta_graph from {sorted(map(str, others))}."
        )
    return others[0] if others else None


def check_values(prefix: str) -> dict[str, tuple[list[int], tf.DType]]:
    """The shape and dtype of each entry, once all have been read: nothing else finds a cut file."""
    if files.lacks_data(prefix):
        raise InputError(f"{prefix} has no .data file, which holds its values. Copy that too.")
    try:
        with files.plain_prefix(prefix) as plain:
            reader = tf.train.NewCheckpointReader(plain)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            for name in (name for name in shapes if dtypes[name] != tf.variant):
                reader.get_tensor(name)
    except loading.UNREADABLE as error:
        raise damaged(prefix, "a checkpoint", error) from None
    return {name: (shapes[name], dtypes[name]) for name in sorted(shapes)}


def damaged(path: object, kind: str, error: Exception) -> InputError:
    if isinstance(error, loading.UNREACHABLE):
        return InputError(f"Cannot read {path}: {cause(error)}.")
    return InputError(f"{path} is damaged, or is not {kind} ({cause(error)}).")


def find_tensor(graph: tf.Graph, name: str) -> tf.Tensor:
    """By its name or its op's."""
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        names = [tensor.name for tensor in graph.get_operation_by_name(node_name(name)).outputs]
        raise InputError(f"There is no tensor {name!r}. That op gives {names or 'none'}.") from None


def near(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the `names` most like `name`."""
    names = sorted(names, key=len)
    within = [each for each in names if name.lower() in each.lower().split("/")]
    matches = list(dict.fromkeys([*difflib.get_close_matches(name, names, 3, 0.7), *within]))
    matches = matches[:_SHOWN] or difflib.get_close_matches(name, names, 3, 0.4)
    return f"Did you mean {', '.join(matches)}?" if matches else "`hvp-tf inspect` lists names."
