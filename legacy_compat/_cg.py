"""Conjugate gradient for NumPy callbacks, under the old signatures."""

from __future__ import annotations

import logging
import math
from typing import Any, Callable

import numpy as np

from hvp_tf.errors import InputError
from hvp_tf.solvers.cg import dot, solve
from hvp_tf.solvers.solution import Status, Stopping

logger = logging.getLogger("legacy_compat")

RESIDUAL_TOL = 1e-10


def old_stopping(cg_iters: int, residual_tol: float = RESIDUAL_TOL) -> Stopping:
    """The old solvers bound the squared residual, and carry on through negative curvature."""
    return Stopping(cg_iters, absolute=math.sqrt(residual_tol), at_negative_curvature=False)


def cg(
    f_Ax: Callable[[Any], Any],
    b: Any,
    cg_iters: int = 10,
    callback: Callable[[Any], None] | None = None,
    verbose: bool = False,
    residual_tol: float = RESIDUAL_TOL,
) -> Any:
    """Solves A·x = b by conjugate gradient, where `f_Ax(v)` returns A·v.

    `b` is an array or a list of arrays. The argument and result of `f_Ax`, and the solution, have
    the same structure. `callback(x)` is called before each iteration and once at the end. If `b` or
    a product is not finite, the result is all NaN.
    """
    is_list = isinstance(b, (list, tuple)) and any(np.ndim(part) for part in b)
    shapes = [np.shape(part) for part in (b if is_list else [b])]
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])

    def pack(value: Any) -> np.ndarray:
        flat = np.concatenate([np.ravel(part) for part in (value if is_list else [value])])
        if flat.size != ends[-1]:
            raise InputError(f"f_Ax returned {flat.size} values, but b has {ends[-1]}.")
        return flat if flat.dtype.kind == "f" else flat.astype(float)

    def unpack(flat: np.ndarray) -> Any:
        parts = [part.reshape(shape) for part, shape in zip(np.split(flat.copy(), ends), shapes)]
        return parts if is_list else parts[0]

    def observe(x: np.ndarray, residual: np.ndarray) -> None:
        if callback is not None:
            callback(unpack(x))
        if verbose:
            print(f"{next(count):10d} {dot(residual, residual):16.3g} {math.sqrt(dot(x, x)):14.3g}")

    count = iter(range(cg_iters + 1))
    if verbose:
        print(f"{'iteration':>10} {'squared residual':>16} {'solution norm':>14}")
    stopping = old_stopping(cg_iters, residual_tol)
    solution, residual = solve(
        lambda v: pack(f_Ax(unpack(v))).astype(v.dtype), pack(b), stopping, None, observe
    )
    x = solution.x
    if solution.status is Status.NOT_FINITE:
        x = np.full_like(x, np.nan)
    elif solution.status is Status.NEGATIVE_CURVATURE:
        logger.warning("cg stopped early: the matrix has no curvature along its direction.")
    observe(x, residual)
    return unpack(x)
