"""Equal forms, with right derivatives, of ops whose own are missing or wrong.

A repair takes the user's op and the inputs of its copy. It returns the results, or None if this
instance needs no repair.
"""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.kinks import side_at_zero
from hvp_tf.graph.replay import clone
from hvp_tf.graph.stand_ins import gather_items

Repair = Callable[..., Optional[Sequence[tf.Tensor]]]

# Marks a tensor that must stay on the path: no repair looks behind it.
TAP = "hvp_tap"


def _cross_entropy(op: tf.Operation, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    log_p = tf.nn.log_softmax(logits)
    # A class that is masked with -inf, and has no weight, adds nothing.
    masked = tf.equal(labels, 0) & tf.is_inf(log_p)
    loss = -tf.reduce_sum(labels * tf.where_v2(masked, tf.zeros([], log_p.dtype), log_p), axis=1)
    return [loss, tf.exp(log_p) - labels]


def _sparse_cross_entropy(
    op: tf.Operation, logits: tf.Tensor, labels: tf.Tensor
) -> list[tf.Tensor]:
    log_p = tf.nn.log_softmax(logits)
    rows = tf.range(tf.size(labels, out_type=labels.dtype))
    loss = -tf.gather_nd(log_p, tf.stack([rows, labels], axis=1))
    return [loss, tf.exp(log_p) - tf.one_hot(labels, tf.shape(logits)[1], dtype=logits.dtype)]


def _softsign(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    return [x / (1 + tf.abs(x))]


def _one_sided_abs(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor] | None:
    """TensorFlow's slope of 0 at 0 breaks smooth functions made of |x|, such as Huber's loss.

    They come out right if every kink at 0 takes the same side.
    """
    if not x.dtype.is_floating:
        return None
    return [tf.where_v2(x >= 0 if side_at_zero(op.inputs[0]) > 0 else x > 0, x, -x)]


def _paired_abs(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor] | None:
    """For a gradient: only beside another kink, as in relu(x) + log1p(exp(-|x|)), not in L1."""
    return _one_sided_abs(op, x) if side_at_zero(op.inputs[0]) else None


def _product(op: tf.Operation, x: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    """The product of the nonzero factors, times that of the zeros written to second order."""
    if op.type == "Prod":
        options = {"axis": axis, "keepdims": op.get_attr("keep_dims")}
        total = tf.reduce_sum
    else:
        options = {name: op.get_attr(name) for name in ("exclusive", "reverse")}
        options["axis"], total = axis, tf.cumsum
    is_zero = tf.cast(tf.equal(x, 0), x.dtype)
    zeros = tf.where_v2(tf.equal(x, 0), x, tf.zeros([], x.dtype))
    count, first, second = (total(each, **options) for each in (is_zero, zeros, tf.square(zeros)))
    by_count = [1, first, (tf.square(first) - second) / 2]
    factor = sum(tf.cast(tf.equal(count, n), x.dtype) * term for n, term in enumerate(by_count))
    return [clone(op, [x - zeros + is_zero, axis])[0] * factor]


def _square_without_root(x: tf.Tensor) -> tf.Tensor | None:
    """x², if x is a square root, whose infinite slope at 0 the square would cancel."""
    op = x.op
    if op.type == "Sqrt":
        return op.inputs[0]
    if op.type in ("Select", "SelectV2") and op.inputs[0].op.type == "Equal":
        # tf.norm guards its root: where(s == 0, 0, sqrt(maximum(s, tiny))).
        total, root = op.inputs[0].op.inputs[0], op.inputs[2].op
        floor = root.inputs[0].op if root.type == "Sqrt" else None
        guarded = floor is not None and floor.type == "Maximum" and floor.inputs[0] is total
        return total if guarded and op.name.rpartition("/")[2].startswith("Select") else None
    if op.type in ("ExpandDims", "Identity", "Reshape", "Squeeze") and TAP not in op.name:
        inner = _square_without_root(op.inputs[0])
        return None if inner is None else clone(op, [inner, *list(op.inputs)[1:]])[0]
    if op.type in ("Mul", "RealDiv"):
        for index in (0, 1) if op.type == "Mul" else (0,):
            factor = op.inputs[index]
            inner = None if factor.op.type in ("Mul", "RealDiv") else _square_without_root(factor)
            if inner is not None:
                return clone(op, [inner, tf.square(op.inputs[1 - index])])[0]
    return None


def _square(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor] | None:
    result = _square_without_root(x)
    return None if result is None else [result]


def _multiply(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor] | None:
    if x is y:
        return _square(op, x)
    # Python reads 0.5 * d * d as (0.5 * d) * d.
    for scaled, root in ((x.op, y), (y.op, x)):
        operands = list(scaled.inputs)[: 1 if scaled.type == "RealDiv" else None]
        if scaled.type in ("Mul", "Neg", "RealDiv") and sum(t is root for t in operands) == 1:
            square = _square_without_root(root)
            if square is not None:
                return clone(scaled, [square if t is root else t for t in scaled.inputs])
    return None


def _power(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor] | None:
    exponent = tf.get_static_value(op.inputs[1])
    if exponent is not None and np.ndim(exponent) == 0 and exponent == 2:
        return _square(op, x)
    if exponent is not None and not np.isin(exponent, (0, 1)).any():
        return None
    # Differentiating x⁰ or x¹ at 0 multiplies 0 by infinity.
    special = tf.equal(x, 0) & (tf.equal(y, 0) | tf.equal(y, 1))
    one = tf.ones([], x.dtype)
    ordinary = tf.pow(tf.where_v2(special, one, x), y)
    return [tf.where_v2(special, tf.where_v2(tf.equal(y, 0), one, x), ordinary)]


def _resize(op: tf.Operation, images: tf.Tensor, size: tf.Tensor) -> list[tf.Tensor]:
    """A resize is one matrix along each axis: the one that it makes of an identity matrix."""
    result = images
    for axis in (1, 2):
        basis = tf.eye(tf.shape(images)[axis])[None, :, None, :]
        weights = clone(op, [tf.cast(basis, images.dtype), tf.stack([size[axis - 1], 1])])[0]
        # Each pass moves the axis that it has resized to the end.
        result = tf.tensordot(result, tf.cast(weights[0, :, 0, :], images.dtype), [[1], [1]])
    return [tf.cast(tf.transpose(result, [0, 2, 3, 1]), op.outputs[0].dtype)]


def _local_response(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    radius, bias, alpha, beta = map(op.get_attr, ("depth_radius", "bias", "alpha", "beta"))
    channels = tf.range(tf.shape(x)[3])
    window = tf.cast(tf.abs(channels[:, None] - channels) <= radius, x.dtype)
    return [x * (bias + alpha * tf.tensordot(tf.square(x), window, 1)) ** -beta]


def _batch_norm(op: tf.Operation, images: tf.Tensor, *vectors: tf.Tensor) -> list[Any]:
    """TensorFlow's gradient ignores the batch's moments, and the moments passed in."""
    scale, offset, old_mean, old_variance = vectors
    data_format = op.get_attr("data_format").decode()
    axes = [axis for axis, letter in enumerate(data_format) if letter != "C"]
    x = tf.cast(images, scale.dtype)

    def spread(vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, [-1 if letter == "C" else 1 for letter in data_format])

    training = op.get_attr("is_training")
    mean = tf.reduce_mean(x, axes) if training else old_mean
    centred = x - spread(mean)
    variance = tf.reduce_mean(tf.square(centred), axes) if training else old_variance
    y = centred * spread(scale * tf.rsqrt(variance + op.get_attr("epsilon"))) + spread(offset)
    moments = [mean, variance]
    if training:
        count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
        moments[1] = variance * count / tf.maximum(count - 1, 1)
        attrs = op.node_def.attr
        rate = attrs["exponential_avg_factor"].f if "exponential_avg_factor" in attrs else 1
        if rate != 1:
            moments = [old + rate * (new - old) for old, new in zip(vectors[2:], moments)]
    return [tf.cast(y, images.dtype), *moments, mean, variance, tf.zeros([], scale.dtype)]


def _list_gather(op: tf.Operation, items: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    return [gather_items(items, rest[0], op.outputs[0].dtype, rest[1])]


def _stitch(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """On 1.15 a row that is overwritten still gets a gradient."""
    count = len(inputs) // 2
    indices = tf.concat([tf.reshape(each, [-1]) for each in inputs[:count]], axis=0)
    row_shape = tf.shape(inputs[count])[tf.rank(inputs[0]) :]
    rows = [
        tf.reshape(data, tf.concat([[tf.size(each)], row_shape], axis=0))
        for each, data in zip(inputs, inputs[count:])
    ]
    last = tf.unsorted_segment_max(tf.range(tf.size(indices)), indices, tf.reduce_max(indices) + 1)
    return [tf.gather(tf.concat(rows, axis=0), tf.maximum(last, 0))]


def _sparse_segments(op: tf.Operation, data: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """The reductions behind `embedding_lookup_sparse`."""
    indices, segments, *given_count = rest
    count = given_count[0] if given_count else tf.reduce_max(tf.concat([segments, [-1]], 0)) + 1
    reduce = {
        "Sum": tf.unsorted_segment_sum,
        "Mean": tf.unsorted_segment_mean,
        "SqrtN": tf.unsorted_segment_sqrt_n,
    }[op.type.replace("SparseSegment", "").replace("WithNumSegments", "")]
    return [reduce(tf.gather(data, indices), segments, count)]


def _atan2(op: tf.Operation, y: tf.Tensor, x: tf.Tensor) -> list[tf.Tensor]:
    """On 1.15 its gradient does not undo broadcasting."""
    return clone(op, [y * tf.ones_like(x), x * tf.ones_like(y)])


# Without these even the gradient can be wrong.
FIRST_ORDER: dict[str, Repair] = {
    "Abs": _paired_abs,
    "Atan2": _atan2,
    "Cumprod": _product,
    "DynamicStitch": _stitch,
    "Mul": _multiply,
    "Pow": _power,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "Square": _square,
    "TensorListGather": _list_gather,
}

# These serve for second derivatives, and for a gradient that is missing or has no gradient itself.
SECOND_ORDER: dict[str, Repair] = {
    "Abs": _one_sided_abs,
    "FusedBatchNorm": _batch_norm,
    "FusedBatchNormV2": _batch_norm,
    "FusedBatchNormV3": _batch_norm,
    "LRN": _local_response,
    "Prod": _product,
    "ResizeArea": _resize,
    "ResizeBicubic": _resize,
    "ResizeBilinear": _resize,
    "ResizeNearestNeighbor": _resize,
    "Softsign": _softsign,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    **{
        f"SparseSegment{reduction}{variant}": _sparse_segments
        for reduction in ("Sum", "Mean", "SqrtN")
        for variant in ("", "WithNumSegments")
    },
}
