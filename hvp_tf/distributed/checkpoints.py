"""Saves and restores the shared variables, on the chief's own disk."""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
import re
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from hvp_tf import checkpoint_files as files
from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed import embeddings
from hvp_tf.distributed.faults import RECOVERABLE, ClusterError, logger
from hvp_tf.errors import InputError, cause
from hvp_tf.graph.walk import ancestors
from hvp_tf.runtime import initialize
from hvp_tf.runtime.initialize import Initializer
from hvp_tf.runtime.team import Memo, is_memo

_WAY_OUT = "Choose another checkpoint_dir, or name an older checkpoint in its file `checkpoint`."
# The counters of Adam, which belong to no one variable.
_POWERS = re.compile(r"beta[12]_power(_\d+)?$")


class Checkpoints:
    """A folder of ordinary TensorFlow checkpoints. Make it before the graph is finalised."""

    def __init__(
        self,
        folder: Any,
        variables: Sequence[tf.Variable],
        saver: tf.train.Saver | None,
        memos: Sequence[Memo],
        max_to_keep: int | None,
    ) -> None:
        self._folder, self._max_to_keep = os.fspath(folder), max_to_keep
        self._variables, self._memos = variables, memos
        self._graph = graph = tf.get_default_graph()
        self._global_step = tf.train.get_global_step(graph)
        self._meta_graph: bytes | None = None
        self.restored: str | None = None
        self._tables = graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)
        self._saver = self._restorer = saver or self._new_saver(variables)
        if saver:
            _check_covers(saver, variables)
        elif not graph.get_collection(tf.GraphKeys.SAVERS):  # Where the user's hooks look.
            graph.add_to_collection(tf.GraphKeys.SAVERS, self._restorer)
        if memos and not saver:
            self._saver = self._new_saver([*variables, *(memo.variable for memo in memos)])

        self._names = _saved_names(self._saver) if variables or self._tables else set()
        self._may_delete = functools.lru_cache(maxsize=64)(self._holds_only_ours)

        # The model may have grown since the checkpoint that training starts from.
        self._first = self.latest()
        self._added = self._lacking(self._first) if self._first and not saver else []
        self._initializer = Initializer(self._added).build()
        added = set(map(id, self._added))
        older = [variable for variable in variables if id(variable) not in added]
        self._older_restorer = self._new_saver(older) if added else self._restorer

    def latest(self) -> str | None:
        folder = self._folder
        if files.named_checkpoints(folder):
            path = files.latest_checkpoint(folder)
            if path is None:
                raise ClusterError(f"The latest checkpoint in {folder} is missing. {_WAY_OUT}")
        else:  # The list was lost. Starting from 0 would write over the training.
            present = files.present_checkpoints(folder)
            if not present and tf.io.gfile.exists(posixpath.join(folder, "checkpoint")):
                raise ClusterError(
                    f"The file `checkpoint` in {folder} names no checkpoint, and there is none "
                    "beside it. To start from 0, delete that file."
                )
            path = [None, *sorted(present, key=lambda each: not files.lacks_data(each))][-1]
        if path and files.lacks_data(path):
            raise ClusterError(f"{path} has no .data file, which holds its values. {_WAY_OUT}")
        return path

    def is_current(self) -> bool:
        """Whether there is a checkpoint, and it has all the variables."""
        latest = self.latest()
        return latest is not None and not (self._added and latest == self._first)

    def restore(self, session: tf.Session, path: str, feed: dict[Any, Any] | None) -> None:
        is_older = bool(self._added) and path == self._first
        try:
            with files.plain_prefix(path) as plain:
                if not self.restored:
                    embeddings.check_order(self._graph, path, plain)
                (self._older_restorer if is_older else self._restorer).restore(session, plain)
        except (tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
            raise ClusterError(f"{path} is damaged. {_WAY_OUT}") from error
        except tf.errors.NotFoundError:
            with files.plain_prefix(path) as plain:
                held = tf.train.NewCheckpointReader(plain).get_variable_to_shape_map()
            lacking = sorted(self._names - set(held))
            if not lacking:
                raise
            raise InputError(
                f"The scaffold's saver needs {lacking}, but {path} has {self._foreign(held)} "
                "instead. Restore the old names, or choose another checkpoint_dir."
            ) from None
        self.restored = path
        if is_older:
            initialize.reset(self._initializer, session, feed)
            names = ", ".join(variable.op.name for variable in self._added)
            logger.warning("%s lacks %s, which start from their initial values.", path, names)
        step = "" if self._global_step is None else f", at step {session.run(self._global_step)}"
        logger.warning("Resuming from %s%s.", path, step)

    def restore_memos(self, session: tf.Session, path: str) -> None:
        """Those that the checkpoint has."""
        for memo in self._memos:
            with files.plain_prefix(path) as plain:
                reader, name = tf.train.NewCheckpointReader(plain), memo.variable.op.name
                if reader.has_tensor(name):
                    memo.values.set(reader.get_tensor(name), session)

    def holds_present_values(self, session: tf.Session) -> bool:
        """Whether the latest checkpoint is what `save` would write now."""
        path = self.latest()
        if not path or self._tables:
            return False
        with files.plain_prefix(path) as plain:
            reader = tf.train.NewCheckpointReader(plain)
            variables = [*self._variables, *(memo.variable for memo in self._memos)]
            variables.sort(key=lambda each: each.shape.num_elements() or 0)
            return all(_holds(reader, each, session.run(each)) for each in variables)

    def save(self, session: tf.Session) -> str:
        """Adds a checkpoint. The folder's `checkpoint` file names it only once it is whole."""
        try:
            return self._save(session)
        except RECOVERABLE:
            raise
        except tf.errors.OpError as error:
            raise ClusterError(
                f"Cannot save in {self._folder}: {cause(error)}. Its earlier checkpoints are "
                "whole. See that it is writable and has room, and start the job again."
            ) from None

    def _save(self, session: tf.Session) -> str:
        tf.io.gfile.makedirs(self._folder)
        # The saver deletes the oldest of these.
        named = files.named_checkpoints(self._folder)
        kept = list(dict.fromkeys(files.in_folder("", each) for each in named))
        present = map(posixpath.basename, files.present_checkpoints(self._folder))
        name = self._new_name(session, [*present, *kept])
        if self._meta_graph is None:
            with self._graph.as_default():
                meta_graph = self._saver.export_meta_graph()
            self._meta_graph = meta_graph.SerializeToString()
        with files.plain_folder(self._folder) as folder:
            path = posixpath.join(folder, name)
            with tf.io.gfile.GFile(f"{path}.meta.draft", "wb") as file:
                file.write(self._meta_graph)
            tf.io.gfile.rename(f"{path}.meta.draft", f"{path}.meta", overwrite=True)
            ours = filter(self._may_delete, kept)
            self._saver.recover_last_checkpoints([posixpath.join(folder, each) for each in ours])
            self._saver.save(session, path, write_meta_graph=False)
        return posixpath.join(self._folder, name)

    def _holds_only_ours(self, name: str) -> bool:
        """One with further variables may be the only copy of those."""
        try:
            with files.plain_prefix(posixpath.join(self._folder, name)) as plain:
                held = tf.train.NewCheckpointReader(plain).get_variable_to_shape_map()
        except (tf.errors.OpError, ValueError):
            return True
        return not self._foreign(held)

    def _foreign(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name not in self._names and not is_memo(name))

    def _new_name(self, session: tf.Session, taken: list[str]) -> str:
        if self._global_step is not None:
            number = session.run(self._global_step)
        else:
            last = taken[-1].rpartition("-")[2] if taken else ""
            number = int(last) + 1 if last.isdigit() else 0
        # Writing over a checkpoint would replace its two files one after the other.
        stems = itertools.chain(["model"], (f"model.{n}" for n in itertools.count(1)))
        return next(name for name in (f"{s}.ckpt-{number}" for s in stems) if name not in taken)

    def _new_saver(self, variables: Sequence[tf.Variable]) -> tf.train.Saver:
        # Unsharded, the files are written here, so the servers need no common file system.
        return tf.train.Saver(
            [*variables, *self._tables],
            max_to_keep=self._max_to_keep,
            allow_empty=True,
            save_relative_paths=True,
        )

    def _lacking(self, path: str) -> list[tf.Variable]:
        try:
            with files.plain_prefix(path) as plain:
                reader = tf.train.NewCheckpointReader(plain)
        except tf.errors.OpError as error:
            raise ClusterError(f"{path} is damaged. {_WAY_OUT}") from error
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        lacking = []
        for variable in self._variables:
            (name, shape), dtype = compat.checkpoint_entry(variable), variable.dtype.base_dtype
            if name not in shapes:
                lacking.append(variable)
            elif dtypes[name] != dtype or not tf.TensorShape(shape).is_compatible_with(
                shapes[name]
            ):
                raise InputError(
                    f"{name} is {dtype.name} {shape} here, but {dtypes[name].name} {shapes[name]} "
                    f"in {path}, which is of another model. Choose another checkpoint_dir."
                )
        if lacking and len(lacking) == len(self._variables):
            raise InputError(
                f"{path} has none of this model's variables. Choose another checkpoint_dir."
            )
        self._check_not_renamed(path, lacking, shapes)
        return lacking

    def _check_not_renamed(
        self, path: str, lacking: Sequence[tf.Variable], shapes: Mapping[str, list[int]]
    ) -> None:
        """Another optimizer's slots, which are named after their variables, are no sign of that."""
        present = {compat.checkpoint_entry(v)[0] for v in self._graph.get_collection("variables")}
        trainable = set(map(id, self._graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)))

        def is_slot(name: str) -> bool:
            return name.rpartition("/")[0] in shapes or bool(_POWERS.search(name))

        left = [name for name in self._foreign(shapes) if not (name in present or is_slot(name))]
        for variable in lacking:
            name, shape = compat.checkpoint_entry(variable)
            rivals = [each for each in left if shapes[each] == shape]
            rivals = rivals or [each for each in left if shapes[each] and id(variable) in trainable]
            is_own = id(variable) in trainable or not is_slot(name)
            if is_own and is_slot(name):  # It lies under a variable's name, as its old self may.
                scope = posixpath.dirname(name)
                rivals += [e for e in self._foreign(shapes) if posixpath.dirname(e) == scope]
            if rivals and is_own:
                raise InputError(
                    f"{path} has {rivals[0]} and no {name}, so it seems to be of another model, or "
                    "a variable was renamed. Restore the old name. Or choose another "
                    "checkpoint_dir, and load what you want to keep in a scaffold's init_fn."
                )


