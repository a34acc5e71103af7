"""Notes on our own ops. They are attributes, so copies keep them, and no name can fake one."""

from __future__ import annotations

import enum
from typing import Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import descendants

_ATTRIBUTE = "_hvp_tf_mark"


class Mark(enum.Enum):
    # A user's stop_gradient, whose result is a constant when the parameters move.
    HELD = "held"
    # A stop_gradient that only cuts a derivative. Its result moves with the parameters.
    CUT = "cut"
    # A tensor that must stay on the path: no rewrite looks behind it.
    BOUNDARY = "boundary"
    # An assertion that a derivative is right. Copies that give only values leave it out.
    GUARD = "guard"
    # Stands for a variable. What is computed from it is ours, and no user can feed that.
    LEAF = "leaf"
    # Tells whether a variable or table is initialised.
    PROBE = "probe"


def mark(op: tf.Operation, note: Mark) -> None:
    compat.set_text_attribute(op, _ATTRIBUTE, note.value)


def has_mark(op: tf.Operation, note: Mark) -> bool:
    return compat.text_attribute(op, _ATTRIBUTE) == note.value


def marked(tensor: tf.Tensor, note: Mark) -> tf.Tensor:
    mark(tensor.op, note)
    return tensor


def cut(tensor: tf.Tensor) -> tf.Tensor:
    return marked(tf.raw_ops.StopGradient(input=tensor), Mark.CUT)


def is_leaf(op: tf.Operation) -> bool:
    return op.type == "Identity" and has_mark(op, Mark.LEAF)


def own_ops(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """Those that follow from a leaf. They are copies, so no user can feed them."""
    return descendants(list(filter(is_leaf, ops)), ops)
