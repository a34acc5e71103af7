"""Builds ops on tensors whose `Sizes` are known: each only once, and by the quickest kernel."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Hashable, Sequence, TypeVar, cast

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.linear import SLOPES
from hvp_tf.rules.sizes import Shape, Size, Sizes, Unknown, for_reshape, product

# From this width on, a sum of rows is quicker as a bias's gradient.
_WIDE = 16
_LAYERS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")

_Method = TypeVar("_Method", bound=Callable[..., tf.Tensor])


def _once(method: _Method) -> _Method:
    def name(value: Any) -> Hashable:
        if isinstance(value, (list, tuple)):
            return tuple(map(name, value))
        return key(value) if isinstance(value, tf.Tensor) else cast(Hashable, value)

    @functools.wraps(method)
    def remembered(self: Arrays, *arguments: Any) -> tf.Tensor:
        call = method, name(arguments)
        if call not in self.made:
            self.made[call] = method(self, *arguments)
        return self.made[call]

    return cast(_Method, remembered)


class Arrays:
    """Axes count from the end."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        # For each unknown size, a tensor that has it on this axis, or else holds it at this place.
        self._witnesses: dict[Size, tuple[tf.Tensor, int, bool]] = {}
        self.made: dict[Hashable, tf.Tensor] = {}
        # The tensors that these were made from, and for a transpose the order of its axes.
        self._reshaped: dict[Key, tf.Tensor] = {}
        self._transposed: dict[Key, tuple[tf.Tensor, tuple[int, ...]]] = {}
        # The arguments of the matmul that gives each one's transpose.
        self._mirrors: dict[Key, Any] = {}

    def witness(self, x: tf.Tensor, entries: Sequence[Size | None] = ()) -> None:
        """Lets `x` tell its own sizes in a run, and if it is a shape its `entries`."""
        for is_shape, sizes in ((True, entries), (False, self.sizes[x] or ())):
            for place, size in enumerate(sizes):
                if isinstance(size, Unknown):
                    self._witnesses.setdefault(size, (x, place, is_shape))

    def can_build(self, shape: Sequence[Any] | None) -> bool:
        return shape is not None and all(isinstance(s, int) or s in self._witnesses for s in shape)

    def fits(self, shape: Shape, host: Shape) -> bool:
        """Whether broadcasting against `shape` repeats nothing of the `host`."""
        return _stripped(self.sizes.broadcast(host, shape)) == _stripped(host)

    def bulk(self, x: tf.Tensor) -> int:
        return sum(size != 1 for size in self.sizes[x])

    @_once
    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> tf.Tensor:
        return tf.constant(value, dtype)

    @_once
    def apply(self, function: Any, x: tf.Tensor) -> tf.Tensor:
        return self.sizes.note(function(x), self.sizes[x])

    @_once
    def binary(self, function: Any, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return self.sizes.note(function(x, y), self.sizes.broadcast(self.sizes[x], self.sizes[y]))

    @_once
    def times(self, x: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        op = factor.op
        is_slope = op.type in SLOPES and op.inputs[SLOPES[op.type]].op.type == "OnesLike"
        if not is_slope or self.sizes[x] != self.sizes[factor]:
            return self.binary(tf.multiply, x, factor)
        # The slope's own op reads an activation, which is kept anyway.
        inputs = [x if place == SLOPES[op.type] else t for place, t in enumerate(op.inputs)]
        return self.sizes.note(clone(op, inputs)[0], self.sizes[x])

    @_once
    def add(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """Small parts are added to one another first, where that leaves them small."""
        views = collections.defaultdict(list)
        for x in parts:
            source = self._reshaped.get(key(x), x)
            source, order = self._transposed.get(key(source), (x, None))
            views[self.sizes[x], order, self.sizes[source]].append(source)
        by_shape: dict[Shape, list[tf.Tensor]] = collections.defaultdict(list)
        for (shape, order, _), xs in views.items():
            turned = order and self.reshape(self.transpose(self.add(xs), order), shape)
            by_shape[shape] += [turned] if order else xs
        groups = sorted(by_shape.values(), key=lambda xs: self.bulk(xs[0]))
        while groups[1:]:
            small = self._add_alike(groups.pop(0))
            hosts = [xs for xs in groups if self.fits(self.sizes[small], self.sizes[xs[0]])]
            host = hosts[0] if hosts else groups[-1]
            # TensorFlow can fuse a bias into a layer.
            if host[0].op.type in _LAYERS and self._is_bias(small, host[0]):
                host[0] = self._plus(host[0], small)
            else:
                host[:] = [self._plus(self._add_alike(host), small)]
        return self._add_alike(groups[0])

    def outer_sum(self, pairs: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
        """Σ column·row, for `pairs` of one kind by `outer_pair`, as one matmul."""
        columns, rows = zip(*pairs)
        self.witness(columns[0])
        tall = _stripped(self.sizes[columns[0]])
        leading, columns = tall[:-1], tuple(self.reshape(x, tall) for x in columns)
        width, count = self.sizes[rows[0]][-1], len(pairs)
        left = self.sizes.note(tf.concat(columns, len(leading)), (*leading, count))
        right = self.sizes.note(tf.stack([self.reshape(x, (width,)) for x in rows]), (count, width))
        found = self.matmul(self.reshape(left, (product(leading), count)), right)
        return self.reshape(found, (*leading, width))

    def outer_pair(self, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        """Both, if one is a column [..., 1] and the other a row of known width. Otherwise none."""
        for column, row in ((x, y), (y, x)):
            tall, wide = _stripped(self.sizes[column]), _stripped(self.sizes[row])
            if tall[-1:] == (1,) and len(wide) == 1 and isinstance(wide[0], int) and wide[0]:
                return [column, row]
        return []

    @_once
    def sum(self, x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
        shape = self.sizes[x]
        kept = reduced(shape, axes)
        if _stripped(kept) == shape[-1:] and isinstance(shape[-1], int) and shape[-1] >= _WIDE:
            return self.sizes.note(tf.raw_ops.BiasAddGrad(out_backprop=x), shape[-1:])
        places = [axis + len(shape) for axis in axes]
        are_first = places == list(range(len(places)))
        found = tf.reduce_sum(x, self.constant(places), keepdims=not are_first)
        return self.sizes.note(found, kept[len(places) :] if are_first else kept)

    @_once
    def contracted(self, x: tf.Tensor, y: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
        """Σ x·y along the axes: in one pass, if that is a matrix's product with a vector."""
        vector, matrix = sorted([x, y], key=self.bulk)
        shape, along = self.sizes[matrix], _stripped(self.sizes[vector])
        kept = reduced(shape, axes)
        rest = _stripped(reduced(shape, [a for a in range(-len(shape), 0) if a not in axes]))
        if along == rest and len(shape) >= -axes[0] and _stripped(kept):
            depth, width = product(along), product(kept)
            self.witness(matrix)
            if isinstance(depth, int) and depth and set(kept[axes[0] :]) == {1}:
                pair = self.reshape(matrix, (width, depth)), self.reshape(vector, (depth, 1))
                return self.reshape(self.matmul(*pair), kept)
            if isinstance(width, int) and width and set(kept[: axes[-1]]) <= {1}:
                pair = self.reshape(vector, (1, depth)), self.reshape(matrix, (depth, width))
                return self.reshape(self.matmul(*pair), _stripped(kept))
        return self.sum(self.times(x, y), axes)

    @_once
    def matmul(self, x: tf.Tensor, y: tf.Tensor, turns: Sequence[bool] = (False, False)) -> Any:
        """`turns` says which of the two are to have their last axes swapped."""
        (x, turn_x), (y, turn_y) = map(self._unswapped, (x, y), turns)
        a, b = self.sizes[x], self.sizes[y]
        shape = (*self.sizes.broadcast(a[:-2], b[:-2]), a[-2 + turn_x], b[-1 - turn_y])
        found = self.sizes.note(tf.matmul(x, y, turn_x, turn_y), shape)
        self._mirrors[key(found)] = y, x, (not turn_y, not turn_x)
        return found

    def transposed_instead(self, x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
        """For an `x` that nothing else reads: (a·b)ᵀ is bᵀ·aᵀ."""
        is_product = key(x) in self._mirrors and _is_swap(order)
        return self.matmul(*self._mirrors[key(x)]) if is_product else self.transpose(x, order)

    @_once
    def reshape(self, x: tf.Tensor, shape: Shape) -> tf.Tensor:
        source = self._reshaped.get(key(x), x)
        for same in (x, source):
            if self.sizes[same] == shape:
                return same
        known = for_reshape(shape)
        found = tf.reshape(source, self._vector(shape) if known is None else self.constant(known))
        self._reshaped[key(found)] = source
        return self.sizes.note(found, shape)

    @_once
    def broadcast(self, x: tf.Tensor, shape: Shape) -> tf.Tensor:
        if _stripped(self.sizes[x]) == _stripped(shape):
            return self.reshape(x, shape)
        return self.sizes.note(tf.broadcast_to(x, self._vector(shape)), shape)

    @_once
    def transpose(self, x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
        if key(x) in self._transposed:
            source, before = self._transposed[key(x)]
            return self.transpose(source, [before[axis] for axis in order])
        if list(order) == sorted(order):
            return x
        found = tf.transpose(x, self.constant(order))
        self._transposed[key(found)] = x, tuple(order)
        return self.sizes.note(found, tuple(self.sizes[x][axis] for axis in order))

    @_once
    def _vector(self, shape: Shape) -> tf.Tensor:
        if all(isinstance(size, int) for size in shape):
            return self.constant(shape)
        return tf.stack([size if isinstance(size, int) else self._measure(size) for size in shape])

    @_once
    def _measure(self, size: Size) -> tf.Tensor:
        x, place, is_shape = self._witnesses[size]
        return (tf.cast(x, tf.int32) if is_shape else tf.shape(x))[place]

    def _unswapped(self, x: tf.Tensor, turn: bool) -> tuple[tf.Tensor, bool]:
        source, order = self._transposed.get(key(x), (x, ()))
        return (source, not turn) if _is_swap(order) else (x, turn)

    def _add_alike(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        shape, sources = self.sizes[parts[0]], [self._reshaped.get(key(x), x) for x in parts]
        if not parts[1:]:
            return parts[0]
        terms = sources if len({self.sizes[x] for x in sources}) == 1 else list(parts)
        return self.reshape(self.sizes.note(tf.add_n(terms), self.sizes[terms[0]]), shape)

    def _plus(self, x: tf.Tensor, small: tf.Tensor) -> tf.Tensor:
        if self._is_bias(small, x):
            return self.sizes.note(tf.nn.bias_add(x, small), self.sizes[x])
        return self.binary(tf.add, x, small)

    def _is_bias(self, small: tf.Tensor, x: tf.Tensor) -> bool:
        shape = self.sizes[x]
        return len(shape) > 1 and self.sizes[small] == shape[-1:] and isinstance(shape[-1], int)


def _is_swap(order: Sequence[int]) -> bool:
    """Of the axes of a stack's matrices."""
    rank = len(order)
    return rank > 2 and list(order) == [*range(rank - 2), rank - 1, rank - 2]


def _stripped(shape: Shape) -> Shape:
    """Without the 1s at its start, which broadcasting would put back."""
    return next((shape[axis:] for axis, size in enumerate(shape) if size != 1), ())


def reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else shape[axis] for axis in range(-len(shape), 0))
