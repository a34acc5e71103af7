"""Feeds: checking them, and weighting several batches."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Sequence, Union

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.settings import check_count

Feed = Dict[Any, Any]

CHANGED = (
    "The batches changed between two passes. They must give the same feeds, in the same order, "
    "each time that they are iterated."
)


class Batches:
    """Several feeds whose losses combine into one.

    `feeds` is a list, or any object that yields the same feeds each time it is iterated.
    With `reduction="mean"` the loss is Σ wᵢ·lossᵢ / Σ wᵢ, and the `weights` default to the batch
    sizes. With "sum" it is Σ wᵢ·lossᵢ, by default with wᵢ = 1. If the default weights would not
    give the loss of all the rows together, using the batches raises an error.

    Up to `keep_bytes` of activations are cached between products. The rest are recomputed.
    """

    def __init__(
        self,
        feeds: Iterable[Any],
        *,
        weights: Iterable[float] | None = None,
        reduction: str = "mean",
        keep_bytes: int = 2**28,
    ) -> None:
        check_count(keep_bytes, "keep_bytes")
        if reduction not in ("mean", "sum"):
            raise InputError(f'reduction must be "mean" or "sum", got {reduction!r}.')
        if isinstance(feeds, (Mapping, Iterator)) or not isinstance(feeds, Iterable):
            raise InputTypeError(
                "Batches must be a list of feed dicts or of tuples, or another object that can be "
                f"iterated many times; got a {type(feeds).__name__}."
            )
        self.feeds = feeds
        self.reduction, self.keep_bytes = reduction, keep_bytes
        self.weights = None if weights is None else tuple(map(float, weights))
        if self.weights is not None and not all(0 <= w < np.inf for w in self.weights):
            raise InputError(f"weights must be finite and not negative, got {self.weights}.")


# In eager code, a tuple of arrays stands for a feed dict, and a dataset for a list.
Feeds = Union[None, Mapping[Any, Any], Iterable[Any], Batches]


class Mapped:
    """`map(function, *sources)`, anew in each pass."""

    def __init__(self, function: Callable[..., Any], *sources: Iterable[Any]) -> None:
        self._function, self._sources = function, sources

    def __iter__(self) -> Iterator[Any]:
        return map(self._function, *self._sources)


def beside(feeds: Iterable[Feed], extras: Sequence[Feed]) -> Iterable[Feed]:
    """Each feed with its extra values. A list stays a list, and a stream a stream."""
    # One more, so that a stream which has grown is not cut short unseen.
    both = Mapped(lambda feed, extra: {**feed, **extra}, feeds, [*extras, {}])
    return list(both) if isinstance(feeds, Sequence) else both


def listed(feeds: Feeds) -> Batches:
    """One feed is a list of one, with its default weight."""
    if isinstance(feeds, Batches):
        return feeds
    return Batches([feeds or {}] if feeds is None or isinstance(feeds, Mapping) else feeds)


def as_batches(feeds: Feeds, graph: tf.Graph) -> Batches:
    if isinstance(feeds, Batches):
        return feeds
    if feeds is None or isinstance(feeds, Mapping):
        feeds = [prepare(feeds or {}, graph)]  # Converted once, not in every run.
    return Batches(feeds, weights=[1] if isinstance(feeds, list) and len(feeds) == 1 else None)


def is_empty(feeds: Feeds) -> bool:
    source = feeds.feeds if isinstance(feeds, Batches) else feeds
    return isinstance(source, (list, tuple)) and not source


def is_single(feeds: Feeds) -> bool:
    """Whether the combined loss is simply that of one feed."""
    batches = listed(feeds)
    unscaled = batches.reduction == "mean" or batches.weights in (None, (1,))
    return isinstance(batches.feeds, Sequence) and len(batches.feeds) == 1 and unscaled


def weighted(
    batches: Batches, graph: tf.Graph, *, may_be_empty: bool = False
) -> Iterator[tuple[Feed, float]]:
    """Each feed that counts, with its weight."""
    weights, total = batches.weights, 0.0
    for feed, weight in itertools.zip_longest(batches.feeds, weights or ()):
        if weights is not None and (feed is None or weight is None):
            raise InputError(f"There are {len(weights)} weights, but not as many feeds.")
        feed = prepare(feed, graph)
        if weight is None:
            weight = _leading_size(feed) if batches.reduction == "mean" else 1.0
        if weight:  # The mean of an empty batch is NaN.
            total += weight
            yield feed, weight
    if not (total or may_be_empty):
        dry = "" if isinstance(batches.feeds, Sequence) else f" Or else: {CHANGED}"
        raise InputError(f"The batches are empty: there is no feed with a positive weight.{dry}")


def total_weight(feeds: Feeds, graph: tf.Graph) -> float | None:
    """What the mean over `feeds` counts for beside other such means; None if it is a sum."""
    feeds = listed(feeds)
    if feeds.reduction == "sum":
        return None
    if feeds.weights is not None:
        return sum(feeds.weights)
    return sum(_leading_size(prepare(feed, graph)) for feed in feeds.feeds)


def prepare(feed: Mapping[Any, Any], graph: tf.Graph) -> Feed:
    """`feed` with tensors for keys, and arrays of their shapes and dtypes for values."""
    if not isinstance(feed, Mapping):
        raise InputTypeError(f"A feed must be a dict from tensors to values, got {feed!r}.")
    prepared = {}
    for name, value in feed.items():
        try:
            tensor = graph.as_graph_element(name) if isinstance(name, (str, tf.Tensor)) else name
        except (KeyError, ValueError) as error:
            raise InputError(f"Cannot feed {name!r}: {error}") from None
        if isinstance(tensor, tf.Tensor):
            value = checked_array(value, tensor.name, tensor.dtype.base_dtype, tensor.shape)
        prepared[tensor] = value
    return prepared


def checked_array(value: Any, name: str, dtype: tf.DType, shape: tf.TensorShape) -> Any:
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return value
    try:
        if value is None:
            raise TypeError("it is None")
        array = np.asarray(value, dtype.as_numpy_dtype)
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise InputTypeError(
            f"The value for input {name!r} is not an array of {dtype.name}: {error}"
        ) from None
    if not shape.is_compatible_with(array.shape):
        raise InputError(
            f"Input {name!r} has shape {tuple(shape.as_list())}, "
            f"but its value has shape {array.shape}."
        )
    if dtype.is_integer and not np.array_equal(array, value):
        raise InputError(f"Input {name!r} is {dtype.name}, which cannot hold its value.")
    return array


def row_inputs(feed: Feed) -> list[tf.Tensor]:
    """An input of fixed size, beside ones of free size, is a setting and not the batch."""
    arrays = [t for t, value in feed.items() if isinstance(t, tf.Tensor) and np.ndim(value)]
    return [t for t in arrays if not t.shape.is_fully_defined()] or arrays


def _leading_size(feed: Feed) -> float:
    arrays = row_inputs(feed)
    free = [tensor for tensor in arrays if not tensor.shape[:1].is_fully_defined()]
    sizes = {tensor.name: len(feed[tensor]) for tensor in free or arrays}
    if len(set(sizes.values())) != 1:
        raise InputError(
            f"Cannot tell how many rows a feed has: its leading sizes are {sizes}. "
            "Give each feed's weight with hvp_tf.Batches(feeds, weights=...)."
        )
    return float(next(iter(sizes.values())))
