"""One batch: x, y and the sample weights, each a nest of arrays, sparse or ragged tensors."""

from __future__ import annotations

from typing import Any, Tuple

import numpy as np
import scipy.sparse

from hvp_tf.compat import tf
from hvp_tf.eager.data import plain_array, with_arrays
from hvp_tf.errors import InputError
from hvp_tf.runtime.holding import private

Batch = Tuple[Any, Any, Any]

_COMPOSITE = (tf.SparseTensor, tf.RaggedTensor)


def parts_of(element: Any) -> Batch:
    parts = tuple(element) if isinstance(element, (list, tuple)) else (element,)
    if not 1 <= len(parts) <= 3:
        raise InputError(
            f"A batch must be x, (x, y) or (x, y, weights), but has {len(parts)} parts."
        )
    x, y, weights = (*parts, None, None)[:3]
    return x, y, weights


def as_batch(element: Any) -> Batch:
    """A private copy of what a dataset, a loader or a generator gives."""
    return each(_own, nested(parts_of(element)))


def nested(value: Any) -> Any:
    """As Keras passes it on: a list of numbers is an array, and any other list a tuple."""
    value = with_arrays(value)
    if isinstance(value, dict):
        return {name: nested(part) for name, part in value.items()}
    return tuple(map(nested, value)) if type(value) in (list, tuple) else value


def each(function: Any, batch: Any) -> Any:
    return tf.nest.map_structure(lambda part: None if part is None else function(part), batch)


def members(batch: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(batch) if part is not None]


def rows_of(batch: Any) -> int:
    counts = {int(_shape(part)[0]) if _shape(part) else None for part in members(batch)}
    if len(counts) != 1 or None in counts:
        raise InputError(
            "x, y and sample_weight must have equally many rows, and at least one. Their shapes "
            f"are {each(lambda part: str(_shape(part)), batch)}."
        )
    return counts.pop() or 0


def take(batch: Any, start: int, stop: int) -> Any:
    def rows(part: Any) -> Any:
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.slice(
                part, [start, *[0] * (part.shape.rank - 1)], [stop - start, *part.shape[1:]]
            )
        return _indexable(part)[start:stop]

    return each(rows, batch)


def take_at(batch: Any, places: np.ndarray) -> Any:
    """The rows at a few `places`."""

    def rows(part: Any) -> Any:
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.concat(0, [take(part, place, place + 1) for place in places.tolist()])
        if isinstance(part, (tf.Tensor, tf.RaggedTensor)):
            return tf.gather(part, places)
        return _indexable(part)[places]

    return each(rows, batch)


def _indexable(part: Any) -> Any:
    return part.tocsr() if scipy.sparse.issparse(part) else getattr(part, "iloc", part)


def as_tensors(batch: Any) -> Any:
    def tensor(part: Any) -> Any:
        if isinstance(part, _COMPOSITE):
            return part
        return tf.constant(part, tf.string if part.dtype == object else None)

    return each(tensor, batch)


def form_of(batch: Batch) -> Any:
    def spec(part: Any) -> Any:
        shape = [None, *part.shape[1:]]
        if isinstance(part, tf.SparseTensor):
            return tf.SparseTensorSpec(shape, part.dtype)
        if isinstance(part, tf.RaggedTensor):
            sizes = [*[None] * (1 + part.ragged_rank), *shape[1 + part.ragged_rank :]]
            return tf.RaggedTensorSpec(sizes, part.dtype, part.ragged_rank, part.row_splits.dtype)
        return tf.TensorSpec(shape, tf.string if part.dtype == object else part.dtype)

    return each(spec, batch)


def _shape(part: Any) -> tuple[Any, ...]:
    return tuple(part.shape) if hasattr(part, "shape") else np.shape(part)


def _own(part: Any) -> Any:
    if scipy.sparse.issparse(part):
        part = part.tocoo()
        return tf.sparse.reorder(tf.SparseTensor(np.c_[part.row, part.col], part.data, part.shape))
    return part if isinstance(part, _COMPOSITE) else private(plain_array(part))
