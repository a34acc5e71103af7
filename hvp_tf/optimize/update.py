"""Runs a trust-region update's ops on one set of feeds."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.line_search import Candidate, backtrack
from hvp_tf.optimize.update_ops import SolveOps, UpdateOps
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.passes import Passes
from hvp_tf.solvers.host_cg import ArrayFunction, solve_on_host
from hvp_tf.solvers.solution import Stopping


class Update:
    """One update's view of the data. Its runs share their dropout masks and input batches."""

    def __init__(
        self, ops: UpdateOps, feeds: Feeds, session: Any, all_reduce: ArrayFunction | None = None
    ) -> None:
        self._ops = ops
        self._session = session
        self._all_reduce = all_reduce
        self._data = Passes(ops.point, feeds, session, ops.draws)
        if self._data.is_single:
            self._data.pin(ops.old_side)

    def direction(self, solver: SolveOps, curvature_feeds: Feeds = None) -> Direction:
        """Solves for the natural gradient, in as few runs as the data allow."""
        ops, data = self._ops, self._data
        if curvature_feeds is not None:
            data = Passes(ops.point, curvature_feeds, self._session, solver.fed.draws)
        elif data.is_single and self._all_reduce is None:
            state, slope = [ops.parameters, ops.bound], [*ops.values, ops.gradient]
            return _direction(*data.first((state, slope, solver.whole, solver.route)))
        else:
            data.pin(solver.fed.draws)

        state, slope = self._measure()
        if data.is_single and self._all_reduce is None:
            solved = data.first((solver.whole, solver.route), {ops.gradient: slope[-1]})
            return _direction(state, slope, *solved)
        fed = solver.fed
        damping, route = data.first((fed.damping, solver.route))

        def multiply(v: np.ndarray) -> np.ndarray:
            return self._combined(data, [fed.result], {fed.vector: v})[0] + damping * v

        def precondition(v: np.ndarray) -> np.ndarray:
            return (
                v
                if solver.preconditioned is None
                else data.first(solver.preconditioned, {fed.vector: v})
            )

        return _direction(
            state, slope, solve_on_host(multiply, slope[-1], solver.stopping, precondition), route
        )

    def direction_by(self, multiply: ArrayFunction, stopping: Stopping) -> Direction:
        """The same, for a damped matrix that only the host can apply."""
        state, slope = self._measure()
        return _direction(
            state, slope, solve_on_host(multiply, slope[-1], stopping), Route.CALLBACK
        )

    def search(
        self, direction: Direction, step: np.ndarray, ratio: float, tries: int
    ) -> Candidate | None:
        """Backtracks along −step, and writes nothing."""
        ops = self._ops
        return backtrack(
            lambda theta: self._combined(self._data, ops.candidate_values, {ops.candidate: theta}),
            direction.parameters,
            step,
            loss_before=direction.loss,
            bound=direction.bound,
            ratio=ratio,
            tries=tries,
        )

    def _measure(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        ops = self._ops
        slope = self._combined(self._data, [*ops.values, ops.gradient])
        return self._data.first([ops.parameters, ops.bound]), slope

    def _combined(
        self, data: Passes, tensors: Sequence[tf.Tensor], extra: dict[Any, Any] | None = None
    ) -> list[np.ndarray]:
        values = data.combined(tensors, extra)
        return values if self._all_reduce is None else _reduce(self._all_reduce, values)


def _direction(
    state: Sequence[Any], slope: Sequence[Any], solved: Sequence[Any], route: int
) -> Direction:
    (parameters, bound), (loss, constraint, gradient), (solution, residual) = state, slope, solved
    check_number(bound, "max_constraint")
    loss, constraint, bound = float(loss), float(constraint), float(bound)
    return Direction(
        parameters, loss, constraint, bound, gradient, solution, residual, Route(route)
    )


def _reduce(all_reduce: Callable[[np.ndarray], Any], values: Sequence[Any]) -> list[np.ndarray]:
    """Averages several arrays over the processes in one call."""
    packed = np.concatenate([np.ravel(value) for value in values])
    averaged = all_reduce(packed)
    if np.shape(averaged) != packed.shape:
        raise InputError(
            f"all_reduce must return the averaged array, of shape {packed.shape}, "
            f"but returned {type(averaged).__name__} of shape {np.shape(averaged)}."
        )
    pieces = np.split(np.array(averaged), np.cumsum([np.size(value) for value in values[:-1]]))
    return [piece.reshape(np.shape(v)).astype(v.dtype) for piece, v in zip(pieces, values)]
