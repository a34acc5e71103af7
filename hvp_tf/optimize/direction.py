"""Finds a step's direction, on one copy of the model and in as few runs as the data allow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import Any, Callable, NamedTuple, Sequence, Tuple, cast

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.autodiff.linear_map import LinearMap, damped
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.product import Route
from hvp_tf.curvature.solving import as_preconditioner
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.settings import check_number, setting_tensor
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.runtime import sessions
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feeds, is_single
from hvp_tf.runtime.joining import Joiner
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.program import Program, build_fallbacks, products, relayed_products
from hvp_tf.runtime.relay import Relay
from hvp_tf.runtime.runner import Runner
from hvp_tf.runtime.team import Team, server_reads
from hvp_tf.solvers.cg import ArrayFunction, dot, solve, solve_from
from hvp_tf.solvers.kfac import is_kfac
from hvp_tf.solvers.solution import Solution, Status, Stopping

_Found = Tuple[Solution, Any, Route]

# On a solve with more ops, Grappler takes as long as hundreds of steps gain from it.
_MOST_OPTIMISED_OPS = 8000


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
    # The same for a second constraint, with that for its `loss`, and its own `bound`.
    cost: Direction | None = None

    @property
    def curvature(self) -> float:
        """xᵀ·A·x, which needs no further product: A·x = g − r."""
        return dot(self.solution.x, self.gradient - self.residual)

    @property
    def obstacle(self) -> Reason | None:
        """Why there is no direction to search along, if there is none."""
        if self.solution.status is Status.NOT_FINITE or not math.isfinite(self.loss):
            return Reason.NOT_FINITE
        if not self.gradient.any():
            return Reason.ZERO_GRADIENT
        return None if self.solution.x.any() else Reason.NEGATIVE_CURVATURE

    def scaled(self, scale: float) -> np.ndarray:
        x = self.solution.x
        return (scale * x.astype(np.float64)).astype(x.dtype)

    def refusal(self, reason: Reason, expected: float = 0.0, backtracks: int = 0) -> StepReport:
        """The report of a step that leaves the variables as they are."""
        return StepReport(
            accepted=False,
            reason=reason,
            loss_before=self.loss,
            loss_after=self.loss,
            expected_improvement=expected,
            constraint=self.constraint,
            backtracks=backtracks,
            status=self.solution.status,
            iterations=int(self.solution.iterations),
            route=self.route,
            cost=self.cost.loss if self.cost else None,
        )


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
        self.unoptimised = compat.feed_against_grappler()
        # A preconditioner would need runs of its own, in the middle of the relay's.
        is_plain = bool(curvature) and problem.preconditioner is None
        self.can_relay = is_plain and bool(server_reads(self.start))
        self.server_reads = functools.lru_cache(maxsize=None)(server_reads)
        terms = [term.loss for term in curvature.terms] if curvature else []
        self.averaging = Averaging(point, [*scalars, *terms])
        self.curvature_averaging = Averaging(point, terms) if terms else None
        # A preconditioner sees the first batch alone, so joining would change it.
        settings = [problem.bound, problem.max_cost, problem.damping]
        self.joiner = Joiner([*scalars, *terms], settings) if is_plain else None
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


class _Solver(NamedTuple):
    """`solve(programs, runner, b, start)` gives the solution, its residual and the products' route.

    `start` is the outputs of the `fused` program if that has been run, or a guess at the solution.
    """

    solve: Callable[[StepPrograms, Runner, np.ndarray, Any], _Found]
    # The programs that it runs again and again, and one that can share the gradient's run.
    repeated: Sequence[Program] = ()
    fused: Sequence[Program] = ()


def find_direction(
    programs: StepPrograms,
    feeds: Feeds,
    curvature_feeds: Feeds,
    session: Any,
    team: Team,
    multiply: ArrayFunction | None,
    memory: tuple[float, np.ndarray] | None,
) -> tuple[Direction, Callable[..., Any]]:
    """The direction, and the function that evaluates a candidate on `feeds`.

    A problem without a curvature needs `multiply`. One without a damping needs `memory`: the
    damping, and where the solve starts.
    """
    if programs.joiner and team.is_alone:
        feeds, curvature_feeds = programs.joiner(feeds), programs.joiner(curvature_feeds)
    is_shared = curvature_feeds is None
    is_one_feed = is_single(feeds if is_shared else curvature_feeds)
    solver, repeated, fused = _choose_solver(programs, team, multiply, is_one_feed)
    own = [programs.start, programs.slope, programs.candidate]

    # All use one copy of the shared variables, taken once all have come to the step.
    team.meet_over(programs.point.layout)
    remote = programs.server_reads(*own, *(fused or programs.for_host()))
    common, guess = dict(zip(remote, sessions.run(session, remote) if remote else ())), None
    if memory:
        common[programs.damping.outputs[0]], guess = memory[1].dtype.type(memory[0]), memory[1]
    if fused and len(fused[0].ops) > _MOST_OPTIMISED_OPS:
        common.update(programs.unoptimised)
    new_runner = functools.partial(
        Runner, programs.point, team=team, common=common, averaging=programs.averaging
    )
    if is_shared:
        data = sample = new_runner(feeds, session, [*own, *repeated, *fused], [*own, *repeated])
    else:
        data, averaging = new_runner(feeds, session, own, own), programs.curvature_averaging
        sample = new_runner(
            curvature_feeds, session, [*repeated, *fused], repeated, averaging=averaging
        )

    solved: list[Any] = []
    if is_shared and is_one_feed and not data.is_idle:
        run = functools.partial(_with_solve, programs, data) if fused else data.together
        start, slope, *solved = run(programs.start, programs.slope)
        slope = data.combined(slope, (), "the gradient")
    else:
        slope, start = data.total(programs.slope, name="the gradient"), data.first(programs.start)
    (parameters, bound, max_cost), count = start, len(slope) // 2
    (loss, *costs, constraint), (gradient, *cost_gradients) = slope[:-count], slope[-count:]
    check_number(bound, "max_constraint")
    if np.isnan(max_cost):
        raise InputError("max_cost is NaN. For no bound, give infinity.")

    def along(b: np.ndarray, value: Any, limit: Any, start: Any) -> Direction:
        found = solver(programs, sample, b, start)
        return Direction(parameters, float(value), float(constraint), float(limit), b, *found)

    direction = along(gradient, loss, bound, solved[0] if solved else guess)
    cost = along(cost_gradients[0], costs[0], max_cost, None) if costs else None
    evaluate = functools.partial(data.total, programs.candidate, name="a candidate")
    return dataclasses.replace(direction, cost=cost), evaluate


def _choose_solver(
    programs: StepPrograms, team: Team, multiply: ArrayFunction | None, is_one_feed: bool
) -> _Solver:
    def by_callback(programs: StepPrograms, data: Runner, b: np.ndarray, _: Any) -> _Found:
        agreed = functools.partial(data.consensus, cast(ArrayFunction, multiply))
        return (*solve(agreed, b, programs.problem.stopping), Route.CALLBACK)

    if multiply:
        return _Solver(by_callback)
    if is_one_feed and team.is_alone and programs.solves:
        return _Solver(_in_graph, fused=[programs.solves[programs.was_valid]()])
    if is_one_feed and team.is_cluster and programs.can_relay:
        relayed = functools.partial(_on_host, is_relayed=True)
        return _Solver(relayed, repeated=[programs.relayed(), programs.damping])
    return _Solver(_on_host, repeated=programs.for_host())


def _with_solve(programs: StepPrograms, data: Runner, *others: Program) -> list[list[Any]]:
    """The last step's route is tried first. The wrong one costs a run without its loop."""
    outputs = data.together(*others, programs.solves[programs.was_valid]())
    is_valid = outputs[-1][-1]
    if is_valid != programs.was_valid:
        data.forget()  # The session then prepares the very run that the next step will make.
        outputs = data.together(*others, programs.solves[is_valid]())
        programs.was_valid = is_valid
    return outputs


