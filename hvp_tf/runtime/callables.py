"""Runs that skip `Session.run`, which parses its arguments anew each time."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf

_SESSION_RUN = tf.Session.run
_Prepared = Callable[[tf.Session, Sequence[np.ndarray]], Sequence[Any]]
# By session, and then by the ids of what is fetched and fed, which the graph keeps alive.
_PREPARED: Any = weakref.WeakKeyDictionary()


def run(session: Any, fetches: Any, feed: Mapping[Any, Any]) -> Any:
    """`session.run(fetches, feed)`. All that is unusual, mistakes included, is left to that."""
    is_usual = getattr(session.run, "__func__", None) is _SESSION_RUN and compat.is_local(session)
    if not (is_usual and all(map(_is_exact, feed, feed.values()))):
        return session.run(fetches, feed)
    wanted, known = tf.nest.flatten(fetches), _PREPARED.setdefault(session, {})
    signature = tuple(map(id, wanted)), tuple(map(id, feed))
    if signature not in known:
        if not _is_plain(session.graph, wanted, list(feed)):
            return session.run(fetches, feed)
        known[signature] = _prepare(session, wanted, list(feed))
    return tf.nest.pack_sequence_as(fetches, known[signature](session, list(feed.values())))


def _is_exact(tensor: Any, value: Any) -> bool:
    return (
        type(value) is np.ndarray
        and isinstance(tensor, tf.Tensor)
        and value.dtype.kind in "biuf"
        and value.dtype == tensor.dtype.as_numpy_dtype
        and _fits(value.shape, tensor.shape)
    )


def _fits(found: tuple[int, ...], shape: tf.TensorShape) -> bool:
    if shape.rank is None:
        return True
    return len(found) == shape.rank and all(n in (None, m) for m, n in zip(found, shape.as_list()))


def _is_plain(graph: tf.Graph, wanted: Sequence[Any], fed: Sequence[tf.Tensor]) -> bool:
    def can_fetch(each: Any) -> bool:
        if isinstance(each, tf.Operation):
            return each.graph is graph and graph.is_fetchable(each)
        is_number = isinstance(each, tf.Tensor) and (
            each.dtype.is_floating or each.dtype.is_integer or each.dtype.is_bool
        )
        is_fed = any(each is tensor for tensor in fed)
        return is_number and not (compat.is_eager(each) or is_fed) and can_fetch(each.op)

    can_feed = all(t.graph is graph and graph.is_feedable(t) for t in fed)
    return bool(wanted) and can_feed and all(map(can_fetch, wanted))


def _prepare(session: tf.Session, wanted: Sequence[Any], fed: Sequence[tf.Tensor]) -> _Prepared:
    names = [each.name for each in wanted]
    tensors = list(dict.fromkeys(each.name for each in wanted if isinstance(each, tf.Tensor)))
    ops = sorted(set(names).difference(tensors))
    call = compat.prepare_run(session, [tensor.name for tensor in fed], tensors, ops)

    def prepared(session: tf.Session, values: Sequence[np.ndarray]) -> Sequence[Any]:
        return list(map(dict(zip(tensors, call(session, values))).get, names))

    return prepared
