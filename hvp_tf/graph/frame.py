"""One graph's part of a replay: the outermost graph's, or one body's."""

from __future__ import annotations

import dataclasses
import zlib
from typing import Any, Callable, Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import constructs, effects, stand_ins
from hvp_tf.graph.constructs import Body, Construct, Loop, Plan, Step
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.refusal import refuse
from hvp_tf.graph.walk import Key, PathNode, can_vary, key, nested_ops
from hvp_tf.waiting import safe_point

_V1_PLUMBING = (*constructs.ENTER, *constructs.EXIT, *constructs.MERGE, *constructs.SWITCH)
_UPDATED = (
    "the result reads a value that an update op writes, and updates are never run. Use the "
    "variable or the new value itself, and run the update separately."
)


@dataclasses.dataclass(eq=False)
class Frame:
    """The copies of the tensors of `plan`, as far as they have been made."""

    copier: Copier
    # Copies a loop, branch or call, by entering its bodies.
    retrace: Callable[[Construct, Frame, Sequence[int]], list[Any]]
    plan: Plan
    writes: effects.Writes
    values: dict[Key, Any]
    # The tensors that change smoothly with the substitutes.
    live: set[Key]
    # Gives the value that a tensor has without the substitutes.
    held: Callable[[tf.Tensor], Any]
    # The op of the outermost graph that is being copied.
    site: tf.Operation = None
    parent: Frame | None = None
    construct: Construct | None = None
    body: Body | None = None
    # Decides a body's random draws, so that further copies can repeat them.
    seed: tf.Tensor | None = None
    _copies: dict[tf.Operation, list[Any]] = dataclasses.field(default_factory=dict)

    def value(self, tensor: tf.Tensor) -> Any:
        name = key(tensor)
        return self.values[name] if name in self.values else self.copier.uncopied(tensor)

    def chain(self) -> list[Frame]:
        """This frame, and each one around it."""
        return [self, *(self.parent.chain() if self.parent else ())]

    def seed_for(self, op: tf.Operation) -> tf.Tensor:
        """The same in all replays of this graph that have one root seed."""
        seed = self.seed if self.parent else self.copier.root_seed()
        return effects.new_seed(seed, zlib.crc32(op.name.encode()))

    def enter(
        self,
        construct: Construct,
        body: Body,
        inputs: Sequence[Any],
        live: Container[int],
        seed: tf.Tensor | None,
        held: Callable[[tf.Tensor], Any] | None = None,
    ) -> Frame:
        """Replays all of `body`. Without `held`, its own values count as the original ones."""
        values = {argument: inputs[index] for argument, index in body.arguments.items()}
        frame = Frame(
            self.copier,
            self.retrace,
            self.plan.inside(body),
            self._writes_in(construct, body),
            values,
            {argument for argument, index in body.arguments.items() if index in live},
            held or (lambda tensor: values[key(tensor)]),
            self.site,
            self,
            construct,
            body,
            seed,
        )
        for step in frame.plan.steps:
            frame.run(step)
        return frame

    def contents(self, construct: Construct) -> list[tf.Operation]:
        """Every op that a copy of `construct` would run, at any depth."""
        return nested_ops(op for body in construct.bodies for op in self.plan.inside(body).ops)

    def run(self, step: Step) -> None:
        safe_point()
        if not isinstance(step, Construct) and self._must_open(step):
            step = self.plan.functional(step)
        live = tuple(i for i, tensor in enumerate(step.inputs) if key(tensor) in self.live)
        if isinstance(step, Construct):
            results = self.retrace(step, self, live)
        else:
            checks = [
                getattr(done, "op", done)
                for check in self.plan.assertions(step)
                for done in self._copies.get(check, [check])
            ]
            with tf.control_dependencies(checks):
                results = self._copy(step, live)
            live = live if self.copier.passes_derivatives(step) else ()
        for original, result in zip(step.outputs, results):
            if original is None or key(original) in self.values:
                continue
            if isinstance(result, tf.Tensor) and not result.shape.is_fully_defined():
                result.set_shape(original.shape)  # The user may have known more than TensorFlow.
            self.values[key(original)] = self.copier.finish(original, result)
            self._copies[original.op] = [result]
            if live and can_vary(original):
                self.live.add(key(original))

    def _writes_in(self, construct: Construct, body: Body) -> effects.Writes:
        op = construct.op
        if not (body.results and compat.function_names(op)):
            return self.writes  # A v1 construct's ops lie among its graph's.
        written = [key(tensor) for tensor in op.inputs if self.writes.precede(op, tensor)]
        if isinstance(construct, Loop):  # Each iteration follows the writes of the one before.
            written += effects.Writes([op]).writers
        earlier = {k for k, index in body.arguments.items() if key(op.inputs[index]) in written}
        return effects.Writes(body.results[0].graph.get_operations(), earlier)

    def _must_open(self, op: tf.Operation) -> bool:
        if not compat.function_names(op):
            return False
        if compat.has_own_gradient(op):
            raise refuse(op, self.site, "it has its own gradient. Use tf.custom_gradient instead.")
        if any(isinstance(self.value(t), stand_ins.Handle) for t in op.inputs):
            return True
        inside = nested_ops([op])
        return any(
            self.copier.must_retrace(each) or effects.writes_variable(each) for each in inside
        )

    def _copy(self, op: tf.Operation, live: tuple[int, ...]) -> list[Any]:
        held = self.copier.held_inputs(op)
        inputs = [(self.held if i in held else self.value)(t) for i, t in enumerate(op.inputs)]
        is_switch = op.type in constructs.SWITCH
        if is_switch and self.body and constructs.predicate_of(op) is self.body.predicate:
            return [inputs[0], inputs[0]]
        self._check_copyable(op)
        if op.type in ("IsVariableInitialized", "VarIsInitializedOp"):
            return [tf.constant(True)]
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
            self._copies[op] = [compat.create_like(op, inputs, name=op.type)]
            return []
        used = tuple(t.value_index for t in op.outputs if key(t) in self.plan.used and can_vary(t))
        return self.copier.copy(PathNode(op, live, used), inputs, self)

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
        elif effects.writes_variable(op) or self._reads_after_write(op):
            reason = _UPDATED
        elif op.type.startswith("Placeholder") and _is_feedable(op.outputs[0]):
            reason = (
                "it depends on the parameters or lies in a branch, so its copy would ignore a "
                "value fed to it. Use a plain placeholder, made outside any tf.cond."
            )
        elif self.body and effects.consumes_input(op):
            reason = "a copy would take other input. Call it outside the loop, branch or function."
        if reason:
            raise refuse(op, self.site, reason)

    def _reads_after_write(self, op: tf.Operation) -> bool:
        passes_on = any(output.dtype == tf.resource for output in op.outputs)
        return not passes_on and any(self.writes.precede(op, tensor) for tensor in op.inputs)


def _is_feedable(tensor: tf.Tensor) -> bool:
    return not tensor.graph.building_function and tensor.graph.is_feedable(tensor)
