"""Batching rules: along which axes an op may take a batch's rows, and what it does with them.

A rule gives one `Batching` for each such axis. Of any other axis it says nothing, and no shortcut
takes the op there. This file has the rules that many ops share.
"""

from __future__ import annotations

import enum
from fractions import Fraction
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf.compat import tf


class Effect(enum.Enum):
    # Each row of a result comes from the same row of each input.
    KEEPS = enum.auto()
    # Likewise, but an input may have only n rows. Then row i comes from its row i mod n.
    REPEATS = enum.auto()
    # The result has no rows.
    SUMS = enum.auto()
    AVERAGES = enum.auto()
    REDUCES = enum.auto()
    # A row of the result depends on other rows, or on their order.
    MIXES = enum.auto()


class Batching(NamedTuple):
    # The axis of the rows, by the place of each input that has them. All rows share the others.
    inputs: Mapping[int, int]
    # Their axis in the results, if those keep them apart.
    axis: int | None
    effect: Effect = Effect.KEEPS
    # How many rows a result has for each row of an input.
    scale: Fraction = Fraction(1)
    # From inputs with another number of rows, the op's `sizes` input for those.
    resize: Callable[[Sequence[tf.Tensor]], tf.Tensor] | None = None
    # Which of the results have the rows.
    results: slice = slice(None)

    @property
    def is_leading(self) -> bool:
        """Whether the rows lie along the first axis of all that has them, one for one."""
        return not (any(self.inputs.values()) or self.axis) and self.scale == 1

    @property
    def adds_rows(self) -> bool:
        """Whether the op's sizes may give the result more rows than any input has."""
        return self.effect is Effect.REPEATS and self.resize is not None


BatchingRule = Callable[[tf.Operation], Iterable[Batching]]


class NotStatic(Exception):
    """A rule needs what only a run can tell, and so says nothing."""


def rank(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise NotStatic
    return int(tensor.shape.rank)


def sizes_of(tensor: tf.Tensor) -> list[Any]:
    return list(tensor.shape.as_list()) if rank(tensor) else []


def static(tensor: tf.Tensor) -> Any:
    value = tf.get_static_value(tensor)
    if value is None:
        raise NotStatic
    return value


def axes_among(axes: Any, tensor: tf.Tensor) -> set[int]:
    """The `axes` of `tensor`, counted from the front."""
    axes = static(axes) if isinstance(axes, tf.Tensor) else axes
    return {int(axis) % max(rank(tensor), 1) for axis in np.ravel(axes)}


def other_axes(axes: Any, tensor: tf.Tensor) -> list[int]:
    return sorted(set(range(rank(tensor))) - axes_among(axes, tensor))


def broadcasting(op: tf.Operation, inner: int = 0) -> Iterator[Batching]:
    """An op on each number, or on the `inner` last axes, that broadcasts its inputs."""
    count = rank(op.outputs[0])
    lacks = [count - rank(tensor) for tensor in op.inputs]
    for axis in range(count - inner):
        inputs = {place: axis - lack for place, lack in enumerate(lacks) if lack <= axis}
        yield Batching(inputs, axis, Effect.REPEATS if len(inputs) > 1 else Effect.KEEPS)


def aligned(op: tf.Operation) -> Iterator[Batching]:
    """An elementwise op whose inputs have the result's shape, or its first sizes."""
    for axis in range(rank(op.outputs[0])):
        yield Batching({i: axis for i, tensor in enumerate(op.inputs) if axis < rank(tensor)}, axis)


def first_axis(*places: int) -> BatchingRule:
    """An op on each image or example, of the inputs in these `places`."""
    return lambda op: [Batching(dict.fromkeys(places, 0), 0)]


def along(op: tf.Operation, axes: Any) -> Iterator[Batching]:
    """An op that works along some `axes` of its first input, and leaves the others as they are."""
    yield from (Batching({0: axis}, axis) for axis in other_axes(axes, op.inputs[0]))
    yield from (Batching({0: axis}, None, Effect.MIXES) for axis in axes_among(axes, op.inputs[0]))


def along_last(op: tf.Operation) -> Iterator[Batching]:
    return along(op, -1)


def along_given(op: tf.Operation) -> Iterator[Batching]:
    return along(op, op.inputs[-1])


def dropping(op: tf.Operation, axes: Any) -> Iterator[Batching]:
    """An op whose results lack some `axes` of its first input."""
    return (Batching({0: old}, new) for new, old in enumerate(other_axes(axes, op.inputs[0])))


def reduction(op: tf.Operation) -> Iterator[Batching]:
    tensor, axes = op.inputs
    if op.node_def.attr["keep_dims"].b:
        yield from (Batching({0: axis}, axis) for axis in other_axes(axes, tensor))
    else:
        yield from dropping(op, axes)
    effect = {"Sum": Effect.SUMS, "Mean": Effect.AVERAGES}.get(op.type, Effect.REDUCES)
    yield from (Batching({0: axis}, None, effect) for axis in axes_among(axes, tensor))


def contraction(terms: Sequence[str], result: str) -> Iterator[Batching]:
    """An op that an einsum could spell, with no letter twice in one term."""
    for letter in dict.fromkeys("".join(terms)):
        inputs = {place: term.index(letter) for place, term in enumerate(terms) if letter in term}
        if letter in result:
            yield Batching(inputs, result.index(letter))
        else:
            yield Batching(inputs, None, Effect.SUMS)


def counting(op: tf.Operation, sizes: int, source: int, axis: int) -> Any:
    """A `resize` for the result's shape at the place `sizes`, by the rows of the input `source`."""

    def resize(inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        old, known = inputs[sizes], sizes_of(op.outputs[0])
        known[axis] = tf.shape(inputs[source], out_type=old.dtype)[axis]
        return tf.stack([old[i] if size is None else size for i, size in enumerate(known)])

    return resize
