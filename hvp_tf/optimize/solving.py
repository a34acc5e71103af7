"""Finds a step's direction, in as few runs as the data allow."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from hvp_tf.curvature.product import Route
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_number
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.programs import StepPrograms
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feeds, is_single
from hvp_tf.runtime.relay import Relay
from hvp_tf.runtime.runner import Runner
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.host_cg import ArrayFunction, solve_on_host
from hvp_tf.solvers.solution import Solution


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
    in_graph = is_one_feed and team.is_alone and bool(programs.solves)
    is_relayed = is_one_feed and not in_graph and team.is_cluster and programs.can_relay
    own = [programs.start, programs.slope, programs.candidate]
    curved = [programs.solves[programs.was_valid]()] if in_graph else programs.for_host()

    # All use one copy of the shared variables, taken once all have come to the step.
    team.meet_over(programs.point.layout)
    remote = programs.server_reads(*own, *curved)
    common = dict(zip(remote, sessions.run(session, remote) if remote else ()))
    if is_relayed:
        curved = [programs.relayed(), programs.damping]
    if memory:
        common[programs.damping.outputs[0]] = memory[1].dtype.type(memory[0])
    new_runner = functools.partial(
        Runner, programs.point, team=team, common=common, averaging=programs.averaging
    )
    ahead = [] if in_graph else curved
    if is_shared:
        data = sample = new_runner(feeds, session, own + curved, own + ahead)
    else:
        data = new_runner(feeds, session, own, own)
        sample = new_runner(
            curvature_feeds, session, curved, ahead, averaging=programs.curvature_averaging
        )

    solved = None
    if in_graph and is_shared:
        start, slope, solved = data.together(programs.start, programs.slope, *curved)
    elif is_shared and is_one_feed and not data.is_idle:
        start, slope = data.together(programs.start, programs.slope)
        slope = data.combined(slope, (), "the gradient")
    else:
        slope, start = data.total(programs.slope, name="the gradient"), data.first(programs.start)
    (parameters, bound, max_cost), count = start, len(slope) // 2
    (loss, *costs, constraint), (gradient, *cost_gradients) = slope[:-count], slope[-count:]
    check_number(bound, "max_constraint")
    if np.isnan(max_cost):
        raise InputError("max_cost is NaN. For no bound, give infinity.")
    on_host = functools.partial(_on_host, programs, sample, is_relayed and not sample.is_idle)
    if multiply:
        agreed, stopping = functools.partial(data.consensus, multiply), programs.problem.stopping
        found = *solve_on_host(agreed, gradient, stopping), Route.CALLBACK
    elif in_graph:
        found = _in_graph(programs, sample.given({programs.gradient: gradient}), solved)
    else:
        found = on_host(gradient, memory[1] if memory else None)
    second = None
    for cost, slope in zip(costs, cost_gradients):
        values = float(cost), float(constraint), float(max_cost)
        second = Direction(parameters, *values, slope, *on_host(slope, None))
    values = float(loss), float(constraint), float(bound)
    return Direction(parameters, *values, gradient, *found, second), data


def _in_graph(programs: StepPrograms, data: Runner, solved: Any) -> tuple[Solution, Any, Route]:
    """The last step's route is tried first. The wrong one costs a forward pass."""
    tried = programs.solves[programs.was_valid]()
    *solution, residual, is_valid = solved or data.together(tried)[0]
    if is_valid != programs.was_valid:
        data = data.given({tried.outputs[-1]: np.asarray(is_valid)})  # Rounding must not undo it.
        *solution, residual, _ = data.together(programs.solves[is_valid]())[0]
        programs.was_valid = is_valid
    return Solution(*solution), residual, programs.route if is_valid else Route.HESSIAN


def _on_host(
    programs: StepPrograms,
    data: Runner,
    is_relayed: bool,
    gradient: np.ndarray,
    start: np.ndarray | None,
) -> tuple[Solution, Any, Route]:
    product = programs.relayed() if is_relayed else programs.product()
    preconditioned, relay = programs.preconditioned(), Relay(functools.partial(data.first, product))
    (damping,) = data.first(programs.damping)

    def multiply(v: np.ndarray) -> np.ndarray:
        if is_relayed:
            return data.combined([relay(v)], [v], "a product")[0] + damping * v
        return data.total(product, v, name="a product")[0] + damping * v

    def own(v: np.ndarray) -> np.ndarray:
        return data.first(preconditioned, v)[0]

    precondition = functools.partial(data.consensus, own) if preconditioned else None
    with contextlib.closing(relay):
        stopping = programs.problem.stopping
        found = solve_on_host(multiply, gradient, stopping, precondition, start=start)
    return (*found, programs.route if data.is_valid(product) else Route.HESSIAN)
