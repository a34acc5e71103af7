"""Which of the sizes that only a run can tell are equal, whatever is fed."""

from __future__ import annotations

import collections
import functools
from fractions import Fraction
from itertools import chain, zip_longest
from typing import Any, Callable, NamedTuple, Sequence, Tuple, Union

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.marks import is_leaf, own_ops
from hvp_tf.graph.walk import Key, key, post_order
from hvp_tf.rules.batching import Effect
from hvp_tf.rules.rows import batchings
from hvp_tf.rules.shapes import is_static
from hvp_tf.rules.table import rule_for


class Unknown(NamedTuple):
    """`scale` times the product of the numbers that the `names` stand for."""

    scale: Fraction
    names: tuple[int, ...]


Size = Union[int, Unknown]
Shape = Tuple[Size, ...]

# A longer vector of integers is data, and no shape.
_MOST_AXES = 16


def product(sizes: Sequence[Any], over: Sequence[Any] = ()) -> Any:
    """The product of `sizes`, divided by that of `over`. None unless that is a `Size`."""
    if None in (*sizes, *over) or 0 in over:
        return None
    scale = Fraction(1)
    names: Any = collections.Counter()
    for power, size in [*((1, each) for each in sizes), *((-1, each) for each in over)]:
        size = size if isinstance(size, Unknown) else Unknown(Fraction(size), ())
        scale *= size.scale**power
        (names.update if power > 0 else names.subtract)(size.names)
    if -names or (+names and scale < 0):
        return None
    if +names and scale:
        return Unknown(scale, tuple(sorted(names.elements())))
    return int(scale) if scale.denominator == 1 else None


def broadcast_axes(own: Sequence[Size], whole: Sequence[Size]) -> tuple[int, ...] | None:
    """Those along which `own` is repeated, from the end. None if that depends on what is fed."""
    padded = [1] * (len(whole) - len(own)) + list(own)
    axes = tuple(axis for axis in range(-len(whole), 0) if padded[axis] != whole[axis])
    return axes if all(padded[axis] == 1 for axis in axes) else None


def for_reshape(shape: Shape) -> list[int] | None:
    """Constant sizes that give this shape, if there are any."""
    known = [size if isinstance(size, int) else -1 for size in shape]
    return known if known.count(-1) <= 1 and 0 not in known else None


