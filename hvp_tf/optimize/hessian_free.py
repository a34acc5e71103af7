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
from hvp_tf.optimize.adaptation import Adaptation
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.eager import EagerStep
from hvp_tf.optimize.line_search import LineSearch
from hvp_tf.optimize.programs import Problem
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.step import Step
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.solvers.solution import Stopping


class HessianFree:
    """Lowers `loss` by steps that solve (A + damping·I)·x = g.

    A is the Gauss-Newton matrix through `outputs`, or without them the Hessian. `damping` is only
    the first value: it falls when the loss follows the quadratic model, and rises when it does not.
    It is an attribute, so that a program that resumes can set it. A cluster saves it by itself.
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
        self.params = params = as_params(params, loss)
        check_number(damping, "damping", positive=True)
        check_number(tolerance, "tolerance")
        check_count(cg_iterations, "cg_iterations", least=1)
        check_preconditioner(preconditioner)
        operator = (
            Hessian(loss, params) if outputs is None else GaussNewton(loss, params, outputs=outputs)
        )
        is_eager = operator.recipe is not None
        self._adaptation = Adaptation(params, float(damping), is_eager=is_eager)
        stopping = Stopping(cg_iterations, relative=tolerance)
        search = LineSearch(backtrack_ratio, max_backtracks)

        def new_step(params: FlatParams, curvature: Curvature, preconditioner: Any) -> Step:
            problem = Problem(params, curvature.loss, curvature, None, stopping, preconditioner)
            return Step("HessianFree", problem, self._scale, search, adaptation=self._adaptation)

        given = {"curvature": operator, "preconditioner": preconditioner}
        self._step = EagerStep(new_step, params, **given) if is_eager else new_step(params, **given)

    @property
    def damping(self) -> float:
        return self._adaptation.damping

    @damping.setter
    def damping(self, value: float) -> None:
        self._adaptation.damping, self._adaptation.is_set_by_user = value, True

    def build(self) -> HessianFree:
        """Adds every op that `step` needs."""
        self._step.build()
        return self

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step, or leaves the variables exactly as they are and raises the damping."""
        check_number(self.damping, "damping", positive=True)
        _, report = self._step.take(feeds, session, curvature_feeds)
        return dataclasses.replace(report, constraint=math.nan)

    def _scale(self, direction: Direction) -> np.ndarray | Reason:
        if direction.obstacle is Reason.NEGATIVE_CURVATURE:  # The gradient is still a way down.
            return direction.gradient / self.damping
        return direction.obstacle or direction.solution.x
