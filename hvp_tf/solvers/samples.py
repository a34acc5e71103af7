"""The rows from which K-FAC makes its factors."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, ancestors, descendants, key, post_order
from hvp_tf.rules.rows import on_some_rows, row_inputs, row_tensors, sums_rows
from hvp_tf.rules.shapes import is_one_axis


def some_rows(tensors: Sequence[tf.Tensor], count: tf.Tensor | int) -> list[tf.Tensor]:
    """The same in every run. A prime stride cannot fall into step with episodes or positions."""
    total = tf.shape(tensors[0], out_type=tf.int64)[0]
    strides = tf.range(tf.minimum(tf.cast(count, tf.int64), total)) * 2_654_435_761
    chosen = strides - strides // total * total  # 1.15 has no int64 remainder for a GPU.
    return [tf.gather(tensor, chosen) for tensor in tensors]


class Samples:
    """`some_rows`, without computing the other rows of the tensors between `starts` and `ends`."""

    def __init__(self, starts: Sequence[tf.Tensor], ends: Sequence[tf.Tensor]) -> None:
        between = descendants([start.op for start in starts], ancestors(ends))
        self._by_rows = set(filter(_keeps_rows, between))
        self._found: dict[int, dict[Key, tf.Tensor]] = {}

    def of(self, tensors: Sequence[tf.Tensor], count: int) -> list[tf.Tensor]:
        found = self._found.setdefault(count, {})

        def sources(each: Key) -> list[Key]:
            op = each[0]
            is_open = op in self._by_rows and each not in found
            return list(map(key, row_tensors(op))) if is_open else []

        missing = [each for each in post_order(map(key, tensors), sources) if each not in found]
        whole = [op.outputs[index] for op, index in missing if op not in self._by_rows]
        if whole:
            found.update(zip(map(key, whole), some_rows(whole, count)))
        for op, _ in missing:
            if op in self._by_rows:
                rows = row_inputs(op)
                inputs = [found[key(t)] if i in rows else t for i, t in enumerate(op.inputs)]
                found[op, 0] = on_some_rows(op, inputs)
        return [found[key(tensor)] for tensor in tensors]


def _keeps_rows(op: tf.Operation) -> bool:
    rows = row_tensors(op)
    return bool(rows) and not sums_rows(op) and all(map(is_one_axis, [*rows, op.outputs[0]]))