def _holds(reader: Any, variable: tf.Variable, value: Any) -> bool:
    name, _ = compat.checkpoint_entry(variable)
    try:
        stored = reader.get_tensor(name)
    except tf.errors.OpError:  # It is not there, or is in a format that only a Saver reads.
        return False
    # NumPy's own strings drop zeros.
    stored, value = (np.asarray(x, variable.dtype.as_numpy_dtype) for x in (stored, value))
    offsets = variable.to_proto().save_slice_info_def.var_offset
    part = tuple(slice(start, start + size) for start, size in zip(offsets, value.shape))
    return bool(np.array_equal(stored[part] if part else stored, value))


def _saved_names(saver: tf.train.Saver) -> set[str]:
    saving = tf.get_default_graph().as_graph_element(saver.as_saver_def().save_tensor_name)
    lists = [op.inputs[1] for op in ancestors([saving]) if op.type in ("SaveV2", "SaveSlices")]
    return {name.decode() for each in lists for name in tf.get_static_value(each)}


def _check_covers(saver: tf.train.Saver, variables: Sequence[tf.Variable]) -> None:
    saving = tf.get_default_graph().as_graph_element(saver.as_saver_def().save_tensor_name)
    covered = set(ancestors([saving]))
    left_out = [v.op.name for v in variables if compat.variable_source(v).op not in covered]
    if left_out:
        raise InputError(
            f"The scaffold's saver leaves out {left_out}. Add them, or declare them as not saved."
        )
