"""Gives ports their values, by loops around the ops that lead from one step to the next."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from hvp_tf import compat
from hvp_tf.autodiff.sequences.ties import Ties
from hvp_tf.autodiff.tuning.broadcasts import broadcast_at
from hvp_tf.compat import list_ops, tf
from hvp_tf.graph.copier import Copier, clone
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import Key, distinct, key, post_order, producers
from hvp_tf.rules.rowwise import SIZES, is_elementwise


def closed(
    tensors: Sequence[tf.Tensor], ties: Ties, known: dict[Key, Any], copier: Copier
) -> list[tf.Tensor]:
    """Copies that need no port. `known` has the copies made so far, and gets the new ones."""

    def copies(originals: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = [(op.outputs[index], value) for (op, index), value in known.items()]
        replay = Replay(originals, given, copier)
        known.update(replay.values)
        return replay.results

    ops = ties.ancestors(tensors, known) if ties else []
    for cycle in _cycles(ops, ties, known):
        tie = ties[next(op for op in cycle if op in ties)]
        if not tie.lag:
            known[key(tie.port)] = copies([tie.source])[0]
            continue
        inside = set(cycle)
        read = [*tensors, *(t for op in ops if op not in inside for t in ties.inputs(op))]
        loop = _Loop(cycle, ties, [t for t in read if t.op in inside])
        known.update(zip(map(key, loop.stacked), loop.build(copies(loop.outside))))
    return copies(tensors)


def _cycles(ops: list[tf.Operation], ties: Ties, known: dict[Key, Any]) -> list[list[tf.Operation]]:
    """For each port, the ops that it needs and that need it. Earlier cycles come first."""
    if not any(op in ties for op in ops):
        return []
    numbers = {op: number for number, op in enumerate(ops)}
    edges = [(numbers[op], numbers[p]) for op in ops for p in producers(ties.inputs(op), known)]
    graph = coo_matrix((np.ones(len(edges)), tuple(np.reshape(edges, (-1, 2)).T)), [len(ops)] * 2)
    labels = dict(zip(ops, connected_components(graph, connection="strong")[1]))
    groups: dict[int, list[tf.Operation]] = {}
    for op in ops:
        groups.setdefault(labels[op], []).append(op)

    def parents(label: int) -> list[int]:
        found = [p for op in groups[label] for p in producers(ties.inputs(op), known)]
        return [labels[op] for op in (*found, *groups[label][0].control_inputs)]

    order = post_order(groups, parents)
    return [groups[label] for label in order if any(op in ties for op in groups[label])]


class _Loop:
    """Runs a cycle's ops on one step's rows at a time.

    It takes the `outside` tensors, and gives the `stacked` ones for all the steps.
    """

    def __init__(self, cycle: list[tf.Operation], ties: Ties, read: list[tf.Tensor]) -> None:
        self._ties = [ties[op] for op in cycle if op in ties]
        self._inside = inside = set(cycle)
        # What has no rows, such as a shape, is computed again outside.
        rowless = post_order(
            [t.op for t in read if not _has_rows(t)],
            lambda op: [t.op for t in op.inputs if t.op in inside and not _has_rows(t)],
        )
        wanted = [*(tie.port for tie in self._ties), *read, *(t for o in rowless for t in o.inputs)]
        self.stacked = distinct(t for t in wanted if t.op in inside and _has_rows(t))
        ends = [*(tie.source for tie in self._ties), *self.stacked]

        def own(tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
            return [t.op for t in tensors if t.op in inside and t.op not in ties]

        self._ops = post_order(own(ends), lambda op: own(_operands(op)))
        taken = [*ends, *(tensor for op in self._ops for tensor in _operands(op))]
        self._given = distinct(tensor for tensor in taken if tensor.op not in inside)
        self.outside = [self._ties[0].steps, self._ties[0].rows, *self._given]

    def build(self, outside: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        steps, rows, *values = outside
        given = dict(zip(map(key, self._given), values))
        sizes = {
            op: _for_one_step(given[key(size)], steps, _axis_of_rows(size))
            for op in self._ops
            if op.type in SIZES and not _passes_on(op)
            for size in [op.inputs[SIZES[op.type]]]
            if key(size) in given
        }
        states = [tf.zeros([rows, *t.port.shape.as_list()[1:]], t.port.dtype) for t in self._ties]
        kept = distinct(map(self._origin, self.stacked))
        lists = [list_ops.tensor_list_reserve(t.shape, steps, t.dtype) for t in kept]
        last, height = steps - 1, tf.reshape(rows, [1])

        def advance(count: tf.Tensor, before: Any, lists: Any) -> list[Any]:
            step = count if self._ties[0].lag > 0 else last - count
            start = step * height
            found = self._step(before, given, sizes, [start, start + height, tf.constant([1])])
            after = [found[key(tie.source)] for tie in self._ties]
            for state, value in zip(states, after):
                value.set_shape(state.shape)
            items = [found[key(tensor)] for tensor in kept]
            lists = [
                tf.raw_ops.TensorListSetItem(input_handle=each, index=step, item=item)
                for each, item in zip(lists, items)
            ]
            return [count + 1, after, lists]

        lists = compat.light_while(lambda count, *_: count < steps, advance, [0, states, lists])[2]
        joined = {key(like): _joined(items, like) for items, like in zip(lists, kept)}
        return [joined[key(self._origin(tensor))] for tensor in self.stacked]

    def _origin(self, tensor: tf.Tensor) -> tf.Tensor:
        """The first tensor in the loop that has the same value."""
        while _passes_on(tensor.op) and _has_rows(_operands(tensor.op)[0]):
            (source,) = _operands(tensor.op)
            if source.op not in self._inside:
                break
            tensor = source
        return tensor

    def _step(
        self, states: Any, given: dict[Key, Any], sizes: dict[Any, Any], bounds: list[tf.Tensor]
    ) -> dict[Key, tf.Tensor]:
        found = {key(tie.port): state for tie, state in zip(self._ties, states)}

        def value(tensor: tf.Tensor, may_have_rows: bool = True) -> tf.Tensor:
            if key(tensor) not in found:
                if not (may_have_rows and tensor.shape.as_list()[:1] == [None]):
                    return given[key(tensor)]
                found[key(tensor)] = tf.strided_slice(given[key(tensor)], *bounds)
            return found[key(tensor)]

        for op in self._ops:
            operands = _operands(op)
            if _passes_on(op):
                found[key(op.outputs[0])] = value(operands[0])
                continue
            inputs = [value(t, is_elementwise(op) or not t.dtype.is_integer) for t in operands]
            if op in sizes:
                inputs[SIZES[op.type]] = sizes[op]
            for tensor, copy in zip(op.outputs, _copied(op, inputs)):
                copy.set_shape(tensor.shape)
                found[key(tensor)] = copy
        return {**found, **{key(tie.source): value(tie.source) for tie in self._ties}}


def _copied(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """A choice between whole rows is several times faster than one that broadcasts."""
    if op.type == "SelectV2" and _has_rows(op.outputs[0]):
        mask, *sides, result = (t.shape.as_list() for t in (*op.inputs, *op.outputs))
        if mask == [None] + [1] * (len(result) - 1) and result in sides:
            shape = tf.shape(inputs[1 + sides.index(result)])
            x, y = (
                t if s == result else tf.broadcast_to(t, shape) for t, s in zip(inputs[1:], sides)
            )
            return [tf.raw_ops.Select(condition=tf.reshape(inputs[0], [-1]), x=x, y=y)]
    return clone(op, inputs, keep_gradient=True)


def _operands(op: tf.Operation) -> list[tf.Tensor]:
    """All that has rows here has equally many, so no broadcast of them needs undoing."""
    found = broadcast_at(op)
    return [found.source] if found and found.looks_idle else list(op.inputs)


def _passes_on(op: tf.Operation) -> bool:
    return op.type == "Identity" or len(_operands(op)) < len(op.inputs)


def _has_rows(tensor: tf.Tensor) -> bool:
    shape = tensor.shape
    is_rows = shape.rank and shape.as_list()[0] is None and shape[1:].is_fully_defined()
    return bool(is_rows and not tensor.dtype.is_integer)


def _axis_of_rows(sizes: tf.Tensor) -> int:
    """A tile's gradient puts each multiple before its size. 1.15 tiles in a sum's gradient."""
    return int(sizes.op.type == "Reshape" and sizes.op.inputs[0].op.type == "Transpose")


def _for_one_step(sizes: tf.Tensor, steps: tf.Tensor, axis: int) -> tf.Tensor:
    divisors = tf.one_hot(axis, tf.size(sizes), tf.maximum(steps, 1), 1)
    return sizes // tf.cast(divisors, sizes.dtype)


def _joined(items: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    joined = list_ops.tensor_list_concat(items, like.dtype, like.shape)
    joined.set_shape(like.shape)
    return joined
