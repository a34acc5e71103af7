"""Determinants whose derivatives are right at singular matrices and at equal singular values."""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import cut
from hvp_tf.rules.rule import Limit, one, zero


def determinant(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """Rotates the three weakest directions into one corner, and writes that corner out in full.

    With B = Uᴴ·A·V for constant unitary U and V, det A = det U · det B₁₁ · det S / det V, where
    S = B₂₂ − B₂₁·B₁₁⁻¹·B₁₂ is 3×3.
    """
    size = op.inputs[0].shape[-1:].num_elements()
    if size is not None and size <= 2:
        return [_written_out(_padded(matrix, 3))]
    matrix = _padded(matrix, tf.maximum(tf.shape(matrix)[-1], 4)) if size is None else matrix
    finite = tf.where_v2(tf.is_finite(tf.abs(matrix)), matrix, zero(matrix))
    strengths, u, v = map(cut, tf.linalg.svd(finite))
    rotated = tf.matmul(u, tf.matmul(matrix, v), adjoint_a=True)
    turn = cut(tf.linalg.det(u) * tf.conj(tf.linalg.det(v)))
    if size == 3:
        return [turn * _written_out(rotated)]
    # With four null directions, the value and its first three derivatives are zero.
    is_null = tf.equal(strengths[..., -4], 0)
    identity = tf.eye(tf.shape(matrix)[-1] - 3, dtype=matrix.dtype)
    is_usable = ~is_null & tf.reduce_all(tf.equal(finite, matrix), [-2, -1])
    block = tf.where_v2(is_usable[..., None, None], rotated[..., :-3, :-3], identity)
    # Rounding leaves B₁₁ only nearly diagonal, which must not make it singular.
    diagonal = tf.where_v2(
        is_usable[..., None], tf.cast(strengths[..., :-3], matrix.dtype), one(matrix)
    )
    change = block - cut(block)
    solved = tf.linalg.solve(change + tf.linalg.diag(diagonal), rotated[..., :-3, -3:])
    corner = _written_out(rotated[..., -3:, -3:] - tf.matmul(rotated[..., -3:, :-3], solved))
    rest = tf.reduce_prod(diagonal, -1) * tf.exp(
        _log_det_near_identity(change / diagonal[..., None])
    )
    return [tf.where_v2(is_null, zero(matrix), turn) * rest * corner]


def log_determinant(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """TensorFlow's gradient has no phase, and goes through a singular value decomposition."""
    sign, size = map(cut, clone(op, [matrix]))
    # Only the line search's copies, which have no guard, meet a singular matrix.
    is_singular = ~tf.is_finite(tf.real(size))[..., None, None]
    usable = tf.where_v2(is_singular, tf.eye(tf.shape(matrix)[-1], dtype=matrix.dtype), matrix)
    change = _log_det_near_identity(tf.matmul(cut(tf.linalg.inv(usable)), usable - cut(usable)))
    growth = tf.cast(tf.real(change), matrix.dtype)
    return [sign * tf.exp(change - growth), size + growth]


def regular(op: tf.Operation, inputs: Sequence[tf.Tensor], *_: Any) -> Limit:
    is_regular = tf.is_finite(tf.real(clone(op, inputs)[1]))
    return Limit(is_regular, "its matrix is singular", "Add a small multiple of the identity.")


def _log_det_near_identity(x: tf.Tensor) -> tf.Tensor:
    """log det(I + x) to third order, for an x whose value is 0."""
    square = tf.matmul(x, x)
    return tf.linalg.trace(x - square / 2 + tf.matmul(square, x) / 3)


def _padded(matrix: tf.Tensor, size: tf.Tensor | int) -> tf.Tensor:
    """With ones further down its diagonal."""
    own = tf.shape(matrix)[-1]
    ones = tf.linalg.diag(tf.cast(tf.range(size) >= own, matrix.dtype))
    margins = tf.concat([tf.zeros([tf.rank(matrix) - 2, 2], tf.int32), [[0, size - own]] * 2], 0)
    return tf.pad(matrix, margins) + ones


def _written_out(matrix: tf.Tensor) -> tf.Tensor:
    first, second, third = (matrix[..., row, :] for row in range(3))

    def turned(row: tf.Tensor, by: int) -> tf.Tensor:
        return tf.concat([row[..., by:], row[..., :by]], -1)

    minors = turned(second, 1) * turned(third, 2) - turned(second, 2) * turned(third, 1)
    return tf.reduce_sum(first * minors, -1)
