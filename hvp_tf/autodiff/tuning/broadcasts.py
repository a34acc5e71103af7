"""Recognises the ops with which TensorFlow's gradients undo a broadcast, and redo it.

Where a batch's size is unknown, each binary op's gradient sums over whatever axes turn out to have
been broadcast. Mostly there are none.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple

from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, key, post_order
from hvp_tf.rules.rowwise import rowwise_inputs

# Each has the shape of its first input.
_LIKE_THE_FIRST = ("AddN", "EluGrad", "ReluGrad", "SigmoidGrad", "SoftplusGrad", "TanhGrad")


class Broadcast(NamedTuple):
    """`source` goes from the broadcast of two shapes to the `own` one of them, or back."""

    source: tf.Tensor
    own: tf.Tensor
    other: tf.Tensor
    is_undone: bool

    @property
    def is_idle(self) -> bool:
        """Whether nothing is broadcast, whatever is fed."""
        sizes = self._sizes()
        return sizes is not None and all(b == 1 or a not in (None, 1) for a, b in sizes)

    @property
    def looks_idle(self) -> bool:
        """The same, unless an unknown size turns out to be 1."""
        sizes = self._sizes()
        return sizes is not None and all(b == 1 or a not in (None, 1) or a == b for a, b in sizes)

    @property
    def is_of_bias(self) -> bool:
        own, other = _static(self.own), _static(self.other)
        return bool(own and own[0] and other and other[1:] and own == other[-1:])

    def _sizes(self) -> list[tuple[int | None, int | None]] | None:
        own, other = _static(self.own), _static(self.other)
        if own is None or other is None or len(own) < len(other):
            return None
        return list(zip(own[::-1], other[::-1]))


class Heights:
    """Which tensors have all the steps' rows of an opened loop. `known` names the loop for some."""

    def __init__(self, known: Mapping[Key, Key]) -> None:
        self._loops: dict[Key, Key | None] = dict(known)

    def rule_out(self, broadcast: Broadcast) -> bool:
        """Whether the only size that could be broadcast is the rows, which are equally many."""
        shapes = [each.op for each in (broadcast.own, broadcast.other)]
        if not (self._loops and broadcast.looks_idle and all(s.type == "Shape" for s in shapes)):
            return False
        own, other = (shape.inputs[0] for shape in shapes)
        is_alike = own.shape.rank == other.shape.rank and own.shape[1:].is_fully_defined()
        return (
            is_alike
            and self._loop_of(own) is not None
            and self._loop_of(own) == self._loop_of(other)
        )

    def _loop_of(self, tensor: tf.Tensor) -> Key | None:
        def unknown(each: Key) -> list[Key]:
            return [] if each in self._loops else _givers_of_rows(each[0])

        for each in post_order([key(tensor)], unknown):
            if each not in self._loops:
                loops = {self._loops.get(giver) for giver in _givers_of_rows(each[0])}
                self._loops[each] = loops.pop() if len(loops) == 1 else None
        return self._loops[key(tensor)]


def _givers_of_rows(op: tf.Operation) -> list[Key]:
    """If these all have equally many rows, then so have the op's results."""
    if op.type in ("BroadcastTo", "Reshape") and op.inputs[1].op.type == "Shape":
        return [key(op.inputs[1].op.inputs[0])]
    if op.type in _LIKE_THE_FIRST:
        return [key(op.inputs[0])]
    inputs = [op.inputs[index] for index in rowwise_inputs(op)] if op.inputs else []
    return [key(tensor) for tensor in inputs if tensor.shape.rank]


def broadcast_at(op: tf.Operation) -> Broadcast | None:
    """The one whose last op this is."""
    if op.type == "Reshape":
        return _summed(op.inputs[0].op)
    if op.type not in ("BroadcastTo", "Tile"):
        return None
    # The sum's own gradient starts by restoring the shape of its result.
    reshape = op.inputs[0].op
    while reshape.type == "Reshape":
        shape = reshape.inputs[1].op
        undone = _summed(shape.inputs[0].op) if shape.type == "Shape" else None
        if undone:
            return undone._replace(source=reshape.inputs[0], is_undone=False)
        reshape = reshape.inputs[0].op
    return None


def _summed(op: tf.Operation) -> Broadcast | None:
    if op.type != "Sum" or op.inputs[1].op.type != "BroadcastGradientArgs":
        return None
    shapes, side = op.inputs[1].op.inputs, op.inputs[1].value_index
    return Broadcast(op.inputs[0], shapes[side], shapes[1 - side], is_undone=True)


def _static(shape: tf.Tensor) -> list[int | None] | None:
    if shape.op.type == "Shape":
        known = shape.op.inputs[0].shape
        return None if known.rank is None else known.as_list()
    value = tf.get_static_value(shape)
    return None if value is None else value.tolist()
