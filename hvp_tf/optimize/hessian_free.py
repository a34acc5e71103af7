"""Hessian-free optimisation: damped Newton steps by conjugate gradient."""

from __future__ import annotations

import dataclasses
import math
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
from hvp_tf.optimize.step import LineSearch, Optimizer, Step
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import Memo, Team
from hvp_tf.solvers.cg import dot
from hvp_tf.solvers.solution import Stopping

# The share of the last solution that the next solve starts from.
_WARMTH = 0.95
_DAMPING_RANGE = (1e-12, 1e12)


class HessianFree(Optimizer):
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
        check_number(damping, "damping", positive=True)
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

        is_eager = operator.recipe is not None
        # A damping that the user has set goes before a saved one.
        self._damping, self._is_set_by_user, self._has_stepped = float(damping), False, False
        self._last_solution = np.zeros(params.size, params.dtype.as_numpy_dtype)
        self._memo: Any = None if is_eager else Memo("HessianFree", params, params.size + 1)
        super().__init__(
            new_step, params, is_eager, curvature=operator, preconditioner=preconditioner
        )

    @property
    def damping(self) -> float:
        return self._damping

    @damping.setter
    def damping(self, value: float) -> None:
        self._damping, self._is_set_by_user = value, True

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step. If the search fails, the variables stay and the damping rises.

        `curvature_feeds`, such as a subsample, take the place of `feeds` in the products.
        """
        check_number(self.damping, "damping", positive=True)
        _, report = self._take(feeds, session, curvature_feeds)
        return dataclasses.replace(report, constraint=math.nan)

    def _recall(self, team: Team, session: Any) -> tuple[float, np.ndarray]:
        state = np.append(self._last_solution, np.float64(self._damping))
        saved = self._memo.values.get(session) if self._is_saved_by(team) else None
        if saved is not None and saved[-1]:
            state = np.append(saved[:-1], self._damping) if self._is_set_by_user else saved
        # The workers must agree. Where nothing is saved, one that was restarted takes the others'.
        state = team.combine(state, 1.0 if self._has_stepped else 1e-100, "share a damping")
        self._damping = float(state[-1])
        return self._damping, _WARMTH * state[:-1].astype(self._last_solution.dtype)

    def _learn(self, direction: Direction, report: StepReport, team: Team, session: Any) -> None:
        self._last_solution = direction.solution.x * (report.accepted and not report.backtracks)
        damping = self._damping * _damping_factor(direction, report)
        self._damping = float(np.clip(damping, *_DAMPING_RANGE))
        self._has_stepped, self._is_set_by_user = True, False
        if self._is_saved_by(team):
            state = np.append(self._last_solution, np.float64(self._damping))
            team.write(lambda: self._memo.values.set(state, session))

    def _is_saved_by(self, team: Team) -> bool:
        return bool(team.is_cluster and self._memo and self._memo.variable is not None)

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
