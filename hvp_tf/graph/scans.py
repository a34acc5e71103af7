"""Recognises a loop that counts its steps, and the ops that read or write one item in each."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.constructs import Body, Loop
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import ancestors, bare, key

_SIGNS = {"Add": 1, "AddV2": 1, "Sub": -1}
# The way that a counter must go for the test to end a loop, and how many steps a tie allows.
_TESTS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}


class NoSuchForm(Exception):
    """Its `op` keeps a loop from being of the kind asked for. That is no fault of the user's."""

    def __init__(self, op: tf.Operation, reason: str) -> None:
        super().__init__()
        self.op, self.reason = op, reason


def require(condition: Any, op: tf.Operation, reason: str) -> None:
    if not condition:
        raise NoSuchForm(op, reason)


class Write(NamedTuple):
    """Each step's `op` puts an item in a list, which was `reserved` and got `earlier` ones."""

    op: tf.Operation
    reserved: tf.Operation
    earlier: list[tf.Operation]
    grows: bool


class Read(NamedTuple):
    """One item is taken at `index` along the `axis`, which the result may keep with a size of 1.

    The tensor is first cut by the fixed `rest` of the subscripts.
    """

    index: tf.Tensor
    axis: int = 0
    keeps_axis: bool = False
    rest: Sequence[Any] = ()


