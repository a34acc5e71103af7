"""Singular values and eigenvalues, whose derivatives divide by the gaps between them."""

from __future__ import annotations

from typing import Callable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import cut
from hvp_tf.rules.rule import Limit, epsilon, one

Readers = Callable[[tf.Tensor], Sequence[tf.Operation]]

_WAY_OUT = (
    "Move the matrix off that point, for instance by adding a small diagonal of unequal numbers, "
    "or write the function without the decomposition."
)


def scaled_svd(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """The gradient takes squared gaps below 1e-10 for none, however small the matrix is."""
    largest = cut(tf.reduce_max(tf.abs(matrix), [-2, -1]))
    is_usual = (largest > 1e-30) & (largest < 1e30)
    scale = 2 ** tf.round(tf.log(tf.where_v2(is_usual, largest, one(largest))) / 0.693) / 2**8
    values, *vectors = clone(op, [matrix / tf.cast(scale, matrix.dtype)[..., None, None]])
    # For a complex matrix, the gradient heeds a seed for the values' imaginary parts too.
    return [tf.cast(tf.real(values) * scale[..., None], values.dtype), *vectors]


def distinct_singular_values(
    op: tf.Operation, inputs: Sequence[tf.Tensor], is_curved: bool, readers: Readers
) -> Limit | None:
    if is_curved and inputs[0].dtype.is_complex and any(map(readers, op.outputs[1:])):
        reason = "the second derivatives of complex singular vectors are wrong"
        return Limit(tf.constant(False), reason, "Use the eigenvectors of its Gram matrix.")
    values = tf.linalg.svd(cut(inputs[0]), compute_uv=False)
    # Each also has its negative among the eigenvalues of [[0, A], [Aᴴ, 0]].
    return _apart(
        op, values, tf.concat([values, -values], -1), is_curved, readers, "singular values"
    )


def distinct_eigenvalues(
    op: tf.Operation, inputs: Sequence[tf.Tensor], is_curved: bool, readers: Readers
) -> Limit | None:
    values = clone(op, [cut(inputs[0])], compute_v=tf.AttrValue(b=False))[0]
    return _apart(op, values, values, is_curved, readers, "eigenvalues")


def _apart(
    op: tf.Operation,
    values: tf.Tensor,
    others: tf.Tensor,
    is_curved: bool,
    readers: Readers,
    name: str,
) -> Limit | None:
    """Each value whose curvature or vectors are used must stand clear of the `others`."""
    used = [t for t in op.outputs if readers(t) and (is_curved or t.value_index)]
    if not used:
        return None
    largest = tf.reduce_max(tf.abs(values), -1, keepdims=True)[..., None]
    least_gap = max(epsilon(values.dtype) ** (2 / 3), 1e-8) * largest
    gaps = tf.abs(values[..., None] - others[..., None, :])

    def has_neighbour(within: tf.Tensor | float) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(gaps <= within, tf.int32), -1) > 1

    is_crowded = has_neighbour(least_gap)
    crowded = [
        tf.reduce_any(_as_read(is_crowded, tensor, reader))
        for tensor in used
        for reader in readers(tensor)
    ]
    if compat.IS_TF1:  # There, an exact tie among the others makes the whole gradient NaN.
        crowded.append(tf.reduce_any(has_neighbour(0.0)))
    zeros = ", or one is zero" if op.type == "Svd" else ""
    return Limit(~tf.reduce_any(crowded), f"two of its {name} are equal{zeros}", _WAY_OUT)


def _as_read(flags: tf.Tensor, result: tf.Tensor, reader: tf.Operation) -> tf.Tensor:
    """Of a flag for each value, those that `reader` takes from `result`: all, if in doubt."""
    if result.value_index == 0 and result.op.type == "Svd" and _takes_largest(reader):
        return flags[..., :1]
    settings = [tf.get_static_value(tensor) for tensor in list(reader.inputs)[1:]]
    if reader.type != "StridedSlice" or any(each is None for each in settings):
        return flags
    if result.value_index:  # A column of vectors goes with each value.
        if not result.shape[-2:].is_fully_defined() or result.shape[-1] != flags.shape[-1]:
            return flags
        flags = tf.stack([flags] * int(result.shape[-2]), -2)
    return clone(
        reader, [flags, *map(tf.constant, settings)], T=tf.AttrValue(type=tf.bool.as_datatype_enum)
    )[0]


def _takes_largest(op: tf.Operation) -> bool:
    """As tf.norm does."""
    users = op.outputs[0].consumers() if op.type == "Abs" else [op]
    users = [user for user in users if user.type not in ("Equal", "Shape")]
    return all(user.type == "Max" and _has_last_axis(user) for user in users)


def _has_last_axis(reduction: tf.Operation) -> bool:
    axes, rank = tf.get_static_value(reduction.inputs[1]), reduction.inputs[0].shape.rank
    return axes is not None and bool({-1, (rank or 0) - 1} & set(axes.flat))
