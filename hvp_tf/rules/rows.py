"""Where a batch's rows lie in each tensor, by the batching rules of the ops before it."""

from __future__ import annotations

import enum
from fractions import Fraction
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, key, post_order
from hvp_tf.rules.batching import Batching, Effect, NotStatic, aligned, broadcasting
from hvp_tf.rules.shapes import free_axes, has_one_row
from hvp_tf.rules.table import rule_for

# Linear in the first input.
_SCALINGS = ("Identity", "Mean", "Mul", "Neg", "RealDiv", "Reshape", "Squeeze", "Sum")
# Linear in all the inputs together.
_SUMS = ("Add", "AddN", "AddV2", "Sub")


def batchings(op: tf.Operation) -> Iterator[Batching]:
    rule = rule_for(op)
    batching = rule.batching or (broadcasting if rule.is_elementwise else None)
    try:
        yield from batching(op) if batching else ()
    except NotStatic:
        return


def is_elementwise(op: tf.Operation) -> bool:
    return rule_for(op).is_elementwise or rule_for(op).batching in (aligned, broadcasting)


def from_input(op: tf.Operation, place: int, axis: int | None) -> Batching | None:
    """What the op does with rows along that axis of one input."""
    return next((way for way in batchings(op) if way.inputs.get(place, -1) == axis), None)


def to_result(tensor: tf.Tensor, axis: int = 0) -> Batching | None:
    """How its op makes each row along that axis, if a copy of the op on other rows may serve."""
    op = tensor.op
    if compat.gradient_override(op) or any(t.shape.rank is None for t in (*op.inputs, tensor)):
        return None
    ways = (way for way in batchings(op) if way.axis == axis)
    return next((w for w in ways if tensor.value_index in range(len(op.outputs))[w.results]), None)


def sum_of_rows(op: tf.Operation) -> Batching | None:
    """How the op adds up one term for each leading row, if it does."""
    return next((w for w in batchings(op) if w.effect is Effect.SUMS and w.is_leading), None)


def outer_factors(op: tf.Operation) -> list[tf.Tensor]:
    """The matrices a and b if the op gives aᵀ·b, the sum of their rows' outer products."""
    total = sum_of_rows(op)
    if not total or len(total.inputs) != 2 or op.outputs[0].shape.rank != 2:
        return []
    columns = {way.axis: way.inputs for way in batchings(op) if way.axis is not None}
    order = [place for axis in (0, 1) for place in (0, 1) if columns.get(axis) == {place: 1}]
    are_matrices = all(tensor.shape.rank in (2, None) for tensor in op.inputs)
    return [op.inputs[place] for place in order] if are_matrices and len(order) == 2 else []


def presumed_axis(tensor: tf.Tensor, axes: Sequence[int | None]) -> int | None:
    """Of its rows, from the `axes` of its op's inputs, even where the op's rule says nothing.

    There it may be wrong. So it serves to find what to refuse, and never to take a shortcut.
    """
    op, free = tensor.op, free_axes(tensor)
    known = [(place, axis) for place, axis in enumerate(axes) if axis is not None]
    if not known:
        return None
    way = from_input(op, *known[0])
    if way and way.axis in free:
        return way.axis
    if op.type == "Transpose":
        return _swapped(op, known[0][1])
    if len(free) == 1:
        return free[0]
    for place, axis in known:
        stays = op.inputs[place].shape.rank == tensor.shape.rank or (not axis and op.type != "Pack")
        if stays and axis in free:
            return axis
    return None


def _swapped(transpose: tf.Operation, axis: int) -> int | None:
    """A softmax along another axis swaps that with the last, in an order that is not folded."""
    order, rank = transpose.inputs[1].op, transpose.inputs[0].shape.rank
    last = (
        tf.get_static_value(order.inputs[3])
        if order.type == "ConcatV2" and order.get_attr("N") == 4
        else None
    )
    if last is None or not rank:
        return None
    return rank - 1 if axis == last[0] else int(last[0]) if axis == rank - 1 else axis


class Kind(enum.Enum):
    """How a tensor depends on the batch."""

    FIXED = enum.auto()
    ROWS = enum.auto()
    # The number of rows, and a shape that holds that number and is otherwise fixed.
    COUNT = enum.auto()
    SHAPE = enum.auto()
    # A mean over the rows, perhaps scaled and shifted by what is fixed.
    MEAN = enum.auto()
    UNKNOWN = enum.auto()


class Role(NamedTuple):
    kind: Kind
    # Of the rows, or of their number in a shape.
    axis: int = 0
    # How many rows it has for each of the batch's. Those lie next to one another.
    span: Fraction = Fraction(1)
    # Tells one batch from another.
    batch: Hashable = None
    # Whether each row comes from the batch's row in the same place, and from no other. If not,
    # only their number is known.
    is_apart: bool = True

    @property
    def height(self) -> Hashable:
        """Equal for tensors that have equally many rows in every run."""
        return self.batch, self.span


