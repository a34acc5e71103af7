"""Eager code's data: arrays, a list of batches or a dataset, as feeds."""

from __future__ import annotations

import copy
import math
from typing import Any, Iterable, Iterator, Mapping, Sequence, Sized

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.runtime.feeds import Batches, Feed, Feeds, Mapped, beside
from hvp_tf.runtime.holding import Watched, physical_memory, private

# A function's arguments, with a TensorSpec in the place of each array.
Form = Any

_MOST_BATCHES = 20_000


class Data:
    """The batches are read once and kept, since a dataset may shuffle or augment its rows.

    Only what `Batches` holds, unless it is a list, is read anew in each pass. NumPy's floats get
    the variables' `dtype`, except those that it would blur, unless it is to be `narrow`.
    """

    def __init__(self, feeds: Any, dtype: tf.DType, *, narrow: bool = False) -> None:
        self._given = feeds if isinstance(feeds, Batches) else None
        is_array = hasattr(feeds, "shape") and hasattr(feeds, "__array__")
        self._is_one = feeds is None or isinstance(feeds, (tuple, Mapping)) or is_array
        self._source = [feeds] if self._is_one else (self._given or Batches(feeds)).feeds
        self._dtype = dtype.as_numpy_dtype
        # For each member of a batch, whether it keeps its own dtype. The first batch decides.
        self._wide: list[bool] = []
        self._may_widen = not narrow
        keeps = not self._given or isinstance(self._source, Sequence)
        self._kept: list[Any] = []
        # The batches with the least and the greatest sizes, as they were given and as they are fed.
        self.extremes: list[tuple[Any, Any]] = []
        forms, sizes, limit = [], Sizes(), Limit(self._source, keeps=keeps)
        for given in self._source:
            batch = self._read(given)
            forms.append(tf.nest.map_structure(lambda a: None if a is None else _spec(a), batch))
            limit.add(arrays_of(batch))
            if keeps:
                self._kept.append(batch)
            if sizes.widen(batch):
                is_held = isinstance(self._source, Sequence)  # A stream may reuse its buffers.
                given = given if is_held else copy.deepcopy(given)
                self.extremes.append((_arguments(given), batch))
        self.form: Form = common_form(forms)
        self.is_wide = any(self._wide)

    def feeds(self, stage: Any) -> Feeds:
        """For a `Stage` of this data's form, with the state that each batch leaves for the next."""
        feeds: Any = [feed_of(stage.inputs, batch) for batch in self._kept]
        feeds = feeds or Mapped(lambda each: feed_of(stage.inputs, self._read(each)), self._source)
        if self._is_one:
            return feeds[0]
        if stage.carries:
            feeds = beside(feeds, list(stage.carried(feeds)))
        if self._given:
            batches = copy.copy(self._given)
            batches.feeds = feeds if self._kept else Watched(feeds)
            return batches
        return feeds

    def _read(self, batch: Any) -> tuple[Any, ...]:
        """Copies, so that the caller may reuse its buffers."""
        arguments = _arguments(batch)
        members = tf.nest.flatten(arguments)
        arrays = list(map(_as_array, members))
        loose = [_is_loose(*pair) for pair in zip(members, arrays)]
        if len(self._wide) != len(members):
            pairs = zip(loose, arrays)
            self._wide = [self._may_widen and it and _blurs(a, self._dtype) for it, a in pairs]
        copies = [
            None if array is None else private(array, self._dtype if it and not wide else None)
            for array, it, wide in zip(arrays, loose, self._wide)
        ]
        return tf.nest.pack_sequence_as(arguments, copies)


class Sizes:
    """The least and the greatest that each size of a batch has been."""

    def __init__(self) -> None:
        self._least: list[int] | None = None
        self._most: list[int] = []

    def cover(self, batch: Any) -> bool:
        bounds = zip(self._least or (), _sizes(batch), self._most)
        return self._least is not None and all(a <= size <= b for a, size, b in bounds)

    def widen(self, batch: Any) -> bool:
        """Takes in a batch, and tells whether that was news. One with no rows is not."""
        sizes = _sizes(batch)
        if self.cover(batch) or 0 in sizes:
            return False
        self._most = list(map(max, self._most or sizes, sizes))
        self._least = list(map(min, self._least or sizes, sizes))
        return True


class Limit:
    """Refuses a source of batches that has no end, or that would not fit if it is kept."""

    def __init__(self, source: Any, *, keeps: bool) -> None:
        is_dataset = hasattr(source, "cardinality")
        if is_dataset and compat.repeats_for_ever(source):
            raise InputError("The dataset has no end. Take a part of it, with dataset.take(count).")
        has_length = source.cardinality() >= 0 if is_dataset else isinstance(source, Sized)
        self._count = math.inf if has_length else _MOST_BATCHES
        is_copied = keeps and not isinstance(source, Sequence)
        self._room = physical_memory() // 4 if is_copied else math.inf

    def add(self, arrays: Iterable[np.ndarray]) -> None:
        self._count -= 1
        self._room -= sum(array.nbytes for array in arrays)
        if self._count < 0:
            raise InputError(
                f"The batches seem to have no end: there are over {_MOST_BATCHES:,}, and no "
                "length. Take a part of them, or pass a list."
            )
        if self._room < 0:
            raise InputError(
                "The batches fill a quarter of the memory. Take fewer, or pass "
                "hvp_tf.Batches(dataset), which reads them anew for each product."
            )


