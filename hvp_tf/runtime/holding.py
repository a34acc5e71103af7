"""Keeps batches as they were given: arrays are copied, and streams are watched."""

from __future__ import annotations

import collections
import copy
import functools
import os
import zlib
from typing import Any, Iterable, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.runtime.feeds import CHANGED, Batches, Feed, Mapped, prepare


class _Private(np.ndarray):
    """Memory that no user can reach."""


def private(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A copy, at an address from which TensorFlow need not copy it again. One is enough."""
    dtype, owner = np.dtype(dtype or array.dtype), array
    while isinstance(owner, np.ndarray) and not isinstance(owner, _Private):
        owner = owner.base  # type: ignore[assignment]
    if isinstance(owner, _Private) and dtype == array.dtype:
        return array
    if dtype.kind in "OSU":
        return array.astype(dtype)
    memory = _Private(array.size * dtype.itemsize + 64, np.uint8)
    own = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % 64)
    own[...] = array
    return own


def held(batches: Batches, graph: tf.Graph, *, lasting: bool, any_order: bool) -> Batches:
    """Batches that stay the same, or raise. `lasting` ones do so after the user's call returns."""
    feeds, result = batches.feeds, copy.copy(batches)
    prepared = Mapped(functools.partial(prepare, graph=graph), feeds)
    if isinstance(feeds, Sequence):
        if not lasting:
            return batches
        sizes = (getattr(value, "nbytes", 0) for feed in prepared for value in feed.values())
        if len(feeds) == 1 or sum(sizes) <= physical_memory() // 4:
            result.feeds = [{t: own_copy(value) for t, value in feed.items()} for feed in prepared]
            return result
    if not isinstance(feeds, Watched):
        result.feeds = feeds = Watched(prepared, any_order=any_order)
    if lasting:
        collections.deque(feeds, maxlen=0)
    return result


class Watched:
    """Raises if a pass gives other arrays than the first did.

    With `any_order`, the same rows may come in other places, and only a pass's end can tell.
    """

    def __init__(self, source: Iterable[Any], *, any_order: bool = False) -> None:
        self._source, self._any_order = source, any_order
        self._first: list[int] | None = None

    def __iter__(self) -> Iterator[Any]:
        marks: list[int] = []
        for batch in self._source:
            marks.append(_mark_of_rows(batch) if self._any_order else mark_of(batch))
            if self._first is not None and not self._any_order:
                _require(self._first[len(marks) - 1 : len(marks)] == marks[-1:])
            yield batch
        self._first = self._first or marks
        _require(len(marks) == len(self._first) and sum(marks) == sum(self._first))


def _require(is_same: bool) -> None:
    if not is_same:
        raise InputError(
            f"{CHANGED} Turn shuffling off and fix any draws, or read them once, into a list."
        )


def own_copy(value: Any) -> Any:
    return private(value) if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _arrays(values: Iterable[Any]) -> list[np.ndarray]:
    """Their numbers. A text or another object stands as its checksum."""
    parts = (np.asarray(part) for value in values for part in _parts(value))
    texts = np.frompyfunc(lambda text: zlib.crc32(repr(text).encode()), 1, 1)
    return [
        np.asarray(texts(a), np.uint32) if a.dtype.hasobject or a.dtype.kind in "SU" else a
        for a in parts
    ]


def _parts(value: Any) -> Sequence[Any]:
    if hasattr(value, "nested_row_splits"):
        return [value.flat_values, *value.nested_row_splits]
    return value if isinstance(value, tf.SparseTensorValue) else [value]


def checksum(values: Iterable[Any]) -> int:
    """Of arrays, or of anything else that can be fed. It is the same in every process."""
    total = 0
    for array in _arrays(values):
        total = zlib.crc32(array.ravel().view(np.uint8).data, total)
    return total


def mark_of(batch: Feed) -> int:
    return checksum(batch[tensor] for tensor in sorted(batch, key=id))


def _mark_of_rows(batch: Feed) -> int:
    """The sum of a mark for each row, which covers what all its arrays hold for that row."""
    arrays = _arrays(batch[tensor] for tensor in sorted(batch, key=id))
    count = max((len(array) for array in arrays if array.ndim), default=0)
    rows = [array for array in arrays if array.ndim and len(array) == count and array.size]
    start = checksum(array for array in arrays if not any(array is each for each in rows))
    if not rows:
        return start
    table = np.hstack([np.ascontiguousarray(a).reshape(count, -1).view(np.uint8) for a in rows])
    return sum(zlib.crc32(row, start) for row in table)


def physical_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows.
        return 2**33
