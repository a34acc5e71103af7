"""rllab's TensorFlow optimizer and helpers."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf.compat import tf
from legacy_compat import garage
from legacy_compat._cg import cg
from legacy_compat.garage import (
    HessianVectorProduct,
    PerlmutterHvp,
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
    "FiniteDifferenceHvp",
    "HessianVectorProduct",
    "PerlmutterHvp",
    "cg",
    "compile_function",
    "flatten_tensor_variables",
    "get_target_ops",
    "lazydict",
    "new_tensor",
    "new_tensor_like",
    "sliced_fun",
    "unflatten_tensor_variables",
]

lazydict = garage.LazyDict


class FiniteDifferenceHvp(garage.FiniteDifferenceHVP):
    """garage's `FiniteDifferenceHVP` with rllab's arguments. As in rllab, `grad_clip` is unused."""

    def __init__(
        self,
        base_eps: float = 1e-8,
        symmetric: bool = True,
        grad_clip: Any = None,
        num_slices: int = 1,
    ) -> None:
        super().__init__(base_eps, symmetric, num_slices)
        self.grad_clip = grad_clip


class ConjugateGradientOptimizer(garage.ConjugateGradientOptimizer):
    """garage's optimizer with rllab's arguments.

    `debug_nan` starts no debugger. The log and `last_report` report a NaN instead.
    """

    def __init__(
        self,
        cg_iters: int = 10,
        reg_coeff: float = 1e-5,
        subsample_factor: float = 1.0,
        backtrack_ratio: float = 0.8,
        max_backtracks: int = 15,
        debug_nan: bool = False,
        accept_violation: bool = False,
        hvp_approach: Any = None,
        num_slices: int = 1,
    ) -> None:
        search = cg_iters, reg_coeff, subsample_factor, backtrack_ratio, max_backtracks
        super().__init__(*search, accept_violation, hvp_approach, num_slices)
        self._debug_nan = debug_nan

    def update_opt(  # type: ignore[override]
        self,
        loss: tf.Tensor,
        target: Any,
        leq_constraint: tuple[tf.Tensor, Any],
        inputs: Iterable[tf.Tensor],
        extra_inputs: Iterable[tf.Tensor] | None = None,
        constraint_name: str = "constraint",
        name: str | None = None,
        *unused: Any,
        **also_unused: Any,
    ) -> None:
        """Sets the loss and the constraint.

        Unknown arguments are ignored, because rllab's regressors pass the same ones, such as
        `network_outputs`, to every optimizer.
        """
        super().update_opt(
            loss, target, leq_constraint, inputs, extra_inputs, name, constraint_name
        )
