"""The ops of a trust-region update."""

from __future__ import annotations

import functools
from typing import Any

from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import FedProduct
from hvp_tf.curvature.operator import Operator
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.settings import setting_tensor
from hvp_tf.graph.walk import ancestors, descendants, frontier
from hvp_tf.runtime.pins import can_pin, draws, fixed_part, variable_reads
from hvp_tf.runtime.team import server_reads
from hvp_tf.solvers.cg import as_preconditioner, is_kfac, solve
from hvp_tf.solvers.kfac import kfac
from hvp_tf.solvers.solution import Stopping


class SolveOps:
    """A solve's products one at a time, and with a `gradient` the whole solve in the graph."""

    def __init__(
        self,
        point: Point,
        gradient: tf.Tensor | None,
        curvature: Operator,
        damping: Any,
        stopping: Stopping,
        preconditioner: Any = None,
    ) -> None:
        product, damping = curvature._product(point), setting_tensor(damping, curvature.dtype)
        self.fed = fed = FedProduct(point, product, curvature.params, damping)
        if is_kfac(preconditioner):
            preconditioner = kfac(point, curvature, damping)
        precondition = as_preconditioner(preconditioner, fed.vector)
        self.stopping = stopping
        self.route = product.route
        self.whole = None
        if gradient is not None:
            self.whole = product.use(lambda A: solve(A, gradient, stopping, precondition), damping)
        self.preconditioned = precondition(fed.vector) if precondition else fed.vector
        self.factors = fixed_part([self.preconditioned], [fed.vector])
        self.remote = server_reads([fed.result, tf.identity(fed.damping), self.preconditioned])


class UpdateOps:
    """The loss, its gradient and the line search's candidates, on one copy of the model."""

    def __init__(
        self,
        point: Point,
        params: Layout,
        loss: tf.Tensor,
        constraint: tf.Tensor,
        bound: Any,
        hold_stopped: bool = True,
    ) -> None:
        self.point = point
        self.values = [point.scalar(loss), point.scalar(constraint)]
        self.parameters = params.flatten(point.leaves_of(params))
        self.candidate = tf.placeholder(params.dtype, [params.size], name="candidate")
        moved = functools.partial(point.moved, params, self.candidate)
        # The loss, and then each reading of the constraint.
        self.candidate_values = moved(self.values, hold_stopped=hold_stopped)
        if hold_stopped and point.has_stops(self.values[1]):
            self.candidate_values += moved(self.values[1:], hold_stopped=False)
        self.gradient = tf.identity(point.gradient(loss, params))
        bound = setting_tensor(bound, tf.float64)
        self.bound = tf.zeros([], tf.float64) if bound is None else bound
        self.draws = draws(point, [*self.values, self.gradient])
        self.old_side = self._old_side()
        self.remote = server_reads([*self.values, self.parameters, self.bound])

    def _old_side(self) -> list[tf.Tensor]:
        """Results of networks that stay as they are through the line search."""
        fixed = [t for t in frontier(self.candidate_values, self.candidate) if can_pin(t)]
        reads = [read.op for read in variable_reads(fixed)]
        computed = descendants(reads, ancestors(fixed)).difference(reads)
        return [tensor for tensor in fixed if tensor.op in computed]
