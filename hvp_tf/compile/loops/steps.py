"""A loop's body on all its steps at once."""

from __future__ import annotations

import functools
from typing import Any, Collection

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.loops.ties import Tie, Ties
from hvp_tf.compile.rebatch import on_rows
from hvp_tf.graph.copier import clone
from hvp_tf.graph.refusal import guarded
from hvp_tf.graph.scans import NoSuchForm, Scan, Write, items_of, require
from hvp_tf.graph.walk import Key, ancestors, can_vary, computed_from, key
from hvp_tf.rules.batching import reduction
from hvp_tf.rules.ops.indexing import columns
from hvp_tf.rules.rows import is_elementwise, to_result
from hvp_tf.rules.table import rule_for

_UNKNOWN = "is not known to keep the rows of a batch apart, each of a fixed size"
_UNEVEN = "may have other rows than the rest of the loop"
_EMPTY = "A loop with a total, or another state of one row, got a batch of no rows. Leave that out."


class Steps:
    """A tensor of a scan's body is *fixed*, a *number* for each step, or *whole*.

    Whole, [rows, ...] becomes [steps·rows, ...], and a number is repeated for each row. The tensors
    through which rows come in are *entries*. One that turns out to have a single row is broadcast.
    """

    def __init__(self, scan: Scan, ties: Ties) -> None:
        self._scan, self._steps, self._ties = scan, scan.steps, ties
        self._rows = tf.placeholder(tf.int32, [], name="rows")
        self._fixed: dict[Key, tf.Tensor] = {}
        self._numbers: dict[Key, tf.Tensor] = {}
        self._whole: dict[Key, tf.Tensor] = {}
        # For each whole tensor, its entries; and for each entry, a tensor of [steps, rows, ...].
        self._reach: dict[Key, frozenset[Key]] = {}
        self._entries: dict[Key, tf.Tensor] = {}
        self._ports: dict[int, tf.Tensor] = {}
        self._following: dict[Key, tf.Tensor] = {}
        # The copies of the ops that count a step's rows, or add them up.
        self._totals: dict[tf.Operation, tf.Operation] = {}
        for (op, index), place in scan.body.arguments.items():
            self._take_argument(op.outputs[index], place)
        writes = [write.op for write in scan.writes.values()]
        self._ends = [*scan.states.values(), *(op.inputs[2] for op in writes)]
        ops = ancestors([*self._ends, *(op.inputs[1] for op in writes)], scan.body.arguments)
        self._recurrent = computed_from(self._following, ops).union(op for op, _ in self._following)
        for op in ops:
            self._visit(op)
        for end in self._ends:
            if self._as_whole(end) is None:
                known = {*self._fixed, *self._numbers, *self._whole}
                # The bounds of a slice are not to blame for it.
                lacking = [op for op in ancestors([end], known) if op.type != "Pack"] or [end.op]
                raise NoSuchForm(lacking[0], _UNKNOWN)

    def results(self) -> list[Any]:
        scan, ties = self._scan, self._ties
        results = [None if t is None else self._result(i) for i, t in enumerate(scan.loop.outputs)]
        wholes = [self._whole[key(end)] for end in self._ends]
        used = set(ancestors([*wholes, *(t for t in results if t is not None)]))
        totals = [op for op, copy in self._totals.items() if copy in used]
        counted = [op.inputs[0] for op in totals]
        reaches = dict.fromkeys(self._reach[key(end)] for end in (*self._ends, *counted))
        given = [scan.states[i] for i in scan.states if results[i] is not None]
        self._require_even_rows(reaches, [*counted, *given, *self._ends[len(scan.states) :]])
        heights = tf.stack(list(map(self._rows_of, reaches)))
        rows = tf.reduce_max(heights)
        # An empty batch would need a made-up row beside such a state, and that may give NaN.
        is_sound = tf.equal(heights > 0, rows > 0)
        ties.add(Tie(self._rows, guarded(rows, is_sound, _EMPTY) if len(reaches) > 1 else rows))
        ties.heights.update(dict.fromkeys(map(key, self._whole.values()), key(self._rows)))
        for place, port in self._ports.items():
            source = self._whole[key(scan.states[place])]
            require(source.shape.as_list() == port.shape.as_list(), scan.states[place].op, _UNEVEN)
            ties.add(Tie(port, source, 1, self._steps, self._rows))
        for op in totals:
            is_fed_back = self._totals[op] in ties.ancestors(self._totals[op].inputs)
            require(not is_fed_back, op, "passes a total of the rows on to the next step's rows")
        return results

    def _require_even_rows(
        self, reaches: Collection[frozenset[Key]], by_steps: list[tf.Tensor]
    ) -> None:
        """All rows must meet, and those of the tensors taken `by_steps` must not change."""
        entries = frozenset().union(*reaches, self._following).intersection(self._entries)
        require(entries, self._scan.loop.op, "has no batch of rows")
        known_rows = {self._entries[entry].shape.as_list()[1] for entry in entries}
        if len(known_rows) == 1 and None not in known_rows:
            return
        # Then the original, too, broadcasts them all against one another.
        require(entries in reaches, self._scan.loop.op, "has inputs whose rows never meet")
        for tensor in by_steps:
            reach = self._reach[key(tensor)]
            for state in reach.intersection(self._following):
                after = self._reach[key(self._following[state])]
                require({state} <= after <= reach, tensor.op, _UNEVEN)

    def _take_argument(self, tensor: tf.Tensor, place: int) -> None:
        scan, start = self._scan, self._scan.inputs[place]
        if place in scan.counters:
            self._numbers[key(tensor)] = start + scan.counters[place] * tf.range(self._steps)
        elif place in scan.states:
            is_usual = start.dtype.is_floating and _has_known_rows(tensor)
            require(is_usual, scan.states[place].op, "gives a state that is no floats of one size")
            self._enter(tensor, start[None], count=1)
            rows = self._whole[key(tensor)][: self._steps * self._rows]
            port = self._ports[place] = tf.placeholder(rows.dtype, rows.shape, name="port")
            self._whole[key(tensor)] = tf.add_n([port, _padded(rows, self._steps * self._rows)])
            self._following[key(tensor)] = scan.states[place]
        elif place not in scan.writes:
            self._fixed[key(tensor)] = start

    def _enter(self, tensor: tf.Tensor, value: tf.Tensor, count: Any = None) -> None:
        """`value` has one more axis, for the steps. That and the rows' may be broadcast."""
        value.set_shape(tf.TensorShape([None]).concatenate(tensor.shape))
        if value.shape.rank is None or not value.shape[2:].is_fully_defined():
            return
        has_rows, row = value.shape.rank > 1, value.shape.as_list()[2:]
        if has_rows:
            self._entries[key(tensor)] = value
        else:
            value = tf.expand_dims(value, 1)
        # No copy may know its number of rows, which is how a cycle tells those that have some.
        value = first(value, tf.minimum(tf.shape(value)[1], self._rows), 1)
        count = self._steps if count is None else count
        whole = tf.broadcast_to(value, [count, self._rows, *row])
        whole = self._whole[key(tensor)] = tf.reshape(whole, [count * self._rows, *row])
        whole.set_shape([None, *row])
        self._reach[key(tensor)] = frozenset([key(tensor)] if has_rows else [])

    def _as_whole(self, tensor: tf.Tensor) -> tf.Tensor | None:
        if key(tensor) not in self._whole:
            if key(tensor) in self._fixed:
                self._enter(tensor, self._fixed[key(tensor)][None])
            elif key(tensor) in self._numbers:
                self._enter(tensor, self._numbers[key(tensor)])
        return self._whole.get(key(tensor))

    def _as_numbers(self, tensor: tf.Tensor) -> tf.Tensor | None:
        if key(tensor) in self._fixed and tensor.shape.rank == 0:
            return tf.fill([self._steps], self._fixed[key(tensor)])
        return self._numbers.get(key(tensor))

    def _visit(self, op: tf.Operation) -> None:
        """Leaves out an op that has no such form. The results may well not need its value."""
        if self._filled(op):
            return
        if all(key(tensor) in self._fixed for tensor in op.inputs):
            copies = clone(op, [self._fixed[key(t)] for t in op.inputs], keep_gradient=True)
            for tensor, copy in zip(op.outputs, copies):
                copy.set_shape(tensor.shape)
                self._fixed[key(tensor)] = copy
        elif op.outputs and not compat.gradient_override(op):
            ways = self._read, self._total, self._on_numbers, self._split, self._on_rows
            any(way(op) for way in ways)

    def _filled(self, op: tf.Operation) -> bool:
        """Whether the op fills the shape of a whole tensor, whose rows it then shares."""
        sizes = op.inputs[0].op if op.type == "Fill" else op
        like = key(sizes.inputs[0]) if op.type == "Fill" and sizes.type == "Shape" else None
        if like is None or not self._reach.get(like) or key(op.inputs[1]) not in self._fixed:
            return False
        shape = [self._steps * self._rows, *self._whole[like].shape.as_list()[1:]]
        self._whole[op, 0] = tf.fill(shape, self._fixed[key(op.inputs[1])])
        self._reach[op, 0] = self._reach[like]
        return True

    def _read(self, op: tf.Operation) -> bool:
        """Whether the op takes each step's item from something fixed."""
        source, read = self._fixed.get(key(op.inputs[0])), self._scan.read(op)
        if source is not None and source.dtype == tf.variant:
            source = items_of(source)
        if source is None or read is None or key(read.index) not in self._numbers:
            return False
        if source.shape.rank is None:
            source = tf.identity(source)
            if op.type == "TensorListGetItem":
                source.set_shape(tf.TensorShape([None]).concatenate(op.outputs[0].shape))
        if not source.shape.rank:
            return False
        if any(part != slice(None) for part in read.rest):
            source = source[read.rest]
        axes = list(range(source.shape.rank))
        axis = axes.pop(read.axis)
        items = tf.transpose(source, [axis, *axes]) if axis else source
        if self._scan.is_step(read.index):
            items = first(items, self._steps, 0)
        else:
            items = picked(items, self._numbers[key(read.index)])
        items = tf.expand_dims(items, 1 + axis) if read.keeps_axis else items
        if items.shape.rank == 1:
            self._numbers[key(op.outputs[0])] = items
        else:
            self._enter(op.outputs[0], items)
        return True

    def _total(self, op: tf.Operation) -> bool:
        """Whether the op measures a step's rows, or makes one number of them."""
        tensor, result = op.inputs[0], op.outputs[0]
        if key(tensor) not in self._reach or not self._reach[key(tensor)]:
            return False
        row = self._whole[key(tensor)].shape.as_list()[1:]
        read = None if key(tensor) in self._following else self._entries.get(key(tensor))
        if op.type == "Shape":
            sizes = tf.stack([self._rows_of(self._reach[key(tensor)]), *row])
            copy = self._fixed[key(result)] = tf.cast(sizes, result.dtype)
        elif rule_for(op).batching is reduction and result.shape.rank == 0 and can_vary(result):
            axes = tf.constant([*range(1, 2 + len(row))], op.inputs[1].dtype)
            steps = self._by_steps(tensor) if read is None else read
            copy = self._numbers[key(result)] = clone(op, [steps, axes])[0]
        else:
            return False
        if read is None:  # What is read has its own rows, whatever the rest of the loop has.
            self._totals[op] = copy.op
        return True

    def _on_numbers(self, op: tf.Operation) -> bool:
        is_number = is_elementwise(op) and op.outputs[0].shape.rank == 0
        if not (
            is_number and all(key(t) in self._fixed or key(t) in self._numbers for t in op.inputs)
        ):
            return False
        self._numbers[key(op.outputs[0])] = clone(op, list(map(self._as_numbers, op.inputs)))[0]
        return True

    def _split(self, op: tf.Operation) -> bool:
        """Whether it is one of several slices of gates, whose gradients would each be padded."""
        tensor = op.inputs[0]
        if key(op.outputs[0]) in self._whole:  # It was split off with an earlier one.
            return True
        if not (columns(op) and key(tensor) in self._whole and tensor.shape.rank > 1):
            return False
        readers = (each for each in tensor.consumers() if not compat.gradient_override(each))
        parts = {each: part for each in readers for part in [columns(each)] if part}
        edges = {edge for part in parts.values() for edge in (part.start, part.stop)}
        cuts = sorted({0, *edges, tensor.shape.as_list()[-1]})
        spans = [range(*pair) for pair in zip(cuts, cuts[1:])]
        if len(parts) < 2 or any(part not in spans for part in parts.values()):
            return False
        pieces = tf.split(self._whole[key(tensor)], list(map(len, spans)), tensor.shape.rank - 1)
        for each, part in parts.items():
            self._whole[each, 0] = pieces[spans.index(part)]
            self._reach[each, 0] = self._reach[key(tensor)]
        return True

    def _on_rows(self, op: tf.Operation) -> bool:
        # Only the derivatives that lead from one step to the next go back into a loop.
        leads_on = any(t.op in self._recurrent and can_vary(t) for t in op.inputs)
        leads_on &= can_vary(op.outputs[0])
        if leads_on and not (is_elementwise(op) or rule_for(op).in_loops(op)):
            return False
        way = to_result(op.outputs[0])
        on_numbers = is_elementwise(op) and op.outputs[0].shape.rank == 0
        if not (on_numbers or (way and way.is_leading and not way.adds_rows)):
            return False
        inputs = [self._input(op, i, not way or i in way.inputs) for i in range(len(op.inputs))]
        if op.type == "Reshape":  # `on_rows` gives it new sizes, so the old need no copy.
            inputs[1] = op.inputs[1]
        if any(each is None for each in inputs):
            return False
        places = way.inputs if way else ()
        reach = frozenset().union(*(self._reach[key(op.inputs[i])] for i in places))
        copies = on_rows(op, way, inputs) if way else clone(op, inputs)
        for tensor, whole in zip(op.outputs, copies):
            if _has_known_rows(whole):
                self._whole[key(tensor)], self._reach[key(tensor)] = whole, reach
        return True

    def _input(self, op: tf.Operation, index: int, has_rows: bool) -> tf.Tensor | None:
        tensor, rank = op.inputs[index], op.outputs[0].shape.rank
        if has_rows:
            return self._as_whole(tensor)
        if key(tensor) in self._fixed:
            fixed = self._fixed[key(tensor)]
            return fixed if fixed.shape.is_fully_defined() else None
        whole = self._as_whole(tensor) if tensor.shape.rank == 0 and is_elementwise(op) else None
        ones = [] if op.type == "Select" else [1] * (rank - 1)  # It takes a truth for each row.
        return None if whole is None else tf.reshape(whole, [-1, *ones])

    def _rows_of(self, entries: Collection[Key]) -> tf.Tensor:
        sizes = [tf.shape(value)[1:2] for k, value in self._entries.items() if k in entries]
        return functools.reduce(tf.broadcast_dynamic_shape, sizes, tf.constant([1]))[0]

    def _by_steps(self, tensor: tf.Tensor) -> tf.Tensor:
        """[steps, rows, ...], with as many rows as the original has. A number has one."""
        whole = self._whole[key(tensor)]
        steps = tf.reshape(whole, [self._steps, self._rows, *whole.shape.as_list()[1:]])
        return first(steps, self._rows_of(self._reach[key(tensor)]), 1)

    def _result(self, place: int) -> tf.Tensor:
        scan, start = self._scan, self._scan.inputs[place]
        if place in scan.writes:
            return self._written(scan.writes[place])
        if place in scan.counters:
            return start + scan.counters[place] * self._steps
        if place not in scan.states:
            return start
        is_number = scan.states[place].shape.rank == 0
        start, last = start[None] if is_number else start, _last(self._by_steps(scan.states[place]))
        count = tf.shape(last)[0]
        last = tf.reshape(last, [count * tf.shape(last)[1], *last.shape.as_list()[2:]])
        final = _after(tf.concat([start, last], 0), count * tf.shape(start)[0])
        return tf.reshape(final, []) if is_number else final

    def _written(self, write: Write) -> tf.Tensor:
        (_, index, value), (shape, size) = write.op.inputs, write.reserved.inputs
        places, items = self._as_numbers(index), self._by_steps(value)
        require(places is not None, write.op, "writes at a place that the step does not give")
        items = tf.squeeze(items, [1]) if value.shape.rank == 0 else items
        places = tf.concat([*(op.inputs[1][None] for op in write.earlier), places], 0)
        size = tf.reduce_max(tf.concat([[size], places + 1], 0)) if write.grows else size
        if self._scan.is_step(index) and not write.earlier:
            items = _padded(items, size)
        elif self._scan.constant(index) == 0 and not write.earlier:
            items = _padded(_last(items), size)
        else:  # The last write to a place counts, and one that gets none holds zeros.
            items = tf.concat([*(op.inputs[2][None] for op in write.earlier), items], 0)
            count = tf.size(places)
            latest = tf.unsorted_segment_max(tf.range(count), places, size)
            items = picked(_padded(items, count + 1), tf.maximum(latest, -1))
        return tf.raw_ops.TensorListFromTensor(tensor=items, element_shape=shape)


def _has_known_rows(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is not None and tensor.shape[1:].is_fully_defined()


def picked(items: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Negative `places` count from the end. Unlike a gather's, the gradient is dense."""
    places += tf.cast(places < 0, places.dtype) * tf.shape(items, out_type=places.dtype)[0]
    return tf.squeeze(tf.gather_nd(items, places[None, None, ..., None]), [0, 1])


def first(tensor: tf.Tensor, count: tf.Tensor, axis: int) -> tf.Tensor:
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
