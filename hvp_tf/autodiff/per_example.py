"""The gradient of each example's loss."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients, or_zeros
from hvp_tf.autodiff.factors import Factors, Parts, Weights
from hvp_tf.autodiff.linear_map import LinearMap, linear_map
from hvp_tf.autodiff.network import contracts
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.selection import Selection
from hvp_tf.compat import tf
from hvp_tf.compile.rebatch import Rebatch, Rows, shaped_like
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout, as_layout, check_graph
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.refusal import is_guarded
from hvp_tf.graph.scopes import building
from hvp_tf.graph.walk import PathNode, ancestors, computed_from, key
from hvp_tf.rules.batching import Batching
from hvp_tf.rules.blocks import RESHAPES, Blocks
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.rows import is_elementwise
from hvp_tf.rules.rule import number

# Each takes a backward pass of its own.
_MOST_PIECES = 16
# The numbers in a slice of gradients that are formed only to be squared.
_SLICE_SIZE = 2**18


def per_example_gradients(example_losses: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """A matrix with the flat gradient of each loss as a row.

    Its time grows with the batch. Where examples may interact, as under batch norm, it is still
    right, and its time grows with the square of the batch.
    """
    layout = as_layout(params, example_losses)
    with building(layout.graph, "per_example_gradients"):
        losses = checked_losses(example_losses, layout)
        matrices = [each.matrix() for each in example_gradients(losses, layout)]
        matrix = tf.concat(matrices, 0)
        matrix.set_shape([losses.shape[0], layout.size])
        return matrix


def example_gradients(
    losses: tf.Tensor, layout: Layout, point: Point | None = None, *, may_decline: bool = False
) -> list[Any]:
    """Of each of the vectors that were joined into the losses, or else of them all.

    One that `may_decline` is quicker, and its matrix has no rows in a run where it would be wrong.
    """
    point = point or Point(layout, once=[losses])
    own, leaves = point.vouched_slope(point[losses], losses, layout), point.leaves
    make = functools.partial(RowGradients, leaves=leaves, may_decline=may_decline)
    selection = Selection.of(own, leaves, make) if may_decline else None
    return [selection] if selection else [make(t, seed=seed) for t, seed in _pieces(own, leaves)]


def gradient_norms(
    tensor: tf.Tensor, leaves: Sequence[tf.Tensor], width: tf.Tensor, scales: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Σ scale·gradient² for each number in `tensor`, whose rows hold `width` each."""
    traced: list[RowGradients] = []

    def of_column(column: tf.Tensor) -> tf.Tensor:
        seed = tf.reshape(tf.one_hot(column, width, dtype=tensor.dtype), tf.shape(tensor)[1:])
        traced.append(RowGradients(tensor, leaves, seed, width))
        return traced[0].factored_norms(scales)

    columns, (rows,) = linear_map(of_column, tf.int32, []), traced

    def norms(parts: Sequence[Parts]) -> tf.Tensor:
        total = tf.zeros([tf.size(tensor)], rows.dtype)
        if any(parts):
            total += tf.reshape(tf.transpose(each_row(columns, tf.range(width), rows.dtype)), [-1])
        return total + rows.looped_norms(scales, parts, tf.size(tensor))

    return rows.either(norms)


