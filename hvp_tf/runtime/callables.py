"""Runs that skip `Session.run`, which parses its arguments anew each time."""

from __future__ import annotations

import weakref
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.waiting import lengthy

_SESSION_RUN = tf.Session.run
# By session, and then by the ids of what is fetched and fed, which the graph keeps alive.
_PREPARED: Any = weakref.WeakKeyDictionary()


def run(session: Any, fetches: Any, feed: Mapping[Any, Any]) -> Any:
    """`session.run(fetches, feed)`. All that is unusual, mistakes included, is left to that."""
    is_usual = getattr(session.run, "__func__", None) is _SESSION_RUN and compat.is_local(session)
    if not (is_usual and all(type(value) is np.ndarray for value in feed.values())):
        return session.run(fetches, feed)
    wanted, known = tf.nest.flatten(fetches), _PREPARED.setdefault(session, {})
    signature = tuple(map(id, wanted)), tuple(map(id, feed))
    if signature not in known and _is_plain(session.graph, wanted, list(feed)):
        with lengthy("preparing the first run", lambda: session.graph.version):
            known[signature] = _Prepared(session, wanted, list(feed))
    if signature not in known or not known[signature].accepts(feed):
        return session.run(fetches, feed)
    return _packed(fetches, known[signature](session, list(feed.values())))


def aligned(feed: Mapping[Any, Any]) -> dict[Any, Any]:
    """TensorFlow copies an array in each run, unless it starts at a multiple of 64 bytes."""

    def align(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size <= 4096 or value.dtype.kind != "f":
            return np.asarray(value) if isinstance(value, np.generic) else value
        if value.flags.c_contiguous and value.ctypes.data % 64 == 0:
            return value
        raw = np.empty(value.nbytes + 64, np.uint8)
        moved = np.ndarray(value.shape, value.dtype, raw, -raw.ctypes.data % 64)
        moved[...] = value
        return moved

    return {tensor: align(value) for tensor, value in feed.items()}


def _packed(like: Any, values: Iterator[Any]) -> Any:
    if type(like) in (list, tuple):  # tf.nest would take as long as a small run.
        return type(like)([_packed(each, values) for each in like])
    if tf.nest.is_nested(like):
        return tf.nest.map_structure(lambda _: next(values), like)
    return next(values)


class _Prepared:
    def __init__(
        self, session: tf.Session, wanted: Sequence[Any], fed: Sequence[tf.Tensor]
    ) -> None:
        self._names = [each.name for each in wanted]
        self._tensors = list(dict.fromkeys(t.name for t in wanted if isinstance(t, tf.Tensor)))
        ops = sorted(set(self._names).difference(self._tensors))
        self._call = compat.prepare_run(session, [t.name for t in fed], self._tensors, ops)
        self._accepted: Any = None

    def accepts(self, feed: Mapping[tf.Tensor, np.ndarray]) -> bool:
        kinds = [(value.dtype, value.shape) for value in feed.values()]
        if kinds != self._accepted and not all(map(_is_exact, feed, feed.values())):
            return False
        self._accepted = kinds
        return True

    def __call__(self, session: tf.Session, values: Sequence[np.ndarray]) -> Iterator[Any]:
        return map(dict(zip(self._tensors, self._call(session, values))).get, self._names)


def _is_exact(tensor: tf.Tensor, value: np.ndarray) -> bool:
    is_same_type = value.dtype == tensor.dtype.as_numpy_dtype
    return bool(is_same_type and tensor.shape.is_compatible_with(value.shape))


def _is_plain(graph: tf.Graph, wanted: Sequence[Any], fed: Sequence[Any]) -> bool:
    def can_fetch(each: Any) -> bool:
        if isinstance(each, tf.Operation):
            return each.graph is graph and graph.is_fetchable(each)
        is_fed = any(each is tensor for tensor in fed)
        return _holds_numbers(each) and not is_fed and can_fetch(each.op)

    can_feed = all(_holds_numbers(t) and t.graph is graph and graph.is_feedable(t) for t in fed)
    return bool(wanted) and can_feed and all(map(can_fetch, wanted))


def _holds_numbers(tensor: Any) -> bool:
    if not isinstance(tensor, tf.Tensor) or compat.is_eager(tensor):
        return False
    return bool(tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool)
