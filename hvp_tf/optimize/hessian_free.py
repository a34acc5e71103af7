"""Hessian-free optimisation: damped Newton steps by conjugate gradient."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Iterable

import numpy as np

from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.compat import tf
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.graph.settings import check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.trust_region import check_search
from hvp_tf.optimize.update import Update
from hvp_tf.optimize.update_ops import SolveOps, UpdateOps
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.team import Team, team_for
from hvp_tf.solvers.cg import check_preconditioner
from hvp_tf.solvers.host_cg import dot
from hvp_tf.solvers.solution import Stopping

# The share of the last solution that the next solve starts from.
_WARMTH = 0.95
_DAMPING_RANGE = (1e-12, 1e12)


class HessianFree:
    """Lowers `loss` by steps that solve (A + damping·I)·x = g.

    A is the Gauss-Newton matrix through `outputs`, or without them the Hessian. `damping` is only
    the first value: it falls when the loss follows the quadratic model, and rises when it does not.
    It is an attribute, so that a program that resumes can set it.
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
        self._params = params = as_params(params)
        check_number(damping, "damping", positive=True)
        check_number(tolerance, "tolerance")
        check_search(cg_iterations, backtrack_ratio, max_backtracks)
        check_preconditioner(preconditioner)
        operator = (
            Hessian(loss, params) if outputs is None else GaussNewton(loss, params, outputs=outputs)
        )
        self.damping, self._has_stepped = float(damping), False
        self._search: dict[str, Any] = {"ratio": float(backtrack_ratio), "tries": max_backtracks}
        self._last_solution = np.zeros(params.size, params.dtype.as_numpy_dtype)

        def build() -> tuple[UpdateOps, SolveOps]:
            with hoisted(params.graph, "HessianFree"):
                params.build()
                point = operator._point(way_out=PLAIN_OPS)
                no_constraint = tf.zeros([], params.dtype)
                ops = UpdateOps(point, params, operator._loss, no_constraint, 0.0)
                fed_damping = tf.placeholder(params.dtype, [], name="damping")
                stopping = Stopping(cg_iterations, relative=tolerance)
                return ops, SolveOps(point, None, operator, fed_damping, stopping, preconditioner)

        self._ops = Once(build)

    @property
    def params(self) -> FlatParams:
        return self._params

    def build(self) -> HessianFree:
        """Adds every op that `step` needs."""
        self._ops()
        return self

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step, or leaves the variables exactly as they are and raises the damping."""
        check_number(self.damping, "damping", positive=True)
        session = sessions.resolve(session, self._params.graph)
        team = team_for(session, self._params)
        return team.persevere(functools.partial(self._step, feeds, session, curvature_feeds, team))

    def _step(self, feeds: Feeds, session: Any, curvature_feeds: Feeds, team: Team) -> StepReport:
        ops, solver = self._ops()
        # The workers must agree. One that was restarted has lost these, and takes the others'.
        mine = np.append(self._last_solution, np.float64(self.damping))
        state = team.combine(mine, 1.0 if self._has_stepped else 1e-100, "share a damping")
        damping, start = float(state[-1]), _WARMTH * state[:-1].astype(self._last_solution.dtype)
        update = Update(ops, solver, feeds, session, team, {solver.fed.damping: damping})
        direction = update.direction(solver, curvature_feeds, start)
        obstacle = direction.obstacle
        if obstacle not in (None, Reason.NEGATIVE_CURVATURE):
            return direction.refusal(obstacle)

        # Where the curvature is negative at once, the gradient is still a way down.
        step = direction.gradient / damping if obstacle else direction.solution.x
        write = functools.partial(self._params.set, session=session)
        report = update.take(direction, step, write, **self._search)
        self._last_solution = direction.solution.x * (report.accepted and not report.backtracks)
        self._has_stepped = True
        self.damping = float(np.clip(damping * _damping_factor(direction, report), *_DAMPING_RANGE))
        return dataclasses.replace(report, constraint=math.nan)


def _damping_factor(direction: Direction, report: StepReport) -> float:
    """Levenberg and Marquardt's rule, on the ratio of the loss's fall to the model's."""
    if not report.accepted:
        return 4.0
    predicted = dot(direction.gradient, direction.solution.x) - direction.curvature / 2
    if report.backtracks or predicted <= 0:
        return 2.0
    ratio = (report.loss_before - report.loss_after) / predicted
    return 0.5 if ratio > 0.75 else 1.5 if ratio < 0.25 else 1.0
