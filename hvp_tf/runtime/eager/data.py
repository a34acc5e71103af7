"""Eager code's data: arrays, a list of batches or a dataset, as feeds."""

from __future__ import annotations

import copy
import functools
import zlib
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.runtime.feeds import CHANGED, Batches, Feed, Feeds
from hvp_tf.runtime.memory import physical_memory

# A function's arguments, with a TensorSpec in the place of each array.
Form = Any


class Data:
    """The batches are read once and kept, since a dataset may shuffle or augment its rows.

    Only what `Batches` holds, unless it is a list, is read anew in each pass.
    """

    def __init__(self, feeds: Any, dtype: tf.DType) -> None:
        self._given = feeds if isinstance(feeds, Batches) else None
        self._read = functools.partial(_arguments, dtype=dtype)
        self._is_one = feeds is None or isinstance(feeds, (tuple, Mapping)) or _is_array(feeds)
        self._source = [feeds] if self._is_one else (self._given or Batches(feeds)).feeds
        if hasattr(self._source, "cardinality") and self._source.cardinality() == -1:
            raise InputError("The dataset has no end. Take a part of it, with dataset.take(count).")
        keeps = not self._given or isinstance(self._source, Sequence)
        self._kept: list[Any] = []
        self._checksums: list[int] = []
        forms, room = [], physical_memory() // 4
        for batch in map(self._read, self._source):
            forms.append(tf.nest.map_structure(_spec, batch))
            if keeps:
                self._kept.append(batch)
                room -= sum(array.nbytes for array in _arrays(batch))
            else:
                self._checksums.append(_checksum(batch))
            if room < 0 and not isinstance(self._source, Sequence):
                raise InputError(
                    "The batches fill a quarter of the memory. Take fewer, or pass "
                    "hvp_tf.Batches(dataset), which reads them anew for each product."
                )
        if not forms:
            raise InputError("The batches are empty: there is not one.")
        self.form: Form = common_form(forms)

    def feeds(self, inputs: Any) -> Feeds:
        """For the placeholders `inputs`, which have this data's form."""
        feeds: Any = [_feed(inputs, batch) for batch in self._kept] or _Passes(self, inputs)
        if self._given:
            batches = copy.copy(self._given)
            batches.feeds = feeds
            return batches
        return feeds[0] if self._is_one else feeds

    def again(self) -> Iterator[Any]:
        for index, batch in enumerate(map(self._read, self._source)):
            if self._checksums[index : index + 1] != [_checksum(batch)]:
                raise InputError(f"{CHANGED} Turn shuffling off, or pass them without Batches.")
            yield batch


class _Passes:
    def __init__(self, data: Data, inputs: Any) -> None:
        self._data, self._inputs = data, inputs

    def __iter__(self) -> Iterator[Feed]:
        return (_feed(self._inputs, batch) for batch in self._data.again())


def joined(first: Form, second: Form) -> Form | None:
    """The form that has both, with a free size where they differ. None if more than sizes do."""
    try:
        tf.nest.assert_same_structure(first, second)
    except (TypeError, ValueError):
        return None
    pairs = list(zip(tf.nest.flatten(first), tf.nest.flatten(second)))
    if any((a and (a.dtype, a.shape.rank)) != (b and (b.dtype, b.shape.rank)) for a, b in pairs):
        return None
    specs = [
        a and tf.TensorSpec(a.shape.most_specific_compatible_shape(b.shape), a.dtype)
        for a, b in pairs
    ]
    return tf.nest.pack_sequence_as(first, specs)


def common_form(forms: Sequence[Form]) -> Form:
    common = forms[0]
    for form in forms[1:]:
        common = joined(common, form)
        if common is None:
            raise InputError(
                f"The batches differ in more than their sizes: one is {forms[0]}, and another is "
                f"{form}. A list holds whole batches. Put the arrays of one batch in a tuple."
            )
    return common


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _arguments(batch: Any, dtype: tf.DType) -> tuple[Any, ...]:
    """Copies, so that the caller may reuse its buffers."""

    def copied(value: Any) -> np.ndarray | None:
        if value is None:
            return None
        if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
            raise InputTypeError(
                f"A batch cannot hold a {type(value).__name__}. Pass its values and indices as "
                "arrays, with weights in hvp_tf.Batches, and put it together in the function."
            )
        array = np.array(value.numpy() if isinstance(value, tf.Tensor) else value)
        if array.dtype.kind in "OSU":
            return array.astype(object)
        is_loose = array.dtype.kind == "f" and not isinstance(value, tf.Tensor)
        return array.astype(dtype.as_numpy_dtype, copy=False) if is_loose else array

    arguments = () if batch is None else batch if type(batch) is tuple else (batch,)
    return tuple(tf.nest.map_structure(copied, with_arrays(each)) for each in arguments)


def with_arrays(value: Any) -> Any:
    """A list of numbers is one array, and a list of arrays is several."""
    if isinstance(value, list) and all(map(np.isscalar, tf.nest.flatten(value))):
        return np.array(value)
    return value


def _arrays(batch: Any) -> Iterable[np.ndarray]:
    return (array for array in tf.nest.flatten(batch) if array is not None)


def _spec(array: np.ndarray | None) -> tf.TensorSpec | None:
    if array is None:
        return None
    dtype = tf.string if array.dtype == object else tf.as_dtype(array.dtype)
    return tf.TensorSpec([None, *array.shape[1:]][: array.ndim], dtype)


def _checksum(batch: Any) -> int:
    plain = (a.astype(bytes) if a.dtype == object else a for a in _arrays(batch))
    return hash(tuple(zlib.crc32(array.tobytes()) for array in plain))


def _feed(inputs: Any, batch: Any) -> Feed:
    pairs = zip(tf.nest.flatten(inputs), tf.nest.flatten(batch))
    return {tensor: array for tensor, array in pairs if tensor is not None}
