"""The one step, of which each optimizer is a setting: solve, scale, search, and write."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from typing import Any, Callable

import numpy as np

from hvp_tf.graph.scopes import Lazy
from hvp_tf.optimize.adaptation import Adaptation
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.line_search import LineSearch
from hvp_tf.optimize.programs import Problem, StepPrograms
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.solving import find_direction
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.team import team_for
from hvp_tf.solvers.cg import ArrayFunction


@dataclasses.dataclass(eq=False)
class Step:
    """Calls from several threads take turns."""

    name: str
    problem: Problem
    # From a direction to the vector that a full step subtracts, or to why there is none.
    scale: Callable[[Direction], np.ndarray | Reason]
    search: LineSearch
    # In the place of `params.set`.
    write: Callable[[np.ndarray], Any] | None = None
    all_reduce: Any = None
    # For a problem without a damping.
    adaptation: Adaptation | None = None

    def __post_init__(self) -> None:
        self._programs = Lazy(self.problem.params.graph, self.name, self._build_programs)
        self._locks: Any = weakref.WeakKeyDictionary()

    def build(self) -> None:
        self._programs().build()

    def take(
        self,
        feeds: Feeds,
        session: Any,
        curvature_feeds: Feeds = None,
        *,
        multiply: ArrayFunction | None = None,
        moves: bool = True,
    ) -> tuple[Direction, StepReport]:
        """`multiply` is the damped matrix, for a problem without a curvature."""
        params = self.problem.params
        session = sessions.resolve(session, params.graph)
        programs, team = self._programs(), team_for(session, params, self.all_reduce)
        write = self.write or functools.partial(params.set, session=session)

        def attempt() -> tuple[Direction, StepReport]:
            memory = self.adaptation.recall(team, session) if self.adaptation else None
            direction, data = find_direction(
                programs, feeds, curvature_feeds, session, team, multiply, memory
            )
            move = self.scale(direction) if moves else Reason.NO_IMPROVEMENT
            if isinstance(move, Reason):
                return direction, direction.refusal(move)
            evaluate = functools.partial(data.total, programs.candidate, name="a candidate")
            report, parameters = self.search.along(direction, move, evaluate)
            if report.accepted:
                team.write(lambda: write(parameters))
            if self.adaptation:
                self.adaptation.learn(direction, report, team, session)
            return direction, report

        # Threads that meet in `all_reduce`, each with its own session, must overlap.
        with self._locks.setdefault(session if self.all_reduce else self, threading.RLock()):
            return team.retry_after_faults(attempt)

    def _build_programs(self) -> StepPrograms:
        if not self.write:
            self.problem.params.build()
        return StepPrograms(self.problem)
