"""Matrix products and factorisations."""

from __future__ import annotations

import string
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import cut
from hvp_tf.rules.batching import Batching, NotStatic, broadcasting, contraction, rank
from hvp_tf.rules.rule import (
    Gap,
    Limit,
    Repair,
    Rule,
    Tangents,
    always,
    bilinear,
    by_type,
    epsilon,
    is_complex,
    linear,
    number,
    one,
    zero,
)

# Gives the ops that bring a result its derivative.
_Readers = Callable[[tf.Tensor], Sequence[tf.Operation]]

_ADD_IDENTITY = "Add a small multiple of the identity."
_SEPARATE = (
    "Move the matrix off that point, for instance by adding a small diagonal of unequal numbers, "
    "or write the function without the decomposition."
)


def _matmul_batching(op: tf.Operation) -> Iterator[Batching]:
    a, b = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    return contraction(["ki" if a else "ik", "jk" if b else "kj"], "ij")


def _stack_batching(op: tf.Operation) -> Iterator[Batching]:
    return broadcasting(op, inner=2)


def _equation(op: tf.Operation) -> str:
    """An einsum's equation, with letters for the dots unless those broadcast two inputs."""
    equation: str = op.get_attr("equation").decode()
    terms = equation.partition("->")[0].split(",")
    dotted = [rank(t) - len(term) + 3 for t, term in zip(op.inputs, terms) if "..." in term]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    return equation.replace("...", spare[: dotted[0]]) if len(dotted) == 1 else equation


def _has_dots(op: tf.Operation) -> bool:
    return b"..." in op.get_attr("equation")


def _einsum_batching(op: tf.Operation) -> Iterator[Batching]:
    """Empty for a diagonal or a sum within one input, whose gradients rearrange all the axes."""
    equation = _equation(op)
    *terms, result = equation.replace("->", ",").split(",")
    is_plain = all(term.count(each) == 1 < equation.count(each) for term in terms for each in term)
    return contraction(terms, result) if is_plain and len(set(result)) == len(result) else iter(())


def _without_dots(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor] | None:
    """With dots, a weight's gradient is a stack of one for each row, and their sum."""
    try:
        equation = _equation(op).encode()
    except NotStatic:
        return None
    is_new = equation != op.get_attr("equation")
    return clone(op, inputs, equation=tf.AttrValue(s=equation)) if is_new else None


