"""Follows rows through ops whose sizes only a run can tell, as in a user's own backward pass.

A tensor *is in blocks* if its numbers, in order, fall into one equal block for each row of a
result, and each block changes that row alone. No reshape disturbs that.
"""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import PathNode, distinct, key
from hvp_tf.rules.batching import Batching, Effect
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.rows import is_elementwise, to_result
from hvp_tf.rules.shapes import RESHAPES, has_one_row

# Along an axis whose size they keep, these move nothing. So do elementwise ops.
_RESIZES = ("BroadcastTo", "Pad", "Slice", "Tile")


class Blocks:
    """Works back from `result`. In runs where `holds`, all that it passed is in blocks.

    It stops at the `entries`. `weights` are the inputs without rows that move with the `leaves`.
    """

    def __init__(self, result: tf.Tensor, leaves: Sequence[tf.Tensor]) -> None:
        self.entries: list[tf.Tensor] = []
        self.weights: list[tf.Tensor] = []
        # Pairs that must have equally many rows, and functions whose results must divide by those.
        self._pairs: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._untouched: list[Callable[[], tf.Tensor]] = []
        reached = {key(result): result}
        for node in reversed(differentiable_path(leaves, [result])):
            outputs = [reached.pop(key(t)) for t in node.op.outputs if key(t) in reached]
            found = [self._sources(node, tensor) for tensor in outputs]
            self.entries += [tensor for tensor, places in zip(outputs, found) if places is None]
            for places in (each for each in found if each is not None):
                inputs = {place: node.op.inputs[place] for place in node.inputs}
                reached.update((key(t), t) for place, t in inputs.items() if place in places)
                self.weights += [t for place, t in inputs.items() if place not in places]
        self.entries += reached.values()

    def holds(self, count: tf.Tensor) -> tf.Tensor:
        """Whether the sizes of this run allow it, for a result of `count` rows."""
        tensors = distinct(itertools.chain(*self._pairs))
        starts = itertools.accumulate([0, *(tensor.shape.rank for tensor in tensors)])
        places = dict(zip(map(key, tensors), starts))
        sizes = tf.concat([*map(tf.shape, tensors), [0]], 0)
        own, other = (
            tf.gather(sizes, tf.constant([places[key(pair[i])] for pair in self._pairs], tf.int32))
            for i in (0, 1)
        )
        heights = tf.concat([own, [count, *(size() for size in self._untouched)]], 0)
        is_divided = tf.reduce_all(tf.equal(heights % tf.maximum(count, 1), 0))
        return is_divided & tf.reduce_all(tf.equal(own, other))

    def _sources(self, node: PathNode, tensor: tf.Tensor) -> Sequence[int] | None:
        """The places of the inputs that are in blocks, if the op is understood."""
        op, way = node.op, to_result(tensor)
        if compat.gradient_override(op):
            return None
        if op.type in RESHAPES:
            return [0]
        if way and _may_hide_rows(op, tensor, way):
            way = None
        if way and not way.is_leading:
            return None
        if way and not way.adds_rows:
            places = [place for place in way.inputs if place in node.inputs]
            if way.effect is Effect.REPEATS and not has_one_row(tensor):  # A bias may be [1, n].
                places = [place for place in places if not has_one_row(op.inputs[place])]
            repeated = places if way.effect is Effect.REPEATS else ()
            self._pairs += [(tensor, op.inputs[place]) for place in repeated] or [(tensor, tensor)]
            return places
        ranks = op.inputs[0].shape.rank, tensor.shape.rank
        if op.type == "BroadcastTo" and None not in ranks and ranks[0] < ranks[1]:
            return []
        if way and op.inputs[0].shape.is_fully_defined() and not tensor.shape.is_fully_defined():
            return [] if op.type == "BroadcastTo" else None  # All the rows get the same.
        if op.type in ("Mean", "Sum"):
            self._untouched.append(functools.partial(_before_sum, *op.inputs))
        elif op.type in _RESIZES or is_elementwise(op):
            for place in node.inputs:
                self._untouched.append(functools.partial(_before_change, op.inputs[place], tensor))
        else:
            return None
        return node.inputs


def _may_hide_rows(op: tf.Operation, result: tf.Tensor, way: Batching) -> bool:
    """Whether they lie behind a first axis of size 1, as in a tile's gradient or a fused norm."""
    first, is_total = op.inputs[0], op.type in ("Mean", "Sum")
    if not way.is_leading:
        undoes_tile = first.op.type == "Reshape" and not any(first.shape.as_list())
        return is_total and (undoes_tile or has_one_row(first))
    is_open = has_one_row(result) and not result.shape.is_fully_defined()
    return is_open and (is_total or is_elementwise(op))


def _before_sum(terms: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    sizes, rank = tf.shape(terms), tf.rank(terms)
    axes = tf.reshape(tf.cast(axes, tf.int32), [-1, 1]) % tf.maximum(rank, 1)
    return _before(sizes, tf.reduce_any(tf.equal(axes, tf.range(rank)), 0) & (sizes > 1))


def _before_change(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    sizes = tf.shape(old)
    if old.shape.rank is None or old.shape.rank != new.shape.rank:
        sizes = tf.concat([tf.ones([tf.rank(new) - tf.rank(old)], tf.int32), sizes], 0)
    return _before(sizes, tf.not_equal(sizes, tf.shape(new)))


def _before(sizes: tf.Tensor, is_touched: tf.Tensor) -> tf.Tensor:
    """The product of the sizes before the first axis that is touched."""
    is_before = tf.equal(tf.cumsum(tf.cast(is_touched, tf.int32)), 0)
    return tf.reduce_prod(tf.where_v2(is_before, sizes, 1))