def _in_graph(programs: StepPrograms, data: Runner, b: np.ndarray, outputs: Any) -> _Found:
    data = data.given({programs.gradient: b})
    *solution, residual, is_valid = outputs or _with_solve(programs, data)[0]
    if is_valid != programs.was_valid:  # Rounding has swayed the test, so its result is fed.
        tried = programs.solves[programs.was_valid]()
        data = data.given({tried.outputs[-1]: np.asarray(programs.was_valid)})
        *solution, residual, is_valid = data.together(tried)[0]
    return Solution(*solution), residual, programs.route if is_valid else Route.HESSIAN


def _on_host(
    programs: StepPrograms, data: Runner, b: np.ndarray, start: Any, is_relayed: bool = False
) -> _Found:
    """Each product takes a run for each batch, unless one run makes them all, through a relay."""
    product = programs.relayed() if is_relayed else programs.product()
    (damping,), preconditioned = data.first(programs.damping), programs.preconditioned()

    def multiply(v: np.ndarray) -> np.ndarray:
        if not is_relayed:
            return data.total(product, v, name="a product")[0] + damping * v
        own = np.zeros_like(v) if data.is_idle else relay(v)
        return data.combined([own], [v], "a product")[0] + damping * v

    def precondition(v: np.ndarray) -> np.ndarray:
        return data.consensus(lambda v: data.first(preconditioned, v)[0], v)

    stopping = programs.problem.stopping
    with contextlib.closing(Relay(functools.partial(data.first, product))) as relay:
        found = solve_from(start, multiply, b, stopping, preconditioned and precondition)
    return (*found, programs.route if data.is_valid(product) else Route.HESSIAN)