class Scan:
    """A v2 `loop` on other `inputs`. Each of its carried inputs is one of three things.

    `counters` have the stride by which they change in each of the `steps`. `states` have their next
    value. The rest are `writes`.
    """

    def __init__(self, loop: Loop, inputs: Sequence[tf.Tensor]) -> None:
        self.loop, self.inputs, (condition, self.body) = loop, inputs, loop.bodies
        following = dict(zip(loop.carried, map(bare, self.body.results)))
        strides = {i: self._stride(i, value.op) for i, value in following.items()}
        self.counters = {i: stride for i, stride in strides.items() if stride}
        lists = (i for i, value in following.items() if value.dtype == tf.variant)
        self.writes = {i: self._write(i, following[i].op) for i in lists}
        others = (i for i in loop.carried if i not in self.counters and i not in self.writes)
        self.states = {i: following[i] for i in others}
        self.steps = self._limit(condition, condition.results[0])

    def place(self, tensor: tf.Tensor) -> int | None:
        """Which of the inputs a tensor of the body stands for."""
        return self.body.arguments.get(key(bare(tensor)))

    def is_step(self, tensor: tf.Tensor) -> bool:
        """Whether it goes 0, 1, 2, ..."""
        place = self.place(tensor)
        if place is None or self.counters.get(place) != 1:
            return False
        return bool(tf.get_static_value(self.inputs[place]) == 0)

    def constant(self, scalar: tf.Tensor) -> Any:
        place = self.place(scalar)
        if scalar.shape.rank != 0 or place in self.loop.carried:
            return None
        return tf.get_static_value(scalar if place is None else self.inputs[place])

    def read(self, op: tf.Operation) -> Read | None:
        """If the op is `x[:, i]`, `x[:, i : i + 1]` or the like, on any axis, or reads a list."""
        if op.type == "TensorListGetItem":
            return Read(op.inputs[1])
        if op.type == "GatherV2":
            axis = self.constant(op.inputs[2])
            is_plain = axis is not None and not op.get_attr("batch_dims")
            return Read(op.inputs[1], int(axis)) if is_plain else None
        if op.type not in ("Slice", "StridedSlice") or op.inputs[1].op.type != "Pack":
            return None
        starts, last = list(op.inputs[1].op.inputs), tf.get_static_value(op.inputs[-1])
        if last is None:
            return None
        if op.type == "Slice":
            cut = [i for i, each in enumerate(starts) if (self.constant(each), last[i]) != (0, -1)]
            return Read(starts[cut[0]], cut[0], True) if list(last[cut]) == [1] else None
        return self._strided_read(op, starts, last) if op.inputs[2].op.type == "Pack" else None

    def _strided_read(self, op: tf.Operation, starts: list[tf.Tensor], strides: Any) -> Read | None:
        kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        reads, rest = [], []
        for i, (start, stop) in enumerate(zip(starts, op.inputs[2].op.inputs)):
            no_start, no_stop, dots, new, shrink = (
                op.get_attr(f"{k}_mask") >> i & 1 for k in kinds
            )
            first, last = self.constant(start), self.constant(stop)
            if dots or new:
                part: Any = ... if dots else None
            elif first is not None and last is not None:
                bounds = None if no_start else int(first), None if no_stop else int(last)
                part = int(first) if shrink else slice(*bounds, int(strides[i]))
            elif (
                strides[i] == 1
                and not (no_start or no_stop)
                and (shrink or self._is_after(stop, start))
            ):
                part = slice(None)
                reads.append((i, not shrink))
            else:
                return None
            rest.append(part)
        if len(reads) != 1:
            return None
        index, keeps_axis = reads[0]
        # After dots, the axis is known only from the end.
        sign, others = (-1, rest[index:]) if ... in rest[:index] else (1, rest[:index])
        axis = sign * sum(not isinstance(part, int) for part in others)
        return Read(starts[index], axis, keeps_axis, tuple(rest))

    def _is_after(self, tensor: tf.Tensor, other: tf.Tensor) -> bool:
        op = bare(tensor).op
        return self._change(op) == 1 and bare(op.inputs[0]) is bare(other)

    def _change(self, op: tf.Operation) -> int:
        """The constant that the op adds to its first input, or else 0."""
        return _SIGNS[op.type] * int(self.constant(op.inputs[1]) or 0) if op.type in _SIGNS else 0

    def _stride(self, index: int, op: tf.Operation) -> int:
        start = self.inputs[index]
        stride = start.dtype == tf.int32 and start.shape.rank == 0 and self._change(op)
        return stride if stride and self.place(op.inputs[0]) == index else 0

    def _write(self, index: int, op: tf.Operation) -> Write:
        reason = "does something else with a list than put in one item"
        require(op.type == "TensorListSetItem", op, reason)
        items, grows = bare(op.inputs[0]), _grows(op)
        if items.op.type == "TensorListResize":  # As the copy of a v1 array grows.
            items, size, grows = items.op.inputs[0], items.op.inputs[1].op, True
            is_larger = size.type == "Maximum" and self._is_after(size.inputs[1], op.inputs[1])
            length = size.inputs[0].op if is_larger else size
            is_own = length.type == "TensorListLength" and self.place(length.inputs[0]) == index
            require(is_larger and is_own, op, reason)
        require(self.place(items) == index, op, reason)
        start = bare(self.inputs[index]).op
        earlier: list[tf.Operation] = []
        while start.type == "TensorListSetItem" and not _grows(start):
            start, earlier = bare(start.inputs[0]).op, [start, *earlier]
        require(start.type == "TensorListReserve", op, "writes to a list that is not new")
        return Write(op, start, earlier, grows)

    def _limit(self, condition: Body, test: tf.Tensor) -> tf.Tensor:
        op, places = bare(test).op, condition.arguments
        if op.type == "LogicalAnd":
            return tf.minimum(*(self._limit(condition, each) for each in op.inputs))
        reason = "ends the loop by something else than a count of its steps"
        require(op.type in _TESTS, op, reason)
        (way, ties), place = _TESTS[op.type], places.get(key(bare(op.inputs[0])), -1)
        stride = way * self.counters.get(place, 0)
        fixed = {k: self.inputs[i] for k, i in places.items() if i not in self.loop.carried}
        ops = ancestors([op.inputs[1]], fixed)
        changes = any(each.type == "Placeholder" or compat.is_stateful(each) for each in ops)
        require(stride > 0 and not changes, op, reason)
        given = [(source.outputs[index], value) for (source, index), value in fixed.items()]
        bound = tf.reshape(Replay([op.inputs[1]], given, Copier(), whole=True).results[0], [])
        # A bound may be the largest int32, to mean none.
        gap = way * (tf.cast(bound, tf.int64) - tf.cast(self.inputs[place], tf.int64)) + ties
        return tf.cast(tf.clip_by_value(-(-gap // stride), 0, tf.int32.max), tf.int32)


def _grows(write: tf.Operation) -> bool:
    return bool(write.node_def.attr["resize_if_index_out_of_bounds"].b)


def items_of(items: tf.Tensor) -> tf.Tensor | None:
    """The tensor that a list was made from."""
    op = bare(items).op
    if op.type == "TensorListFromTensor":
        return op.inputs[0]
    is_scattered = op.type == "TensorListScatterIntoExistingList" and is_count(op.inputs[2])
    is_new = is_scattered and bare(op.inputs[0]).op.type == "TensorListReserve"
    return op.inputs[1] if is_new else None


def is_count(indices: tf.Tensor) -> bool:
    """Whether they are 0, 1, 2, ..."""
    op = indices.op
    return op.type == "Range" and [tf.get_static_value(op.inputs[i]) for i in (0, 2)] == [0, 1]
