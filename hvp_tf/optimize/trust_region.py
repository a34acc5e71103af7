"""The TRPO update."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.fisher import Fisher
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.graph.settings import check_count, check_number, check_setting
from hvp_tf.optimize.line_search import Candidate, backtrack
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.update import Direction, Update, UpdateOps
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.solvers.cg import check_function
from hvp_tf.solvers.host_cg import dot
from hvp_tf.solvers.solution import Status, Stopping


class TrustRegion:
    """Lowers `loss` while `constraint` stays at or below `max_constraint`.

    A step solves (A + damping·I)·x = g, scales x so that ½·xᵀ(A + damping·I)x = max_constraint,
    and tries θ − backtrack_ratioᵏ·x for k below `max_backtracks`. Candidates are evaluated on a copy
    of the graph, in which results of `stop_gradient` keep their values at θ. The variables are
    written once, if one is accepted.

    `max_constraint` and `damping` may be tensors. `curvature` is A, an undamped operator, by default
    `Fisher(constraint, params)`. `preconditioner` is as for `cg`. `all_reduce` averages an array
    over processes that each hold a copy of the variables and their own rows.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        constraint: tf.Tensor,
        params: Iterable[Any],
        *,
        max_constraint: Any = 0.01,
        damping: Any = 0.01,
        cg_iterations: int = 10,
        backtrack_ratio: float = 0.8,
        max_backtracks: int = 15,
        curvature: Operator | None = None,
        preconditioner: Any = None,
        all_reduce: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._params = params = as_params(params)
        check_scalar(loss, "The loss", params.graph)
        check_scalar(constraint, "The constraint", params.graph)
        check_setting(max_constraint, "max_constraint", params.graph)
        check_setting(damping, "damping", params.graph)
        check_count(cg_iterations, "cg_iterations", least=1)
        check_count(max_backtracks, "max_backtracks")
        check_number(backtrack_ratio, "backtrack_ratio", positive=True)
        if backtrack_ratio >= 1:
            raise InputError(f"backtrack_ratio must be below 1, got {backtrack_ratio}.")
        if preconditioner is not None:
            check_function(preconditioner, "preconditioner")
        if all_reduce is not None and not callable(all_reduce):
            raise InputTypeError(f"all_reduce must be a function, got {all_reduce!r}.")
        operator = Fisher(constraint, params) if curvature is None else curvature
        _check_curvature(operator, params)
        self._ratio = float(backtrack_ratio)
        self._tries = max_backtracks
        self._all_reduce = all_reduce

        def build() -> UpdateOps:
            with hoisted(params.graph, "TrustRegion"):
                self._params.build()
                return UpdateOps(
                    loss,
                    constraint,
                    operator,
                    bound=max_constraint,
                    damping=damping,
                    stopping=Stopping(cg_iterations, relative=_tolerance(params.dtype)),
                    preconditioner=preconditioner,
                )

        self._ops = Once(build)

    @property
    def params(self) -> FlatParams:
        return self._params

    def build(self) -> TrustRegion:
        """Adds every op that `step` and `propose` need."""
        self._ops()
        return self

    def step(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> StepReport:
        """Takes one step, or leaves the variables exactly as they are and says why.

        `curvature_feeds`, such as a subsample, take the place of `feeds` in the products.
        """
        update = self._update(feeds, session, curvature_feeds)
        direction = update.direction()
        step, reason = _full_step(direction)
        candidate = None
        if reason is None:
            candidate = backtrack(
                update.values_at,
                direction.parameters,
                step,
                loss_before=direction.loss,
                bound=direction.bound,
                ratio=self._ratio,
                tries=self._tries,
            )
            reason = candidate.reason if candidate else Reason.NO_IMPROVEMENT
        if candidate and reason is Reason.ACCEPTED:
            self._params.set(candidate.parameters, session)
        return report(direction, step, candidate, reason, reason is Reason.ACCEPTED)

    def propose(
        self, feeds: Feeds = None, session: Any = None, *, curvature_feeds: Feeds = None
    ) -> np.ndarray:
        """The scaled natural gradient, which a full step subtracts from θ. Writes nothing."""
        step, reason = _full_step(self._update(feeds, session, curvature_feeds).direction())
        if reason not in (None, Reason.ZERO_GRADIENT):
            raise HvpError(f"There is no step to propose: {reason.value}.")
        return step

    def _update(self, feeds: Feeds, session: Any, curvature_feeds: Feeds) -> Update:
        return Update(
            self._ops(), feeds, session, curvature_feeds=curvature_feeds, all_reduce=self._all_reduce
        )


def _tolerance(dtype: tf.DType) -> float:
    """The relative residual below which further iterations would fit only rounding."""
    return 8 * float(np.finfo(dtype.as_numpy_dtype).eps)


def _check_curvature(curvature: Any, params: FlatParams) -> None:
    if not isinstance(curvature, Operator):
        raise InputTypeError(f"curvature must be an operator, such as Hessian, got {curvature!r}.")
    ours, theirs = ([id(compat.variable_source(v)) for v in p] for p in (params, curvature.params))
    if ours != theirs:
        raise InputError("curvature must be over the same variables as params, in the same order.")
    if compat.is_tensor(curvature._damping) or curvature._damping:
        raise InputError("curvature must be undamped. Give the damping to TrustRegion instead.")


def _full_step(direction: Direction) -> tuple[np.ndarray, Reason | None]:
    """The step to the edge of the region; or zeros, and why there is none."""
    x = direction.solution.x
    if direction.solution.status is Status.NOT_FINITE or not math.isfinite(direction.loss):
        return np.zeros_like(x), Reason.NOT_FINITE
    if not direction.gradient.any():
        return np.zeros_like(x), Reason.ZERO_GRADIENT
    if not direction.curvature > 0:
        return np.zeros_like(x), Reason.NEGATIVE_CURVATURE
    scale = math.sqrt(2 * direction.bound / direction.curvature)
    return (scale * x.astype(np.float64)).astype(x.dtype), None


def report(
    direction: Direction, step: np.ndarray, last: Candidate | None, reason: Reason, accepted: bool
) -> StepReport:
    taken = last if accepted else None
    expected = dot(direction.gradient, step) if step.any() else 0.0
    return StepReport(
        accepted=accepted,
        reason=reason,
        loss_before=direction.loss,
        loss_after=taken.loss if taken else direction.loss,
        expected_improvement=expected * (taken.fraction if taken else 1.0),
        constraint=taken.constraint if taken else direction.constraint,
        backtracks=last.rejections if last else 0,
        status=direction.solution.status,
        iterations=int(direction.solution.iterations),
        route=direction.route,
    )
