"""Tells which row of a batch each term of a sum belongs to."""

from __future__ import annotations

from typing import Callable, Container

from hvp_tf.compat import tf
from hvp_tf.graph.likeness import Numbering
from hvp_tf.graph.walk import Key, ancestors, key, nested_ops, post_order, producers
from hvp_tf.rules.rows import Kind, Role, Roles, batchings, from_input, to_result
from hvp_tf.rules.shapes import RESHAPES, free_axes
from hvp_tf.rules.totals import SELECTING, Form, Totals

# From a factor for each number of a total, and the number of rows, to each row's part of their sum.
RowParts = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_Ops = Container[tf.Operation]
_REORDERS = ("ConcatV2", "ReverseV2", "Roll")
# The places of the inputs whose order these keep, whatever their sizes.
_PASSES = {**dict.fromkeys(RESHAPES, (0,)), "SoftmaxCrossEntropyWithLogits": (0, 1)}


def row_parts(total: tf.Tensor, network: _Ops, totals: Totals) -> RowParts | None:
    """If the terms lie row after row, before any mask picks some. The caller must test that."""
    op = total.op
    if op.type not in ("L2Loss", "Sum"):
        return None
    terms, way = op.inputs[0], from_input(op, 0, 0)
    if total.shape.rank != 0 and not (way and way.axis is None and free_axes(terms) == [0]):
        return None
    choices = _choices(terms) if totals.selects_rows else []
    if not (_follows_one_mask if choices else _are_in_order)(terms, network, totals):
        return None

    def parts(factor: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        own = terms if op.type == "Sum" else tf.square(terms) / 2
        if total.shape.rank != 0:
            own, factor = own * tf.gradients(total, terms, factor)[0], 1
        if not choices:
            return factor * tf.reduce_sum(tf.reshape(own, [rows, -1]), 1)
        mask = tf.reshape(choices[0].inputs[0], [-1])
        owners = tf.where(mask)[:, 0] * tf.cast(rows, tf.int64) // tf.size(mask, out_type=tf.int64)
        own = tf.reduce_sum(own, list(range(1, own.shape.rank)))
        return factor * tf.unsorted_segment_sum(own, owners, rows)

    return parts


def _are_in_order(terms: tf.Tensor, network: _Ops, totals: Totals) -> bool:
    """A test on a few rows misses terms that are mostly zero, so each op must have a rule.

    Only those of the `network` need none, since its outputs have the batch's rows.
    """

    def sources(name: Key) -> list[Key]:
        op, way = name[0], to_result(name[0].outputs[name[1]])
        places = way.inputs if way and way.is_leading else _PASSES.get(op.type, ())
        return [key(op.inputs[place]) for place in places]

    def is_moved(op: tf.Operation, index: int) -> bool:
        tensor, passed = op.outputs[index], sources((op, index))
        axis, rows = totals[tensor].axis, [t for t in op.inputs if totals[t].form is Form.ROWS]
        if axis and tensor.shape[:axis].num_elements() != 1:
            return True
        if op.type == "ScatterNd" and op.inputs[0].op.type == "Where":
            return not all(_follows_one_mask(t, network, totals) for t in list(op.inputs)[:2])
        if op.type == "Tile" and rows and passed:
            return any(way.adds_rows for way in batchings(op) if way.axis == 0)
        if op in network and not passed:
            return op.type in _REORDERS and any(totals[each].axis == 0 for each in rows)
        return any(key(each) not in passed for each in rows)

    return not any(is_moved(*name) for name in post_order([key(terms)], sources))


def _choices(terms: tf.Tensor) -> list[tf.Operation]:
    """The ops that may decide their number by values. A scatter puts what was picked back."""

    def parents(op: tf.Operation) -> list[tf.Operation]:
        if op.type == "ScatterNd":
            return [op.inputs[2].op]
        return producers(op.inputs[: 1 if op.type.startswith("TensorScatter") else None])

    ops = post_order([terms.op], parents)
    return [op for op in ops if any(each.type in SELECTING for each in nested_ops([op]))]


def _follows_one_mask(terms: tf.Tensor, network: _Ops, totals: Totals) -> bool:
    """Whether they have a row for each place at which the mask is true, and in that order."""
    choices = _choices(terms)
    if {op.type for op in choices} != {"Where"}:
        return False
    places, numbers, picked = [op.outputs[0] for op in choices], Numbering(), Role(Kind.ROWS)
    numbers.add(ancestors(places))
    is_one = len({numbers[tensor] for tensor in places}) == 1
    is_picked = is_one and Roles(dict.fromkeys(map(key, places), picked))[terms] == picked
    return is_picked and _are_in_order(choices[0].inputs[0], network, totals)
