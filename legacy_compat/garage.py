"""garage's TensorFlow optimizer and helpers, under all their names from 2019.10 to 2021.03."""

from __future__ import annotations

from typing import Any, Callable

from legacy_compat import _cg as _solver
from legacy_compat._optimizer import ConjugateGradientOptimizer
from legacy_compat._products import FiniteDifferenceHVP, HessianVectorProduct, PearlmutterHVP
from legacy_compat._tensors import (
    LazyDict,
    compile_function,
    flatten_tensor_variables,
    get_target_ops,
    new_tensor,
    new_tensor_like,
    sliced_fun,
    unflatten_tensor_variables,
)

__all__ = [
    "ConjugateGradientOptimizer",
    "FiniteDifferenceHVP",
    "FiniteDifferenceHvp",
    "HessianVectorProduct",
    "LazyDict",
    "PearlmutterHVP",
    "PearlmutterHvp",
    "PerlmutterHvp",
    "_cg",
    "_sliced_fn",
    "cg",
    "compile_function",
    "flatten_tensor_variables",
    "get_target_ops",
    "new_tensor",
    "new_tensor_like",
    "sliced_fun",
    "unflatten_tensor_variables",
]

# Pickles record these paths, so they must be public ones.
for _class in (
    ConjugateGradientOptimizer,
    FiniteDifferenceHVP,
    HessianVectorProduct,
    PearlmutterHVP,
):
    _class.__module__ = __name__


def cg(f_Ax: Callable[[Any], Any], b: Any, cg_iters: int = 10, residual_tol: float = 1e-10) -> Any:
    """Solves A·x = b, until the squared residual is below `residual_tol`."""
    return _solver.cg(f_Ax, b, cg_iters, residual_tol=residual_tol)


_cg = cg
_sliced_fn = sliced_fun
FiniteDifferenceHvp = FiniteDifferenceHVP
PearlmutterHvp = PerlmutterHvp = PearlmutterHVP
