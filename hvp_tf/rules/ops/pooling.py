"""Pooling. A max pool is a lookup of the first largest entry in each window."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.batching import Batching, counting, first_axis
from hvp_tf.rules.ops.convolutions import runs_on_onednn, zero_if_empty
from hvp_tf.rules.rule import (
    Limit,
    Repair,
    Rule,
    SeamKind,
    Tangents,
    by_type,
    linear,
    seam_at,
    zero,
)
from hvp_tf.rules.shapes import has_full_rows


def _windows(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tuple[Any, Any]:
    """The window's size and stride along each axis, as tensors where they are not known."""
    if not op.type.endswith("V2"):
        return op.get_attr("ksize"), op.get_attr("strides")
    known = [tf.get_static_value(each) for each in inputs[-2:]]
    sizes, strides = (
        tf.unstack(t, 4) if v is None else v.tolist() for t, v in zip(inputs[-2:], known)
    )
    return sizes, strides


def _winners(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """For each window, the place of its first largest entry in the flattened input."""
    values, padding = inputs[0], op.get_attr("padding")
    shape, last = tf.shape(values), tf.size(values)
    places = tf.reshape(tf.range(last), shape)
    for axis, (size, stride) in enumerate(zip(*_windows(op, inputs))):
        if isinstance(size, int) and isinstance(stride, int) and size == stride == 1:
            continue
        length, before, after = shape[axis], 0, 0
        if padding == b"EXPLICIT":
            before, after = op.get_attr("explicit_paddings")[2 * axis : 2 * axis + 2]
        count = tf.maximum((length + before + after - size) // stride + 1, 0)
        if padding == b"SAME":
            count = (length + stride - 1) // stride
            before = tf.maximum((count - 1) * stride + size - length, 0) // 2
        # Past the edge, a window sees the edge again, which changes no maximum.
        seen = tf.range(count)[:, None] * stride - before + tf.range(size)
        seen = tf.clip_by_value(seen, 0, tf.maximum(length - 1, 0))
        windows, places = (tf.gather(each, seen, axis=axis) for each in (values, places))
        values = tf.reduce_max(windows, axis + 1)
        loses = windows < tf.expand_dims(values, axis + 1)
        places = tf.reduce_min(tf.where_v2(loses, last, places), axis + 1)
    return places


def _pool(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    return [tf.gather(tf.reshape(inputs[0], [-1]), _winners(op, inputs))]


def _pool_backward(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    flat = tf.unsorted_segment_sum(inputs[2], _winners(op, inputs), tf.size(inputs[0]))
    return [tf.reshape(flat, tf.shape(inputs[0]))]


def _pool_tangent(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    return [tf.gather(tf.reshape(inputs[2], [-1]), _winners(op, inputs))]


def _forward(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    if _needs_lookup(op):
        return [tf.gather(tf.reshape(tangents[0], [-1]), _winners(op, list(op.inputs)))]
    given = {"orig_input": op.inputs[0], "orig_output": op.outputs[0], "grad": tangents[0]}
    return [
        tf.raw_ops.MaxPoolGradGrad(**given, **window(op), data_format=op.get_attr("data_format"))
    ]


def window(op: tf.Operation) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in ("ksize", "strides", "padding")}


def _at_argmax(op: tf.Operation, images: tf.Tensor) -> list[tf.Tensor]:
    """Its gradient has no derivative, and on 1.15 ends the process if there are no rows."""
    places = clone(op, [images], include_batch_in_index=tf.AttrValue(b=True))[1]
    return [tf.gather(tf.reshape(images, [-1]), places), clone(op, [images])[1]]


def can_keep_winners(op: tf.Operation) -> bool:
    """Whether it is a derivative of a max pool that `with_winners` can give."""
    if op.type not in ("MaxPoolGrad", "MaxPoolGradGrad"):
        return False
    is_exact = op.get_attr("T") in (tf.float32, tf.float64)
    is_usual = op.get_attr("data_format") == b"NHWC" and has_full_rows(op.inputs[1])
    return is_exact and is_usual and not _needs_lookup(op)  # XLA cannot list winners.


def listed_winners(op: tf.Operation, images: tf.Tensor) -> tf.Tensor:
    """As `_winners`, in one column, by the search that MaxPoolGrad would repeat in each run."""
    longer = tf.pad(images, [[0, 1], [0, 0], [0, 0], [0, 0]])  # The kernel refuses an empty batch.
    found = tf.raw_ops.MaxPoolWithArgmax(input=longer, include_batch_in_index=True, **window(op))
    return tf.reshape(found[1][:-1], [-1, 1])


def with_winners(op: tf.Operation, inputs: Sequence[tf.Tensor], winners: tf.Tensor) -> tf.Tensor:
    """A gather or a scatter, by the fastest ops that can be differentiated again."""
    images, pooled, given = inputs
    flat = tf.reshape(given, [-1])
    if op.type == "MaxPoolGradGrad":
        return tf.reshape(tf.gather_nd(flat, winners), tf.shape(pooled))
    size = tf.size(images, out_type=tf.int64)
    if any(width > stride for width, stride in zip(*_windows(op, inputs))):
        spread = tf.unsorted_segment_sum(flat, tf.reshape(winners, [-1]), size)
    else:  # No entry wins twice.
        spread = tf.raw_ops.SparseToDense(
            sparse_indices=winners,
            output_shape=[size],
            sparse_values=flat,
            default_value=zero(flat),
            validate_indices=False,
        )
    return tf.reshape(spread, tf.shape(images))


def _has_rows(
    op: tf.Operation, inputs: Sequence[tf.Tensor], is_curved: bool, _: Any
) -> Limit | None:
    is_repaired = _is_unsound(op) if is_curved else _pools_channels(op)
    if is_repaired or not runs_on_onednn(op) or op.inputs[0].shape.num_elements():
        return None
    reason = "it has no rows, on which oneDNN's kernel would end the process"
    return Limit(tf.size(inputs[0]) > 0, reason, "Set TF_ENABLE_ONEDNN_OPTS=0.", spares_xla=True)


def _may_keep_size(op: tf.Operation) -> bool:
    """If the result is as large as the input, MaxPoolGradGrad clears the buffer that it reads."""
    pooled = op.outputs[0] if "Grad" not in op.type else op.inputs[1]
    before, after = (tensor.shape[1:].num_elements() for tensor in (op.inputs[0], pooled))
    return None in (before, after) or before == after


def _is_unsound(op: tf.Operation) -> bool:
    is_plain = op.get_attr("padding") != b"EXPLICIT" and not op.type.endswith("V2")
    return not is_plain or _may_keep_size(op) or _pools_channels(op)


def _needs_lookup(op: tf.Operation) -> bool:
    """XLA's MaxPoolGradGrad rounds the images, and so may pick an entry that is not the largest."""
    is_compiled = not {"_XlaCompile", "_xla_compile_id"}.isdisjoint(op.node_def.attr)
    return is_compiled or op.graph.building_function or _is_unsound(op)


def _pools_channels(op: tf.Operation) -> bool:
    channels = op.get_attr("data_format").index(b"C")
    return op.type.endswith("V2") or op.get_attr("ksize")[channels] > 1


def _spread_batching(op: tf.Operation) -> list[Batching]:
    return [Batching({1: 0}, 0, resize=counting(op, 0, 1, 0))]


def _by_winners(op: tf.Operation) -> list[Batching]:
    """With channels first, the CPU has a kernel only for an op that directly reads its pool."""
    return [Batching({0: 0, 1: 0, 2: 0}, 0)] if op.get_attr("data_format") == b"NHWC" else []


# To look for its ties would cost as much as the pool.
_ANYWHERE = seam_at(SeamKind.POOL, lambda op, *inputs: True)

RULES = by_type(
    {
        "AvgPool": Rule(forward=linear, batching=first_axis(0)),
        "AvgPoolGrad": Rule(batching=_spread_batching, sizes=0),
        "MaxPool MaxPoolV2": Rule(
            [Repair(1, _pool, _pools_channels), Repair(2, _pool, _is_unsound)],
            limit=_has_rows,
            forward=_forward,
            batching=first_axis(0),
            seam=_ANYWHERE,
        ),
        "MaxPoolWithArgmax": Rule([Repair(1, _at_argmax)], decides=(0,), seam=_ANYWHERE),
        "MaxPoolGrad MaxPoolGradV2": Rule(
            [
                Repair(1, _pool_backward, _is_unsound),
                Repair(0, zero_if_empty(2), lambda op: not has_full_rows(op.inputs[2])),
            ],
            decides=(0, 1),
            batching=_by_winners,
        ),
        "MaxPoolGradGrad MaxPoolGradGradV2": Rule(
            [Repair(0, _pool_tangent, _needs_lookup)], decides=(0, 1), batching=_by_winners
        ),
        # These give the whole gradient to every entry within 1e-5 of the largest.
        "MaxPool3D": Rule([Repair(1, _pool)], seam=_ANYWHERE),
        "MaxPool3DGrad": Rule([Repair(1, _pool_backward)], decides=(0, 1)),
        "MaxPool3DGradGrad": Rule([Repair(1, _pool_tangent)], decides=(0, 1)),
    }
)
