"""Replay: copies the ops between some tensors and others, with new values for the first.

Ops that the new values do not reach are shared with the original, so a copy sees the same batch
and the same dropout masks. No copy writes a variable.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.constructs import Construct, Plan, Step
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.retrace import retrace
from hvp_tf.graph.walk import Key, ancestors, computed_from, descendants, key
from hvp_tf.graph.writes import Writes


class Replay:
    """Copies of `results`, given `substitutes`: pairs of a tensor and what takes its place.

    With `whole`, no op is shared, so the copy can go into another graph.
    """

    def __init__(
        self,
        results: Sequence[tf.Tensor],
        substitutes: Iterable[tuple[tf.Tensor, Any]],
        copier: Copier,
        *,
        whole: bool = False,
    ) -> None:
        given = {key(tensor): value for tensor, value in substitutes}
        changed = {k for k, value in given.items() if value is not k[0].outputs[k[1]]}
        ops = ancestors(results, given)
        plan, writes = Plan(results, given, copier.keeps), Writes(ops)
        frame = Frame(copier, retrace, plan, writes, dict(given), set(changed), held=lambda t: t)
        for step in plan.steps if whole else _steps_to_copy(frame, ops, changed):
            frame.site = step.op if isinstance(step, Construct) else step
            frame.run(step)
        self.values: Mapping[Key, Any] = frame.values
        self.results: list[tf.Tensor] = [frame.value(tensor) for tensor in results]


def _steps_to_copy(frame: Frame, ops: list[tf.Operation], changed: set[Key]) -> list[Step]:
    plan, copier = frame.plan, frame.copier
    writers = [op for each in frame.writes.writers.values() for op in each]
    after_writes, following = descendants(writers, ops), computed_from(changed, ops)
    shared = {op for op in ops if copier.reuses(op, op in following) and op not in after_writes}
    # A fed placeholder waits for nothing, whatever its control inputs say.
    shared.update(op for op in ops if op.type == "Placeholder")
    free = [op for op in ops if op not in shared]
    sources = {op for op, _ in changed}
    readers = [
        op
        for op in free
        if any(key(t) in changed for t in op.inputs)
        or sources.intersection(op.control_inputs)
        or copier.must_copy(op)
    ]
    moved = descendants([*readers, *writers], free)

    def is_moved(step: Step) -> bool:
        if isinstance(step, Construct):
            return any(t is not None and t.op in moved for t in step.outputs)
        return step in moved

    # A construct is copied whole, and an array with all its users: both can reach back.
    chosen = set(filter(is_moved, plan.steps))
    count = None
    while count != len(chosen):
        count = len(chosen)
        for step in plan.steps:
            feeders = plan.sources(step)
            if step in chosen or (step not in shared and not chosen.isdisjoint(feeders)):
                arrays = [s for s in feeders if getattr(s, "type", None) == "TensorArrayV3"]
                chosen.update([step, *arrays])
    return [step for step in plan.steps if step in chosen]