class Sizes:
    """Gives each tensor a `Shape`, or None where even its rank is not known.

    A size that no rule explains gets a new name, and so equals no other. So does that of a result
    which the user could feed, among those of the `fixed` ops. A size that the user could feed, such
    as `tf.shape(x)[0]`, is read only if there is a list of the `trusted`, for the caller to test.
    """

    def __init__(self, fixed: Sequence[tf.Operation], trusted: list[Any] | None = None) -> None:
        self._trusted = trusted
        self.feedable = {op for op in fixed if not compat.was_traced(op.graph)} - own_ops(fixed)
        # What is newer than a leaf, such as a shape that a gradient takes, is not the user's.
        self._start = max(map(compat.birth, filter(is_leaf, fixed)), default=np.inf)
        self._shapes: dict[Key, Shape | None] = {}
        self._entries: dict[Key, Any] = {}
        self._count = 0
        self._parts: dict[Size, frozenset[Size]] = {}
        self._joint: dict[frozenset[Size], Unknown] = collections.defaultdict(self._new)

    def __getitem__(self, tensor: tf.Tensor) -> Any:
        if key(tensor) not in self._shapes:
            for op, index in post_order([key(tensor)], self._parents):
                if (op, index) not in self._shapes:
                    self._add(op.outputs[index])
        return self._shapes[key(tensor)]

    def note(self, tensor: tf.Tensor, shape: Shape) -> tf.Tensor:
        """For a new tensor, whose maker knows its shape."""
        self._shapes[key(tensor)] = shape
        tensor.set_shape([size if isinstance(size, int) else None for size in shape])
        return tensor

    def alias(self, copy: tf.Tensor, original: tf.Tensor) -> None:
        """For a new tensor that has an old one's value."""
        if key(copy) not in self._shapes:
            self._shapes[key(copy)] = self[original]

    def entries(self, tensor: tf.Tensor) -> list[Any] | None:
        """Of a vector or scalar of integers, such as a shape. Each is a `Size` or None."""

        def parents(name: Key) -> list[Key]:
            is_done = name in self._entries or name[0].type not in _ARITHMETIC
            return [] if is_done else [key(each) for each in name[0].inputs if _is_short(each)]

        for op, index in post_order([key(tensor)] if _is_short(tensor) else [], parents):
            if (op, index) not in self._entries:
                result = op.outputs[index]
                found, count = self._evaluated(result), result.shape.num_elements()
                self._entries[op, index] = [None] * count if found is None and count else found
        return self._entries.get(key(tensor))

    def integers(self, tensor: tf.Tensor) -> list[int] | None:
        found = self.entries(tensor)
        return found if found is not None and _are_known(found) else None

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(functools.reduce(self._larger, column) for column in columns)[::-1]

    def _larger(self, a: Size, b: Size) -> Size:
        if a == b or b == 1 or (isinstance(a, int) and a != 1):
            return a
        if isinstance(b, int) or a == 1:
            return b
        # Either may turn out to be 1.
        parts = self._parts.get(a, frozenset([a])) | self._parts.get(b, frozenset([b]))
        self._parts[self._joint[parts]] = parts
        return self._joint[parts]

    def _new(self) -> Unknown:
        self._count += 1
        return Unknown(Fraction(1), (self._count,))

    def _parents(self, name: Key) -> list[Key]:
        tensor = name[0].outputs[name[1]]
        is_done = name in self._shapes or (is_static(tensor) and not _is_short(tensor))
        # A loop's or a branch's ops may not be read from outside it.
        return [] if is_done or name[0].type in _BORDERS else list(map(key, name[0].inputs))

    def _add(self, tensor: tf.Tensor) -> None:
        known = None if tensor.shape.rank is None else tensor.shape.as_list()
        found = known if is_static(tensor) or tensor.op in self.feedable else self._inferred(tensor)
        if known is not None:
            found = found if found is not None and len(found) == len(known) else known
            found = [guess if size is None else size for size, guess in zip(known, found)]
        shape = found and [self._new() if size is None else size for size in found]
        self._shapes[key(tensor)] = None if shape is None else tuple(shape)

    def _inferred(self, tensor: tf.Tensor) -> Sequence[Any] | None:
        op = tensor.op
        shapes: list[Any] = [self._shapes.get(key(each)) for each in op.inputs]
        place = 0 if op.type == "Fill" else rule_for(op).sizes
        if place is not None:
            return self._given(op, shapes[0], op.inputs[place])
        if op.type == "IdentityN":
            return shapes[tensor.value_index]
        order = self.integers(op.inputs[1]) if op.type == "Transpose" else None
        if order is not None and shapes[0] is not None:  # TensorFlow folds no inverted order.
            return [shapes[0][axis] for axis in order]
        if tensor.shape.rank is None or op.type in _BORDERS:
            return None
        found: list[Any] = [None] * tensor.shape.rank
        if op.type.startswith("BatchMatMul") and None not in shapes:
            found[-2] = shapes[0][-1 if op.get_attr("adj_x") else -2]
            found[-1] = shapes[1][-2 if op.get_attr("adj_y") else -1]
        for way in batchings(op):
            has_rows = tensor.value_index in range(len(op.outputs))[way.results]
            if way.axis is None or not has_rows or any(shapes[i] is None for i in way.inputs):
                continue
            sizes = [shapes[i][axis] for i, axis in way.inputs.items()]
            if way.effect is Effect.REPEATS:
                found[way.axis] = functools.reduce(self._larger, sizes)
            elif way.effect is Effect.KEEPS:
                found[way.axis] = sizes[0] if way.scale == 1 else product([sizes[0], way.scale])
        return found

    def _given(self, op: tf.Operation, old: Shape | None, sizes: tf.Tensor) -> list[Any] | None:
        """Of an op that is told the `sizes` of its result."""
        entries = self.entries(sizes)
        if op.type == "Tile" and _restores_shape(op):
            return self.entries(sizes.op.inputs[0])
        if op.type == "Tile":
            return None if old is None or entries is None else list(map(product, zip(old, entries)))
        found = entries and [None if size == -1 else size for size in entries]
        if found and op.type == "Reshape" and old is not None and found.count(None) == 1:
            found[found.index(None)] = product(old, [each for each in found if each is not None])
        return found

    def _evaluated(self, tensor: tf.Tensor) -> list[Any] | None:
        op = tensor.op
        if op.type == "Const":
            return list(np.ravel(tf.get_static_value(tensor)).tolist())
        is_users = op in self.feedable and compat.birth(op) < self._start
        if is_users and (op.type in _MEASURES or op.type in _ARITHMETIC):
            if self._trusted is None:
                return None
            self._trusted.append(tensor)
        if op.type in _MEASURES:
            shape = self[op.inputs[tensor.value_index]]
            return None if shape is None else _MEASURES[op.type](shape)
        inputs = [self._entries.get(key(each)) for each in op.inputs]
        if op.type not in _ARITHMETIC or None in inputs:
            return None
        function, count = _ARITHMETIC[op.type]
        if not all(map(_are_known, inputs[count:])):
            return None
        try:
            return list(function(tensor, *inputs))
        except (ArithmeticError, LookupError, ValueError):  # So would a run.
            return None


