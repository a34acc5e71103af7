"""Hessian-free optimisation: damped Newton steps by conjugate gradient."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.curvature.solving import check_preconditioner
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.optimize.direction import Direction, Problem
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.step import Damped, LineSearch, Step
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.solvers.cg import dot
from hvp_tf.solvers.solution import Stopping

_DAMPING_RANGE = (1e-12, 1e12)


class HessianFree(Damped):
    """Lowers `loss` by Newton steps: each solves (A + damping·I)·x = ∇loss, and searches along −x.

    A is the Gauss-Newton matrix through `outputs`, or without them the Hessian. The solve stops
    at `cg_iterations`, or at a relative residual of `tolerance`. `preconditioner` is as for `cg`.

    `damping` is the initial value. It falls when the loss follows the quadratic model, and rises
    when it does not. To resume training, set the attribute; a cluster saves and restores it itself.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        params: Iterable[Any],
        *,
        outputs: Any = None,
        damping: float = 1.0,
        cg_iterations: int = 50,
        tolerance: float = 1e-2,
        backtrack_ratio: float = 0.5,
        max_backtracks: int = 15,
        preconditioner: Any = None,
    ) -> None:
        params = as_params(params, loss)
        check_number(tolerance, "tolerance")
        check_count(cg_iterations, "cg_iterations", least=1)
        check_preconditioner(preconditioner)
        operator = (
            Hessian(loss, params) if outputs is None else GaussNewton(loss, params, outputs=outputs)
        )
        stopping = Stopping(cg_iterations, relative=tolerance)
        search = LineSearch(backtrack_ratio, max_backtracks)

        def new_step(params: FlatParams, curvature: Curvature, preconditioner: Any) -> Step:
            problem = Problem(params, curvature.loss, curvature, None, stopping, preconditioner)
            hooks: Any = {"recall": self._recall, "learn": self._learn}
            return Step("HessianFree", problem, self._scale, search, **hooks)

        given = {"curvature": operator, "preconditioner": preconditioner, "damping": damping}
        super().__init__("HessianFree", new_step, params, bool(operator.recipe), **given)

    def _next_damping(self, direction: Direction, report: StepReport) -> float:
        return float(np.clip(self.damping * _damping_factor(direction, report), *_DAMPING_RANGE))

    def _scale(self, direction: Direction) -> np.ndarray | Reason:
        if direction.obstacle is Reason.NEGATIVE_CURVATURE:  # The gradient is still a way down.
            return direction.gradient / self.damping
        return direction.obstacle or direction.solution.x


def _damping_factor(direction: Direction, report: StepReport) -> float:
    """Levenberg and Marquardt's rule, on the ratio of the loss's fall to the model's."""
    if not report.accepted:
        return 4.0
    predicted = dot(direction.gradient, direction.solution.x) - direction.curvature / 2
    if report.backtracks or predicted <= 0:
        return 2.0
    ratio = (report.loss_before - report.loss_after) / predicted
    return 0.5 if ratio > 0.75 else 1.5 if ratio < 0.25 else 1.0
