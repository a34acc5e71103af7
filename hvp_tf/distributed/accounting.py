"""What becomes of each variable: local to a worker, shared and saved, or shared and not saved."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed.placement import Placement, task_of
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import collected_variables, plain_variables
from hvp_tf.runtime.team import is_on_server

_ROLES = {"local": "local", "saved": "shared, saved", "unsaved": "shared, not saved"}


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """Lists each variable as local, saved or unsaved. Print it to see shapes and devices."""

    local: tuple[tf.Variable, ...]
    saved: tuple[tf.Variable, ...]
    unsaved: tuple[tf.Variable, ...]

    def __str__(self) -> str:
        rows = [
            (variable.op.name, str(variable.shape), _device(variable) or "no device", label)
            for role, label in _ROLES.items()
            for variable in getattr(self, role)
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def declare(tasks: Tasks, graph: tf.Graph, **roles: Iterable[Any]) -> Declaration:
    """Raises on a variable that is undeclared, declared twice, or on the wrong job."""
    declaration = Declaration(**{role: tuple(plain_variables(roles[role])) for role in _ROLES})
    given = collections.defaultdict(list)
    known = {_op(variable): variable for variable in collected_variables(graph)}
    for role in _ROLES:
        for variable in getattr(declaration, role):
            known[_op(variable)] = variable
            given[_op(variable)].append(role)
    problems = [
        f"\n- {variable.op.name} {variable.shape} on {op.device or 'no device'} {problem}."
        for op, variable in known.items()
        for problem in [_problem(tasks, graph, op, given[op])]
        if problem
    ]
    if problems:
        raise InputError("Some variables have no one place in the cluster:" + "".join(problems))
    return declaration


def infer(tasks: Tasks, placement: Placement, graph: tf.Graph) -> Declaration:
    """Takes the scopes as the declaration. What is shared is saved if it is a global variable."""
    roles: dict[str, list[tf.Variable]] = {role: [] for role in _ROLES}
    is_global = set(
        map(_op, collected_variables(graph, tf.GraphKeys.GLOBAL_VARIABLES))
    ).__contains__
    for variable in collected_variables(graph):
        op, is_local = _op(variable), placement.is_local(variable)
        if tasks.ps_hosts and task_of(op.device):
            is_local = not is_on_server(op)
        if is_local is None and is_global(op) and tasks.ps_hosts:
            continue
        if is_local or (is_local is None and not is_global(op)):
            roles["local"].append(variable)
        else:
            roles["saved" if is_global(op) else "unsaved"].append(variable)
    return declare(tasks, graph, **roles)


def _problem(tasks: Tasks, graph: tf.Graph, op: tf.Operation, roles: list[str]) -> str | None:
    if op.graph is not graph:
        return "is in another graph"
    if not roles:
        return "is undeclared. Create it in cluster.shared() or cluster.local(), and list it"
    if len(roles) > 1:
        return f"is declared twice, as {' and as '.join(roles)}"
    if tasks.ps_hosts and roles != ["local"] and not is_on_server(op):
        return f"is declared {_ROLES[roles[0]]}. Create it in cluster.shared()"
    if tasks.ps_hosts and roles == ["local"] and task_of(op.device) not in ("", tasks.device):
        return "is declared local. Create it in cluster.local()"
    return None


def _op(variable: tf.Variable) -> tf.Operation:
    return compat.variable_source(variable).op


def _device(variable: tf.Variable) -> str:
    return str(_op(variable).device)
