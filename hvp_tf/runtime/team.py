"""The processes that take one step together, and the variables that they share."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.compile.split import Split
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout
from hvp_tf.runtime.draws import can_pin, may_change
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.holding import checksum
from hvp_tf.runtime.program import Program

Result = TypeVar("Result")

SERVER_JOB = "ps"


class Team:
    """One process alone. A subclass brings in others."""

    is_alone = True
    # Whether its session is `Cluster.session`'s, whose ops run in this process.
    is_cluster = False

    def takes_steps_of(self, params: Layout, all_reduce: Any) -> bool:
        return True

    def weight(self, feeds: Feeds, graph: tf.Graph) -> float | None:
        """What this process's feeds count for in `combine`."""
        return 1.0

    def combine(
        self, vector: np.ndarray, weight: float | None, purpose: str, common: Sequence[Any] = ()
    ) -> np.ndarray:
        """The weighted mean of everyone's vector, or their sum if `weight` is None.

        All must have the same `purpose`, and equal arrays in `common`.
        """
        return vector

    def meet_over(self, params: Layout) -> None:
        """Waits until the others have come to a step of these variables."""

    def write(self, write: Callable[[], Any]) -> None:
        """Calls `write` once for each copy of the variables."""
        write()

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Calls `work`. If a fault interrupts it, this raises once all is sound again."""
        return work()

    def retry_after_faults(self, work: Callable[[], Result]) -> Result:
        """Calls `work`, and calls it anew if a fault interrupts it."""
        return work()


class TeamSession:
    """A session whose process belongs to a team."""

    team: Team | None = None


class _AllReduce(Team):
    """Processes with equal shares of the rows, and a copy of the variables each.

    Where the user gives the vectors, it is `checked`: four bytes of a checksum go along with each.
    """

    is_alone = False

    def __init__(self, all_reduce: Callable[[np.ndarray], Any], *, checked: bool) -> None:
        self._all_reduce, self._is_checked = all_reduce, checked

    def combine(
        self, vector: np.ndarray, weight: float | None, purpose: str, common: Sequence[Any] = ()
    ) -> np.ndarray:
        mine = list(checksum(common).to_bytes(4, "little")) if self._is_checked else []
        sent = np.append(vector, np.array(mine, vector.dtype))
        averaged = self._all_reduce(sent)
        if np.shape(averaged) != sent.shape:
            raise InputError(
                f"all_reduce must return the averaged array, of shape {sent.shape}, "
                f"but returned {type(averaged).__name__} of shape {np.shape(averaged)}."
            )
        mean, marks = np.split(np.array(averaged), [vector.size])
        if mine and not np.allclose(marks, mine, rtol=0, atol=1e-2):
            raise InputError(
                f"The processes came to {purpose} at different points. They must have equal "
                "variables, pass the same vectors and seeds, and all_reduce must give their mean."
            )
        return mean


def check_all_reduce(all_reduce: Any) -> None:
    if all_reduce is not None and not callable(all_reduce):
        raise InputTypeError(f"all_reduce must be a function, got {all_reduce!r}.")


def binding_team(session: Any, all_reduce: Any, is_joint: bool) -> Team:
    check_all_reduce(all_reduce)
    if not is_joint:
        return Team() if all_reduce is None else _AllReduce(all_reduce, checked=True)
    if all_reduce is not None or not (isinstance(session, TeamSession) and session.team):
        raise InputError(
            "joint=True is for a session from Cluster.session, which needs no all_reduce. With any "
            "other session, give all_reduce alone."
        )
    return session.team


def team_for(session: Any, params: Layout, all_reduce: Any = None) -> Team:
    team = session.team if isinstance(session, TeamSession) else None
    if team and team.takes_steps_of(params, all_reduce):
        return team
    return Team() if all_reduce is None else _AllReduce(all_reduce, checked=False)


def is_on_server(op: tf.Operation) -> bool:
    if op.type == "ReadVariableOp":
        op = op.inputs[0].op
    return bool(tf.DeviceSpec.from_string(op.device).job == SERVER_JOB)


def server_reads(*programs: Program) -> list[tf.Tensor]:
    """What the programs need from the servers that is the same for every batch and input."""
    ops = [op for program in programs for op in program.ops]
    remote = {op for op in ops if op.device or op.type == "ReadVariableOp" if is_on_server(op)}
    if not remote:
        return []
    changing = [op for op in ops if op.type.startswith("Placeholder") or may_change(op)]
    outputs = [tensor for program in programs for tensor in program.outputs]
    return Split(outputs, changing, ops).residuals(lambda t: t.op in remote and can_pin(t))