def _einsum_forward(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    return bilinear(op, tangents) if len(tangents) == 2 else linear(op, tangents)


def _as_one_matmul(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor] | None:
    """For one matrix against a stack. Its gradient would be a stack of matrices, and their sum."""
    is_layer = y.shape.rank == 2 and y.shape.num_elements() and x.shape.rank
    if not is_layer or op.get_attr("adj_x") or not x.dtype.is_floating:
        return None
    depth, width = y.shape.as_list()[:: -1 if op.get_attr("adj_y") else 1]
    rows = tf.reshape(x, [-1, depth])
    product = tf.matmul(rows, y, transpose_b=op.get_attr("adj_y"))
    return [tf.reshape(product, tf.concat([tf.shape(x)[:-1], [width]], 0))]


def _from_lower_triangle(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """The kernel reads one triangle, where the gradient takes the matrix for symmetric."""
    lower, diagonal = tf.linalg.band_part(matrix, -1, 0), tf.linalg.band_part(matrix, 0, 0)
    below = lower - diagonal
    if matrix.dtype.is_complex:
        diagonal = (diagonal + tf.conj(diagonal)) / 2
    return clone(op, [below + tf.linalg.adjoint(below) + diagonal])


def _inverse_of_adjoint(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """Older gradients ignore `adjoint`."""
    return [tf.linalg.inv(tf.linalg.adjoint(matrix))]


def _is_complex_and_regularised(op: tf.Operation) -> bool:
    return is_complex(op) and number(op.inputs[2]) != 0


def _full_rank(op: tf.Operation, inputs: Sequence[tf.Tensor], *_: Any) -> Limit:
    """The gradient of a QR decomposition divides by the diagonal of R."""
    sizes = tf.abs(tf.linalg.diag_part(clone(op, inputs)[1]))
    rounding = (
        8 * epsilon(sizes.dtype) * tf.reduce_max(tf.abs(inputs[0]), -2)[..., : tf.shape(sizes)[-1]]
    )
    reason = "its matrix's first columns are not independent"
    return Limit(~(sizes <= rounding), reason, _ADD_IDENTITY)


def _determinant(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """A form whose derivatives are right at singular matrices, and at equal singular values.

    It rotates the three weakest directions into one corner, and writes that corner out in full.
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


def _log_determinant(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """TensorFlow's gradient has no phase, and goes through a singular value decomposition."""
    sign, size = map(cut, clone(op, [matrix]))
    # Only the line search's copies, which have no guard, meet a singular matrix.
    is_singular = ~tf.is_finite(tf.real(size))[..., None, None]
    usable = tf.where_v2(is_singular, tf.eye(tf.shape(matrix)[-1], dtype=matrix.dtype), matrix)
    change = _log_det_near_identity(tf.matmul(cut(tf.linalg.inv(usable)), usable - cut(usable)))
    growth = tf.cast(tf.real(change), matrix.dtype)
    return [sign * tf.exp(change - growth), size + growth]


def _regular(op: tf.Operation, inputs: Sequence[tf.Tensor], *_: Any) -> Limit:
    is_regular = tf.is_finite(tf.real(clone(op, inputs)[1]))
    return Limit(is_regular, "its matrix is singular", _ADD_IDENTITY)


def _log_det_near_identity(x: tf.Tensor) -> tf.Tensor:
    """log det(I + x) to third order, for an x whose value is 0."""
    square = tf.matmul(x, x)
    return tf.linalg.trace(x - square / 2 + tf.matmul(square, x) / 3)


def _padded(matrix: tf.Tensor, size: tf.Tensor | int) -> tf.Tensor:
    """`matrix`, grown to `size` rows with ones further down its diagonal."""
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


def _scaled_svd(op: tf.Operation, matrix: tf.Tensor) -> list[tf.Tensor]:
    """The gradient takes squared gaps below 1e-10 for none, however small the matrix is."""
    largest = cut(tf.reduce_max(tf.abs(matrix), [-2, -1]))
    is_usual = (largest > 1e-30) & (largest < 1e30)
    scale = 2 ** tf.round(tf.log(tf.where_v2(is_usual, largest, one(largest))) / 0.693) / 2**8
    values, *vectors = clone(op, [matrix / tf.cast(scale, matrix.dtype)[..., None, None]])
    # For a complex matrix, the gradient heeds a seed for the values' imaginary parts too.
    return [tf.cast(tf.real(values) * scale[..., None], values.dtype), *vectors]


def _distinct_singular_values(
    op: tf.Operation, inputs: Sequence[tf.Tensor], is_curved: bool, readers: _Readers
) -> Limit | None:
    if is_curved and inputs[0].dtype.is_complex and any(map(readers, op.outputs[1:])):
        reason = "the second derivatives of complex singular vectors are wrong"
        return Limit(tf.constant(False), reason, "Use the eigenvectors of its Gram matrix.")
    values = tf.linalg.svd(cut(inputs[0]), compute_uv=False)
    # Each also has its negative among the eigenvalues of [[0, A], [Aᴴ, 0]].
    return _apart(
        op, values, tf.concat([values, -values], -1), is_curved, readers, "singular values"
    )


def _distinct_eigenvalues(
    op: tf.Operation, inputs: Sequence[tf.Tensor], is_curved: bool, readers: _Readers
) -> Limit | None:
    values = clone(op, [cut(inputs[0])], compute_v=tf.AttrValue(b=False))[0]
    return _apart(op, values, values, is_curved, readers, "eigenvalues")


def _apart(
    op: tf.Operation,
    values: tf.Tensor,
    others: tf.Tensor,
    is_curved: bool,
    readers: _Readers,
    name: str,
) -> Limit | None:
    """Derivatives divide by the gaps, so each value that is used must differ from the `others`."""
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
    return Limit(~tf.reduce_any(crowded), f"two of its {name} are equal{zeros}", _SEPARATE)


def _as_read(flags: tf.Tensor, result: tf.Tensor, reader: tf.Operation) -> tf.Tensor:
    """The flags of the values that `reader` takes from `result`, or all of them if in doubt."""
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
    """Whether it reads only the largest singular value, as tf.norm does."""
    users = op.outputs[0].consumers() if op.type == "Abs" else [op]
    users = [user for user in users if user.type not in ("Equal", "Shape")]
    return all(user.type == "Max" and _has_last_axis(user) for user in users)


def _has_last_axis(reduction: tf.Operation) -> bool:
    axes, rank = tf.get_static_value(reduction.inputs[1]), reduction.inputs[0].shape.rank
    return axes is not None and bool({-1, (rank or 0) - 1} & set(axes.flat))


def _off_main_diagonal(index: int) -> Rule:
    def when(op: tf.Operation) -> bool:
        return bool(np.any(tf.get_static_value(op.inputs[index]) != 0))

    return Rule(gap=Gap(1, "its gradient is wrong off the main diagonal", when))


_NOT_COMPLEX = "its gradient is wrong for complex matrices"

RULES = by_type(
    {
        "MatMul": Rule(forward=bilinear, batching=_matmul_batching, in_loops=always),
        "BatchMatMul": Rule(forward=bilinear, batching=_stack_batching, in_loops=always),
        "BatchMatMulV2": Rule(
            rewrite=_as_one_matmul, forward=bilinear, batching=_stack_batching, in_loops=always
        ),
        "Einsum": Rule(
            rewrite=_without_dots,
            forward=_einsum_forward,
            batching=_einsum_batching,
            in_loops=lambda op: not _has_dots(op),
        ),
        "Cholesky": Rule([Repair(1, _from_lower_triangle)]),
        "Eig SelfAdjointEigV2": Rule(limit=_distinct_eigenvalues),
        "Svd": Rule([Repair(1, _scaled_svd)], limit=_distinct_singular_values),
        "MatrixDeterminant": Rule([Repair(1, _determinant)]),
        "LogMatrixDeterminant": Rule([Repair(1, _log_determinant)], limit=_regular),
        "Qr": Rule(limit=_full_rank),
        "MatrixSolveLs": Rule(gap=Gap(1, _NOT_COMPLEX, _is_complex_and_regularised)),
        "MatrixSquareRoot TridiagonalSolve": Rule(gap=Gap(1, _NOT_COMPLEX, is_complex)),
        "MatrixInverse": Rule([Repair(1, _inverse_of_adjoint, lambda op: op.get_attr("adjoint"))]),
        "MatrixDiagPartV2 MatrixDiagV2": _off_main_diagonal(1),
        "MatrixSetDiagV2": _off_main_diagonal(2),
    }
)
