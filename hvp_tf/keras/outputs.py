"""Where the Gauss-Newton matrix cuts a model: at its outputs, or at a cross entropy's logits."""

from __future__ import annotations

from typing import Any, Iterator

from hvp_tf.compat import tf
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.constructs import Reader
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.walk import (
    ancestors,
    can_vary,
    computed_from,
    distinct,
    frontier,
    key,
    post_order,
)

_SQUASH = ("LogSoftmax", "Sigmoid", "Softmax")
_PASS_ON = (
    *("Cast", "ClipByValue", "ConcatV2", "EnsureShape", "ExpandDims", "GatherV2", "Identity"),
    *("IdentityN", "Maximum", "Minimum", "Mul", "Pack", "Reshape", "Select", "SelectV2", "Slice"),
    *("Split", "SplitV", "Squeeze", "StridedSlice", "Transpose", "Unpack"),
)


def network_outputs(loss: tf.Tensor, predicted: Any) -> list[tf.Tensor]:
    ends = [t for t in tf.nest.flatten(predicted, expand_composites=True) if t is not None]
    ends = list(filter(can_vary, ends))
    network, ops = set(ancestors(ends)), ancestors([loss])
    read = set(map(key, frontier([loss], lambda tensor: tensor.op in network)))
    chosen = []
    for end in ends:
        makers = _makers(end)
        logits = [tensor for op in makers for tensor in _logits(op)]
        is_logarithm = any(op.type == "LogSoftmax" for op in makers)
        if is_logarithm or read.intersection(map(key, logits)) or _is_cross_entropy(end, ops):
            for op in makers:
                _check_seen(op)
            chosen += logits or [end]
        elif key(end) in read:
            chosen.append(end)
    used = set(ops)
    return distinct(tensor for tensor in chosen if tensor.op in used) or ends


def _makers(tensor: tf.Tensor, through: tuple[str, ...] = _PASS_ON) -> list[tf.Operation]:
    """The last ops before `tensor` that do more than move, clip or mask its numbers."""

    def before(op: tf.Operation) -> list[tf.Operation]:
        return [t.op for t in op.inputs if can_vary(t)] if op.type in through else []

    return [op for op in post_order([tensor.op], before) if op.type not in through]


def _logits(op: tf.Operation) -> Iterator[tf.Tensor]:
    """Of a softmax or a sigmoid, as one op or written out."""
    if op.type in _SQUASH:
        yield op.inputs[0]
    elif op.type in ("RealDiv", "DivNoNan", "Reciprocal"):
        below = _makers(op.inputs[-1], (*_PASS_ON, "Add", "AddV2", "Sum"))
        yield from (each.inputs[0] for each in below if each.type == "Exp")
    elif op.type == "Exp":
        for maker in _makers(op.inputs[0]):
            is_shifted = maker.type == "Sub" and _is_log_sum(*maker.inputs)
            yield from maker.inputs[:1] if is_shifted or maker.type == "LogSoftmax" else ()


def _is_log_sum(logits: tf.Tensor, shift: tf.Tensor) -> bool:
    between = computed_from({key(logits)}, ancestors([shift], {key(logits)}))
    return {"Exp", "Sum", "Log"} <= {op.type for op in between}


def _is_cross_entropy(end: tf.Tensor, ops: list[tf.Operation]) -> bool:
    """Whether the loss takes its logarithm, and does not square that."""
    after = computed_from({key(end)}, ops)
    logarithms = {key(op.outputs[0]) for op in after if op.type in ("Log", "Log1p", "Xlogy")}
    later = {op.type for op in computed_from(logarithms, ops)}
    return bool(logarithms) and later.isdisjoint(("Square", "SquaredDifference"))


def _check_seen(op: tf.Operation) -> None:
    for body in Reader().functions(op):
        last = [maker for result in body.outputs for maker in _makers(result)]
        last += [
            maker for o in last if o.type == "TensorListSetItem" for maker in _makers(o.inputs[2])
        ]
        if any(any(True for _ in _logits(maker)) for maker in last):
            raise UnsupportedOpError(
                f"The Gauss-Newton matrix is taken at the logits, and those are hidden in "
                f"{describe(op)}. Apply the softmax or sigmoid after that, in a layer of its own."
            )