FIXED, UNKNOWN = Role(Kind.FIXED), Role(Kind.UNKNOWN)


class Roles:
    """Carries the `given` tensors' roles forwards. What none of them reaches is fixed."""

    def __init__(self, given: Mapping[Key, Role]) -> None:
        self._roles = dict(given)

    def __getitem__(self, tensor: tf.Tensor) -> Role:
        if not self._roles:
            return FIXED

        def parents(name: Key) -> list[Key]:
            return [] if name in self._roles else list(map(key, name[0].inputs))

        for op, index in post_order([key(tensor)], parents):
            if (op, index) not in self._roles:
                inputs = [self._roles.get(key(each), UNKNOWN) for each in op.inputs]
                self._roles[op, index] = _role(op.outputs[index], inputs)
        return self._roles[key(tensor)]


def _role(tensor: tf.Tensor, inputs: Sequence[Role]) -> Role:
    op, varying = tensor.op, [role for role in inputs if role != FIXED]
    if not varying:
        return FIXED
    if op.type == "IdentityN":
        return inputs[tensor.value_index]
    if all(role.kind is Kind.MEAN for role in varying):
        is_scaled = op.type in _SCALINGS and (inputs[0] != FIXED or op.type == "Mul")
        return varying[0] if op.type in _SUMS or (is_scaled and len(varying) == 1) else UNKNOWN
    sizes = _of_sizes(tensor, inputs, varying[0]) if len(varying) == 1 else None
    role = sizes or _of_rows(tensor, inputs)
    return role if role and role.is_apart else _spread(tensor, inputs) or role or UNKNOWN


def _of_sizes(tensor: tf.Tensor, inputs: Sequence[Role], role: Role) -> Role | None:
    """Of a shape or a count. `role` is that of the only input that is not fixed."""
    op = tensor.op
    if (op.type, role.kind) == ("Shape", Kind.ROWS):
        return role._replace(kind=Kind.SHAPE)
    if (op.type, role.kind) == ("Pack", Kind.COUNT):
        return role._replace(kind=Kind.SHAPE, axis=inputs.index(role))
    if (op.type, inputs[0].kind, tensor.shape.rank) == ("StridedSlice", Kind.SHAPE, 0):
        is_count = np.array_equal(tf.get_static_value(op.inputs[1]), [role.axis])
        return role._replace(kind=Kind.COUNT, axis=0) if is_count else None
    return None


def _of_rows(tensor: tf.Tensor, inputs: Sequence[Role]) -> Role | None:
    """Of what the op makes of its inputs' rows."""
    op = tensor.op
    place, first = next(((i, r) for i, r in enumerate(inputs) if r.kind is Kind.ROWS), (0, None))
    way = first and from_input(op, place, first.axis)
    if not (first and way) or tensor.value_index not in range(len(op.outputs))[way.results]:
        return None
    sizes, is_apart = rule_for(op).sizes, True
    for index, role in enumerate(inputs):
        if index not in way.inputs:
            is_apart &= _follows_rows(op.inputs[index], role) if index == sizes else role == FIXED
        elif (role.kind, role.axis, role.height) == (Kind.ROWS, way.inputs[index], first.height):
            is_apart &= role.is_apart
        elif way.effect is not Effect.REPEATS:
            is_apart = False
        elif has_one_row(op.inputs[index], way.inputs[index]):
            is_apart &= role == FIXED
        else:
            return None
    if way.effect is Effect.AVERAGES and is_apart:
        return Role(Kind.MEAN)
    if way.axis is None or (way.effect is Effect.REPEATS and sizes is not None):
        return None
    # A size that is known cannot follow the batch's.
    span = first.span * way.scale
    is_apart &= free_axes(tensor) == [way.axis] and span.denominator == 1
    return Role(Kind.ROWS, way.axis, span, first.batch, is_apart)


def _follows_rows(sizes: tf.Tensor, role: Role) -> bool:
    """Sizes that are fixed, but not known, may hold one batch's number of rows."""
    return role.kind is Kind.SHAPE or tf.get_static_value(sizes) is not None


def _spread(tensor: tf.Tensor, inputs: Sequence[Role]) -> Role | None:
    """Of a result that gets its rows from a shape, whatever fills them."""
    op, place = tensor.op, rule_for(tensor.op).sizes
    if place is None or inputs[place].kind is not Kind.SHAPE or op.type == "Slice":
        return None
    shape, way = inputs[place], to_result(tensor, inputs[place].axis)
    repeats = way and way.effect is Effect.REPEATS and has_one_row(op.inputs[0], way.inputs[0])
    if op.type == "Tile" and not repeats:  # Its sizes are multiples.
        return None
    is_apart = repeats and inputs[0] == FIXED and free_axes(tensor) == [shape.axis]
    return shape._replace(kind=Kind.ROWS, is_apart=bool(is_apart))
