"""The ops of a trust-region update."""

from __future__ import annotations

from typing import Any

from hvp_tf.compat import tf
from hvp_tf.curvature.bound import FedProduct
from hvp_tf.curvature.operator import Operator
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.point import Point
from hvp_tf.graph.settings import setting_tensor
from hvp_tf.graph.walk import ancestors, descendants, frontier
from hvp_tf.runtime.passes import can_pin, draws, variable_reads
from hvp_tf.solvers.cg import as_preconditioner, solve
from hvp_tf.solvers.solution import Stopping


class SolveOps:
    """The solve for the natural gradient: whole in the graph, or a product at a time."""

    def __init__(
        self,
        point: Point,
        gradient: tf.Tensor,
        curvature: Operator,
        damping: Any,
        stopping: Stopping,
        preconditioner: Any = None,
    ) -> None:
        product, damping = curvature._product(point), setting_tensor(damping, curvature.dtype)
        precondition = as_preconditioner(preconditioner, gradient)
        self.stopping = stopping
        self.route = product.route
        self.whole = product.use(lambda A: solve(A, gradient, stopping, precondition), damping)
        self.fed = FedProduct(point, product, curvature.params, damping)
        self.preconditioned = precondition(self.fed.vector) if precondition else None


class UpdateOps:
    """The loss, its gradient and the line search's candidates, on one copy of the model."""

    def __init__(
        self, point: Point, params: Layout, loss: tf.Tensor, constraint: tf.Tensor, bound: Any
    ) -> None:
        self.point = point
        self.values = [point.scalar(loss), point.scalar(constraint)]
        self.parameters = params.flatten(point.leaves_of(params))
        self.candidate = tf.placeholder(params.dtype, [params.size], name="candidate")
        self.candidate_values = point.moved(params, self.candidate, self.values)
        self.gradient = tf.identity(point.gradient(loss, params))
        bound = setting_tensor(bound, tf.float64)
        self.bound = tf.zeros([], tf.float64) if bound is None else bound
        self.draws = draws(point, [*self.values, self.gradient])
        self.old_side = self._old_side()

    def _old_side(self) -> list[tf.Tensor]:
        """Results of networks that stay as they are through the line search."""
        fixed = [t for t in frontier(self.candidate_values, self.candidate) if can_pin(t)]
        reads = [read.op for read in variable_reads(fixed)]
        computed = descendants(reads, ancestors(fixed)).difference(reads)
        return [tensor for tensor in fixed if tensor.op in computed]
