"""Repeated passes over the same data, which see the same random draws and input batches."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.walk import key
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feed, Feeds, as_batches, is_single, weighted

_CHANGED = (
    "The batches changed between two passes. They must give the same feeds, in the same order, "
    "each time that they are iterated."
)


@dataclasses.dataclass(frozen=True)
class _Noise:
    """Stands for a draw, such as dropout's, that would be too much to hold for every batch."""

    like: tf.Tensor
    shape: tuple[int, ...]
    seed: int

    def draw(self) -> np.ndarray:
        random = np.random.default_rng(self.seed)
        draw = random.random if self.like.op.type == "RandomUniform" else random.standard_normal
        return np.asarray(draw(self.shape, self.like.dtype.as_numpy_dtype))


def _compact(tensor: tf.Tensor, value: Any) -> Any:
    is_noise = tensor.op.type in ("RandomUniform", "RandomStandardNormal")
    if is_noise and tensor.dtype in (tf.float32, tf.float64) and np.size(value) > 64:
        return _Noise(tensor, value.shape, zlib.crc32(value.flat[:64].tobytes()))
    return value


def _aligned(feed: Feed) -> Feed:
    """TensorFlow copies an array in each run, unless it starts at a multiple of 64 bytes."""

    def align(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size <= 4096 or value.dtype.kind != "f":
            return value
        if value.flags.c_contiguous and value.ctypes.data % 64 == 0:
            return value
        raw = np.empty(value.nbytes + 64, np.uint8)
        moved = np.ndarray(value.shape, value.dtype, raw, -raw.ctypes.data % 64)
        moved[...] = value
        return moved

    return {tensor: align(value) for tensor, value in feed.items()}


class Passes:
    """Evaluates tensors built on `point` over `feeds`.

    The first pass records the `pinned` tensors of each batch, and later passes feed them back.
    """

    def __init__(
        self, point: Point, feeds: Feeds, session: Any, pinned: Sequence[tf.Tensor] = ()
    ) -> None:
        self._point = point
        self._graph = point.layout.graph
        self._batches = as_batches(feeds, self._graph)
        self._session = sessions.resolve(session, self._graph)
        self._pinned = list(pinned)
        # The weight and the pinned values of each batch.
        self._seen: list[tuple[float, Feed]] = []
        self._count: int | None = None
        self._held: Feed = {}
        self._single: list[tuple[Feed, float]] = []
        self.is_single = is_single(self._batches)

    def pin(self, tensors: Sequence[tf.Tensor]) -> None:
        """Adds to what the first pass records."""
        known = set(map(key, self._pinned))
        self._pinned.extend(tensor for tensor in tensors if key(tensor) not in known)

    def keep(self, tensors: Sequence[tf.Tensor]) -> None:
        """Pins `tensors` to save work, if there is one batch: memory must not grow with them."""
        if self.is_single:
            self.pin(tensors)

    def only(self, tensors: Sequence[tf.Tensor]) -> Passes:
        """Passes that feed back, of all that was pinned, just these."""
        other, wanted = copy.copy(self), set(map(key, tensors))
        if self.is_single:  # Several batches keep nothing else.
            other._seen = [
                (weight, {t: value for t, value in pins.items() if key(t) in wanted})
                for weight, pins in self._seen
            ]
        return other

    def hold(self, values: Feed) -> None:
        """Feeds `values` to every later run, unless its batch has its own."""
        self._held = _aligned(values)

    def first(self, fetches: Any, extra: Feed | None = None) -> Any:
        """`fetches` on the first batch alone."""
        return next(self._runs(fetches, lambda _: extra or {}))[0]

    def each(self, fetches: Any, extra: Callable[[int], Feed] = lambda _: {}) -> Iterator[Any]:
        """`fetches` on one batch after another. `extra` takes the batch's number."""
        return (values for values, _ in self._runs(fetches, extra))

    def combined(self, tensors: Sequence[tf.Tensor], extra: Feed | None = None) -> list[np.ndarray]:
        """The weighted mean or sum of each tensor over the batches."""
        if self.is_single:
            return self.first(list(tensors), extra)
        totals: list[Any] = [0.0] * len(tensors)
        weights = []
        for values, weight in self._runs(list(tensors), lambda _: extra or {}):
            totals = [t + weight * np.asarray(v, np.float64) for t, v in zip(totals, values)]
            weights.append(weight)
        divisor = sum(weights) if self._batches.reduction == "mean" else 1.0
        return [
            np.asarray(total / divisor, tensor.dtype.as_numpy_dtype)
            for total, tensor in zip(totals, tensors)
        ]

    def _runs(self, fetches: Any, extra: Callable[[int], Feed]) -> Iterator[tuple[Any, float]]:
        for index, (batch, weight) in enumerate(self._single or self._checked_batches()):
            if index == self._count:
                raise InputError(_CHANGED)
            feed = {**self._held, **batch, **extra(index)}
            if index == len(self._seen):
                # Several batches keep seeds for their noise, so their first run must use those.
                now = self.is_single or not self._pinned
                values, pins = sessions.run(
                    self._session, (fetches if now else [], self._pinned), feed
                )
                kept = pins if now else map(_compact, self._pinned, pins)
                self._seen.append((weight, _aligned(dict(zip(self._pinned, kept)))))
                if now:
                    yield values, weight
                    continue
            if weight != self._seen[index][0]:
                raise InputError(_CHANGED)
            pins = {
                t: v.draw() if isinstance(v, _Noise) else v for t, v in self._seen[index][1].items()
            }
            yield sessions.run(self._session, fetches, {**feed, **pins, **extra(index)}), weight
        if index + 1 != len(self._seen):
            raise InputError(_CHANGED)
        self._count = index + 1

    def _checked_batches(self) -> Iterator[tuple[Feed, float]]:
        for batch, weight in weighted(self._batches, self._graph):
            self._check_reachable(batch)
            if self.is_single:  # It is held anyway, so later runs need not check it again.
                self._single = [(_aligned(batch), weight)]
            yield self._single[0] if self._single else (batch, weight)

    def _check_reachable(self, feed: Feed) -> None:
        for tensor in feed:
            if isinstance(tensor, tf.Tensor) and self._point.replaces(tensor):
                raise InputError(
                    f"Cannot feed {tensor.name!r}: it is computed from the parameters, so it has "
                    "no one value as they move. Write the loss against a placeholder instead."
                )
