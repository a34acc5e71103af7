"""Reads a graph as a list of steps, in which each loop, branch or call is one step.

Those are *constructs*, and have one form whether TensorFlow built them as v1 or as v2. They are
found from edges alone, since imported graphs have no control flow contexts.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Callable, Collection, Container, FrozenSet, Iterable, Sequence, Tuple, Union

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import effects, walk
from hvp_tf.graph.walk import (
    Key,
    ancestors,
    bare,
    bodies_of,
    key,
    nested_ops,
    post_order,
    producers,
)

ENTER = ("Enter", "RefEnter")
EXIT = ("Exit", "RefExit")
MERGE = ("Merge", "RefMerge")
SWITCH = ("Switch", "RefSwitch")

# The predicates, each with its outcome, on which an op's running depends.
_Outcomes = FrozenSet[Tuple[Key, int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """`results` as a function of `arguments`, each of which stands for a construct's input."""

    arguments: dict[Key, int]
    results: Sequence[tf.Tensor]
    # In a v1 branch: the predicate whose Switches bring values in.
    predicate: tf.Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Construct:
    """A plain one is a call, and has one body."""

    op: tf.Operation
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor | None]
    bodies: Sequence[Body]


class Branch(Construct):
    """`inputs[0]` picks a body: by index, or the first of two if it is true."""


@dataclasses.dataclass(frozen=True, eq=False)
class Loop(Construct):
    """A condition and a body. `inputs[i]` ends as `outputs[i]`, and changes if `i` is carried."""

    carried: Sequence[int]
    shapes: Sequence[tf.TensorShape]
    passes_gradients: bool = True


Step = Union[tf.Operation, Construct]


