"""Sums, products and extremes along axes and over segments."""

from __future__ import annotations

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.rule import Gap, Repair, Rule, by_type, linear, zero


def _product(op: tf.Operation, x: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    """The product of the nonzero factors, times that of the zeros written to second order."""
    if op.type == "Prod":
        options = {"axis": axis, "keepdims": op.get_attr("keep_dims")}
        total = tf.reduce_sum
    else:
        options = {name: op.get_attr(name) for name in ("exclusive", "reverse")}
        options["axis"], total = axis, tf.cumsum
    is_zero = tf.cast(tf.equal(x, 0), x.dtype)
    zeros = tf.where_v2(tf.equal(x, 0), x, zero(x))
    count, first, second = (total(each, **options) for each in (is_zero, zeros, tf.square(zeros)))
    by_count = [1, first, (tf.square(first) - second) / 2]
    factor = sum(tf.cast(tf.equal(count, n), x.dtype) * term for n, term in enumerate(by_count))
    return [clone(op, [x - zeros + is_zero, axis])[0] * factor]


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
        "Prod": Rule([Repair(2, _product)]),
        "Cumprod": Rule([Repair(1, _product)]),
        "CumulativeLogsumexp": Rule(gap=Gap(2, "its gradient's own derivative is wrong at zero")),
        "SparseSegmentMean SparseSegmentMeanWithNumSegments SparseSegmentSqrtN "
        "SparseSegmentSqrtNWithNumSegments SparseSegmentSum SparseSegmentSumWithNumSegments": Rule(
            [Repair(2, _sparse_segments)]
        ),
    }
)
