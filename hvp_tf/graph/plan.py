"""The order in which to replay a graph, with each v1 loop and branch as one step."""

from __future__ import annotations

import collections
from typing import Callable, Collection, Iterable, Sequence, Union

from hvp_tf.compat import tf
from hvp_tf.graph import constructs, effects
from hvp_tf.graph.constructs import Construct, Reader
from hvp_tf.graph.walk import Key, key, nested_ops, post_order, producers

Step = Union[tf.Operation, Construct]


class Plan:
    """The steps that compute `results` from the `given` tensors."""

    def __init__(
        self,
        results: Sequence[tf.Tensor],
        given: Collection[Key],
        reader: Reader,
        keeps: Callable[[tf.Operation], bool] = lambda assertion: True,
    ) -> None:
        self.results, self.given, self.reader = results, given, reader
        self._keeps = keeps
        self.ops = post_order(
            producers(results, given),
            lambda op: [*producers(self._reads(op), given), *self.assertions(op)],
        )
        self.used = {key(t) for t in results} | {key(t) for op in self.ops for t in self._reads(op)}
        self._needed = set(self.ops)
        self._constructs: dict[tf.Operation, Construct] = {}
        self._merges = collections.defaultdict(list)
        for op in self.ops:
            if op.type in constructs.MERGE:
                self._merges[_scope(op)].append(op)
        self.steps = post_order(map(self.step_of, producers(results, given)), self._parents)

    def assertions(self, op: tf.Operation) -> list[tf.Operation]:
        """The control inputs that a copy of `op` keeps: those that check something."""
        return [control for control in effects.awaited(op) if self._asserts(control)]

    def step_of(self, op: tf.Operation) -> Step:
        """The v1 construct that `op` gives a result of, or else `op`."""
        if op.type in constructs.EXIT:
            condition = constructs.loop_condition(op)
            if condition is None:
                return op
            if condition not in self._constructs:
                self._constructs[condition] = constructs.v1_loop(condition, self._needed)
            return self._constructs[condition]
        if op.type in constructs.MERGE and op not in self._constructs:
            predicate = self.reader.predicate(op)
            if predicate is not None:
                # A cond and its gradient share a predicate, but not a name scope.
                merges = [
                    m for m in self._merges[_scope(op)] if self.reader.predicate(m) is predicate
                ]
                branch = self.reader.v1_branch(merges, predicate)
                self._constructs.update(dict.fromkeys(merges, branch))
        return self._constructs.get(op, op)

    def sources(self, step: Step) -> list[Step]:
        """The steps whose results `step` reads."""
        inputs = [tensor for tensor in step.inputs if key(tensor) in self.used]
        return [self.step_of(op) for op in producers(inputs, self.given)]

    def _reads(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """A v1 branch between constants has its predicate only as a control input."""
        predicate = self.reader.predicate(op) if op.type in constructs.MERGE else None
        return op.inputs if predicate is None else [*op.inputs, predicate]

    def _parents(self, step: Step) -> Iterable[Step]:
        checks = [] if isinstance(step, Construct) else self.assertions(step)
        return [*self.sources(step), *map(self.step_of, checks)]

    def _asserts(self, op: tf.Operation) -> bool:
        if op.type in constructs.MERGE:  # tf.Assert hides the op in a branch.
            inside = [each for tensor in op.inputs for each in effects.awaited(tensor.op)]
        else:
            inside = nested_ops([op])
        return any(effects.is_assertion(each) and self._keeps(each) for each in inside)


def _scope(op: tf.Operation) -> str:
    return str(op.name.rpartition("/")[0])
