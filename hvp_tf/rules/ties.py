"""Makes kinks that tie at once take one side, so that they cancel where the loss is smooth.

At x = 0, relu(x) takes the left and relu(−x) the right, so relu(x) − relu(−x) gets a slope of 0.
Here the first kink that ties keeps its side, by choosing a direction in which to nudge x. Each
later one takes the side that it has after that nudge. Values do not change.

This covers kinks that are computed elementwise from the same tensors, called *atoms* below.
"""

from __future__ import annotations

import collections
from typing import Any, Container, FrozenSet, Hashable, Sequence, Tuple

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.likeness import Numbering
from hvp_tf.graph.walk import Key, key, post_order
from hvp_tf.rules.rule import Kink, epsilon, number
from hvp_tf.rules.table import rule_for

# A tensor that is made of more counts as an atom itself.
_MOST_LEAVES = 8
# The numbers of a tensor's atoms, and of the fixed tensors that may have widened it.
_Leaves = Tuple[FrozenSet[int], FrozenSet[int]]


class TiedKinks:
    """The kinks among a frame's steps. `live` are the ops that move smoothly with the variables."""

    def __init__(self, frame: Frame, live: Container[tf.Operation]) -> None:
        self._frame, self._live = frame, live
        self._numbers = Numbering()
        # For each tensor that elementwise ops compute from a few atoms.
        self._leaves: dict[Key, _Leaves] = {}
        self._shapes: dict[int, tf.TensorShape] = {}
        self._nudged: dict[tuple[Key, int], tf.Tensor] = {}
        # For each group: -1 or 1 where a kink has chosen the nudge's direction, and else 0.
        self._directions: dict[_Leaves, tf.Tensor] = {}
        self._groups: dict[tf.Operation, _Leaves] = {}
        ops = [step for step in frame.plan.steps if isinstance(step, tf.Operation)]
        kinks = [(op, kink) for op in ops if op in live for kink in rule_for(op).kinks(op)]
        # For an op that has a kink, or makes its choice: the ops with that kink, and their leaves.
        self._owners: dict[tf.Operation, list[tuple[tf.Operation, _Leaves]]] = {}
        if kinks[1:]:
            self._read(ops)
            self._group(kinks)

    def settle(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor | None:
        """The op's result, with its group's side at a tie. None if it ties with no other kink."""
        if op not in self._groups:
            return None
        group, result = self._groups[op], clone(op, inputs)[0]
        for kink in rule_for(op).kinks(op):
            here, ahead, behind = (self._sign(kink, way) for way in (0, 1, -1))
            wish = tf.where_v2(tf.equal(behind, kink.side or -1) | tf.equal(ahead, 0), -1, 1)
            is_tie = tf.equal(here, 0) & tf.not_equal(tf.abs(ahead) + tf.abs(behind), 0)
            chosen = self._directions.get(group, 0)
            chosen = tf.where_v2(is_tie & tf.equal(chosen, 0), wish, chosen)
            self._directions[group] = chosen
            side = tf.where_v2(chosen > 0, ahead, behind)
            left, right = (tf.convert_to_tensor(p, result.dtype) for p in kink.pieces(*inputs))
            piece = tf.where_v2(side > 0, right, left)
            # At a jump, the other piece would be another value.
            follows = is_tie & tf.not_equal(side, 0) & tf.equal(piece, result)
            result = tf.where_v2(follows, piece, result)
        return result

    def group_of(self, op: tf.Operation) -> tuple[tuple[Hashable, Hashable] | None, bool]:
        """The leaves of the kinks that `op` has or decides, and whether others tie with those."""
        owners = self._owners.get(op, [])
        if not owners:
            return None, False
        atoms, widening = owners[0][1]
        return ((self, atoms), widening), len(owners) > 1 or owners[0][0] in self._groups

    def _read(self, ops: Sequence[tf.Operation]) -> None:
        """Numbers tensors by what they compute: each use of a resource variable is a new read."""
        pure = (op for op in ops if op.type == "ReadVariableOp" or not compat.is_stateful(op))
        self._numbers.add(pure)
        for op in ops:
            if rule_for(op).is_elementwise:
                atoms, widening = self._leaves_of(op.inputs)
                if atoms and len(atoms) + len(widening) <= _MOST_LEAVES:
                    self._leaves[key(op.outputs[0])] = atoms, widening

    def _is_atom(self, tensor: tf.Tensor) -> bool:
        is_live = tensor.op in self._live or key(tensor) in self._frame.live
        return is_live and tensor.dtype.is_floating and key(tensor) not in self._leaves

    def _leaves_of(self, tensors: Sequence[Any]) -> _Leaves:
        atoms: set[int] = set()
        fixed: set[int] = set()
        for tensor in filter(compat.is_tensor, tensors):
            if key(tensor) in self._leaves:
                atoms |= self._leaves[key(tensor)][0]
                fixed |= self._leaves[key(tensor)][1]
            elif self._is_atom(tensor) or tensor.shape.rank != 0:
                (atoms if self._is_atom(tensor) else fixed).add(self._numbers[tensor])
                self._shapes[self._numbers[tensor]] = tensor.shape
        shapes = self._shapes
        widening = (n for n in fixed if not any(_fits(shapes[n], shapes[atom]) for atom in atoms))
        return frozenset(atoms), frozenset(widening)

    def _group(self, kinks: Sequence[tuple[tf.Operation, Kink]]) -> None:
        groups = collections.defaultdict(list)
        for op, kink in kinks:
            leaves = self._leaves_of([kink.a, kink.b])
            if leaves[0]:
                groups[leaves].append((op, self._name(kink), *self._places(kink)))
                self._owners.setdefault(kink.chooser or op, []).append((op, leaves))
        for leaves, members in groups.items():
            for op, name, base, places in members:
                if any(
                    name != other and not (base == other_base and places.isdisjoint(other_places))
                    for _, other, other_base, other_places in members
                ):
                    self._groups[op] = leaves

    def _name(self, kink: Kink) -> Hashable:
        """Equal for kinks that take the same side without any help."""
        level = number(kink.b)
        b = ("tensor", self._numbers[kink.b]) if level is None else float(level)
        return self._numbers[kink.a], b, kink.side, kink.side or kink.pieces

    def _places(self, kink: Kink) -> tuple[Hashable, set[Any]]:
        """A tensor, and its values at which the kink ties. The two ends of a clip never meet."""
        tensor, level = kink.a, number(kink.b)
        if level is None:
            return None, {None}
        places = {level}
        while key(tensor) in self._leaves:
            op = tensor.op
            bound = number(op.inputs[1]) if op.type in ("Maximum", "Minimum") else None
            if op.type in ("Abs", "Neg"):
                places = {-place for place in places} | (places if op.type == "Abs" else set())
            elif op.type != "Identity" and (bound is None or bound in places):
                break
            tensor = op.inputs[0]
        return self._numbers[tensor], places

    def _sign(self, kink: Kink, way: int) -> tf.Tensor:
        a, b = (self._at(t, way) if compat.is_tensor(t) else t for t in (kink.a, kink.b))
        return tf.cast(a > b, tf.int32) - tf.cast(a < b, tf.int32)

    def _at(self, tensor: tf.Tensor, way: int) -> tf.Tensor:
        """The copy of `tensor`, with each atom nudged `way`, and each by another amount."""
        if not way:
            return self._frame.value(tensor)

        def parts(each: Key) -> list[Key]:
            is_open = each in self._leaves and (each, way) not in self._nudged
            return list(map(key, each[0].inputs)) if is_open else []

        for op, index in post_order([key(tensor)], parts):
            original = op.outputs[index]
            if (key(original), way) in self._nudged:
                continue
            value = self._frame.value(original)
            if key(original) in self._leaves:
                value = clone(op, [self._nudged[key(t), way] for t in op.inputs])[0]
            elif self._is_atom(original):
                share = 1 + self._numbers[original] * 0.618034 % 1
                value += way * share * epsilon(value.dtype) ** 0.5 * (1 + tf.abs(value))
            self._nudged[key(original), way] = value
        return self._nudged[key(tensor), way]


def _fits(shape: tf.TensorShape, into: tf.TensorShape) -> bool:
    """Whether broadcasting the two surely gives the second."""
    if not shape.is_fully_defined() or into.rank is None or shape.rank > into.rank:
        return False
    return all(n in (1, m) for n, m in zip(shape.as_list()[::-1], into.as_list()[::-1]))
