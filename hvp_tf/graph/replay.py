"""Replay: copies the ops between some tensors and others, with new values for the first.

Ops that the new values do not reach are shared with the original, so a copy sees the same batch
and the same dropout masks. No copy writes a variable.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Container, Iterable, Mapping, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import constructs, effects, retrace, stand_ins
from hvp_tf.graph.constructs import Body, Construct
from hvp_tf.graph.plan import Plan, Step
from hvp_tf.graph.refusal import refuse
from hvp_tf.graph.walk import Key, Link, ancestors, can_vary, descendants, key, passes_derivatives

_V1_PLUMBING = (*constructs.ENTER, *constructs.EXIT, *constructs.MERGE, *constructs.SWITCH)


def clone(
    op: tf.Operation, inputs: Sequence[tf.Tensor], *, keep_gradient: bool = False
) -> list[tf.Tensor]:
    """The outputs of an op like `op` on other inputs."""
    name = op.name.rpartition("/")[2]
    return list(compat.create_like(op, inputs, name=name, keep_gradient=keep_gradient).outputs)


class Rules:
    """The choices that a replay makes. These copy each op as it is."""

    # Whether draws inside a loop or branch follow from a seed, so that further copies repeat them.
    repeats_draws = True

    def shares(self, op: tf.Operation) -> bool:
        """Whether to use `op` itself, though its inputs have changed."""
        return op.type in effects.SAMPLERS

    def opens(self, op: tf.Operation) -> bool:
        """Whether the loop, branch or call that holds `op` must be traced anew."""
        return False

    def held_inputs(self, op: tf.Operation) -> Container[int]:
        """The inputs of `op` that keep their original values."""
        return ()

    def known(self, tensor: tf.Tensor) -> Any:
        """The value of a branch's selector, to copy only the body that it picks; or None."""
        return None

    def copy(self, link: Link, inputs: Sequence[tf.Tensor], site: tf.Operation) -> list[tf.Tensor]:
        """Results for `link.op`, which lies in `site`, an op of the outermost graph."""
        return clone(link.op, inputs, keep_gradient=True)

    def finish(self, original: tf.Tensor, copy: Any) -> Any:
        """What later ops read in place of `original`."""
        return copy

    def stop(self, tensor: tf.Tensor) -> tf.Tensor:
        """Does what a user's `stop_gradient` would."""
        return tf.stop_gradient(tensor)