class Plan:
    """The `steps` that compute `results` from the `given` tensors, in order.

    Each v1 loop or branch is one step. Of the assertions on the way, it has those that it `keeps`.
    """

    def __init__(
        self,
        results: Sequence[tf.Tensor],
        given: Collection[Key] = (),
        keeps: Callable[[tf.Operation], bool] = lambda assertion: True,
        branches: _V1Branches | None = None,
    ) -> None:
        self.results, self.given = results, given
        self._keeps, self._branches = keeps, branches or _V1Branches()
        self.ops = post_order(
            producers(results, given),
            lambda op: [*producers(self._reads(op), given), *self.assertions(op)],
        )
        self.used = {key(t) for t in results} | {key(t) for op in self.ops for t in self._reads(op)}
        self._needed = set(self.ops)
        self._constructs: dict[tf.Operation, Construct] = {}
        self._merges = collections.defaultdict(list)
        for op in self.ops:
            if op.type in MERGE:
                self._merges[_scope(op)].append(op)
        self.steps = post_order(map(self._step_of, producers(results, given)), self._parents)

    def inside(self, body: Body) -> Plan:
        return Plan(body.results, body.arguments, self._keeps, self._branches)

    def functional(self, op: tf.Operation) -> Construct:
        """A call, `If`, `Case` or `While`, cut down to the outputs that are used."""
        graphs = bodies_of(op)
        wanted = [i for i, output in enumerate(op.outputs) if key(output) in self.used]
        if op.type.endswith("While"):
            return _functional_loop(op, *graphs, wanted=wanted)
        if not wanted:  # Only an assertion: keep what waits for it.
            wanted = list(range(len(op.outputs)))
        kind, start = (Branch, 1) if op.type in walk.BRANCHES else (Construct, 0)
        bodies = [Body(_numbered(f.inputs, start), [f.outputs[i] for i in wanted]) for f in graphs]
        return kind(op, list(op.inputs), [op.outputs[i] for i in wanted], bodies)

    def assertions(self, op: tf.Operation) -> list[tf.Operation]:
        """The control inputs that a copy of `op` keeps: those that check something."""
        return [control for control in effects.awaited(op) if self._asserts(control)]

    def sources(self, step: Step) -> list[Step]:
        """The steps whose results `step` reads."""
        inputs = [tensor for tensor in step.inputs if key(tensor) in self.used]
        return [self._step_of(op) for op in producers(inputs, self.given)]

    def _step_of(self, op: tf.Operation) -> Step:
        """The v1 construct that `op` gives a result of, or else `op`."""
        if op.type in EXIT and _is_loop_switch(op.inputs[0].op):
            condition = op.inputs[0].op.inputs[1].op
            if condition not in self._constructs:
                self._constructs[condition] = _v1_loop(condition, self._needed)
            return self._constructs[condition]
        predicate = None if op in self._constructs else self._branches.predicate(op)
        if predicate is not None:
            # A cond and its gradient share a predicate, but not a name scope.
            merges = [
                m for m in self._merges[_scope(op)] if self._branches.predicate(m) is predicate
            ]
            self._constructs.update(dict.fromkeys(merges, self._branches.read(merges, predicate)))
        return self._constructs.get(op, op)

    def _reads(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """A v1 branch between constants has its predicate only as a control input."""
        predicate = self._branches.predicate(op)
        return op.inputs if predicate is None else [*op.inputs, predicate]

    def _parents(self, step: Step) -> Iterable[Step]:
        checks = [] if isinstance(step, Construct) else self.assertions(step)
        return [*self.sources(step), *map(self._step_of, checks)]

    def _asserts(self, op: tf.Operation) -> bool:
        if op.type in MERGE:  # tf.Assert hides the op in a branch.
            inside = [each for tensor in op.inputs for each in effects.awaited(tensor.op)]
        else:
            inside = nested_ops([op])
        return any(effects.is_assertion(each) and self._keeps(each) for each in inside)


class _V1Branches:
    """Tells the sides of v1 branches apart, by the outcomes on which each op's running depends."""

    def __init__(self) -> None:
        self._known: dict[tf.Operation, _Outcomes] = {}

    def predicate(self, op: tf.Operation) -> tf.Tensor | None:
        """What chooses between the op's two inputs, if it is the Merge of a v1 `cond`."""
        if op.type not in MERGE or len(op.inputs) != 2 or _is_loop_merge(op):
            return None
        first, second = map(self._outcomes, op.inputs)
        opposed = [source for source, outcome in first - second if (source, 1 - outcome) in second]
        return opposed[0][0].outputs[opposed[0][1]] if len(opposed) == 1 else None

    def read(self, merges: Sequence[tf.Operation], predicate: tf.Tensor) -> Branch:
        inputs = [predicate]

        def side(outcome: tuple[Key, int]) -> Body:
            def inside(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
                return [tensor for tensor in tensors if outcome in self._outcomes(tensor)]

            def parents(op: tf.Operation) -> list[tf.Operation]:
                controls = (each for each in op.control_inputs if outcome in self._known[each])
                return [*producers(inside(op.inputs)), *controls]

            results, start = [inside(merge.inputs)[0] for merge in merges], len(inputs)
            ops = post_order(producers(results), parents)
            inputs.extend({key(t): t for op in ops for t in op.inputs if not inside([t])}.values())
            return Body(_numbered(inputs[start:], start), results, predicate)

        bodies = [side((key(predicate), 1)), side((key(predicate), 0))]
        return Branch(merges[0], inputs, [merge.outputs[0] for merge in merges], bodies)

    def _outcomes(self, tensor: tf.Tensor) -> _Outcomes:
        def parents(op: tf.Operation) -> list[tf.Operation]:
            found = (*producers(_forward_inputs(op)), *op.control_inputs)
            return [parent for parent in found if parent not in self._known]

        for op in () if tensor.op in self._known else post_order([tensor.op], parents):
            data = [self._outcomes(t) for t in _forward_inputs(op)]
            if op.type in MERGE:
                self._known[op] = frozenset.intersection(*data)
            else:
                controls = [self._known[control] for control in op.control_inputs]
                self._known[op] = frozenset().union(*data, *controls)
        if tensor.op.type in SWITCH and not _is_loop_switch(tensor.op):
            return self._known[tensor.op] | {(key(predicate_of(tensor.op)), tensor.value_index)}
        return self._known[tensor.op]


def predicate_of(switch: tf.Operation) -> tf.Tensor:
    """The same tensor for all of a cond's Switches, some of which read it through an Identity."""
    return bare(switch.inputs[1])


def _v1_loop(condition: tf.Operation, needed: Container[tf.Operation]) -> Loop:
    """A v1 loop, without the state that no `needed` op reads, such as its gradient's."""
    switches = {op.inputs[0].op: op for op in condition.outputs[0].consumers() if op.type in SWITCH}
    frame = _forward_inputs(next(iter(switches)))[0].op.get_attr("frame_name")

    def is_entry(op: tf.Operation) -> bool:
        return op.type in ENTER and op.get_attr("frame_name") == frame

    def is_state(op: tf.Operation) -> bool:
        return _is_loop_merge(op) and any(is_entry(tensor.op) for tensor in op.inputs)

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
        return bare(body.outputs[index]) is not body.inputs[index]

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
    return op.type in MERGE and any(map(_is_back_edge, op.inputs))


def _forward_inputs(op: tf.Operation) -> list[tf.Tensor]:
    return [tensor for tensor in op.inputs if not _is_back_edge(tensor)]


def _is_loop_switch(op: tf.Operation) -> bool:
    return op.type in SWITCH and op.inputs[1].op.type == "LoopCond"


def _scope(op: tf.Operation) -> str:
    return str(op.name.rpartition("/")[0])