def eager_arguments(given: Any, batch: Any) -> Iterator[Any]:
    """What the user would call their function with, and then the tensors that we feed it."""
    members, fed = tf.nest.flatten(given), tf.nest.flatten(batch)
    tensors = [None if array is None else tf.constant(array, _spec(array).dtype) for array in fed]
    arrays = [_as_array(member) for member in members]
    if any(
        a is not None and a.dtype.kind == "f" and a.dtype != b.dtype for a, b in zip(arrays, fed)
    ):
        own = [a.copy() if _is_loose(m, a) else t for m, a, t in zip(members, arrays, tensors)]
        yield tf.nest.pack_sequence_as(batch, own)
    yield tf.nest.pack_sequence_as(batch, tensors)


def joined(first: Form, second: Form) -> Form | None:
    """The form that has both, with a free size where they differ. None if more than sizes do."""
    try:
        tf.nest.assert_same_structure(first, second)
    except (TypeError, ValueError):
        return None
    pairs = list(zip(tf.nest.flatten(first), tf.nest.flatten(second)))
    if any((a and (a.dtype, a.shape.rank)) != (b and (b.dtype, b.shape.rank)) for a, b in pairs):
        return None
    specs = [a and _joined_spec(a, b) for a, b in pairs]
    return tf.nest.pack_sequence_as(first, specs)


def _joined_spec(first: Any, second: Any) -> Any:
    if not isinstance(first, tf.TensorSpec):
        return first if first == second else first.most_specific_common_supertype([second])
    return tf.TensorSpec(first.shape.most_specific_compatible_shape(second.shape), first.dtype)


def common_form(forms: Sequence[Form]) -> Form:
    if not forms:
        raise InputError("The batches are empty: there is not one.")
    common = forms[0]
    for form in forms[1:]:
        common = joined(common, form)
        if common is None:
            raise InputError(
                f"The batches differ in more than their sizes: one is {forms[0]}, and another is "
                f"{form}. A list holds whole batches. Put the arrays of one batch in a tuple."
            )
    return common


def _arguments(batch: Any) -> tuple[Any, ...]:
    arguments = () if batch is None else batch if type(batch) is tuple else (batch,)
    return tuple(map(with_arrays, arguments))


def _as_array(value: Any) -> Any:
    if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
        raise InputTypeError(
            f"A batch cannot hold a {type(value).__name__}. Pass its values and indices as "
            "arrays, with weights in hvp_tf.Batches, and put it together in the function."
        )
    return None if value is None else plain_array(value)


def plain_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind in "SU" else array


def _is_loose(value: Any, array: Any) -> bool:
    """Whether these are floats to which TensorFlow has not given a dtype."""
    return array is not None and array.dtype.kind == "f" and not isinstance(value, tf.Tensor)


def _blurs(array: np.ndarray, dtype: Any) -> bool:
    """Whether the numbers lie too close for `dtype`, given their size, as timestamps do."""
    if array.dtype.itemsize <= np.dtype(dtype).itemsize or array.size < 2:
        return False
    gaps = np.diff(np.unique(array.flat[:64]))
    rounding = max(array.max(), -array.min()) * np.finfo(dtype).eps
    return bool(gaps.size and np.inf > rounding > 1e-3 * np.sort(gaps)[len(gaps) // 2])


def with_arrays(value: Any) -> Any:
    """A list of numbers is one array, and a list of arrays is several."""
    if isinstance(value, list) and all(map(np.isscalar, tf.nest.flatten(value))):
        return np.array(value)
    return value


def arrays_of(batch: Any) -> list[np.ndarray]:
    """A sparse or ragged tensor has several."""
    parts = tf.nest.flatten(batch, expand_composites=True)
    return [np.asarray(part) for part in parts if part is not None]


def _sizes(batch: Any) -> list[int]:
    return [size for array in arrays_of(batch) for size in array.shape]


def _spec(array: np.ndarray) -> tf.TensorSpec:
    dtype = tf.string if array.dtype == object else tf.as_dtype(array.dtype)
    return tf.TensorSpec([None, *array.shape[1:]][: array.ndim], dtype)


def feed_of(inputs: Any, batch: Any) -> Feed:
    tensors = tf.nest.flatten(inputs, expand_composites=True)
    return dict(zip((each for each in tensors if each is not None), arrays_of(batch)))
