"""Finds a step's direction, in as few runs as the data allow."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, NamedTuple, Sequence, Tuple

import numpy as np

from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.programs import StepPrograms
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds, is_single
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.relay import Relay
from hvp_tf.runtime.runner import Runner
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.cg import ArrayFunction, solve, solve_from
from hvp_tf.solvers.solution import Solution

_Found = Tuple[Solution, Any, Route]


class _Work(NamedTuple):
    """The runners on the loss's and the curvature's feeds, and what the `fused` programs gave."""

    programs: StepPrograms
    data: Runner
    sample: Runner
    fused: list[Any]


class _Solver(NamedTuple):
    """`solve(work, b, start)` gives the solution, its residual, and the products' route."""

    solve: Callable[[_Work, np.ndarray, Any], _Found]
    # The programs that show what it needs from the servers.
    readers: Sequence[Program] = ()
    # Those that it runs again and again, and those that can share the gradient's run.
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
) -> tuple[Direction, Runner]:
    """The direction, and the runner on `feeds`, which the line search goes on with.

    A problem without a curvature needs `multiply`. One without a damping needs `memory`: the
    damping, and where the solve starts.
    """
    if programs.joiner and team.is_alone:
        feeds, curvature_feeds = programs.joiner(feeds), programs.joiner(curvature_feeds)
    is_shared = curvature_feeds is None
    is_one_feed = is_single(feeds if is_shared else curvature_feeds)
    solver = _choose_solver(programs, team, multiply, is_one_feed)
    own = [programs.start, programs.slope, programs.candidate]

    # All use one copy of the shared variables, taken once all have come to the step.
    team.meet_over(programs.point.layout)
    remote = programs.server_reads(*own, *solver.readers)
    common = dict(zip(remote, sessions.run(session, remote) if remote else ()))
    if memory:
        common[programs.damping.outputs[0]] = memory[1].dtype.type(memory[0])
    new_runner = functools.partial(
        Runner, programs.point, team=team, common=common, averaging=programs.averaging
    )
    known, ahead = [*solver.repeated, *solver.fused], [*solver.repeated]
    if is_shared:
        data = sample = new_runner(feeds, session, own + known, own + ahead)
    else:
        data = new_runner(feeds, session, own, own)
        sample = new_runner(
            curvature_feeds, session, known, ahead, averaging=programs.curvature_averaging
        )

    solved: list[Any] = []
    if is_shared and is_one_feed and not data.is_idle:
        start, slope, *solved = data.together(programs.start, programs.slope, *solver.fused)
        slope = data.combined(slope, (), "the gradient")
    else:
        slope, start = data.total(programs.slope, name="the gradient"), data.first(programs.start)
    (parameters, bound, max_cost), count = start, len(slope) // 2
    (loss, *costs, constraint), (gradient, *cost_gradients) = slope[:-count], slope[-count:]
    check_number(bound, "max_constraint")
    if np.isnan(max_cost):
        raise InputError("max_cost is NaN. For no bound, give infinity.")
    solving = functools.partial(solver.solve, _Work(programs, data, sample, solved))
    found = solving(gradient, memory[1] if memory else None)
    second = None
    for cost, b in zip(costs, cost_gradients):
        values = float(cost), float(constraint), float(max_cost)
        second = Direction(parameters, *values, b, *solving(b, None))
    values = float(loss), float(constraint), float(bound)
    return Direction(parameters, *values, gradient, *found, second), data


def _choose_solver(
    programs: StepPrograms, team: Team, multiply: ArrayFunction | None, is_one_feed: bool
) -> _Solver:
    if multiply:
        return _Solver(functools.partial(_by_callback, multiply))
    if is_one_feed and team.is_alone and programs.solves:
        tried = programs.solves[programs.was_valid]()
        return _Solver(_in_graph, readers=[tried], fused=[tried])
    on_host = programs.for_host()
    if is_one_feed and team.is_cluster and programs.can_relay:
        return _Solver(_relayed, readers=on_host, repeated=[programs.relayed(), programs.damping])
    return _Solver(_run_by_run, readers=on_host, repeated=on_host)


def _by_callback(multiply: ArrayFunction, work: _Work, b: np.ndarray, _: Any) -> _Found:
    agreed = functools.partial(work.data.consensus, multiply)
    return (*solve(agreed, b, work.programs.problem.stopping), Route.CALLBACK)


def _in_graph(work: _Work, b: np.ndarray, _: Any) -> _Found:
    """The last step's route is tried first. The wrong one costs a forward pass."""
    programs = work.programs
    data, tried = work.sample.given({programs.gradient: b}), programs.solves[programs.was_valid]()
    *solution, residual, is_valid = (work.fused or data.together(tried))[0]
    if is_valid != programs.was_valid:
        data = data.given({tried.outputs[-1]: np.asarray(is_valid)})  # Rounding must not undo it.
        *solution, residual, _ = data.together(programs.solves[is_valid]())[0]
        programs.was_valid = is_valid
    return Solution(*solution), residual, programs.route if is_valid else Route.HESSIAN


def _run_by_run(work: _Work, b: np.ndarray, start: Any) -> _Found:
    data, product = work.sample, work.programs.product()
    found = _on_host(work, lambda v: data.total(product, v, name="a product")[0], b, start)
    return (*found, _route(work, product))


def _relayed(work: _Work, b: np.ndarray, start: Any) -> _Found:
    data, product = work.sample, work.programs.relayed()
    with contextlib.closing(Relay(functools.partial(data.first, product))) as relay:
        own: ArrayFunction = np.zeros_like if data.is_idle else relay
        found = _on_host(work, lambda v: data.combined([own(v)], [v], "a product")[0], b, start)
    return (*found, _route(work, product))


def _on_host(
    work: _Work, multiply: ArrayFunction, b: np.ndarray, start: np.ndarray | None
) -> tuple[Solution, Any]:
    """`multiply` is undamped."""
    programs, data = work.programs, work.sample
    (damping,), preconditioned = data.first(programs.damping), programs.preconditioned()

    def own(v: np.ndarray) -> np.ndarray:
        return data.first(preconditioned, v)[0]

    precondition = functools.partial(data.consensus, own) if preconditioned else None
    start, stopping = np.zeros_like(b) if start is None else start, programs.problem.stopping
    return solve_from(start, lambda v: multiply(v) + damping * v, b, stopping, precondition)


def _route(work: _Work, product: Program) -> Route:
    return work.programs.route if work.sample.is_valid(product) else Route.HESSIAN
