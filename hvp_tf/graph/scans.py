"""Recognises a loop that counts its steps, and reads and writes lists only at that count."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.constructs import Body, Loop
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import ancestors, bare, key


class NoSuchForm(Exception):
    """A loop is not of the kind asked for. That is no fault of the user's."""


def require(condition: Any) -> None:
    if not condition:
        raise NoSuchForm


class Scan:
    """A v2 `loop` on other `inputs`. Each of its carried inputs is one of three things.

    `counters` go 0, 1, 2, ... up to `steps`. `states` have their next value, and `writes` the op
    that puts an item in a list.
    """

    def __init__(self, loop: Loop, inputs: Sequence[tf.Tensor]) -> None:
        self.loop, self.inputs, (condition, self.body) = loop, inputs, loop.bodies
        following = dict(zip(loop.carried, map(bare, self.body.results)))
        self.counters = [i for i, value in following.items() if self._counts(i, value.op)]
        self.writes = {i: t.op for i, t in following.items() if t.dtype == tf.variant}
        others = (i for i in loop.carried if i not in self.counters and i not in self.writes)
        self.states = {i: following[i] for i in others}
        for index, op in self.writes.items():
            require(op.type == "TensorListSetItem" and self.place(op.inputs[0]) == index)
            require(bare(inputs[index]).op.type == "TensorListReserve")
            require(self.is_counter(op.inputs[1]) or self._constant(op.inputs[1]) == 0)
            require(not op.node_def.attr["resize_if_index_out_of_bounds"].b)
        self.steps = tf.maximum(self._limit(condition, condition.results[0]), 0)

    def place(self, tensor: tf.Tensor) -> int | None:
        """Which of the inputs a tensor of the body stands for."""
        return self.body.arguments.get(key(bare(tensor)))

    def is_counter(self, tensor: tf.Tensor) -> bool:
        return self.place(tensor) in self.counters

    def counted_axis(self, op: tf.Operation) -> int | None:
        """The axis, if the op is `x[i]`, `x[:, i]` or a gather to that effect, with i a counter."""
        if op.type == "GatherV2" and self.is_counter(op.inputs[1]):
            axis = self._constant(op.inputs[2])
            return int(axis) if axis in (0, 1) and not op.get_attr("batch_dims") else None
        if op.type != "StridedSlice" or op.inputs[1].op.type != "Pack":
            return None
        starts, strides = op.inputs[1].op.inputs, tf.get_static_value(op.inputs[3])
        axis = next((i for i, start in enumerate(starts) if self.is_counter(start)), None)
        if axis is None or strides is None or any(strides != 1):
            return None
        others = 2 ** len(starts) - 1 - 2**axis
        masks = {
            "begin": others,
            "end": others,
            "shrink_axis": 2**axis,
            "ellipsis": 0,
            "new_axis": 0,
        }
        return axis if all(op.get_attr(f"{k}_mask") == m for k, m in masks.items()) else None

    def _counts(self, index: int, op: tf.Operation) -> bool:
        start = self.inputs[index]
        if op.type not in ("Add", "AddV2") or start.dtype != tf.int32 or start.shape.rank != 0:
            return False
        is_stepped = self.place(op.inputs[0]) == index and self._constant(op.inputs[1]) == 1
        return is_stepped and tf.get_static_value(start) == 0

    def _constant(self, scalar: tf.Tensor) -> Any:
        place = self.place(scalar)
        if scalar.shape.rank != 0 or place in self.loop.carried:
            return None
        return tf.get_static_value(scalar if place is None else self.inputs[place])

    def _limit(self, condition: Body, test: tf.Tensor) -> tf.Tensor:
        op, places = bare(test).op, condition.arguments
        if op.type == "LogicalAnd":
            return tf.minimum(*(self._limit(condition, each) for each in op.inputs))
        require(op.type == "Less" and places.get(key(bare(op.inputs[0]))) in self.counters)
        fixed = {k: self.inputs[i] for k, i in places.items() if i not in self.loop.carried}
        ops = ancestors([op.inputs[1]], fixed)
        require(not any(each.type == "Placeholder" or compat.is_stateful(each) for each in ops))
        given = [(source.outputs[index], value) for (source, index), value in fixed.items()]
        return tf.reshape(Replay([op.inputs[1]], given, Copier(), whole=True).results[0], [])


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
