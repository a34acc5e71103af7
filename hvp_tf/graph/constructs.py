"""Loops, branches and calls in one form, whether TensorFlow built them as v1 or as v2."""

from __future__ import annotations

import dataclasses
from typing import Container, FrozenSet, Sequence, Tuple

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, ancestors, bodies_of, is_branch, key, post_order, producers

ENTER = ("Enter", "RefEnter")
EXIT = ("Exit", "RefExit")
MERGE = ("Merge", "RefMerge")
SWITCH = ("Switch", "RefSwitch")

# The predicates, each with its outcome, on which an op's running depends.
_Guards = FrozenSet[Tuple[Key, int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """`results` as a function of `arguments`, each of which stands for a construct's input."""

    arguments: dict[Key, int]
    results: Sequence[tf.Tensor]
    # In a v1 branch: the predicate whose Switches bring values in.
    predicate: tf.Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Construct:
    op: tf.Operation
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor | None]
    bodies: Sequence[Body]


class Call(Construct):
    """One body."""


class Branch(Construct):
    """`inputs[0]` picks a body: by index, or the first of two if it is true."""


@dataclasses.dataclass(frozen=True, eq=False)
class Loop(Construct):
    """A condition and a body. `inputs[i]` ends as `outputs[i]`, and changes if `i` is carried."""

    carried: Sequence[int]
    shapes: Sequence[tf.TensorShape]
    passes_gradients: bool = True


class Reader:
    """Finds constructs from a graph's edges alone, since imported graphs have no contexts."""

    def __init__(self) -> None:
        self._guards: dict[tf.Operation, _Guards] = {}

    def functional(self, op: tf.Operation, used: Container[Key]) -> Construct:
        """A call, `If`, `Case` or `While`, cut down to its `used` outputs."""
        graphs = bodies_of(op)
        wanted = [i for i, output in enumerate(op.outputs) if key(output) in used]
        if op.type.endswith("While"):
            return _functional_loop(op, *graphs, wanted=wanted)
        if not wanted:  # Only an assertion: keep what waits for it.
            wanted = list(range(len(op.outputs)))
        kind, start = (Branch, 1) if is_branch(op) else (Call, 0)
        bodies = [Body(_numbered(f.inputs, start), [f.outputs[i] for i in wanted]) for f in graphs]
        return kind(op, list(op.inputs), [op.outputs[i] for i in wanted], bodies)

    def predicate(self, merge: tf.Operation) -> tf.Tensor | None:
        """What chooses between the two inputs of a v1 `cond`'s Merge."""
        if len(merge.inputs) != 2 or _is_loop_merge(merge):
            return None
        first, second = map(self._guards_of, merge.inputs)
        opposed = [source for source, outcome in first - second if (source, 1 - outcome) in second]
        return opposed[0][0].outputs[opposed[0][1]] if len(opposed) == 1 else None

    def v1_branch(self, merges: Sequence[tf.Operation], predicate: tf.Tensor) -> Branch:
        inputs, bodies = [predicate], []
        for outcome in (1, 0):
            guard = (key(predicate), outcome)

            def inside(tensors: Sequence[tf.Tensor], guard: object = guard) -> list[tf.Tensor]:
                return [tensor for tensor in tensors if guard in self._guards_of(tensor)]

            results = [inside(merge.inputs)[0] for merge in merges]
            ops = post_order(
                producers(results),
                lambda op: [
                    *producers(inside(op.inputs)),
                    *(control for control in op.control_inputs if guard in self._guards[control]),  # noqa: B023
                ],
            )
            captured = {key(t): t for op in ops for t in op.inputs if not inside([t])}
            bodies.append(Body(_numbered(list(captured.values()), len(inputs)), results, predicate))
            inputs.extend(captured.values())
        return Branch(merges[0], inputs, [merge.outputs[0] for merge in merges], bodies)

    def _guards_of(self, tensor: tf.Tensor) -> _Guards:
        if tensor.op not in self._guards:
            for op in post_order([tensor.op], self._unguarded_parents):
                data = [self._guards_of(t) for t in _forward_inputs(op)]
                if op.type in MERGE:
                    self._guards[op] = frozenset.intersection(*data)
                else:
                    controls = [self._guards[control] for control in op.control_inputs]
                    self._guards[op] = frozenset().union(*data, *controls)
        guards = self._guards[tensor.op]
        if tensor.op.type in SWITCH and tensor.op.inputs[1].op.type != "LoopCond":
            return guards | {(key(predicate_of(tensor.op)), tensor.value_index)}
        return guards

    def _unguarded_parents(self, op: tf.Operation) -> list[tf.Operation]:
        parents = (*producers(_forward_inputs(op)), *op.control_inputs)
        return [parent for parent in parents if parent not in self._guards]


def predicate_of(switch: tf.Operation) -> tf.Tensor:
    """The same tensor for all of a cond's Switches, some of which read it through an Identity."""
    predicate = switch.inputs[1]
    while predicate.op.type == "Identity":
        predicate = predicate.op.inputs[0]
    return predicate


def loop_condition(exit_op: tf.Operation) -> tf.Operation | None:
    """The LoopCond op that identifies the v1 loop which `exit_op` leaves."""
    switch = exit_op.inputs[0].op
    if switch.type in SWITCH and switch.inputs[1].op.type == "LoopCond":
        return switch.inputs[1].op
    return None


def v1_loop(condition: tf.Operation, needed: Container[tf.Operation]) -> Loop:
    """A v1 loop, without the state that no `needed` op reads, such as its gradient's."""
    switches = {op.inputs[0].op: op for op in condition.outputs[0].consumers() if op.type in SWITCH}
    frame = _forward_inputs(next(iter(switches)))[0].op.get_attr("frame_name")

    def is_entry(op: tf.Operation) -> bool:
        return op.type in ENTER and op.get_attr("frame_name") == frame

    def is_state(op: tf.Operation) -> bool:
        return (
            op.type in MERGE
            and any(is_entry(tensor.op) for tensor in op.inputs)
            and _is_loop_merge(op)
        )

    # Pruning a graph takes the Switch from state that only the condition reads.
    tested = post_order(
        [condition], lambda op: [] if is_state(op) or is_entry(op) else producers(op.inputs)
    )
    found = {op for op in (*switches, *filter(is_state, tested)) if op in needed}
    merges = sorted(found, key=lambda op: op.name)
    enters = [_forward_inputs(merge)[0].op for merge in merges]
    following = [t.op.inputs[0] for merge in merges for t in merge.inputs if _is_back_edge(t)]
    arguments = _numbered([merge.outputs[0] for merge in merges])
    arguments.update(
        {key(switches[m].outputs[1]): i for i, m in enumerate(merges) if m in switches}
    )

    inside = post_order(
        producers([condition.inputs[0], *following], arguments),
        lambda op: [] if is_entry(op) else [*producers(op.inputs, arguments), *op.control_inputs],
    )
    constants = [op for op in inside if is_entry(op) and op.get_attr("is_constant")]
    constants = [op for op in constants if op in needed]
    arguments.update(_numbered([op.outputs[0] for op in constants], len(merges)))

    def exit_of(merge: tf.Operation) -> tf.Tensor | None:
        readers = switches[merge].outputs[0].consumers() if merge in switches else []
        exits = [op for op in readers if op.type in EXIT]
        return exits[0].outputs[0] if exits else None

    return Loop(
        op=condition,
        inputs=[op.inputs[0] for op in (*enters, *constants)],
        outputs=[exit_of(merge) for merge in merges],
        bodies=[Body(arguments, [condition.inputs[0]]), Body(arguments, following)],
        carried=range(len(merges)),
        shapes=[merge.outputs[0].shape for merge in merges],
        passes_gradients=compat.loop_passes_gradients(merges[0]),
    )


def _functional_loop(
    op: tf.Operation, condition: tf.Graph, body: tf.Graph, *, wanted: Sequence[int]
) -> Loop:
    def reads(graph: tf.Graph, result: tf.Tensor) -> list[int]:
        ops = set(ancestors([result]))
        return [i for i, argument in enumerate(graph.inputs) if argument.op in ops]

    def changes(index: int) -> bool:
        result = body.outputs[index]
        while result.op.type == "Identity":
            result = result.op.inputs[0]
        return result is not body.inputs[index]

    needed = post_order(
        [*wanted, *reads(condition, condition.outputs[0])], lambda i: reads(body, body.outputs[i])
    )
    carried = sorted(filter(changes, needed))

    def arguments(graph: tf.Graph) -> dict[Key, int]:
        return {k: i for k, i in _numbered(graph.inputs).items() if i in needed or not changes(i)}

    return Loop(
        op=op,
        inputs=list(op.inputs),
        outputs=[output if i in wanted else None for i, output in enumerate(op.outputs)],
        bodies=[
            Body(arguments(condition), condition.outputs[:1]),
            Body(arguments(body), [body.outputs[i] for i in carried]),
        ],
        carried=carried,
        shapes=[op.outputs[i].shape for i in carried],
    )


def _numbered(tensors: Sequence[tf.Tensor], start: int = 0) -> dict[Key, int]:
    return {key(tensor): index for index, tensor in enumerate(tensors, start)}


def _is_back_edge(tensor: tf.Tensor) -> bool:
    return bool(tensor.op.type.endswith("NextIteration"))


def _is_loop_merge(op: tf.Operation) -> bool:
    return any(map(_is_back_edge, op.inputs))


def _forward_inputs(op: tf.Operation) -> list[tf.Tensor]:
    return [tensor for tensor in op.inputs if not _is_back_edge(tensor)]
