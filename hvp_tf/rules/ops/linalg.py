"""Matrix products and factorisations."""

from __future__ import annotations

import string
from typing import Any, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.batching import Batching, NotStatic, broadcasting, contraction, rank
from hvp_tf.rules.ops.determinant import determinant, log_determinant, regular
from hvp_tf.rules.ops.spectra import distinct_eigenvalues, distinct_singular_values, scaled_svd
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
)


def _matmul_batching(op: tf.Operation) -> Iterator[Batching]:
    a, b = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    return contraction(["ki" if a else "ik", "jk" if b else "kj"], "ij")


def _stack_batching(op: tf.Operation) -> Iterator[Batching]:
    return broadcasting(op, inner=2)


def _equation(op: tf.Operation) -> str:
    """An einsum's, with letters for the dots unless those broadcast two inputs."""
    equation: str = op.get_attr("equation").decode()
    terms = equation.partition("->")[0].split(",")
    dotted = [rank(t) - len(term) + 3 for t, term in zip(op.inputs, terms) if "..." in term]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    return equation.replace("...", spare[: dotted[0]]) if len(dotted) == 1 else equation


def _has_dots(op: tf.Operation) -> bool:
    return b"..." in op.get_attr("equation")


def _einsum_batching(op: tf.Operation) -> Iterator[Batching]:
    """Not of a diagonal, or of a sum within one input. Their gradients rearrange all the axes."""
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
    return Limit(~(sizes <= rounding), reason, "Add a small multiple of the identity.")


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
        "Eig SelfAdjointEigV2": Rule(limit=distinct_eigenvalues),
        "Svd": Rule([Repair(1, scaled_svd)], limit=distinct_singular_values),
        "MatrixDeterminant": Rule([Repair(1, determinant)]),
        "LogMatrixDeterminant": Rule([Repair(1, log_determinant)], limit=regular),
        "Qr": Rule(limit=_full_rank),
        "MatrixSolveLs": Rule(gap=Gap(1, _NOT_COMPLEX, _is_complex_and_regularised)),
        "MatrixSquareRoot TridiagonalSolve": Rule(gap=Gap(1, _NOT_COMPLEX, is_complex)),
        "MatrixInverse": Rule([Repair(1, _inverse_of_adjoint, lambda op: op.get_attr("adjoint"))]),
        "MatrixDiagPartV2 MatrixDiagV2": _off_main_diagonal(1),
        "MatrixSetDiagV2": _off_main_diagonal(2),
    }
)
