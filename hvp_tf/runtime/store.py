"""Keeps residuals in TensorFlow's memory, on their own devices, from one run to the next.

A store is a staging map. It is no variable, so no saver or collection sees it, and one set of ops
serves any number of batches and bound operators, each under a key of its own. Reading a key that is
missing would wait for ever, so an `Entry` notes which session has filled it.
"""

from __future__ import annotations

import collections
import contextlib
import random
import uuid
import weakref
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.rewiring import ops_between, rewired
from hvp_tf.graph.walk import Key, ancestors, key
from hvp_tf.runtime.feeds import Feed
from hvp_tf.waiting import lengthy

Tensors = Sequence[tf.Tensor]

# On a server, `Session.reset` clears it only if it is named.
_CONTAINER = "hvp-tf"


def is_of_a_store(op: tf.Operation) -> bool:
    return compat.text_attribute(op, "container") == _CONTAINER


class Store:
    """For the `key` that is fed: `fill` keeps `tensors`, and `values` are what was kept."""

    def __init__(self, tensors: Tensors, devices: Sequence[str]) -> None:
        self.key = tf.placeholder(tf.int64, [], name="key")
        self.values: dict[Key, tf.Tensor] = {}
        self.shapes: dict[tf.Tensor, tf.Tensor] = {}
        groups = collections.defaultdict(list)
        for tensor, device in zip(tensors, devices):
            groups[device].append(tensor)
        puts, removals = zip(*(self._add_map(*group) for group in groups.items()))
        with tf.control_dependencies(puts):
            self.fill = tf.identity(self.key)  # An op that is skipped would not raise.
        self._remove = tf.group(removals)
        self._removers: Any = weakref.WeakKeyDictionary()
        # Keys that a lost session has left on a server.
        self.orphans: list[np.ndarray] = []

    def remover(self, session: tf.Session) -> Callable[[np.ndarray], None]:
        """A function that frees what `session` holds under a key, if anything."""
        if session not in self._removers:
            if session.sess_str:  # Only in a run does a cluster place new ops, and notice faults.
                session.run(self._remove, {self.key: -1})
            with lengthy("preparing the first run", lambda: session.graph.version):
                self._removers[session] = compat.prepare_cleanup(session, self.key, self._remove)
        return self._removers[session]

    def _add_map(self, device: str, tensors: Tensors) -> tuple[tf.Operation, tf.Operation]:
        dtypes = [tensor.dtype for tensor in tensors]
        options = {
            "key": self.key,
            "indices": tf.constant(np.arange(len(tensors), dtype=np.int32)),
            "dtypes": dtypes,
            "container": _CONTAINER,
            "shared_name": uuid.uuid4().hex,
        }
        empty = {dtype: tf.zeros([0], dtype) for dtype in dict.fromkeys(dtypes)}
        with tf.device(device):
            values = tf.raw_ops.MapPeek(**options)
            for dtype in empty:
                alike = [tensor for tensor in tensors if tensor.dtype == dtype]
                self.shapes.update(zip(alike, tf.raw_ops.ShapeN(input=alike)))
        for tensor, value in zip(tensors, values):
            value.set_shape(tensor.shape)
            self.values[key(tensor)] = value
        with tf.get_default_graph().colocate_with(values[0].op):  # Each device has maps of its own.
            put = tf.raw_ops.MapStage(values=tensors, **options)
            # A key that is there keeps its values. One that is not gets some to remove.
            padding = tf.raw_ops.MapStage(values=[empty[dtype] for dtype in dtypes], **options)
            with tf.control_dependencies([padding]):
                return put, tf.raw_ops.MapUnstage(**options)[0].op


class Entry:
    """One batch's values in a store. They are freed with this object."""

    def __init__(self, store: Store) -> None:
        # Other processes may use the same server.
        self.store, self.key = store, np.asarray(random.SystemRandom().getrandbits(63), np.int64)
        self._session: Callable[[], Any] = lambda: None
        self._finalizer: weakref.finalize | None = None

    def is_in(self, session: tf.Session) -> bool:
        return self._session() is session

    def expect(self, session: tf.Session) -> None:
        """Call it before a run that fills the entry, since even one that fails may have done so."""
        remove, orphans = self.store.remover(session), self.store.orphans
        if self._finalizer:
            self._finalizer.detach()
        left = orphans if session.sess_str else []
        self._finalizer = weakref.finalize(self, _free, remove, self.key, left)
        self._finalizer.atexit = False
        with contextlib.suppress(IndexError):  # Another thread may take some.
            for _ in range(len(left)):
                _free(remove, left.pop(0), left)

    def confirm(self, session: tf.Session) -> None:
        """Call it after that run."""
        self._session = weakref.ref(session)


def _free(remove: Callable[[np.ndarray], None], number: np.ndarray, left: list[Any]) -> None:
    try:
        remove(number)
    except tf.errors.OpError:
        left.append(number)


class StoredProgram:
    """A copy of the ops between the `fixed` tensors and `outputs`, which reads `kept` from stores.

    It takes what it can from the stores that are `known`, and adds one for the rest.
    """

    def __init__(
        self, outputs: Tensors, fixed: Tensors, kept: Tensors, known: Sequence[Store]
    ) -> None:
        ops = ops_between(outputs, set(map(key, fixed)))
        self.stores = [each for each in known if any(key(t) in each.values for t in kept)]
        new = [t for t in kept if not any(key(t) in each.values for each in known)]
        if new:
            readers = {key(tensor): op for op in ops if op.device for tensor in op.inputs}
            self.stores.append(Store(new, [_device(t, readers.get(key(t))) for t in new]))
        values = {name: value for each in self.stores for name, value in each.values.items()}
        self.outputs = rewired(outputs, ops, set(map(key, fixed)), values)
        self._copied = {key(t) for op in ops for t in op.outputs}.difference(map(key, fixed))
        self._needed = set(ancestors(self.outputs))

    def honours(self, fed: Iterable[Any]) -> bool:
        """False if one of them comes from an op that is copied: the copy would ignore its value."""
        return not any(key(tensor) in self._copied for name in fed for tensor in self._parts(name))

    def lean(self, feed: Feed, entries: Sequence[Entry]) -> Feed:
        """What a run still needs of `feed`, and the keys of the `entries`."""
        names = [name for name in feed if any(t.op in self._needed for t in self._parts(name))]
        return {**{name: feed[name] for name in names}, **keys_of(entries)}

    def _parts(self, name: Any) -> Tensors:
        if isinstance(name, tf.Tensor):
            return [name]
        parts = tf.nest.flatten(name, expand_composites=not isinstance(name, compat.Variable))
        return list(map(self.outputs[0].graph.as_graph_element, parts))


def keys_of(entries: Sequence[Entry]) -> Mapping[tf.Tensor, np.ndarray]:
    return {entry.store.key: entry.key for entry in entries}


def _device(tensor: tf.Tensor, reader: tf.Operation | None) -> str:
    """Where it is computed. A variable's value, or a GPU's input, is kept where it is read."""
    op = tensor.op
    spec = tf.DeviceSpec.from_string(op.device)
    is_borrowed = compat.is_colocated(op) or op.type == "ReadVariableOp"
    if not op.device or is_borrowed or (spec.device_type == "CPU" and compat.has_gpu()):
        spec = tf.DeviceSpec.from_string(reader.device if reader else "")
    if tensor.dtype == tf.int32 and compat.has_gpu():  # A GPU's ops read sizes on the host.
        spec = spec.replace(device_type="CPU", device_index=0)
    return str(spec.to_string())
