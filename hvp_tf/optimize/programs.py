"""The ops of a step, all on one copy of the model."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.linear_map import LinearMap, damped
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.solving import as_preconditioner
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.settings import setting_tensor
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.joining import Joiner
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.program import Program, build_fallbacks, products, relayed_products
from hvp_tf.runtime.team import server_reads
from hvp_tf.solvers.cg import solve
from hvp_tf.solvers.kfac import is_kfac
from hvp_tf.solvers.solution import Stopping


@dataclasses.dataclass(frozen=True)
class Problem:
    """Lower `loss` along (curvature + damping·I)⁻¹·∇loss, with `constraint` at most `bound`."""

    params: FlatParams
    loss: tf.Tensor
    # Undamped. None if the caller of each step brings a function that multiplies.
    curvature: Curvature | None
    # None if each step has its own.
    damping: Any
    stopping: Stopping
    preconditioner: Any = None
    way_out: str = PLAIN_OPS
    constraint: tf.Tensor | None = None
    bound: Any = 0.0
    hold_stopped: bool = True
    # A second constraint, which is linearised, and its bound.
    cost: tf.Tensor | None = None
    max_cost: Any = 0.0


class StepPrograms:
    """What only some feeds or routes need is a function, which builds it when first called."""

    def __init__(self, problem: Problem) -> None:
        self.problem, params, curvature = problem, problem.params, problem.curvature
        given = tf.zeros([], params.dtype) if problem.constraint is None else problem.constraint
        loss, constraint = map(tf.convert_to_tensor, (problem.loss, given))
        new_point = curvature.point if curvature else functools.partial(Point, params)
        sloped = [loss] if problem.cost is None else [loss, tf.convert_to_tensor(problem.cost)]
        self.point = point = new_point(once=sloped, values=[constraint], way_out=problem.way_out)
        scalars = [*sloped, constraint]
        gradients = [point.fast_gradient(each, params) for each in sloped]
        values = list(map(point.fast_scalar, scalars))
        self.gradient, self.slope = gradients[0], Program(point, [*values, *gradients])
        bounds = [setting_tensor(each, tf.float64) for each in (problem.bound, problem.max_cost)]
        self.start = Program(point, [params.flatten(point.leaves_of(params)), *bounds])

        x = tf.placeholder(params.dtype, [params.size], name="candidate")
        # The loss, any cost, and then each reading of the constraint.
        moved = point.fast_moved(params, x, scalars, hold_stopped=problem.hold_stopped)
        if problem.hold_stopped and point.has_stops(point[constraint]):
            moved += point.fast_moved(params, x, [constraint], hold_stopped=False)
        self.candidate = Program(point, moved, [x])
        # The whole solve in the graph, by whether the map is valid; and what it was last time.
        self.solves: dict[bool, Lazy[Program]] = {}
        self.was_valid = True
        # A preconditioner would need runs of its own, in the middle of the relay's.
        is_plain = bool(curvature) and problem.preconditioner is None
        self.can_relay = is_plain and bool(server_reads(self.start))
        self.server_reads = functools.lru_cache(maxsize=None)(server_reads)
        terms = [term.loss for term in curvature.terms] if curvature else []
        self.averaging = Averaging(point, [*scalars, *terms])
        self.curvature_averaging = Averaging(point, terms) if terms else None
        # A preconditioner sees the first batch alone, so joining would change it.
        self.joiner = None
        if curvature and is_plain:
            self.joiner = Joiner(
                [*scalars, *terms], [problem.bound, problem.max_cost, problem.damping]
            )
        if curvature:
            self._add_solves(curvature)

    def build(self) -> None:
        """Adds the ops that were put off."""
        build_fallbacks(*self.for_host(), *(each() for each in self.solves.values()))
        if self.can_relay:
            build_fallbacks(self.relayed())

    def for_host(self) -> list[Program]:
        """What a solver on the host calls."""
        if not self.problem.curvature:
            return []
        return list(filter(None, [self.product(), self.preconditioned(), self.damping]))

    def _add_solves(self, curvature: Curvature) -> None:
        problem, point, dtype = self.problem, self.point, curvature.dtype
        matrix = curvature.trace(point).tuned()
        self.route, is_fed = matrix.route, problem.damping is None
        damping = tf.placeholder(dtype, [], name="damping") if is_fed else problem.damping
        self.damping = Program(point, [setting_tensor(damping, dtype)])
        precondition = problem.preconditioner
        if is_kfac(precondition):
            precondition = curvature.kfac(point, *self.damping.outputs)
        self._precondition = precondition = as_preconditioner(precondition, self.gradient)

        late = functools.partial(Lazy, curvature.params.graph, "step", late=True)
        self.product = late(lambda: products(point, matrix))
        self.relayed = late(lambda: relayed_products(point, matrix))
        self.preconditioned = late(lambda: precondition and products(point, precondition))
        # Only on the host is there a warm start, and do two solves share their residuals.
        is_on_host = is_fed or problem.cost is not None
        cases = [] if is_on_host else [True, False] if matrix.fallback else [True]
        self.solves = {case: late(functools.partial(self._solve, matrix, case)) for case in cases}

    def _solve(self, matrix: LinearMap, case: bool) -> Program:
        """In the other case, the loop is not entered."""
        stopping, is_valid = self.problem.stopping, tf.convert_to_tensor(matrix.is_valid)
        limit = tf.cast(is_valid if case else ~is_valid, tf.int32) * stopping.max_iterations
        chosen = matrix.fallback() if matrix.fallback and not case else matrix
        solution, residual = solve(
            damped(chosen.compiled, *self.damping.outputs),
            self.gradient,
            dataclasses.replace(stopping, max_iterations=limit),
            self._precondition,
        )
        outputs = [*tf.nest.flatten(solution), residual, is_valid]
        return Program(self.point, outputs, [self.gradient])
