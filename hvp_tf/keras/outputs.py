"""Where the Gauss-Newton matrix cuts a model: at its outputs, or at a cross entropy's logits."""

from __future__ import annotations

from typing import Any, Container, Iterable, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import (
    ancestors,
    bodies_of,
    can_vary,
    computed_from,
    distinct,
    frontier,
    key,
    nested_ops,
    post_order,
)

_PASS_ON = (
    *("Cast", "ClipByValue", "ConcatV2", "EnsureShape", "ExpandDims", "GatherV2", "Identity"),
    *("IdentityN", "Maximum", "Minimum", "Pack", "Reshape", "Select", "SelectV2", "Slice"),
    *("Split", "SplitV", "Squeeze", "StridedSlice", "Transpose", "Unpack"),
)
# With one operand that moves, these only shift or scale it.
_AFFINE = ("Add", "AddV2", "Mul", "Neg", "RealDiv", "Sub")


def network_outputs(loss: tf.Tensor, predicted: Any) -> list[tf.Tensor]:
    ends = [t for t in tf.nest.flatten(predicted, expand_composites=True) if t is not None]
    ends = list(filter(can_vary, ends))
    network, ops = set(ancestors(ends)), ancestors([loss, *ends])
    read = set(map(key, frontier([loss], lambda tensor: tensor.op in network)))
    finder, chosen = _Finder(ops), []
    for end in ends:
        logarithms, logits = finder.log_logits(end), finder.logits(end)
        if logarithms:
            chosen += logarithms
        elif read.intersection(map(key, logits)) or finder.is_cross_entropy(end):
            finder.check_seen(end)
            chosen += logits or [end]
        elif key(end) in read:
            chosen.append(end)
    used = set(ancestors([loss]))
    return distinct(tensor for tensor in chosen if tensor.op in used) or ends


def logits_of(end: tf.Tensor, *, is_squashed: bool) -> tf.Tensor | None:
    """What the softmaxes or sigmoids behind `end` read, or else their logarithms, in its shape.

    Only a run can tell whether its numbers are no more than theirs.
    """
    finder = _Finder(ancestors([end]))
    if is_squashed:
        finder.check_seen(end)
    found = finder.logits(end) if is_squashed else finder.log_logits(end)
    pairs = list(zip((op.outputs[0] for op in finder.makers(end)), found))
    if len(found) == 1 and found[0].shape.as_list() == end.shape.as_list():
        return found[0]
    is_paired = found and all(made.shape.is_compatible_with(z.shape) for made, z in pairs)
    return Replay([end], pairs, Copier()).results[0] if is_paired else None


class _Finder:
    """Reads softmaxes and sigmoids among `ops`, as one op or written out."""

    def __init__(self, ops: Sequence[tf.Operation], arguments: Sequence[tf.Tensor] = ()) -> None:
        self._ops = ops
        sources = [t for op in ops if not op.inputs for t in op.outputs if t.dtype == tf.resource]
        self._moving = computed_from(set(map(key, [*sources, *arguments])), ops)

    def logits(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Empty unless all its numbers are probabilities."""
        is_scaled = tensor.op.type in _AFFINE  # As a sigmoid that is written with tanh is.
        return _all_of(
            [op.inputs[0]] if is_scaled and op.type == "Tanh" else self._squashed(op)
            for op in self.makers(tensor)
        )

    def log_logits(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Empty unless all its numbers are the logarithms of probabilities."""
        return _all_of(map(self._log_squashed, self.makers(tensor)))

    def is_cross_entropy(self, end: tf.Tensor) -> bool:
        """Whether the loss takes its logarithm, and does not square a difference of those."""
        after = computed_from({key(end)}, self._ops)
        squares = (op for op in after if op.type in ("Square", "SquaredDifference"))
        squared = {m for op in squares for t in op.inputs for m in self.makers(t, ("Sub",))}
        return any(op.type in ("Log", "Xlogy") for op in nested_ops(after - squared))

    def check_seen(self, end: tf.Tensor) -> None:
        for op in self.makers(end):
            for body in bodies_of(op):
                finder = _Finder(body.get_operations(), body.inputs)
                if any(map(finder.logits, filter(can_vary, body.outputs))):
                    raise UnsupportedOpError(
                        "The Gauss-Newton matrix is taken at the logits, and those are hidden in "
                        f"{describe(op)}. Apply the softmax or sigmoid in a layer after that."
                    )

    def _squashed(self, op: tf.Operation) -> list[tf.Tensor]:
        if op.type in ("Sigmoid", "Softmax"):
            return [op.inputs[0]]
        if op.type == "Exp":
            return self.log_logits(op.inputs[0])
        is_inverse = op.type == "Pow" and np.all(tf.get_static_value(op.inputs[1]) == -1)
        if not (is_inverse or op.type in ("DivNoNan", "RealDiv", "Reciprocal")):
            return []
        below = self.makers(op.inputs[0 if is_inverse else -1], ("Sum",))
        return _all_of([each.inputs[0]] if each.type == "Exp" else [] for each in below)

    def _log_squashed(self, op: tf.Operation) -> list[tf.Tensor]:
        if op.type == "Log":
            return self.logits(op.inputs[0])
        is_negated = op.type == "Softplus" and any(
            r.type == "Neg" for r in op.outputs[0].consumers()
        )
        if op.type == "LogSoftmax" or is_negated or (op.type == "Sub" and _is_log_sum(*op.inputs)):
            return [op.inputs[0]]
        return []

    def makers(self, tensor: tf.Tensor, also: Container[str] = ()) -> list[tf.Operation]:
        """The last ops before `tensor` that do more than move, scale, clip or mask its numbers."""

        def before(op: tf.Operation) -> list[tf.Operation]:
            moving = [t.op for t in op.inputs if can_vary(t) and t.op in self._moving]
            is_divisor = op.type == "RealDiv" and op.inputs[1].op in moving
            is_affine = op.type in _AFFINE and len(moving) == 1 and not is_divisor
            is_listed = op.type.startswith(("TensorListSetItem", "TensorListStack"))
            return (
                moving if op.type in _PASS_ON or op.type in also or is_affine or is_listed else []
            )

        found = post_order([tensor.op], before)
        return [op for op in found if not before(op) and op.type not in _PASS_ON]


def _all_of(lists: Iterable[list[tf.Tensor]]) -> list[tf.Tensor]:
    found = list(lists)
    return [tensor for each in found for tensor in each] if all(found) else []


def _is_log_sum(logits: tf.Tensor, shift: tf.Tensor) -> bool:
    between = computed_from({key(logits)}, ancestors([shift], {key(logits)}))
    return {"Exp", "Sum", "Log"} <= {op.type for op in between}
