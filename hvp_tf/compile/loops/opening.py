"""Copies a model with each loop's steps side by side, as one batch."""

from __future__ import annotations

import functools
from typing import Any, Collection, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.compile.loops.ties import Tie, Ties
from hvp_tf.compile.rebatch import on_rows
from hvp_tf.graph.constructs import Loop
from hvp_tf.graph.copier import clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scans import NoSuchForm, Scan, is_count, items_of, require
from hvp_tf.graph.walk import Key, PathNode, ancestors, bare, descendants, key, nested_ops
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.rows import is_elementwise, to_result
from hvp_tf.rules.table import rule_for


class Opener:
    """Opens the loops between `leaves` and any tensors, each loop once. `ties` gets their ports."""

    def __init__(self, leaves: Sequence[tf.Tensor], ties: Ties) -> None:
        self._leaves, self._ties = leaves, ties
        self._loops: set[tf.Operation] = set()
        self._copies: dict[Key, Any] = {}

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Copies that only plain ops separate from the leaves, or else the `tensors` themselves."""
        path = differentiable_path(self._leaves, tensors)
        loops = {node.op for node in path if compat.function_names(node.op)}
        # A function would run the copies' assertions, on ports that hold nothing.
        if not loops or tensors[0].graph.building_function:
            return list(tensors)
        # An earlier copy keeps the loops that it needed no derivative of.
        stale = descendants(loops - self._loops, ancestors(tensors))
        given = [(op.outputs[i], copy) for (op, i), copy in self._copies.items() if op not in stale]
        ties = Ties()
        ties.extend(self._ties)
        try:
            require(all(op.type.endswith("While") for op in loops))
            replay = Replay(tensors, given, _Opening(loops, ties))
            require(self._is_plain(replay.results, ties))
        except NoSuchForm:
            return list(tensors)
        self._ties.extend(ties)
        self._loops.update(loops)
        self._copies.update((k, copy) for k, copy in replay.values.items() if copy is not None)
        return replay.results

    def _is_plain(self, copies: Sequence[tf.Tensor], ties: Ties) -> bool:
        """The postcondition: no derivative passes through a list, a loop, a branch or a call."""
        used = [ties[op] for op in ties.ancestors(copies) if op in ties]
        starts = [*self._leaves, *(tie.port for tie in used)]
        path = differentiable_path(starts, [*copies, *(tie.source for tie in used)])
        return not any(
            compat.function_names(op) or any(t.dtype == tf.variant for t in op.outputs)
            for op, _, _ in path
        )


class _Opening(Repeating):
    def __init__(self, loops: Collection[tf.Operation], ties: Ties) -> None:
        self._loops, self._ties = loops, ties

    def must_copy(self, op: tf.Operation) -> bool:
        return op in self._loops

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[Any]:
        op = node.op
        if op in self._loops:
            require(not any(map(compat.is_stateful, set(nested_ops([op])) - {op})))
            loop = frame.plan.functional(op)
            assert isinstance(loop, Loop)
            return _Steps(Scan(loop, inputs), self._ties).results()
        items = items_of(inputs[0]) if inputs and inputs[0].dtype == tf.variant else None
        if items is not None:
            if op.type == "TensorListLength":
                return [tf.shape(items)[0]]
            if op.type == "TensorListStack":
                return [tf.identity(items)]
            if op.type == "TensorListGather" and is_count(inputs[1]):
                return [_first(items, tf.size(inputs[1]), 0)]
        return super().copy(node, inputs, frame)


class _Steps:
    """A scan's body on all the steps at once: a tensor [rows, ...] becomes [steps·rows, ...].

    A number that changes from step to step is repeated for each row. The tensors through which
    rows come in are *entries*. One that turns out to have a single row is broadcast.
    """

    def __init__(self, scan: Scan, ties: Ties) -> None:
        self._scan, self._steps, self._ties = scan, scan.steps, ties
        self._rows = tf.placeholder(tf.int32, [], name="rows")
        self._fixed: dict[Key, tf.Tensor] = {}
        self._whole: dict[Key, tf.Tensor] = {}
        # For each whole tensor, its entries; and for each entry, a tensor of [steps, rows, ...].
        self._reach: dict[Key, frozenset[Key]] = {}
        self._entries: dict[Key, tf.Tensor] = {}
        self._ports: dict[int, tf.Tensor] = {}
        self._following: dict[Key, tf.Tensor] = {}
        for (op, index), place in scan.body.arguments.items():
            self._take_argument(op.outputs[index], place)
        self._ends = ends = [*scan.states.values(), *(op.inputs[2] for op in scan.writes.values())]
        for op in ancestors(ends, scan.body.arguments):
            self._visit(op)
        require(all(key(end) in self._whole and end.shape.rank for end in ends))
        known_rows = {tf.compat.dimension_value(t.shape[1]) for t in self._entries.values()}
        self._is_uniform = len(known_rows) == 1 and None not in known_rows
        # Then the original, too, broadcasts them all against one another.
        require(self._is_uniform or any(self._reach[key(t)] >= set(self._entries) for t in ends))

    def results(self) -> list[Any]:
        scan = self._scan
        results = [None if t is None else self._result(i) for i, t in enumerate(scan.loop.outputs)]
        reaches = dict.fromkeys(self._reach[key(end)] for end in self._ends)
        self._ties.add(Tie(self._rows, tf.reduce_max(list(map(self._rows_of, reaches)))))
        self._ties.heights.update(dict.fromkeys(map(key, self._whole.values()), key(self._rows)))
        for place, port in self._ports.items():
            source = self._whole[key(scan.states[place])]
            require(source.shape.as_list() == port.shape.as_list())
            self._ties.add(Tie(port, source, 1, self._steps, self._rows))
        return results

    def _take_argument(self, tensor: tf.Tensor, place: int) -> None:
        scan, start = self._scan, self._scan.inputs[place]
        if place in scan.counters:
            self._enter(tensor, tf.range(self._steps)[:, None])
        elif place in scan.states:
            require(start.dtype.is_floating and tensor.shape.rank)
            self._enter(tensor, start[None], count=1)
            first = self._whole[key(tensor)][: self._steps * self._rows]
            port = self._ports[place] = tf.placeholder(first.dtype, first.shape, name="port")
            padded = _padded(first, self._steps * self._rows)
            self._whole[key(tensor)] = tf.add_n([port, padded])
            self._following[key(tensor)] = scan.states[place]
        elif place not in scan.writes:
            self._fixed[key(tensor)] = start

    def _enter(self, tensor: tf.Tensor, value: tf.Tensor, count: Any = None) -> None:
        """`value` has axes for the steps and for the rows, of which either may be broadcast."""
        require(tensor.shape.rank is not None and tensor.shape[1:].is_fully_defined())
        row, count = tensor.shape.as_list()[1:], self._steps if count is None else count
        value.set_shape([None, None, *row])
        # In an empty batch, a state that reads none of it may still have its one row.
        lack = tf.maximum(tf.minimum(self._rows, 1) - tf.shape(value)[1], 0)
        filled = tf.pad(value, [[0, 0], [0, lack]] + [[0, 0]] * len(row))
        whole = tf.broadcast_to(filled, [count, self._rows, *row])
        whole = self._whole[key(tensor)] = tf.reshape(whole, [count * self._rows, *row])
        whole.set_shape([None, *row])
        if tensor.shape.rank:
            self._entries[key(tensor)] = value
        self._reach[key(tensor)] = frozenset([key(tensor)] if tensor.shape.rank else [])

    def _visit(self, op: tf.Operation) -> None:
        """Leaves out an op that has no such form. The results may well not need its value."""
        if all(key(tensor) in self._fixed for tensor in op.inputs):
            copies = clone(op, [self._fixed[key(t)] for t in op.inputs], keep_gradient=True)
            for tensor, copy in zip(op.outputs, copies):
                copy.set_shape(tensor.shape)
                self._fixed[key(tensor)] = copy
            return
        steps = self._read_steps(op)
        if steps is not None:
            steps = _first(steps, self._steps, 0)
            self._enter(op.outputs[0], steps if op.outputs[0].shape.rank else steps[:, None])
            return
        if compat.gradient_override(op) or not (is_elementwise(op) or rule_for(op).in_loops(op)):
            return
        way = to_result(op.outputs[0])
        on_numbers = is_elementwise(op) and op.outputs[0].shape.rank == 0
        if not (on_numbers or (way and way.is_leading and not way.adds_rows)):
            return
        inputs = [self._input(op, i, not way or i in way.inputs) for i in range(len(op.inputs))]
        if op.type == "Reshape":  # `on_rows` gives it new sizes, so the old need no copy.
            inputs[1] = op.inputs[1]
        if any(each is None for each in inputs):
            return
        reach = frozenset().union(*(self._reach.get(key(t), ()) for t in op.inputs if t.shape.rank))
        copies = on_rows(op, way, inputs) if way else clone(op, inputs)
        for tensor, whole in zip(op.outputs, copies):
            if tensor.shape[1:].is_fully_defined():
                self._whole[key(tensor)], self._reach[key(tensor)] = whole, reach

    def _read_steps(self, op: tf.Operation) -> tf.Tensor | None:
        """If the op takes each step's item from something fixed: all the items."""
        source = self._fixed.get(key(op.inputs[0]))
        if source is None or len(op.inputs) < 2:
            return None
        if op.type == "TensorListGetItem":
            return items_of(source) if self._scan.is_counter(op.inputs[1]) else None
        axis = self._scan.counted_axis(op)
        if axis is None or source.shape.rank is None:
            return None
        return tf.transpose(source, [axis, *(i for i in range(source.shape.rank) if i != axis)])

    def _input(self, op: tf.Operation, index: int, has_rows: bool) -> tf.Tensor | None:
        tensor = op.inputs[index]
        if key(tensor) in self._fixed:
            if not has_rows:
                is_known = tensor.shape.is_fully_defined()
                return self._fixed[key(tensor)] if is_known else None
            if key(tensor) not in self._whole:
                value = self._fixed[key(tensor)][None]
                self._enter(tensor, value if tensor.shape.rank else value[None])
        whole, rank = self._whole.get(key(tensor)), op.outputs[0].shape.rank
        if whole is None or has_rows:
            return whole
        is_number = tensor.shape.rank == 0 and rank and is_elementwise(op)
        ones = [] if op.type == "Select" else [1] * (rank - 1)  # It takes a truth for each row.
        return tf.reshape(whole, [-1, *ones]) if is_number else None

    def _rows_of(self, entries: Collection[Key]) -> tf.Tensor:
        sizes = [tf.shape(value)[1:2] for k, value in self._entries.items() if k in entries]
        return functools.reduce(tf.broadcast_dynamic_shape, sizes, tf.constant([1]))[0]

    def _by_steps(self, tensor: tf.Tensor) -> tf.Tensor:
        """[steps, rows, ...], with as many rows as the original has."""
        reach, row = self._reach[key(tensor)], tensor.shape.as_list()[1:]
        steps = tf.reshape(self._whole[key(tensor)], [self._steps, self._rows, *row])
        if self._is_uniform:
            return steps
        # Otherwise the original's rows could change from step to step.
        for state in reach.intersection(self._following):
            require({state} <= self._reach[key(self._following[state])] <= reach)
        return _first(steps, self._rows_of(reach), 1)

    def _result(self, place: int) -> tf.Tensor:
        scan, start = self._scan, self._scan.inputs[place]
        if place in scan.states:
            last = _last(self._by_steps(scan.states[place]))
            count = tf.shape(last)[0]
            last = tf.reshape(last, [count * tf.shape(last)[1], *last.shape.as_list()[2:]])
            return _after(tf.concat([start, last], 0), count * tf.shape(start)[0])
        if place in scan.writes:
            _, index, value = scan.writes[place].inputs
            shape, size = bare(start).op.inputs
            steps = self._by_steps(value)
            items = _padded(steps if scan.is_counter(index) else _last(steps), size)
            return tf.raw_ops.TensorListFromTensor(tensor=items, element_shape=shape)
        return self._steps if place in scan.counters else start


def _first(tensor: tf.Tensor, count: tf.Tensor, axis: int) -> tf.Tensor:
    """Where that is all, neither this nor its gradient copies, as a strided slice's would."""
    sizes = tensor.shape.as_list()
    part = tf.slice(
        tensor, [0] * len(sizes), [count if i == axis else -1 for i in range(len(sizes))]
    )
    part.set_shape([None if i == axis else size for i, size in enumerate(sizes)])
    return part


def _after(tensor: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """A strided slice's gradient takes several times as long."""
    row = tensor.shape.as_list()[1:]
    part = tf.slice(tensor, [count] + [0] * len(row), [-1] * (1 + len(row)))
    part.set_shape([None, *row])
    return part


def _last(tensor: tf.Tensor) -> tf.Tensor:
    return _after(tensor, tf.maximum(tf.shape(tensor)[0] - 1, 0))


def _padded(tensor: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    rest = tensor.shape.as_list()[1:]
    padded = tf.pad(tensor, [[0, size - tf.shape(tensor)[0]]] + [[0, 0]] * len(rest))
    padded.set_shape([None, *rest])
    return padded
