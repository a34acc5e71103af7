"""Sums, products and extremes along axes and over segments."""

from __future__ import annotations

from typing import Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import cut
from hvp_tf.rules.batching import along_given, along_last, reduction
from hvp_tf.rules.ops.kinks import root_seam, squared_size
from hvp_tf.rules.rule import (
    Gap,
    Repair,
    Rule,
    Seam,
    SeamKind,
    always,
    by_type,
    is_complex,
    linear,
    one,
    seam_at,
    zero,
)


def _product(op: tf.Operation, x: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """The product of the nonzero factors, times that of the zeros written to second order."""

    def total(terms: tf.Tensor) -> tf.Tensor:
        return _as_sum(op, terms, *rest)

    is_zero = tf.cast(tf.equal(x, 0), x.dtype)
    zeros = tf.where_v2(tf.equal(x, 0), x, zero(x))
    count, first, second = map(total, (is_zero, zeros, tf.square(zeros)))
    by_count = [1, first, (tf.square(first) - second) / 2]
    factor = sum(tf.cast(tf.equal(count, n), x.dtype) * term for n, term in enumerate(by_count))
    others = x - zeros + is_zero
    if x.dtype.is_complex:  # The products' gradients lack a conjugate.
        return [tf.exp(total(tf.log(others))) * factor]
    return [clone(op, [others, *rest])[0] * factor]


def _as_sum(op: tf.Operation, x: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
    """The sum over the same entries as the op reduces."""
    if op.type == "Cumprod":
        return tf.cumsum(x, rest[0], op.get_attr("exclusive"), op.get_attr("reverse"))
    return (tf.unsorted_segment_sum if op.type.startswith("Unsorted") else tf.segment_sum)(x, *rest)


def _segment_mean(op: tf.Operation, x: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """Of all entries, or of the extreme ones. For an empty segment, the gradient divides by 0."""
    result = cut(clone(op, [x, *rest])[0])
    counts = tf.ones_like(x)
    if op.type != "SegmentMean":
        is_extreme = tf.equal(x, tf.gather(result, tf.maximum(rest[0], 0)))
        x, counts = tf.where_v2(is_extreme, x, zero(x)), tf.cast(is_extreme, x.dtype)
    total, count = (_as_sum(op, each, *rest) for each in (x, counts))
    is_empty = tf.equal(count, 0)
    return [tf.where_v2(is_empty, result, total / tf.where_v2(is_empty, one(x), count))]


def _scattered_sum(op: tf.Operation, x: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """A first, extra segment takes the entries whose id is negative."""
    ids, count = (tf.cast(each, tf.int32) for each in rest)
    shape = tf.concat([[count + 1], tf.shape(x)[tf.rank(ids) :]], 0)
    return [tf.scatter_nd(tf.expand_dims(tf.maximum(ids + 1, 0), -1), x, shape)[1:]]


def _lacks_ranks(op: tf.Operation) -> bool:
    """On 1.15 its gradient needs them, and the backward pass of a lookup in a loop loses them."""
    return compat.IS_TF1 and None in (op.inputs[0].shape.rank, op.inputs[1].shape.rank)


def _complex_norm(op: tf.Operation, z: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    squares = tf.reduce_sum(squared_size(z), axis, op.get_attr("keep_dims"))
    return [tf.cast(tf.sqrt(squares), z.dtype)]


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


def _largest(op: tf.Operation, x: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
    """The order is read from the bits, which are a decision."""
    bits = tf.bitcast(x, tf.as_dtype(f"int{8 * x.dtype.size}"))
    places = clone(op, [tf.bitcast(bits, x.dtype), count])[1]
    width, shape = tf.shape(x)[-1], tf.shape(places)
    starts = tf.reshape(tf.range(0, tf.size(x), width), tf.concat([shape[:-1], [1]], 0))
    return [tf.gather(tf.reshape(x, [-1]), starts + tf.cast(places, tf.int32)), places]


def _has_two_extremes(op: tf.Operation, x: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
    if "Segment" in op.type:
        extremes = tf.gather(clone(op, [x, *rest])[0], tf.maximum(rest[0], 0))
        return _as_sum(op, tf.cast(tf.equal(x, extremes), tf.int32), *rest) > 1
    extremes = (tf.reduce_max if "Max" in op.type else tf.reduce_min)(x, rest[0], keepdims=True)
    return tf.reduce_sum(tf.cast(tf.equal(x, extremes), tf.int32), rest[0]) > 1


def _has_equals(op: tf.Operation, x: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    ordered = tf.sort(x)
    return tf.equal(ordered[..., 1:], ordered[..., :-1])


def _extreme_seam(op: tf.Operation, live: Sequence[int]) -> Seam | None:
    """A softmax that subtracts its largest logit is the same for any of them."""
    shifts = [each for each in op.outputs[0].consumers() if each.type == "Sub"]
    shifted = [each.outputs[0] for each in shifts if each.inputs[0] is op.inputs[0]]
    is_shift = any(reader.type == "Exp" for each in shifted for reader in each.consumers())
    return None if is_shift and op.type == "Max" else Seam(SeamKind.SHARES, _has_two_extremes)


RULES = by_type(
    {
        "Mean Sum": Rule(forward=linear, batching=reduction, in_loops=always),
        "All Any Prod": Rule(batching=reduction),
        "Cumsum": Rule(batching=along_given, in_loops=always),
        "SegmentProd UnsortedSegmentProd": Rule(
            [Repair(1, _product, is_complex), Repair(2, _product)]
        ),
        # The gradient of Prod is made of these.
        "Cumprod": Rule([Repair(1, _product)], batching=along_given),
        "Max Min": Rule(seam=_extreme_seam, batching=reduction, in_loops=always),
        "ArgMax ArgMin": Rule(
            decides=(0,), seam=seam_at(SeamKind.POOL, _has_two_extremes), batching=reduction
        ),
        "NthElement": Rule(seam=seam_at(SeamKind.POOL, _has_equals), batching=along_last),
        "TopKV2": Rule(
            decided=_largest, seam=seam_at(SeamKind.POOL, _has_equals), batching=along_last
        ),
        "SegmentMean": Rule([Repair(2, _segment_mean)]),
        "SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin": Rule(
            [Repair(2, _segment_mean)], seam=_extreme_seam
        ),
        "UnsortedSegmentSum": Rule([Repair(1, _scattered_sum, _lacks_ranks)]),
        "EuclideanNorm": Rule(
            [Repair(1, _complex_norm, is_complex)], seam=root_seam, batching=reduction
        ),
        "CumulativeLogsumexp": Rule(
            gap=Gap(2, "its gradient's own derivative is wrong at zero"), batching=along_given
        ),
        "SparseSegmentMean SparseSegmentMeanWithNumSegments SparseSegmentSqrtN "
        "SparseSegmentSqrtNWithNumSegments SparseSegmentSum SparseSegmentSumWithNumSegments": Rule(
            [Repair(2, _sparse_segments)]
        ),
    }
)
