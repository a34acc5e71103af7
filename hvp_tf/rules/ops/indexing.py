"""Ops that only move numbers about."""

from __future__ import annotations

from hvp_tf.compat import tf
from hvp_tf.graph.stand_ins import gather_items
from hvp_tf.rules.rule import Repair, Rule, by_type, first_input, is_inexact, linear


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


RULES = by_type(
    {
        "BroadcastTo ConcatV2 ExpandDims GatherV2 Pack Pad Slice Split SplitV Squeeze StridedSlice "
        "Tile Transpose": Rule(forward=linear),
        "Reshape": Rule(forward=linear, rows=first_input),
        "DynamicStitch": Rule([Repair(1, _stitch, lambda op: is_inexact(op.outputs[0]))]),
        "TensorScatterUpdate": Rule([Repair(1, _overwrite)]),
        "TensorListGather": Rule([Repair(1, _list_gather)]),
    }
)
