"""Copies an op with its custom gradient.

The user's function is a closure over the user's tensors. The copy's reads only its own op's inputs
and outputs, so it stays right in further copies and in loops, and its ops can be differentiated.
"""

from __future__ import annotations

from typing import Any, Callable, Container, Mapping, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.custom import Backward, Wrapping
from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.marks import cut
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.stand_ins import Handle, detached
from hvp_tf.graph.walk import Key, ancestors, descendants, key, post_order
from hvp_tf.rules.ops.sampling import is_random


class OutOfReachError(Exception):
    """A tensor has no copy, and none can be made."""


class Excerpt:
    """`tensors` as a function of the `starts`, and of whatever else they are made from.

    `inputs` are both of those, and `values` their copies in `frame`.
    """

    def __init__(self, tensors: Sequence[tf.Tensor], starts: Container[Key], frame: Frame) -> None:
        self._tensors = tensors
        frames = frame.chain()
        edge = {k for each in frames for k in each.plan.given}
        ops = ancestors(tensors, edge, lambda _: ())

        def after(is_start: Callable[[Key], bool]) -> set[tf.Operation]:
            return descendants([op for op in ops if any(is_start(key(t)) for t in op.inputs)], ops)

        inside, moved = after(starts.__contains__), after(frames[-1].values.__contains__)
        here, found = compat.enclosing_graphs(tf.get_default_graph()), {}

        def parents(each: Key) -> list[Key]:
            op, index = each
            copies = [f.values[each] for f in frames if each in f.values]
            is_usable = op.graph in here and op.graph.is_fetchable(op)
            if is_usable and (op not in moved or is_random(op)):
                copies.append(op.outputs[index])
            if copies and (each in starts or each in edge or op not in inside or is_random(op)):
                found[each] = detached(copies[0])
                return []
            if not (op.inputs or op.type == "Const"):
                raise OutOfReachError
            return list(map(key, op.inputs))

        post_order(map(key, tensors), parents)
        self.inputs = [op.outputs[index] for op, index in found]
        self._is_variable = [isinstance(value, Handle) for value in found.values()]
        self.values = [v.value if isinstance(v, Handle) else v for v in found.values()]
        if not all(map(compat.is_tensor, self.values)):
            raise OutOfReachError

    def __call__(self, values: Sequence[tf.Tensor], copier: Copier) -> list[Any]:
        given = [Handle(v) if wraps else v for v, wraps in zip(values, self._is_variable)]
        return Replay(self._tensors, zip(self.inputs, given), copier, whole=True).results


class Honoured:
    """`new_copier` gives what copies the gradient function's ops."""

    def __init__(
        self, wrapping: Wrapping, backward: Backward, frame: Frame, new_copier: Callable[[], Copier]
    ) -> None:
        self.wrapping, self.backward, self._new_copier = wrapping, backward, new_copier
        # A result that the function reads is differentiated by that same function.
        passed = {key(t) for t in (*wrapping.arguments, *wrapping.sources)}
        self._results: Mapping[Key, int] = {
            key(t): i for i, t in enumerate(wrapping.results) if key(t) not in passed
        }
        read = [outer for outer, _ in backward.captures]
        self.reads = Excerpt(read, {*passed, *self._results}, frame)

    def gradients(
        self, reads: Sequence[tf.Tensor], seeds: Sequence[tf.Tensor]
    ) -> list[tf.Tensor | None]:
        """For each argument, given the values of `self.reads.inputs`."""
        backward = self.backward
        captured = zip(
            (inner for _, inner in backward.captures), self.reads(reads, self._new_copier())
        )
        wanted = [each for each in backward.gradients if each is not None]
        given = [*captured, *zip(backward.seeds, seeds)]
        found = iter(Replay(wanted, given, self._new_copier(), whole=True).results)
        return [None if each is None else next(found) for each in backward.gradients]

    def attach(
        self, results: Sequence[tf.Tensor], arguments: Sequence[tf.Tensor], gate: tf.Tensor | None
    ) -> list[tf.Tensor]:
        """`results`, with the gradient. It waits for `gate`, a 1, if there is one."""
        count, end = len(results), len(results) + len(arguments)

        def gradient(op: tf.Operation, *seeds: Any) -> list[tf.Tensor | None]:
            reads = [
                op.outputs[self._results[key(tensor)]] if key(tensor) in self._results else value
                for tensor, value in zip(self.reads.inputs, list(op.inputs)[end:])
            ]
            given = [
                tf.zeros_like(result) if seed is None else tf.convert_to_tensor(seed)
                for result, seed in zip(op.outputs[:count], seeds)
            ]
            if gate is not None:
                given = [
                    s if s.dtype.is_bool else s * tf.cast(op.inputs[-1], s.dtype) for s in given
                ]
            found = [None] * count + self.gradients(reads, given)
            return found + [None] * (len(op.inputs) - end)

        reads = [
            cut(value) if key(tensor) in self._results else value
            for tensor, value in zip(self.reads.inputs, self.reads.values)
        ]
        tensors = [*map(cut, results), *arguments, *reads, *([] if gate is None else [gate])]
        return compat.with_gradient(tensors, gradient)