class Replay:
    """Copies of `results`, given `substitutes`: pairs of a tensor and what takes its place."""

    def __init__(
        self,
        results: Sequence[tf.Tensor],
        substitutes: Iterable[tuple[tf.Tensor, Any]],
        rules: Rules | None = None,
    ) -> None:
        self.rules = rules or Rules()
        self.reader = constructs.Reader()
        self.salts = itertools.count(1)
        given = {key(tensor): value for tensor, value in substitutes}
        changed = {k for k, value in given.items() if value is not k[0].outputs[k[1]]}
        plan = Plan(results, given, self.reader)
        frame = Frame(self, plan, given, live=set(changed), held=lambda tensor: tensor)
        for step in self._steps_to_copy(plan, ancestors(results, given), changed):
            frame.site = step.op if isinstance(step, Construct) else step
            frame.run(step)
        self.values: Mapping[Key, Any] = frame.values
        self.results: list[tf.Tensor] = [frame.value(tensor) for tensor in results]

    def _steps_to_copy(self, plan: Plan, ops: list[tf.Operation], changed: set[Key]) -> list[Step]:
        writers = [op for op in ops if any(map(effects.writes_variable, self._inside(op)))]
        after_writes = descendants(writers, ops)
        shared = {op for op in ops if self.rules.shares(op) and op not in after_writes}
        # A fed placeholder waits for nothing, whatever its control inputs say.
        shared.update(op for op in ops if op.type == "Placeholder")
        free = [op for op in ops if op not in shared]
        sources = {op for op, _ in changed}
        readers = [
            op
            for op in free
            if any(key(t) in changed for t in op.inputs) or sources.intersection(op.control_inputs)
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

    def _inside(self, op: tf.Operation) -> list[tf.Operation]:
        return self.reader.nested_ops(op) if compat.is_stateful(op) else [op]


@dataclasses.dataclass
class Frame:
    """The values of one graph's tensors in a replay: the outermost graph's, or one body's."""

    replay: Replay
    plan: Plan
    values: dict[Key, Any]
    # The tensors that change smoothly with the substitutes.
    live: set[Key]
    # Gives the value that a tensor has without the substitutes.
    held: Callable[[tf.Tensor], Any]
    site: tf.Operation = None
    body: Body | None = None
    # Decides the random draws in a loop or branch, so that further copies can repeat them.
    seed: tf.Tensor | None = None
    _copies: dict[tf.Operation, list[Any]] = dataclasses.field(default_factory=dict)

    def value(self, tensor: tf.Tensor) -> Any:
        return self.values.get(key(tensor), tensor)

    def enter(
        self,
        body: Body,
        inputs: Sequence[Any],
        live: Container[int],
        seed: tf.Tensor | None,
        held: Callable[[tf.Tensor], Any] | None = None,
    ) -> Frame:
        """Replays all of `body`. Without `held`, its own values count as the original ones."""
        values = {argument: inputs[index] for argument, index in body.arguments.items()}
        live_keys = {argument for argument, index in body.arguments.items() if index in live}
        plan = Plan(body.results, body.arguments, self.replay.reader)
        held = held or (lambda tensor: values[key(tensor)])
        frame = Frame(self.replay, plan, values, live_keys, held, self.site, body, seed)
        for step in plan.steps:
            frame.run(step)
        return frame

    def contents(self, construct: Construct) -> list[tf.Operation]:
        """Every op that a copy of `construct` would run, at any depth."""
        reader = self.replay.reader
        plans = [Plan(body.results, body.arguments, reader) for body in construct.bodies]
        return [inner for plan in plans for op in plan.ops for inner in reader.nested_ops(op)]

    def run(self, step: Step) -> None:
        if not isinstance(step, Construct) and self._must_open(step):
            step = self.replay.reader.functional(step, self.plan.used)
        live = tuple(i for i, tensor in enumerate(step.inputs) if key(tensor) in self.live)
        if isinstance(step, Construct):
            results = retrace.retrace(step, self, live)
        else:
            checks = [
                getattr(done, "op", done)
                for check in self.plan.assertions(step)
                for done in self._copies.get(check, [check])
            ]
            with tf.control_dependencies(checks):
                results = self._copy(step, live)
            live = live if passes_derivatives(step) else ()
        for original, result in zip(step.outputs, results):
            if original is None or key(original) in self.values:
                continue
            if isinstance(result, tf.Tensor) and not result.shape.is_fully_defined():
                result.set_shape(original.shape)  # The user may have known more than TensorFlow.
            self.values[key(original)] = self.replay.rules.finish(original, result)
            self._copies[original.op] = [result]
            if live and can_vary(original):
                self.live.add(key(original))

    def _must_open(self, op: tf.Operation) -> bool:
        if not compat.function_names(op):
            return False
        if compat.has_own_gradient(op):
            raise refuse(op, self.site, "it has its own gradient. Use tf.custom_gradient instead.")
        if any(isinstance(self.value(t), stand_ins.Handle) for t in op.inputs):
            return True
        rules, inside = self.replay.rules, self.replay.reader.nested_ops(op)
        return any(rules.opens(each) or effects.writes_variable(each) for each in inside)

    def _copy(self, op: tf.Operation, live: tuple[int, ...]) -> list[Any]:
        rules = self.replay.rules
        held = rules.held_inputs(op)
        inputs = [(self.held if i in held else self.value)(t) for i, t in enumerate(op.inputs)]
        is_switch = op.type in constructs.SWITCH
        if is_switch and self.body and constructs.predicate_of(op) is self.body.predicate:
            return [inputs[0], inputs[0]]
        self._check_copyable(op)
        if op.type in ("IsVariableInitialized", "VarIsInitializedOp"):
            return [tf.constant(True)]
        if op.type in effects.SAMPLERS and self.seed is not None:
            return [effects.draw_from_seed(op, inputs, self.new_seed())]
        if op.type.startswith("TensorArray") or not all(map(compat.is_tensor, inputs)):
            is_array = op.type.startswith("TensorArray")
            results = (stand_ins.use_array if is_array else stand_ins.read_variable)(op, inputs)
            if results is None:
                raise refuse(
                    op, self.site, "it uses a variable or array in a way that has no copy."
                )
            return results
        if op.type in ("Identity", "RefIdentity") and not compat.gradient_override(op):
            return [tf.identity(inputs[0])]  # Its type may change, from a reference or a flow.
        if not op.outputs:
            self._copies[op] = [compat.create_like(op, inputs, name=op.type, keep_gradient=False)]
            return []
        used = tuple(t.value_index for t in op.outputs if key(t) in self.plan.used and can_vary(t))
        return rules.copy(Link(op, live, used), inputs, self.site)

    def new_seed(self) -> tf.Tensor:
        return effects.new_seed(self.seed, next(self.replay.salts))

    def _check_copyable(self, op: tf.Operation) -> None:
        reason = None
        if op.type in _V1_PLUMBING:
            reason = (
                "it is part of a loop or branch that the result does not leave. Pass what "
                "tf.while_loop or tf.cond returns, not a tensor from inside it."
            )
        elif op.type.startswith(("StackP", "StackV", "TensorArrayGrad")):
            reason = (
                "it is part of tf.gradients of a v1 loop. Take that gradient with "
                "hvp_tf.flat_gradient, or call tf.enable_control_flow_v2() first."
            )
        elif effects.writes_variable(op) or _reads_after_write(op):
            reason = (
                "the result reads a value that an update op writes, and updates are never run. "
                "Use the variable or the new value itself, and run the update separately."
            )
        elif op.type.startswith("Placeholder") and _is_feedable(op.outputs[0]):
            reason = (
                "it depends on the parameters or lies in a branch, so its copy would ignore a "
                "value fed to it. Use a plain placeholder, made outside any tf.cond."
            )
        elif self.body and effects.consumes_input(op):
            reason = "a copy would take other input. Call it outside the loop, branch or function."
        if reason:
            raise refuse(op, self.site, reason)


def _is_feedable(tensor: tf.Tensor) -> bool:
    return not tensor.graph.building_function and tensor.graph.is_feedable(tensor)


def _reads_after_write(op: tf.Operation) -> bool:
    return op.type == "ReadVariableOp" and any(
        effects.writes_variable(control) and control.inputs[0] is op.inputs[0]
        for control in op.control_inputs
    )
