"""The ops of a trust-region update, and their evaluation on one set of feeds."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.bound import FedProduct
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_number, setting_tensor
from hvp_tf.graph.walk import ancestors, descendants, frontier
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.passes import Passes, can_pin, draws, variable_reads
from hvp_tf.solvers.cg import as_preconditioner, solve
from hvp_tf.solvers.host_cg import ArrayFunction, dot, solve_on_host
from hvp_tf.solvers.solution import Solution, Stopping


class UpdateOps:
    """Loss, gradient, solve and candidates, all on one copy of the model."""

    def __init__(
        self,
        loss: tf.Tensor,
        constraint: tf.Tensor,
        curvature: Operator,
        *,
        bound: Any,
        damping: Any,
        stopping: Stopping,
        preconditioner: Any = None,
    ) -> None:
        params = curvature.params
        loss, constraint = tf.convert_to_tensor(loss), tf.convert_to_tensor(constraint)
        self.stopping = stopping
        self.point = point = curvature._point(once=[loss, constraint])
        self.values = [point.scalar(loss), point.scalar(constraint)]
        self.parameters = params.flatten(point.leaves_of(params))
        self.candidate = tf.placeholder(params.dtype, [params.size], name="candidate")
        self.candidate_values = point.moved(params, self.candidate, self.values)
        self.gradient = tf.identity(point.gradient(loss, params))
        self.bound = setting_tensor(bound, tf.float64)
        if self.bound is None:
            self.bound = tf.zeros([], tf.float64)

        product, damping = curvature._product(point), setting_tensor(damping, params.dtype)
        precondition = as_preconditioner(preconditioner, self.gradient)
        self.route = product.route
        self.solve = product.use(lambda A: solve(A, self.gradient, stopping, precondition), damping)
        self.fed = FedProduct(point, product, params, damping)
        self.preconditioned = precondition(self.fed.vector) if precondition else None

        self.draws = draws(point, [*self.values, self.gradient])
        self.old_side = self._old_side()

    def _old_side(self) -> list[tf.Tensor]:
        """Results of networks that stay as they are through the line search."""
        fixed = [t for t in frontier(self.candidate_values, self.candidate) if can_pin(t)]
        reads = [read.op for read in variable_reads(fixed)]
        computed = descendants(reads, ancestors(fixed)).difference(reads)
        return [tensor for tensor in fixed if tensor.op in computed]


@dataclasses.dataclass(frozen=True)
class Direction:
    """The natural gradient `solution.x`, and what was measured on the way to it."""

    parameters: np.ndarray
    loss: float
    constraint: float
    bound: float
    gradient: np.ndarray
    solution: Solution
    residual: np.ndarray
    route: Route

    @property
    def curvature(self) -> float:
        """xᵀ·A·x, which needs no further product: A·x = g − r."""
        return dot(self.solution.x, self.gradient - self.residual)


class Update:
    """One update's view of the data. Its runs share their dropout masks and input batches."""

    def __init__(
        self,
        ops: UpdateOps,
        feeds: Feeds,
        session: Any,
        *,
        curvature_feeds: Feeds = None,
        all_reduce: ArrayFunction | None = None,
    ) -> None:
        self._ops = ops
        self._all_reduce = all_reduce
        self._data = self._curvature_data = Passes(ops.point, feeds, session, ops.draws)
        if self._data.is_single:
            self._data.pin(ops.old_side)
        if curvature_feeds is not None:
            self._curvature_data = Passes(ops.point, curvature_feeds, session, ops.fed.draws)

    def direction(self, multiply: ArrayFunction | None = None) -> Direction:
        """Solves for the natural gradient, with `multiply` as the damped matrix if it is given."""
        ops, data, curvature_data = self._ops, self._data, self._curvature_data
        in_graph = curvature_data.is_single and self._all_reduce is None and multiply is None
        state, slope = [ops.parameters, ops.bound], [*ops.values, ops.gradient]
        if in_graph and curvature_data is data:
            (parameters, bound), (loss, constraint, gradient), (solved, route) = data.first(
                (state, slope, (ops.solve, ops.route))
            )
        else:
            loss, constraint, gradient = self._combined(data, slope)
            parameters, bound = data.first(state)
            if in_graph:
                solved, route = curvature_data.first((ops.solve, ops.route), {ops.gradient: gradient})
            else:
                solved, route = self._solve_on_host(gradient, multiply)
        check_number(bound, "max_constraint")
        values = float(loss), float(constraint), float(bound)
        return Direction(parameters, *values, gradient, solved[0], solved[1], Route(route))

    def values_at(self, parameters: np.ndarray) -> Sequence[Any]:
        """The loss and the constraint at other parameters."""
        ops = self._ops
        return self._combined(self._data, ops.candidate_values, {ops.candidate: parameters})

    def _solve_on_host(
        self, gradient: np.ndarray, multiply: ArrayFunction | None
    ) -> tuple[tuple[Solution, np.ndarray], int]:
        ops, data = self._ops, self._curvature_data
        damping, route = data.first((ops.fed.damping, ops.route))

        def own_product(v: np.ndarray) -> np.ndarray:
            return self._combined(data, [ops.fed.result], {ops.fed.vector: v})[0] + damping * v

        def precondition(v: np.ndarray) -> np.ndarray:
            return data.first(ops.preconditioned, {ops.fed.vector: v})

        has_preconditioner = ops.preconditioned is not None
        solved = solve_on_host(
            multiply or own_product,
            gradient,
            ops.stopping,
            precondition if has_preconditioner else None,
        )
        return solved, route

    def _combined(
        self, data: Passes, tensors: Sequence[tf.Tensor], extra: dict[Any, Any] | None = None
    ) -> list[np.ndarray]:
        values = data.combined(tensors, extra)
        return values if self._all_reduce is None else _reduce(self._all_reduce, values)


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
