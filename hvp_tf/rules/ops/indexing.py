"""Ops that only move numbers about."""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Any, Iterator, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.stand_ins import gather_items
from hvp_tf.rules.batching import (
    Batching,
    BatchingRule,
    Effect,
    along_given,
    axes_among,
    counting,
    dropping,
    other_axes,
    rank,
    sizes_of,
    static,
)
from hvp_tf.rules.rule import Repair, Rule, always, by_type, is_inexact, linear


def _list_gather(op: tf.Operation, items: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    return [gather_items(items, rest[0], op.outputs[0].dtype, rest[1])]


def _stitch(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """On 1.15 a row that is overwritten still gets a gradient."""
    count = len(inputs) // 2
    indices = tf.concat([tf.reshape(each, [-1]) for each in inputs[:count]], axis=0)
    row_shape = tf.shape(inputs[count])[tf.rank(inputs[0]) :]
    rows = [
        tf.reshape(data, tf.concat([[tf.size(each)], row_shape], axis=0))
        for each, data in zip(inputs, inputs[count:])
    ]
    size = tf.maximum(tf.reduce_max(indices), -1) + 1
    last = tf.unsorted_segment_max(tf.range(tf.size(indices)), indices, size)
    return [tf.gather(tf.concat(rows, axis=0), tf.maximum(last, 0))]


def _overwrite(op: tf.Operation, old: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """Of several updates to one place, all get a gradient, though only the last counts."""
    indices, updates = rest
    numbers = tf.reshape(tf.range(tf.size(updates)), tf.shape(updates)) + 1
    winners = tf.tensor_scatter_nd_update(tf.zeros_like(old, tf.int32), indices, numbers)
    new = tf.gather(tf.pad(tf.reshape(updates, [-1]), [[1, 0]]), winners)
    return [tf.where_v2(winners > 0, new, old)]


def _product_of_sizes(op: tf.Operation) -> int | None:
    """As `tensordot` multiplies some of a shape's sizes. TensorFlow does not fold that."""
    picking = op.inputs[0].op if op.type == "Prod" else op
    if op.type != "Prod" or picking.type != "GatherV2" or picking.inputs[0].op.type != "Shape":
        return None
    shape, axes = picking.inputs[0].op.inputs[0].shape, tf.get_static_value(picking.inputs[1])
    return None if axes is None else tf.TensorShape([shape[a] for a in axes.flat]).num_elements()


def _reshaped(op: tf.Operation) -> Iterator[Batching]:
    """Rows may be merged with the axes after them, or parted from those again."""
    old, new = sizes_of(op.inputs[0]), sizes_of(op.outputs[0])
    if op.inputs[1].op.type == "Pack":
        new = [
            known or _product_of_sizes(size.op) for known, size in zip(new, op.inputs[1].op.inputs)
        ]

    def count(sizes: Sequence[Any]) -> Any:
        return tf.TensorShape(sizes).num_elements()

    def resize(axis: int, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.constant([*new[:axis], -1, *new[axis + 1 :]], inputs[1].dtype)

    for source in range(len(old)):
        for axis in range(len(new)):
            before, rows = count(old[:source]), (count(old[source + 1 :]), count(new[axis + 1 :]))
            if before and before == count(new[:axis]) and all(rows):
                sizes = functools.partial(resize, axis)
                yield Batching({0: source}, axis, scale=Fraction(*rows), resize=sizes)


def _broadcast(op: tf.Operation) -> Iterator[Batching]:
    if rank(op.inputs[0]) == rank(op.outputs[0]):
        for axis in range(rank(op.inputs[0])):
            yield Batching({0: axis}, axis, Effect.REPEATS, resize=counting(op, 1, 0, axis))


def _tiled(op: tf.Operation) -> Iterator[Batching]:
    def once(axis: int, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat([inputs[1][:axis], [1], inputs[1][axis + 1 :]], 0)

    multiples = tf.get_static_value(op.inputs[1])
    for axis in range(rank(op.inputs[0])):
        if multiples is not None and multiples[axis] == 1:
            yield Batching({0: axis}, axis)
        else:
            yield Batching({0: axis}, axis, Effect.REPEATS, resize=functools.partial(once, axis))


def _joined(op: tf.Operation) -> Iterator[Batching]:
    for axis in other_axes(op.inputs[-1], op.outputs[0]):
        yield Batching(dict.fromkeys(range(op.get_attr("N")), axis), axis)


def _split(op: tf.Operation) -> Iterator[Batching]:
    place, axis = (1, op.inputs[0]) if op.type == "Split" else (0, op.inputs[2])
    return (Batching({place: other}, other) for other in other_axes(axis, op.inputs[place]))


def _widened(op: tf.Operation) -> Iterator[Batching]:
    """Of an op whose result has one more axis."""
    axis = op.inputs[1] if op.type == "ExpandDims" else op.get_attr("axis")
    places = range(op.get_attr("N") if op.type == "Pack" else 1)
    for old, new in enumerate(other_axes(axis, op.outputs[0])):
        yield Batching(dict.fromkeys(places, old), new)


def _squeezed(op: tf.Operation) -> Iterator[Batching]:
    """Without named axes, it would also drop that of a lone row."""
    return dropping(op, op.get_attr("squeeze_dims")) if op.get_attr("squeeze_dims") else iter(())


def _transposed(op: tf.Operation) -> Iterator[Batching]:
    order = op.inputs[1].op
    if order.type == "InvertPermutation":  # A gradient's, which TensorFlow does not fold.
        return (Batching({0: old}, int(new)) for old, new in enumerate(static(order.inputs[0])))
    return (Batching({0: int(old)}, new) for new, old in enumerate(static(op.inputs[1])))


def _padded(op: tf.Operation) -> Iterator[Batching]:
    return (Batching({0: a}, a) for a, pads in enumerate(static(op.inputs[1])) if not pads.any())


def _sliced(op: tf.Operation) -> Iterator[Batching]:
    bounds = zip(static(op.inputs[1]), static(op.inputs[2]))
    return (Batching({0: axis}, axis) for axis, each in enumerate(bounds) if each == (0, -1))


def _whole_axes(op: tf.Operation, count: int, strides: Any) -> Iterator[tuple[int, int]]:
    """Those of the `count` axes that a strided slice takes whole, each with its new place."""
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    begin, end, dots, new, shrink = (op.get_attr(f"{kind}_mask") for kind in kinds)
    if not dots:
        dots, strides = 1 << len(strides), [*strides, 1]
    named = sum(not (dots | new) >> index & 1 for index in range(len(strides)))
    source = axis = 0
    for index, stride in enumerate(strides):
        if dots >> index & 1:
            yield from ((source + step, axis + step) for step in range(count - named))
            source, axis = source + count - named, axis + count - named
        elif new >> index & 1:
            axis += 1
        elif shrink >> index & 1:
            source += 1
        else:
            if (begin & end) >> index & 1 and stride == 1:
                yield source, axis
            source, axis = source + 1, axis + 1


def _strided(op: tf.Operation) -> Iterator[Batching]:
    strides = static(op.inputs[3])
    yield from (Batching({0: a}, b) for a, b in _whole_axes(op, rank(op.inputs[0]), strides))
    begin, end, dots, new = (
        op.get_attr(f"{kind}_mask") for kind in ("begin", "end", "ellipsis", "new_axis")
    )
    # Bounds that are computed may part inputs that were joined, as in a siamese network.
    are_fixed = all(tf.get_static_value(bounds) is not None for bounds in op.inputs[1:3])
    if are_fixed and list(strides[:1]) == [1] and not (begin & end | dots | new) & 1:
        yield Batching({0: 0}, None, Effect.MIXES)


def _unstrided(op: tf.Operation) -> Iterator[Batching]:
    for axis, place in _whole_axes(op, rank(op.outputs[0]), static(op.inputs[3])):
        if axis == place:
            yield Batching({4: axis}, axis, resize=counting(op, 0, 4, axis))


def columns(op: tf.Operation) -> range | None:
    """Those that the op takes, if it is `x[..., a:b]` and takes some."""
    if op.type != "StridedSlice" or op.get_attr("new_axis_mask") or op.get_attr("shrink_axis_mask"):
        return None
    shape, (begin, end, strides) = op.inputs[0].shape, map(tf.get_static_value, op.inputs[1:])
    if begin is None or end is None or strides is None or not shape.rank or strides[-1] != 1:
        return None
    *others, width = shape.as_list()
    if not width or list(_whole_axes(op, shape.rank, strides)) != [
        (a, a) for a in range(len(others))
    ]:
        return None
    last = len(strides) - 1
    start, stop = (
        None if op.get_attr(f"{kind}_mask") >> last & 1 else bounds[last]
        for kind, bounds in (("begin", begin), ("end", end))
    )
    is_last = not op.get_attr("ellipsis_mask") >> last & 1
    return (range(width)[start:stop] or None) if is_last else None


def _gathered(op: tf.Operation) -> Iterator[Batching]:
    table, indices, _ = op.inputs
    (axis,), shared = axes_among(op.inputs[2], table), op.get_attr("batch_dims")
    if shared >= 0:
        yield from (Batching({0: each, 1: each}, each) for each in range(shared))
        yield from (Batching({0: each}, each) for each in range(shared, axis))
        yield from (Batching({1: a}, axis + a - shared) for a in range(shared, rank(indices)))


def _moving(batching: BatchingRule, **fields: Any) -> Rule:
    return Rule(forward=linear, batching=batching, **{"in_loops": always, **fields})


RULES = by_type(
    {
        "BroadcastTo": Rule(forward=linear, batching=_broadcast, sizes=1),
        "ConcatV2": _moving(_joined),
        "ExpandDims Pack": _moving(_widened),
        "GatherNd": Rule(forward=linear),
        "GatherV2": Rule(forward=linear, batching=_gathered),
        "OneHot": Rule(batching=_widened),
        "Pad": _moving(_padded),
        "Reshape": _moving(_reshaped, sizes=1),
        "ReverseV2 Roll": Rule(batching=along_given),
        "Slice": _moving(_sliced, sizes=2),
        "Split SplitV": _moving(_split),
        "Squeeze": _moving(_squeezed),
        "StridedSlice": _moving(_strided),
        "StridedSliceGrad": Rule(batching=_unstrided, sizes=0),
        "Tile": _moving(_tiled, sizes=1, in_loops=lambda op: op.get_attr("T") == tf.bool),
        "Transpose": _moving(_transposed),
        "Unpack": Rule(batching=lambda op: dropping(op, op.get_attr("axis")), in_loops=always),
        "DynamicStitch": Rule([Repair(1, _stitch, lambda op: is_inexact(op.outputs[0]))]),
        "TensorScatterUpdate": Rule([Repair(1, _overwrite)]),
        "TensorListGather": Rule([Repair(1, _list_gather)]),
    }
)
