"""Runs a trust-region update's ops on one set of feeds."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.curvature.product import Route
from hvp_tf.graph.settings import check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.line_search import backtrack
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.update_ops import SolveOps, UpdateOps
from hvp_tf.runtime.feeds import Feed, Feeds
from hvp_tf.runtime.shard import Shard, pull
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.host_cg import ArrayFunction, solve_on_host
from hvp_tf.solvers.solution import Stopping


class Update:
    """One update's view of the data. Its runs share their dropout masks and input batches."""

    def __init__(
        self,
        ops: UpdateOps,
        solver: SolveOps | None,
        feeds: Feeds,
        session: Any,
        team: Team,
        settings: Feed | None = None,
    ) -> None:
        self._ops = ops
        self._team = team
        remote = [*ops.remote, *(solver.remote if solver else ())]
        held = {**pull(ops.point, remote, session, team), **(settings or {})}
        self._data = Shard(ops.point, feeds, session, team, held)
        self._data.pin(ops.draws)
        self._data.keep(ops.old_side)

    def direction(
        self, solver: SolveOps, curvature_feeds: Feeds = None, start: np.ndarray | None = None
    ) -> Direction:
        """Solves for the natural gradient, in as few runs as the data allow."""
        ops, fed = self._ops, solver.fed
        data = self._data if curvature_feeds is None else self._data.with_feeds(curvature_feeds)
        in_graph = data.is_whole and solver.whole is not None
        if in_graph and data is self._data:
            state, slope = [ops.parameters, ops.bound], [*ops.values, ops.gradient]
            return _direction(*data.first((state, slope, solver.whole, solver.route)))
        if in_graph:
            state, slope = self._measure()
            solved = data.first((solver.whole, solver.route), {ops.gradient: slope[-1]})
            return _direction(state, slope, *solved)

        data.pin(fed.draws)
        data.keep(fed.fixed)
        state, slope = self._measure()
        damping, route, factors = data.first((fed.damping, solver.route, solver.factors))
        known = dict(zip(solver.factors, factors))

        def multiply(v: np.ndarray) -> np.ndarray:
            return data.total("a product", [fed.result], {fed.vector: v})[0] + damping * v

        def precondition(v: np.ndarray) -> np.ndarray:
            if solver.preconditioned is fed.vector:
                return v
            return data.consensus(data.first(solver.preconditioned, {**known, fed.vector: v}), v)

        solved = solve_on_host(multiply, slope[-1], solver.stopping, precondition, start=start)
        return _direction(state, slope, solved, route)

    def direction_by(self, multiply: ArrayFunction, stopping: Stopping) -> Direction:
        """The same, for a damped matrix that only the host can apply."""
        state, slope = self._measure()
        solved = solve_on_host(lambda v: self._data.consensus(multiply(v), v), slope[-1], stopping)
        return _direction(state, slope, solved, Route.CALLBACK)

    def take(
        self,
        direction: Direction,
        step: np.ndarray,
        write: Callable[[np.ndarray], Any],
        *,
        ratio: float,
        tries: int,
        accept_violation: bool = False,
    ) -> StepReport:
        """Backtracks along −step, and writes the candidate that is good enough, if one is."""
        ops = self._ops
        last = backtrack(
            lambda x: self._data.total("a candidate", ops.candidate_values, {ops.candidate: x}),
            direction.parameters,
            step,
            loss_before=direction.loss,
            bound=direction.bound,
            ratio=ratio,
            tries=tries,
        )
        if last is None:
            return direction.refusal(Reason.NO_IMPROVEMENT)
        tolerated = accept_violation and last.reason is not Reason.NOT_FINITE
        taken = bool(last.reason is Reason.ACCEPTED or tolerated)
        if taken:
            self._team.write(lambda: write(last.parameters))
        return direction.report(step, last, taken=taken)

    def _measure(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        ops = self._ops
        slope = self._data.total("the gradient", [*ops.values, ops.gradient])
        return self._data.first([ops.parameters, ops.bound]), slope


def _direction(
    state: Sequence[Any], slope: Sequence[Any], solved: Sequence[Any], route: int
) -> Direction:
    (parameters, bound), (loss, constraint, gradient), (solution, residual) = state, slope, solved
    check_number(bound, "max_constraint")
    loss, constraint, bound = float(loss), float(constraint), float(bound)
    return Direction(
        parameters, loss, constraint, bound, gradient, solution, residual, Route(route)
    )
