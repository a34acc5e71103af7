"""Replay: copies the ops between some tensors and others, with new values for the first.

Ops that the new values do not reach are shared with the original, so a copy sees the same batch
and the same dropout masks. No copy writes a variable.
"""

from __future__ import annotations

import functools
from typing import Any, Iterable, Mapping, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import effects
from hvp_tf.graph.constructs import Body, Branch, Construct, Loop, Plan, Step
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.stand_ins import detached
from hvp_tf.graph.walk import Key, ancestors, can_vary, computed_from, descendants, key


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
        plan, writes = Plan(results, given, copier.keeps), effects.Writes(ops)
        frame = Frame(copier, _retrace, plan, writes, dict(given), set(changed), held=lambda t: t)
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


def _retrace(construct: Construct, frame: Frame, live: Sequence[int]) -> list[Any]:
    """Traces a call anew inline, and a loop or branch as a v2 op, which differentiates twice."""
    tracer = _Tracer(construct, frame, live)
    if isinstance(construct, Loop):
        return tracer.loop(construct)
    if isinstance(construct, Branch):
        return tracer.branch(construct)
    return tracer.results(construct.bodies[0], tracer.sides, tracer.seed)[-1]


class _Tracer:
    """If the copier holds a value inside the construct, the original runs beside the copy."""

    def __init__(self, construct: Construct, frame: Frame, live: Sequence[int]) -> None:
        self._construct, self._frame, copier = construct, frame, frame.copier
        self._live = set(live)
        contents = frame.contents(construct)
        self.seed = None
        if any(map(copier.seeds, contents)):
            # Which Merge stands for a v1 branch depends on the results that are wanted.
            self.seed = frame.seed_for(getattr(construct.bodies[0].predicate, "op", construct.op))
        holds = any(copier.held_inputs(op) for op in contents)
        # The inputs of the original, if it is needed, and then those of the copy.
        self.sides = [
            [
                copier.passed_in(detached(lookup(t))) if key(t) in frame.plan.used else None
                for t in construct.inputs
            ]
            for lookup in ([frame.held, frame.value] if holds else [frame.value])
        ]

    def results(self, body: Body, sides: list[list[Any]], seed: Any) -> list[list[Any]]:
        held, results = None, []
        for inputs in sides:
            held = self._frame.enter(self._construct, body, inputs, self._live, seed, held).value
            results.append([held(tensor) for tensor in body.results])
        return results

    def branch(self, branch: Branch) -> list[Any]:
        def run(body: Body) -> list[Any]:
            return self.results(body, self.sides, self.seed)[-1]

        bodies = [functools.partial(run, body) for body in branch.bodies]
        selector = self.sides[-1][0]
        is_case, known = branch.op.type.endswith("Case"), self._frame.copier.known(selector)
        if known is not None:
            index = int(known) if is_case else int(not known)
            return bodies[index if 0 <= index < len(bodies) else -1]()
        if is_case:
            return tf.nest.flatten(compat.functional_case(selector, bodies))
        return tf.nest.flatten(compat.functional_cond(tf.cast(selector, tf.bool), *bodies))

    def loop(self, loop: Loop) -> list[Any]:
        if self._live:  # The state may pick up a dependence in any iteration.
            self._live.update(i for i in loop.carried if can_vary(loop.inputs[i]))
        start = [side[i] for side in self.sides for i in loop.carried]
        shapes = list(loop.shapes) * len(self.sides)
        is_random = self.seed is not None
        if is_random:
            start.append(self.seed)
            shapes.append(tf.TensorShape([2]))

        def sides_at(state: Sequence[Any]) -> list[list[Any]]:
            values = iter(state)
            sides = [list(side) for side in self.sides]
            for side in sides:
                for index in loop.carried:
                    side[index] = next(values)
            return sides

        def results_at(body: Body, state: Sequence[Any]) -> list[list[Any]]:
            return self.results(body, sides_at(state), state[-1] if is_random else None)

        def proceed(*state: Any) -> tf.Tensor:
            return results_at(loop.bodies[0], state)[-1][0]

        def advance(*state: Any) -> list[Any]:
            following = tf.nest.flatten(results_at(loop.bodies[1], state))
            for value, shape in zip(following, shapes):
                if isinstance(value, tf.Tensor) and value.dtype != tf.variant:
                    value.set_shape(shape)  # A traced function forgets what `set_shape` told it.
            return [*following, effects.new_seed(state[-1])] if is_random else following

        final = sides_at(compat.functional_while(proceed, advance, start, shapes))[-1]
        if loop.passes_gradients:
            return final
        stop = self._frame.copier.stop
        return [stop(value) if i in loop.carried else value for i, value in enumerate(final)]
