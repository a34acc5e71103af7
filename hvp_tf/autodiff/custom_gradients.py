"""Ops whose gradient was replaced, by `custom_gradient` or by an override map.

The user's gradient function is a closure over the user's tensors. Its copy reads only its own op's
inputs and outputs, so it stays right in further copies and in loops, and can be differentiated.
Second derivatives also need it to be the true derivative, which each run tests.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Container, Mapping, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients
from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.layout import dense
from hvp_tf.graph.marks import cut
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.stand_ins import Handle, detached
from hvp_tf.graph.walk import (
    Key,
    ancestors,
    can_vary,
    computed_from,
    distinct,
    downstream,
    key,
    nested_ops,
    post_order,
)
from hvp_tf.rules import precision
from hvp_tf.rules.ops.sampling import is_random
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.rule import diagonal, one
from hvp_tf.rules.table import rule_for

_ROUNDINGS = 16


@dataclasses.dataclass(frozen=True)
class Backward:
    """A gradient function, traced in a scratch graph."""

    seeds: Sequence[tf.Tensor]
    # One for each argument.
    gradients: Sequence[tf.Tensor | None]
    # Each tensor of the model that the function reads, and what stands for it here.
    captures: Sequence[tuple[tf.Tensor, tf.Tensor]]


class Wrapping:
    """`body` computes `results` from `arguments`, and `backward()` claims to be its derivative.

    `backward()` is None if the function was lost, as it is when a graph is saved.
    """

    def __init__(self, op: tf.Operation, frame: Frame) -> None:
        self.op, self._frame = op, frame
        self.results, self.arguments = list(op.outputs), list(op.inputs)
        if op.type == "IdentityN":  # It passes on the results, and then the arguments.
            count = _count_results(op, frame)
            self.results, self.arguments = self.arguments[:count], self.arguments[count:]
        self.sources = distinct(map(self.source_of, self.arguments))
        starts = {*map(key, self.arguments), *map(key, self.sources)}
        ops = ancestors(self.results, starts.union(frame.plan.given), controls=False)
        self.body = downstream(starts, ops)
        self.backward = Once(self._trace)

    def source_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """The variable or tensor of which `tensor` is only a reading."""
        while key(tensor) not in self._frame.plan.given and not compat.gradient_override(tensor.op):
            if tensor.op.type not in ("Identity", "ReadVariableOp"):
                break
            tensor = tensor.op.inputs[0]
        return tensor

    def could_be_true(self) -> bool:
        """Whether a lost gradient may have been the true one, judged by the function alone."""
        inside = nested_ops(self.body)
        flat = [op for op in inside if rule_for(op).is_flat and not op.type.endswith("Like")]
        does_something = any(op.type != "Identity" for op in inside)
        return self.op.type == "IdentityN" and does_something and not flat

    def _trace(self) -> Backward | None:
        op, count = self.op, len(self.results)
        scratch = compat.scratch_function()
        try:
            with scratch.as_default():
                seeds = [tf.placeholder(t.dtype.base_dtype, t.shape) for t in op.outputs]
                found = compat.gradient_function(op)(op, *seeds)  # type: ignore[misc]
                found = list(found) if isinstance(found, (list, tuple)) else [found]
                gradients = [
                    None if each is None or not can_vary(x) else tf.identity(dense(each))
                    for x, each in zip(op.inputs, found)
                ]
        except Exception:  # Nothing is registered, or under this name another graph's function.
            return None
        graphs = compat.enclosing_graphs(tf.get_default_graph())
        graphs += [each.plan.results[0].graph for each in self._frame.chain()]
        captures = list(scratch.captures)
        captures = [pair for pair in captures if pair[1].op.type != "Const"]
        is_foreign = any(compat.is_eager(t) or t.graph not in graphs for t, _ in captures)
        if is_foreign or len(found) != len(op.inputs):
            return None
        return Backward(seeds[:count], gradients[len(op.inputs) - len(self.arguments) :], captures)


def wrapping_of(op: tf.Operation, frame: Frame) -> Wrapping | None:
    if compat.function_names(op):  # A call's override is TensorFlow's, and rewrites the call.
        return None
    is_custom = compat.gradient_override(op) and not compat.is_tensorflows_own_gradient(op)
    return Wrapping(op, frame) if is_custom else None


def _count_results(op: tf.Operation, frame: Frame) -> int:
    parts = compat.custom_gradient_parts(op)
    used = [tensor.value_index for tensor in op.outputs if key(tensor) in frame.plan.used]
    return max(parts[1] if parts else 1, 1 + max(used, default=0))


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
        ops = ancestors(tensors, edge, controls=False)
        inside, moved = downstream(starts, ops), downstream(frames[-1].values, ops)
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


class GradientCopy:
    """A custom gradient for the copy of its op. `new_copier` gives what copies its ops."""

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
        """The gradient for each argument, where `self.reads.inputs` have the values `reads`."""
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


def is_plainly_surrogate(gradient_copy: GradientCopy) -> bool:
    """Whether the gradient ignores the arguments, as if a curved or flat function were linear."""
    wrapping = gradient_copy.wrapping
    if gradient_copy.backward.captures:
        return False
    kinds = [rule_for(op) for op in wrapping.body if not op.type.endswith("Like")]
    if any(rule.is_flat for rule in kinds) and len(kinds) == 1:
        return True
    return any(rule.forward is diagonal for rule in kinds) and len(kinds) <= 2


def matches_differences(
    gradient_copy: GradientCopy, frame: Frame, new_copier: Callable[[], Copier]
) -> tf.Tensor | None:
    """Whether, in this run, each result changes as the gradient says when the arguments are nudged.

    None if the gradient is not even linear in its seeds, as when it clips them.
    """
    wrapping = gradient_copy.wrapping
    starts = {key(tensor) for tensor in _independent(gradient_copy)}
    function = Excerpt(wrapping.results, starts, frame)
    points = [cut(value) for value in function.values]
    is_live = [any(key(t) in each.live for each in frame.chain()) for t in function.inputs]
    moving = [i for i, x in enumerate(points) if is_live[i] and x.dtype.is_floating]
    floating = [i for i, result in enumerate(wrapping.results) if result.dtype.is_floating]
    rounding = precision.rounding(wrapping.body, [*wrapping.results, *points])
    step = max(rounding**0.25, 1e-4)
    moves = {i: step * _direction(points[i], salt) for salt, i in enumerate(moving)}

    def values(by: float) -> list[tf.Tensor]:
        at = [x + by * moves[i] if i in moves else x for i, x in enumerate(points)]
        return function(at, new_copier())

    centre = values(0)
    seeds = [tf.identity(tf.zeros_like(value)) for value in centre]
    slopes = gradient_copy.gradients([cut(value) for value in gradient_copy.reads.values], seeds)
    by_source = {key(function.inputs[i]): move for i, move in moves.items()}
    pairs = [
        (slope, by_source[key(wrapping.source_of(argument))])
        for argument, slope in zip(wrapping.arguments, slopes)
        if slope is not None and key(wrapping.source_of(argument)) in by_source
    ]
    claims = gradients([slope for slope, _ in pairs], seeds, [move for _, move in pairs])
    claimed = [claim for claim in claims if claim is not None]
    if computed_from(set(map(key, seeds)), ancestors(claimed)).intersection(t.op for t in claimed):
        return None

    sides = {by: values(by) for by in (1, -1, 1 / 8, -1 / 8)}
    sizes = [_largest(points[i]) for i in moving]
    verdicts = [tf.constant(True)]
    for i in floating:
        changes = tf.stack([(side[i] - centre[i]) / by for by, side in sides.items()])
        low, high = tf.reduce_min(changes, 0), tf.reduce_max(changes, 0)
        claim = tf.zeros_like(low) if claims[i] is None else claims[i]
        noise = _ROUNDINGS * rounding * tf.reduce_max([_largest(centre[i]), *sizes])
        # The one-sided changes bracket the true one, even at a kink, but for their own errors.
        slack = 2 * (high - low) + step * tf.abs(claim) + tf.cast(noise, low.dtype)
        is_off = (claim < low - slack) | (claim > high + slack)
        verdicts.append(~tf.reduce_any(is_off & tf.reduce_all(tf.is_finite(changes), 0)))
    return tf.reduce_all(verdicts)


def _independent(gradient_copy: GradientCopy) -> list[tf.Tensor]:
    """The arguments to nudge. One that follows from others, and gets no gradient, is left out."""
    wrapping = gradient_copy.wrapping
    found = []
    for argument, gradient in zip(wrapping.arguments, gradient_copy.backward.gradients):
        source = wrapping.source_of(argument)
        others = [each for each in wrapping.sources if each is not source]
        if gradient is not None or not differentiable_path(others, [source]):
            found.append(source)
    return found


def _direction(x: tf.Tensor, salt: int) -> tf.Tensor:
    """A nudge that keeps signs. It is a function of x, so a symmetric matrix stays symmetric."""
    size = tf.where_v2(tf.equal(x, 0), one(x), tf.minimum(tf.abs(x), 1))
    return size * tf.cos(7 * x + (0.5 + 2 * salt))


def _largest(tensor: tf.Tensor) -> tf.Tensor:
    sizes = tf.cast(tf.abs(tensor), tf.float64)
    return tf.reduce_max(tf.where_v2(tf.is_finite(sizes), sizes, tf.zeros([], tf.float64)))