def _restores_shape(tile: tf.Operation) -> bool:
    """On 1.15 a sum's gradient is a tile, from the sum's sizes to those of what it read."""
    reshape, times = (each.op for each in tile.inputs)
    if reshape.type != "Reshape" or times.type != "FloorDiv":
        return False
    kept, floor = reshape.inputs[1], times.inputs[1].op
    is_kept = kept.op.type == "DynamicStitch" and kept.op.inputs[-2] is times.inputs[0]
    return is_kept and floor.type == "Maximum" and floor.inputs[0] is kept


def _is_short(tensor: tf.Tensor) -> bool:
    is_vector = tensor.dtype in (tf.int32, tf.int64, tf.bool) and tensor.shape.rank in (0, 1)
    return is_vector and (tensor.shape.num_elements() or 0) <= _MOST_AXES


def _are_known(entries: Any) -> bool:
    return all(isinstance(each, int) for each in entries)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(tensor: tf.Tensor, *inputs: list[Any]) -> Any:
        count = max(map(len, inputs))
        return map(function, *(x * count if len(x) == 1 else x for x in inputs))

    return apply


def _sliced(tensor: tf.Tensor, entries: list[Any], *bounds: list[int]) -> list[Any]:
    (start,), (stop,), (step,) = bounds
    mask = tensor.op.get_attr
    if mask("ellipsis_mask") or mask("new_axis_mask"):
        return entries
    if mask("shrink_axis_mask"):
        return [entries[start]]
    return entries[
        None if mask("begin_mask") else start : None if mask("end_mask") else stop : step
    ]


def _stitched(tensor: tf.Tensor, *inputs: list[Any]) -> list[Any]:
    places, values = chain(*inputs[: len(inputs) // 2]), chain(*inputs[len(inputs) // 2 :])
    found = dict(zip(places, values))
    return [found[place] for place in range(len(found))]


_BORDERS = ("Enter", "Exit", "Merge", "NextIteration", "Switch")
_MEASURES: dict[str, Callable[[Shape], list[Any]]] = {
    "Rank": lambda shape: [len(shape)],
    "Shape": list,
    "ShapeN": list,
    "Size": lambda shape: [product(shape)],
}
# From the result and its op's entries to its own; and how many of the inputs may have unknowns.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], int]] = {
    "Add": (_each(int.__add__), 0),
    "AddV2": (_each(int.__add__), 0),
    "Cast": (lambda t, x: [None] * len(x) if t.dtype == tf.bool else x, 1),
    "ConcatV2": (lambda t, *parts: chain(*parts[:-1]), _MOST_AXES),
    "DynamicStitch": (_stitched, _MOST_AXES),
    "Fill": (lambda t, shape, x: x * (shape[0] if shape else 1), 0),
    "FloorMod": (_each(int.__mod__), 0),
    "GatherV2": (lambda t, x, places, axis: [x[place] for place in places], 1),
    "GreaterEqual": (_each(int.__ge__), 0),
    "Identity": (lambda t, x: x, 1),
    "InvertPermutation": (lambda t, x: map(x.index, range(len(x))), 0),
    "ListDiff": (lambda t, x, y: [(a, i)[t.value_index] for i, a in enumerate(x) if a not in y], 0),
    "Mul": (_each(lambda *both: product(both)), 2),
    "OnesLike": (lambda t, x: [1] * len(x), 1),
    "Pack": (lambda t, *parts: chain(*parts), _MOST_AXES),
    "Prod": (lambda t, x, axes: [product(x)] if axes else x, 1),
    "Range": (lambda t, start, stop, step: range(*start, *stop, *step), 0),
    "Reshape": (lambda t, x, shape: x, 2),
    "Select": (_each(lambda is_first, a, b: a if is_first else b), 0),
    "SelectV2": (_each(lambda is_first, a, b: a if is_first else b), 0),
    "StridedSlice": (_sliced, 1),
    "Sub": (_each(int.__sub__), 0),
    "Unpack": (lambda t, x: [x[t.value_index]], 1),
}
