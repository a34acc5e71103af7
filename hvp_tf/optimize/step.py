"""The one step, of which each optimizer is a setting: solve, scale, search, and write."""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import Any, Callable

import numpy as np

from hvp_tf.graph.scopes import Lazy
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.line_search import LineSearch
from hvp_tf.optimize.programs import Problem, StepPrograms
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.solving import Solving
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.team import Team, team_for
from hvp_tf.solvers.host_cg import ArrayFunction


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
    # For a problem without a damping: this step's, and where its solve starts.
    recall: Callable[[Team], tuple[float, np.ndarray]] | None = None
    # Called after each line search.
    learn: Callable[[Direction, StepReport], None] = lambda direction, report: None

    def __post_init__(self) -> None:
        self._programs = Lazy(self.problem.params.graph, self.name, self._build_programs)
        self._lock = threading.RLock()

    def build(self) -> None:
        self._programs().build()

    def take(
        self,
        feeds: Feeds,
        session: Any,
        curvature_feeds: Feeds = None,
        multiply: ArrayFunction | None = None,
    ) -> tuple[Direction, StepReport]:
        """`multiply` is the damped matrix, for a problem without a curvature."""

        def search(solving: Solving, direction: Direction, team: Team) -> StepReport:
            move, candidate = self.scale(direction), self._programs().candidate
            if isinstance(move, Reason):
                return direction.refusal(move)
            evaluate = functools.partial(solving.data.total, candidate, name="a candidate")
            report, parameters = self.search.along(direction, move, evaluate)
            if report.accepted:
                write = self.write or functools.partial(self.problem.params.set, session=session)
                team.write(lambda: write(parameters))
            self.learn(direction, report)
            return report

        return self.solve(feeds, session, curvature_feeds, multiply, then=search)

    def solve(
        self,
        feeds: Feeds,
        session: Any,
        curvature_feeds: Feeds = None,
        multiply: ArrayFunction | None = None,
        then: Callable[[Solving, Direction, Team], Any] = lambda *_: None,
    ) -> tuple[Direction, Any]:
        """The direction, and what `then` makes of it. A cluster's fault starts both again."""
        session = sessions.resolve(session, self.problem.params.graph)
        programs, team = self._programs(), team_for(session, self.problem.params, self.all_reduce)

        def attempt() -> tuple[Direction, Any]:
            damping, start = self.recall(team) if self.recall else (None, None)
            solving = Solving(programs, feeds, curvature_feeds, session, team, damping)
            direction = solving.direction(multiply, start)
            return direction, then(solving, direction, team)

        with self._lock:
            return team.retry_after_faults(attempt)

    def _build_programs(self) -> StepPrograms:
        if not self.write:
            self.problem.params.build()
        return StepPrograms(self.problem)
