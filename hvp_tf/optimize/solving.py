"""Finds a step's direction, in as few runs as the data allow."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf.curvature.product import Route
from hvp_tf.graph.settings import check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.programs import StepPrograms
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds, is_single
from hvp_tf.runtime.runner import Runner
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.host_cg import ArrayFunction, solve_on_host
from hvp_tf.solvers.solution import Solution


class Solving:
    """One step's view of the data. `data` runs the loss, and so the line search too.

    `damping` is for a problem that has none of its own.
    """

    def __init__(
        self,
        programs: StepPrograms,
        feeds: Feeds,
        curvature_feeds: Feeds,
        session: Any,
        team: Team,
        damping: float | None,
    ) -> None:
        self._programs, self._stopping = programs, programs.problem.stopping
        is_one_run = team.is_alone and is_single(
            feeds if curvature_feeds is None else curvature_feeds
        )
        self._in_graph = is_one_run and bool(programs.solves)
        own = [programs.start, programs.slope, programs.candidate]
        curved = [programs.solves[0]()] if self._in_graph else programs.for_host()

        # All use one copy of the shared variables, taken once all have come to the step.
        team.meet_over(programs.point.layout)
        remote = programs.server_reads(*own, *curved)
        common = dict(zip(remote, sessions.run(session, remote) if remote else ()))
        if damping is not None:
            (fed,) = programs.damping.outputs
            common[fed] = np.asarray(damping, fed.dtype.as_numpy_dtype)
        options: dict[str, Any] = {"team": team, "common": common}
        if curvature_feeds is None:
            self.data = self._curved = Runner(
                programs.point, feeds, session, own + curved, **options
            )
        else:
            self.data = Runner(programs.point, feeds, session, own, **options)
            self._curved = Runner(programs.point, curvature_feeds, session, curved, **options)

    def direction(self, multiply: ArrayFunction | None, start: np.ndarray | None) -> Direction:
        """`multiply` is the damped matrix, for a problem without a curvature."""
        programs, data = self._programs, self.data
        solved: Sequence[Any] = ()
        if self._in_graph and self._curved is data:
            state, slope, solved = data.together(
                programs.start, programs.slope, programs.solves[0]()
            )
        else:
            slope, state = (
                data.total(programs.slope, name="the gradient"),
                data.first(programs.start),
            )
        (parameters, bound), (loss, constraint, gradient) = state, slope
        check_number(bound, "max_constraint")
        if multiply:
            solution, residual = solve_on_host(
                lambda v: data.consensus(multiply(v), v), gradient, self._stopping
            )
        elif self._in_graph:
            solution, residual, fell_back = self._solve_in_graph(gradient, solved)
        else:
            solution, residual, fell_back = self._solve_on_host(gradient, start)
        route = Route.CALLBACK if multiply else programs.chosen(fell_back).route
        loss, constraint, bound = float(loss), float(constraint), float(bound)
        return Direction(parameters, loss, constraint, bound, gradient, solution, residual, route)

    def _solve_in_graph(self, gradient: np.ndarray, solved: Any) -> tuple[Any, ...]:
        solves, data = (
            self._programs.solves,
            self._curved.given({self._programs.gradient: gradient}),
        )
        *first, is_valid = solved or data.first(solves[0]())
        *solution, residual = first if is_valid else data.first(solves[1]())[:-1]
        return Solution(*solution), residual, not is_valid

    def _solve_on_host(self, gradient: np.ndarray, start: Any) -> tuple[Any, ...]:
        programs, data = self._programs, self._curved
        product, preconditioned = programs.product(), programs.preconditioned()
        (damping,) = data.first(programs.damping)

        def multiply(v: np.ndarray) -> np.ndarray:
            return data.total(product, v, name="a product")[0] + damping * v

        def precondition(v: np.ndarray) -> np.ndarray:
            return data.consensus(data.first(preconditioned, v)[0], v) if preconditioned else v

        found = solve_on_host(multiply, gradient, self._stopping, precondition, start=start)
        return (*found, data.falls_back(product))
