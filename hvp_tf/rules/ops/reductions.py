"""Sums, products and extremes along axes and over segments."""

from __future__ import annotations

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import cut
from hvp_tf.rules.ops.roots import squared_size
from hvp_tf.rules.rule import Gap, Repair, Rule, by_type, is_complex, linear, one, zero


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


RULES = by_type(
    {
        "Mean Sum": Rule(forward=linear),
        "SegmentProd UnsortedSegmentProd": Rule(
            [Repair(1, _product, is_complex), Repair(2, _product)]
        ),
        # The gradient of Prod is made of these.
        "Cumprod": Rule([Repair(1, _product)]),
        "SegmentMax SegmentMean SegmentMin UnsortedSegmentMax UnsortedSegmentMin": Rule(
            [Repair(2, _segment_mean)]
        ),
        "UnsortedSegmentSum": Rule([Repair(1, _scattered_sum, _lacks_ranks)]),
        "EuclideanNorm": Rule([Repair(1, _complex_norm, is_complex)]),
        "CumulativeLogsumexp": Rule(gap=Gap(2, "its gradient's own derivative is wrong at zero")),
        "SparseSegmentMean SparseSegmentMeanWithNumSegments SparseSegmentSqrtN "
        "SparseSegmentSqrtNWithNumSegments SparseSegmentSum SparseSegmentSumWithNumSegments": Rule(
            [Repair(2, _sparse_segments)]
        ),
    }
)
