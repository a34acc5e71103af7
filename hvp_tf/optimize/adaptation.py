"""What a Hessian-free step hands to the next: a damping, and a start for its solve."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.report import StepReport
from hvp_tf.runtime.memo import Memo
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.cg import dot

# The share of the last solution that the next solve starts from.
_WARMTH = 0.95
_DAMPING_RANGE = (1e-12, 1e12)


class Adaptation:
    def __init__(self, params: FlatParams, damping: float, *, is_eager: bool) -> None:
        # A damping that the user has set goes before a saved one.
        self.damping, self.is_set_by_user, self._has_stepped = damping, False, False
        self._last_solution = np.zeros(params.size, params.dtype.as_numpy_dtype)
        self._memo = None if is_eager else Memo("HessianFree", params, params.size + 1)

    def recall(self, team: Team, session: Any) -> tuple[float, np.ndarray]:
        """This step's damping, and where its solve starts."""
        state, memo = self._state(), self._memo_in(team)
        saved = memo.read(session) if memo else None
        if saved is not None and saved[-1]:
            state = np.append(saved[:-1], self.damping) if self.is_set_by_user else saved
        # The workers must agree. Where nothing is saved, one that was restarted takes the others'.
        state = team.combine(state, 1.0 if self._has_stepped else 1e-100, "share a damping")
        self.damping = float(state[-1])
        return self.damping, _WARMTH * state[:-1].astype(self._last_solution.dtype)

    def learn(self, direction: Direction, report: StepReport, team: Team, session: Any) -> None:
        """Call it after each line search."""
        self._last_solution = direction.solution.x * (report.accepted and not report.backtracks)
        damping = self.damping * _damping_factor(direction, report)
        self.damping = float(np.clip(damping, *_DAMPING_RANGE))
        self._has_stepped, self.is_set_by_user, memo = True, False, self._memo_in(team)
        if memo:
            team.write(lambda: memo.write(session, self._state()))

    def _state(self) -> np.ndarray:
        return np.append(self._last_solution, np.float64(self.damping))

    def _memo_in(self, team: Team) -> Memo | None:
        is_kept = team.is_cluster and self._memo and self._memo.variable is not None
        return self._memo if is_kept else None


def _damping_factor(direction: Direction, report: StepReport) -> float:
    """Levenberg and Marquardt's rule, on the ratio of the loss's fall to the model's."""
    if not report.accepted:
        return 4.0
    predicted = dot(direction.gradient, direction.solution.x) - direction.curvature / 2
    if report.backtracks or predicted <= 0:
        return 2.0
    ratio = (report.loss_before - report.loss_after) / predicted
    return 0.5 if ratio > 0.75 else 1.5 if ratio < 0.25 else 1.0
