"""Gives ports their values, by loops around the ops that lead from one step to the next."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Moving, Repeating
from hvp_tf.compile.loops.cycle import Cycle
from hvp_tf.compile.loops.opening import Opener
from hvp_tf.compile.loops.ties import Ties
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import Key, descendants, key, post_order, producers


class Sequences:
    """Differentiate what is `opened` with the `ties`, and run only what has been `closed`."""

    def __init__(self, leaves: Sequence[tf.Tensor]) -> None:
        self._leaves, self.ties = leaves, Ties()
        self._open = Opener(leaves, self.ties)
        self.refusals = self._open.refusals
        self._closed: dict[Key, Any] = {}
        self._answers: dict[tuple[Key, ...], list[tf.Tensor]] = {}

    def opened(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        asked = tuple(map(key, tensors))
        if asked not in self._answers:  # Even a refusal takes a copy of the loop's body.
            self._answers[asked] = self._open(tensors)
        return self._answers[asked]

    def closed(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not self.ties:
            return list(tensors)
        return closed(tensors, self.ties, self._closed, Repeating(), keeps_ports=True)

    def moved(
        self,
        tensors: Sequence[tf.Tensor],
        substitutes: Sequence[tuple[tf.Tensor, tf.Tensor]],
        copier: Moving,
    ) -> list[tf.Tensor]:
        """Closed copies of opened `tensors`, with `substitutes` for the leaves."""
        ops = self.ties.ancestors(tensors) if self.ties else []
        moving = descendants([*(leaf.op for leaf in self._leaves), *self.ties], ops)
        held = [op.outputs[0] for op in ops if op in moving and copier.held_inputs(op)]
        known = {key(old): new for old, new in [*substitutes, *zip(held, self.closed(held))]}
        # A branch that holds something still reads the opened original.
        return self.closed(closed(tensors, self.ties, known, copier))


def closed(
    tensors: Sequence[tf.Tensor],
    ties: Ties,
    known: dict[Key, Any],
    copier: Copier,
    build: Callable[[Cycle, list[tf.Tensor]], list[tf.Tensor]] = Cycle.build,
    *,
    keeps_ports: bool = False,
) -> list[tf.Tensor]:
    """Copies that need no port. `known` has the copies made so far, and gets the new ones.

    If it `keeps_ports`, a later call can compute whatever lies on these loops without another loop.
    """

    def copies(originals: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = [(op.outputs[index], value) for (op, index), value in known.items()]
        replay = Replay(originals, given, copier)
        known.update(replay.values)
        return replay.results

    ops = ties.ancestors(tensors, known) if ties else []
    lags: dict[tf.Operation, int] = {}
    for cycle in _cycles(ops, ties, known):
        tie = ties[next(op for op in cycle if op in ties)]
        if not tie.lag:
            known[key(tie.port)] = copies([tie.source])[0]
            continue
        ports = [ties[op].port for op in cycle if keeps_ports and op in ties]
        lags.update(dict.fromkeys(cycle, tie.lag))
        if build is not Cycle.build:
            cycle = [*_second_order_terms(cycle, ops, lags), *cycle]
        loop = Cycle(cycle, ties, ops, [*ports, *tensors])
        outside = copies(loop.outside)
        known.update(loop.copies(outside, build(loop, outside) if loop.kept else []))
    return copies(tensors)


def ops_on_cycles(tensor: tf.Tensor, ties: Ties) -> set[tf.Operation]:
    """Those that closing `tensor` would put in a loop."""
    return set().union(*_cycles(ties.ancestors([tensor]), ties, {})) if ties else set()


def _second_order_terms(
    cycle: list[tf.Operation], ops: list[tf.Operation], lags: dict[tf.Operation, int]
) -> list[tf.Operation]:
    """The products that only `cycle` reads, of what a loop in the other direction has given.

    Compiled with it, they are never stored.
    """
    inside, other = set(cycle), -lags[cycle[0]]
    shared = {t.op for op in ops if op not in inside for t in op.inputs}
    read = dict.fromkeys(t.op for op in cycle for t in op.inputs if t.op not in lags)
    products = (op for op in read if op.type == "Mul" and op not in shared)
    return [op for op in products if any(lags.get(t.op) == other for t in op.inputs)]


def _cycles(ops: list[tf.Operation], ties: Ties, known: dict[Key, Any]) -> list[list[tf.Operation]]:
    """For each port, the ops that it needs and that need it. Earlier cycles come first."""
    if not any(op in ties for op in ops):
        return []
    numbers = {op: number for number, op in enumerate(ops)}
    edges = [(numbers[op], numbers[p]) for op in ops for p in producers(ties.inputs(op), known)]
    graph = coo_matrix((np.ones(len(edges)), tuple(np.reshape(edges, (-1, 2)).T)), [len(ops)] * 2)
    labels = dict(zip(ops, connected_components(graph, connection="strong")[1]))
    groups: dict[int, list[tf.Operation]] = {}
    for op in ops:
        groups.setdefault(labels[op], []).append(op)

    def parents(label: int) -> list[int]:
        found = [p for op in groups[label] for p in producers(ties.inputs(op), known)]
        return [labels[op] for op in (*found, *groups[label][0].control_inputs)]

    order = post_order(groups, parents)
    return [groups[label] for label in order if any(op in ties for op in groups[label])]
