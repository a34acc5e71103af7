"""The processes that take one step together, and the variables that they share."""

from __future__ import annotations

import re
import zlib
from typing import Any, Callable, Sequence, TypeVar

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.split import Split
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.scopes import building, hoisted
from hvp_tf.runtime.draws import can_pin, may_change
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.holding import checksum
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.program import Program

Result = TypeVar("Result")

SERVER_JOB = "ps"
# A collection whose key is no string stays out of meta graphs.
_MEMOS = ("hvp_tf_memos",)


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


class Memo:
    """Numbers that an optimizer of `params` holds in Python, and of which a cluster keeps a copy.

    It has no `variable` until a cluster that saves those asks for one. Its `values` start as zeros.
    """

    def __init__(self, owner: str, params: Layout, size: int) -> None:
        self._params, self._size = params, size
        about = repr([(each.name, each.shape.as_list()) for each in params])
        self._name = f"{owner}_memo_{zlib.crc32(about.encode()):08x}"
        self.variable: Any = None
        with building(params.graph, owner):
            params.graph.add_to_collection(_MEMOS, self)

    def _add_variable(self) -> None:
        place = compat.variable_source(self._params.variables[0]).device
        with hoisted(self._params.graph, "memo"), tf.name_scope(None), tf.device(place):
            # In no collection, so that the user's declarations and savers need not know of it.
            zeros = tf.zeros([self._size], tf.float64)
            self.variable = tf.Variable(
                zeros, trainable=False, collections=[], name=self._name, use_resource=True
            )
            self.values = FlatParams([self.variable]).build()


def is_memo(name: str) -> bool:
    """Whether a checkpoint's entry is one."""
    return bool(re.search(r"_memo_[0-9a-f]{8}(_\d+)?$", name))


def memos_of(graph: tf.Graph, saved: Sequence[tf.Variable]) -> list[Memo]:
    """Those that go with `saved` variables, each with a variable of its own beside them."""
    ops = {compat.variable_source(variable).op for variable in saved}
    found = [
        memo
        for memo in graph.get_collection(_MEMOS)
        if all(compat.variable_source(variable).op in ops for variable in memo._params)
    ]
    for memo in found:
        if memo.variable is None:
            memo._add_variable()
    return found