class RowGradients:
    """Of the sum of seed·row, for each row of `tensor`. Leaves that have no factors take a loop."""

    # From a place in the tensor, to that number's flat gradient in the leaves that take the loop.
    entry: Any
    _parts: Sequence[Parts]
    _may_decline = False

    def __init__(
        self,
        tensor: tf.Tensor,
        leaves: Sequence[tf.Tensor],
        seed: Any = None,
        width: Any = 1,
        may_decline: bool = False,
    ) -> None:
        self.count, self.dtype = tf.shape(tensor)[0], leaves[0].dtype
        self._sizes = [leaf.shape.num_elements() for leaf in leaves]
        self._seed, self._holds, self._may_decline = seed, None, may_decline
        seed = tf.ones_like(tensor) if seed is None else tf.broadcast_to(seed, tf.shape(tensor))
        can_copy, take = _copyable(tensor, leaves), functools.partial(_all_rows, self.count)
        rows = Rebatch(take, lambda op, way: way.is_leading and can_copy(op, way))
        proved = Weights(rows(tensor), leaves, rows.entries, rows.weights)
        if proved.shared:  # Perhaps only a run can tell that the rows are apart.
            blocks = Blocks(tensor, leaves)
            tested = Weights(tensor, leaves, blocks.entries, blocks.weights)
            self._parts = [None] if tested.shared else self._factors(tested, seed, None)
            if None not in self._parts:
                self._holds, self.entry = blocks.holds(self.count), tested.entry_gradient
                return
        self._parts = self._factors(proved, seed, 1)
        others = [leaf for leaf, own in zip(leaves, self._parts) if own is None]
        self.entry = entry_gradient(tensor, others, width) if others else None

    def either(self, build: Callable[[Sequence[Parts]], tf.Tensor]) -> tf.Tensor:
        """Builds on the factors, and on none for the runs in which they would be wrong."""
        if self._holds is None:
            return build(self._parts)
        other = functools.partial(build, [None] * len(self._parts))
        if self._may_decline:
            other = functools.partial(tf.zeros, [0, sum(self._sizes)], self.dtype)
        return compat.light_cond(self._holds, lambda: build(self._parts), other)

    def matrix(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        places = tf.range(self.count) if rows is None else rows

        def formula(own: list[Factors], size: int) -> tf.Tensor:
            return _formed(own, rows) if own else tf.zeros([tf.size(places), size], self.dtype)

        def loop(size: int) -> tf.Tensor:
            return tf.reshape(each_row(self._row, places, self.dtype), [tf.size(places), size])

        return self.either(functools.partial(self._joined, formula, loop))

    def sum_of_squares(self) -> tf.Tensor:
        def formula(own: list[Factors], size: int) -> tf.Tensor:
            if len(own) == 1 and own[0].is_single:
                return own[0].total_squares()
            return self._by_slices(own, size, lambda squares, _: tf.reduce_sum(squares, 0), size)

        def loop(size: int) -> tf.Tensor:
            return self._sum(lambda index: tf.square(self._row(index)), 1, size)

        return self.either(functools.partial(self._joined, formula, loop))

    def factored_norms(self, scales: Sequence[tf.Tensor]) -> tf.Tensor:
        """Each row's Σ scale·gradient², over the leaves that have factors."""

        def formula(own: list[Factors], scale: tf.Tensor, size: int) -> tf.Tensor:
            if len(own) == 1 and own[0].is_single:
                return own[0].norms(scale)

            def placed(squares: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
                norms = tf.reduce_sum(squares * scale, 1)
                return tf.pad(norms, [[start, self.count - start - tf.size(norms)]])

            return self._by_slices(own, size, placed, self.count)

        each = zip(self._parts, scales, self._sizes)
        terms = [formula(own, tf.reshape(scale, [-1]), size) for own, scale, size in each if own]
        return tf.add_n(terms) if terms else tf.zeros([self.count], self.dtype)

    def looped_norms(self, scales: Sequence[tf.Tensor], parts: Sequence[Parts], count: Any) -> Any:
        """The same over the other leaves, for the tensor's first `count` numbers."""
        if None not in parts:
            return 0
        rest = tf.concat([tf.reshape(s, [-1]) for s, p in zip(scales, parts) if p is None], 0)
        places = tf.range(count)
        return each_row(
            lambda i: tf.reduce_sum(rest * self.entry(i) ** 2), places, self.dtype, at_once=2
        )

    def _factors(self, weights: Weights, seed: tf.Tensor, span: int | None) -> list[Parts]:
        weights.backward([weights.result], [seed])
        return [weights.factors(leaf, self.count, span) for leaf in weights.leaves]

    def _row(self, index: tf.Tensor) -> tf.Tensor:
        """Of a vector."""
        row = self.entry(index)
        return row if self._seed is None else row * tf.cast(self._seed[index], row.dtype)

    def _joined(self, formula: Any, loop: Any, parts: Sequence[Parts]) -> tf.Tensor:
        sizes = [size for size, own in zip(self._sizes, parts) if own is None]
        rest = iter(tf.split(loop(sum(sizes)), sizes, -1) if sizes else ())
        pairs = zip(parts, self._sizes)
        return tf.concat([next(rest) if own is None else formula(own, n) for own, n in pairs], -1)

    def _by_slices(self, own: list[Factors], size: int, term: Any, length: Any) -> tf.Tensor:
        """Σ term(squared gradients, first row), over slices. Expanding the squares could cancel."""
        step = max(_SLICE_SIZE // max(size, 1), 1)
        if not own:
            return tf.zeros([length], self.dtype)
        return self._sum(
            lambda i: term(_formed(own, span(i, step, self.count)) ** 2, i), step, length
        )

    def _sum(self, term: Callable[[tf.Tensor], tf.Tensor], step: int, length: Any) -> tf.Tensor:
        def add(index: tf.Tensor, total: tf.Tensor) -> Any:
            after = total + term(index)
            after.set_shape(total.shape)
            return index + step, after

        start = [0, tf.zeros([length], self.dtype)]
        return compat.light_while(lambda index, _: index < self.count, add, start, 2)[1]


class SomeRowGradients(RowGradients):
    """Of a vector of `count` numbers, in the leaves at some `places` of `weights`."""

    def __init__(self, vector: Any, weights: Weights, places: Sequence[int], count: Any) -> None:
        leaves = [weights.leaves[place] for place in places]
        self.count, self.dtype, self._seed, self._holds = count, leaves[0].dtype, None, None
        self._sizes = [leaf.shape.num_elements() for leaf in leaves]
        self._parts = [weights.factors(leaf, count, None) for leaf in leaves]
        others = [leaf for leaf, own in zip(leaves, self._parts) if own is None]
        self.entry = entry_gradient(vector, others, 1) if others else None
        # Whether each turn of that loop runs layers on the whole batch.
        self.is_slow = False
        if others:
            rows = Rebatch(functools.partial(_one_row, 0), _copyable(vector, others))
            rows(vector)
            whole = differentiable_path(others, [*rows.entries, *rows.weights])
            self.is_slow = any(contracts(node.op) for node in whole)

    def between(self, ends: tf.Tensor) -> tf.Tensor:
        return self.matrix(span(ends[0], ends[1] - ends[0], self.count))

    def norms(self, scale: tf.Tensor) -> tf.Tensor:
        """Each row's Σ scale·gradient², for a flat `scale`."""
        scales = tf.split(scale, self._sizes)
        return self.factored_norms(scales) + self.looped_norms(scales, self._parts, self.count)


def span(start: Any, length: Any, count: tf.Tensor) -> tf.Tensor:
    """Those of so many places from `start` on that lie among `count` rows."""
    return tf.range(*(tf.minimum(tf.maximum(end, 0), count) for end in (start, start + length)))


def _formed(parts: Sequence[Factors], rows: tf.Tensor | None = None) -> tf.Tensor:
    return tf.add_n([part.gradients(rows) for part in parts])


def _pieces(losses: tf.Tensor, leaves: Sequence[tf.Tensor]) -> list[tuple[tf.Tensor, Any]]:
    """Vectors and their seeds. Rows that were joined, as of two equations, may share a network."""
    path, joined = {node.op: node for node in differentiable_path(leaves, [losses])}, losses
    while joined.op in path and _keeps_order(path[joined.op]):
        joined = joined.op.inputs[path[joined.op].inputs[0]]
    *pieces, axis = joined.op.inputs if joined.op.type == "ConcatV2" else [None]
    if joined.op not in path or not 0 < len(pieces) <= _MOST_PIECES or number(axis) != 0:
        return [(losses, None)]
    (slope,) = or_zeros(gradients([losses], [joined]), [joined])
    slopes = tf.split(tf.reshape(slope, [-1]), tf.stack(list(map(tf.size, pieces))))
    return [(tf.reshape(piece, [-1]), slope) for piece, slope in zip(pieces, slopes)]


def _keeps_order(node: PathNode) -> bool:
    """Whether each number comes from the one in its place, of the only input that moves."""
    op = node.op
    others = [tensor for place, tensor in enumerate(op.inputs) if place != node.inputs[0]]
    is_scaled = is_elementwise(op) and all(tensor.shape.rank == 0 for tensor in others)
    is_plain = len(node.inputs) == 1 and not compat.gradient_override(op)
    return is_plain and (is_scaled or op.type in RESHAPES) and op.inputs[0].dtype.is_floating


def entry_gradient(tensor: tf.Tensor, leaves: Sequence[tf.Tensor], width: Any) -> LinearMap:
    """i ↦ the flat gradient of the i-th number in `tensor`, whose rows hold `width` each.

    That is not linear, but its calls are to share all that does not depend on i.
    """

    def gradient(index: tf.Tensor) -> tf.Tensor:
        can_copy = _copyable(tensor, leaves)
        row = Rebatch(functools.partial(_one_row, index // width), can_copy)(tensor)
        seed = tf.reshape(tf.one_hot(index % width, width, dtype=row.dtype), tf.shape(row))
        parts = or_zeros(gradients([row], leaves, [seed]), leaves)
        return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)

    return linear_map(gradient, tf.int32, [])


def _copyable(tensor: tf.Tensor, leaves: Sequence[tf.Tensor]) -> Callable[..., bool]:
    """Tells whether to copy an op before `tensor` on fewer rows."""
    moving = computed_from(set(map(key, leaves)), ancestors([tensor]))

    def can_copy(op: tf.Operation, way: Batching) -> bool:
        # A guard can be replayed on fewer rows, unless their number is fixed.
        can_replay = is_guarded(op) and op.outputs[0].shape.as_list()[way.axis] is None
        return op in moving and (can_replay or not op.control_inputs)

    return can_copy


def _one_row(index: tf.Tensor, tensor: tf.Tensor, rows: Rows) -> tf.Tensor:
    count = tf.maximum(tf.shape(tensor)[rows.axis], 1)
    places = (index * rows.span + tf.range(rows.span)) % count
    if rows == Rows():  # A slice copies nothing, and its gradient is dense.
        row = tf.strided_slice(tensor, places, places + 1)
    else:
        row = tf.gather(tensor[None], places, axis=rows.axis + 1)[0]
    return shaped_like(tensor, row, rows.axis, rows.span)


def _all_rows(count: tf.Tensor, tensor: tf.Tensor, rows: Rows) -> tf.Tensor:
    times = count // tf.maximum(tf.shape(tensor)[0], 1)
    return shaped_like(tensor, tf.tile(tensor, [times] + [1] * (tensor.shape.rank - 1)))


def checked_losses(example_losses: Any, layout: Layout) -> tf.Tensor:
    """The losses as a vector."""
    check_graph(example_losses, "example_losses", layout.graph)
    if not example_losses.dtype.is_floating:
        raise InputTypeError(f"example_losses are {example_losses.dtype.name}, not floating-point.")
    shape = example_losses.shape
    if shape.rank is not None and (shape.rank == 0 or shape[1:].num_elements() != 1):
        raise InputError(
            f"example_losses must hold one loss for each example, but have shape {shape}. Take "
            "them before the mean over the batch, and sum over any other axes."
        )
    if shape.rank is None:
        return tf.ensure_shape(example_losses, [None])
    return tf.reshape(example_losses, [-1])
