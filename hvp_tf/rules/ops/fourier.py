"""Real Fourier transforms."""

from __future__ import annotations

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.rule import Repair, Rule, by_type


def _cropped(op: tf.Operation, x: tf.Tensor, lengths: tf.Tensor) -> list[tf.Tensor]:
    """The kernels crop their input, which the gradients do not undo."""
    known = tf.get_static_value(lengths)
    sizes = tf.unstack(lengths, 1 + op.type.endswith("2D")) if known is None else known.tolist()
    if op.type.startswith("IRFFT"):
        sizes[-1] = sizes[-1] // 2 + 1
    return clone(op, [x[(..., *map(slice, sizes))], lengths])


RULES = by_type({"IRFFT IRFFT2D RFFT RFFT2D": Rule([Repair(1, _cropped)])})
