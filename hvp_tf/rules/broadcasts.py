"""Recognises the ops with which TensorFlow's gradients undo a broadcast, and redo it.

Where a batch's size is unknown, each binary op's gradient sums over whatever axes turn out to have
been broadcast. Mostly there are none.
"""

from __future__ import annotations

from typing import NamedTuple

from hvp_tf.compat import tf
from hvp_tf.rules.rows import Kind, Roles


class Broadcast(NamedTuple):
    """Ops that broadcast `source` from its `own` shape against the `other`, or sum it back."""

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
        """Whether nothing is broadcast, provided that no unknown size turns out to be 1."""
        sizes = self._sizes()
        return sizes is not None and all(b == 1 or a not in (None, 1) or a == b for a, b in sizes)

    def is_idle_by(self, roles: Roles) -> bool:
        """Whether the only size that could be broadcast is the rows, which are equally many."""
        shapes = [each.op for each in (self.own, self.other)]
        if not (self.looks_idle and all(shape.type == "Shape" for shape in shapes)):
            return False
        own, other = (shape.inputs[0] for shape in shapes)
        if own.shape.rank != other.shape.rank or not own.shape[1:].is_fully_defined():
            return False
        have_rows = all((roles[t].kind, roles[t].axis) == (Kind.ROWS, 0) for t in (own, other))
        return have_rows and roles[own].height == roles[other].height

    @property
    def is_of_bias(self) -> bool:
        own, other = _static(self.own), _static(self.other)
        return bool(own and own[0] and other and other[1:] and own == other[-1:])

    def _sizes(self) -> list[tuple[int | None, int | None]] | None:
        own, other = _static(self.own), _static(self.other)
        if own is None or other is None or len(own) < len(other):
            return None
        return list(zip(own[::-1], other[::-1]))


def broadcast_at(op: tf.Operation) -> Broadcast | None:
    """The broadcast, or the sum that undoes one, that ends in `op`."""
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
