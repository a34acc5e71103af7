"""The gradients of losses that read a slice of a network's rows, such as its boundary points."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients, or_zeros
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.blocks import Blocks


class Selection:
    """Its matrix has no rows, unless each loss reads one row of the whole, which no other reads."""

    @staticmethod
    def of(losses: tf.Tensor, leaves: Sequence[tf.Tensor], make: Callable[..., Any]) -> Any:
        """None unless the losses move through one slice alone. `make` gives `RowGradients`."""
        blocks = Blocks(losses, leaves)
        op = blocks.entries[0].op if len(blocks.entries) == 1 and not blocks.weights else None
        if not op or op.type != "StridedSlice" or compat.gradient_override(op):
            return None
        return Selection(losses, blocks, op, make) if op.inputs[0].shape.rank else None

    def __init__(self, losses: tf.Tensor, blocks: Blocks, op: tf.Operation, make: Any) -> None:
        whole, *rest = op.inputs
        self.count, shape, others = tf.size(losses), tf.shape(whole), [*range(1, whole.shape.rank)]
        (seed,) = or_zeros(gradients([losses], [whole]), [whole])
        self._whole = make(tf.reduce_sum(whole * tf.stop_gradient(seed), others))

        numbers = tf.broadcast_to(tf.reshape(tf.range(shape[0]), [-1] + [1] * len(others)), shape)
        integers = tf.AttrValue(type=tf.int32.as_datatype_enum)
        read = tf.reshape(clone(op, [numbers, *rest], T=integers)[0], [-1])
        each = tf.size(read) // tf.maximum(self.count, 1)
        read = tf.reshape(read[: self.count * each], [self.count, each])
        self._rows = tf.reduce_max(read, 1)
        is_single = tf.reduce_all(tf.equal(self._rows, tf.reduce_min(read, 1)))
        is_distinct = tf.equal(tf.size(tf.unique(self._rows)[0]), self.count)
        self._holds = blocks.holds(self.count) & is_single & is_distinct

    def matrix(self, rows: tf.Tensor) -> tf.Tensor:
        length = tf.size(rows) * tf.cast(self._holds, tf.int32)
        return self._whole.matrix(tf.gather(self._rows, rows[:length]))
