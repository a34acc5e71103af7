"""Copies a model with each loop's steps side by side, as one batch."""

from __future__ import annotations

from typing import Any, Collection, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.compile.loops.steps import Steps, first, picked
from hvp_tf.compile.loops.ties import Ties
from hvp_tf.graph.constructs import Loop
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scans import NoSuchForm, Scan, is_count, items_of, require
from hvp_tf.graph.walk import Key, PathNode, ancestors, descendants, nested_ops
from hvp_tf.rules.paths import differentiable_path


class Opener:
    """Opens the loops between `leaves` and any tensors, each loop once. `ties` gets their ports.

    A loop that has no such form is left as it is, and `refusals` says why.
    """

    def __init__(self, leaves: Sequence[tf.Tensor], ties: Ties) -> None:
        self._leaves, self._ties = leaves, ties
        self._loops: set[tf.Operation] = set()
        self._copies: dict[Key, Any] = {}
        self.refusals: dict[tf.Operation, NoSuchForm] = {}

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Copies, or the `tensors` themselves if no loop can be opened."""
        path = differentiable_path(self._leaves, tensors)
        loops = {op for op, _, _ in path if _is_loop(op.type)}.difference(self.refusals)
        for op, _, _ in path:
            if not _is_loop(op.type) and any(map(_is_loop, compat.op_types(op))):
                self.refusals[op] = NoSuchForm(op, "has the loop in one of its branches")
        # A function would run the copies' assertions, on ports that hold nothing.
        if not loops or tensors[0].graph.building_function:
            return list(tensors)
        # An earlier copy keeps the loops that it needed no derivative of.
        stale = descendants(loops - self._loops, ancestors(tensors))
        given = [(op.outputs[i], copy) for (op, i), copy in self._copies.items() if op not in stale]
        opening = _Opening(loops)
        try:
            replay = Replay(tensors, given, opening)
        except NoSuchForm as refusal:
            self.refusals[opening.latest] = refusal.with_traceback(None)
            return self(tensors)
        self._ties.extend(opening.ties)
        self._loops.update(loops)
        self._copies.update((k, copy) for k, copy in replay.values.items() if copy is not None)
        return replay.results


def _is_loop(kind: str) -> bool:
    return kind.endswith("While")


class _Opening(Repeating):
    def __init__(self, loops: Collection[tf.Operation]) -> None:
        self._loops, self.ties = loops, Ties()
        self.latest: tf.Operation = None

    def must_copy(self, op: tf.Operation) -> bool:
        return op in self._loops

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[Any]:
        op = node.op
        if op in self._loops:
            self.latest = op
            for inner in (each for each in nested_ops([op]) if each is not op):
                # 1.15 counts a list's resizing as state.
                is_pure = not compat.is_stateful(inner) or inner.type == "TensorListResize"
                require(is_pure, inner, "has an effect in each step")
            loop = frame.plan.functional(op)
            assert isinstance(loop, Loop)
            return Steps(Scan(loop, inputs), self.ties).results()
        items = items_of(inputs[0]) if inputs and inputs[0].dtype == tf.variant else None
        if items is not None:
            if op.type == "TensorListLength":
                return [tf.shape(items)[0]]
            if op.type == "TensorListStack":
                return [tf.identity(items)]
            if op.type == "TensorListGetItem":
                return [picked(items, inputs[1])]
            if op.type == "TensorListGather" and is_count(inputs[1]):
                return [first(items, tf.size(inputs[1]), 0)]
        return super().copy(node, inputs, frame)
