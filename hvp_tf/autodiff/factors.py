"""Each row's gradient in a dense layer's variables, as outer products from one backward pass."""

from __future__ import annotations

from typing import Any, List, NamedTuple, Optional, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.graph.walk import Key, bare, distinct, key
from hvp_tf.rules.paths import differentiable_path, smooth_sources
from hvp_tf.rules.rows import is_elementwise, outer_factors, to_result


class Factors(NamedTuple):
    """Row i's gradient is slope ∘ leftᵢᵀ·rightᵢ. Both have a row for each use of the weights."""

    left: tf.Tensor
    right: tf.Tensor
    slope: tf.Tensor | None

    @property
    def is_single(self) -> bool:
        return bool(self.left.shape.as_list()[1] == 1)

    def squares(self) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """Of a single use, these are the factors of the gradient's squares."""
        left, right = (tf.square(tf.squeeze(side, 1)) for side in self[:2])
        return left, right, 1 if self.slope is None else tf.square(self.slope)

    def gradients(self, rows: slice | None) -> tf.Tensor:
        left, right = (side if rows is None else side[rows] for side in self[:2])
        if self.is_single:
            outer = tf.reshape(left, [-1, left.shape[2], 1]) * right
        else:
            outer = tf.matmul(left, right, transpose_a=True)
        flat = tf.reshape(outer, [-1, left.shape[2] * right.shape[2]])
        return flat if self.slope is None else flat * self.slope


# What adds up to one leaf's gradients, or None where they have no such form.
Parts = Optional[List[Factors]]


class Weights:
    """Those that the rows of `result` read, by their leaf. Rows are apart back to the `entries`.

    A leaf is `shared` if it has another way to the result, or a weight is no simple form of it.
    """

    def __init__(
        self,
        result: tf.Tensor,
        leaves: Sequence[tf.Tensor],
        entries: Sequence[tf.Tensor],
        weights: Sequence[tf.Tensor],
    ) -> None:
        self._result, self._leaves = result, leaves
        self._own: dict[Key, list[tf.Tensor]] = {key(leaf): [] for leaf in leaves}
        ends = list(entries)
        for weight in distinct(self._plain(each) for each in weights if each.dtype.is_floating):
            sources = [leaf for leaf in leaves if leaf is weight] or _followed(weight, leaves)
            (self._own[key(sources[0])] if len(sources) == 1 else ends).append(weight)
        self.shared = set(smooth_sources(leaves, ends))

    def factors(self, seed: tf.Tensor, count: tf.Tensor, span: int | None) -> list[Parts]:
        """Of each leaf, for the rows' sums of seed·result. A layer has `span` rows for each."""
        leaves = [leaf for leaf in self._leaves if key(leaf) not in self.shared]
        pairs = [(weight, leaf) for leaf in leaves for weight in self._own[key(leaf)]]
        totals = gradients([self._result], [w for w, _ in pairs], [seed]) if pairs else []
        found: dict[Key, Parts] = {key(leaf): [] for leaf in leaves}
        self._seed, self._terms = seed, {key(leaf): [tf.zeros_like(leaf)] for leaf in leaves}
        for (weight, leaf), total in zip(pairs, totals):
            if total is not None and leaf.shape.num_elements():
                slope = None if weight is leaf else gradients([weight], [leaf])[0]
                self._terms[key(leaf)].append(total if slope is None else total * slope)
                old, new = found[key(leaf)], _parts(total, slope, count, span)
                found[key(leaf)] = None if old is None or new is None else old + new
        return [found.get(key(leaf)) for leaf in self._leaves]

    def entry_gradient(self, index: tf.Tensor) -> tf.Tensor:
        """Of one number in the result, however rows mix, by the backward pass of `factors`."""
        seed = tf.one_hot(index, tf.size(self._result), dtype=self._result.dtype)
        substitute = self._seed, tf.reshape(seed, tf.shape(self._result))
        terms = iter(replayed([t for own in self._terms.values() for t in own], [substitute]))
        totals = [tf.add_n([next(terms) for _ in own]) for own in self._terms.values()]
        return tf.concat([tf.reshape(total, [-1]) for total in totals], 0)

    def _plain(self, weight: tf.Tensor) -> tf.Tensor:
        while key(weight) not in self._own and (bare(weight) is not weight or _is_flipped(weight)):
            weight = weight.op.inputs[0]
        return weight


def _followed(weight: tf.Tensor, leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The leaves that `weight` moves with, if each of its numbers follows one of theirs."""
    sources = smooth_sources(leaves, [weight])
    found = [leaf for leaf in leaves if key(leaf) in sources]
    for op in (node.op for node in differentiable_path(found, [weight])):
        is_alike = all((t.shape, t.dtype) == (found[0].shape, found[0].dtype) for t in op.outputs)
        if not (is_alike and is_elementwise(op)) or compat.gradient_override(op):
            return []
    return found


def _is_flipped(matrix: tf.Tensor) -> bool:
    way = matrix.op.type == "Transpose" and matrix.shape.rank == 2 and to_result(matrix)
    return bool(way and not way.is_leading)


def _parts(total: tf.Tensor, slope: tf.Tensor | None, count: tf.Tensor, span: int | None) -> Parts:
    """From the ops that sum the weight's gradient over the rows."""

    def by_row(tensor: tf.Tensor, width: Any) -> tf.Tensor:
        if span:
            return tf.reshape(tensor, [-1, span, width])
        each = tf.shape(tensor)[0] // tf.maximum(count, 1)
        # A run whose rows do not divide has no use for this, but must not fail on it.
        return tf.reshape(tensor[: count * each], [count, each, width])

    shape, size = total.shape.as_list(), total.shape.num_elements()
    terms = _terms(total, shape)
    if not all(terms):
        return None
    slope = None if slope is None else tf.reshape(slope, [-1])
    pairs, wholes = ([term for term in terms if len(term) == n] for n in (2, 1))
    sides = [[by_row(t, width) for t in side] for side, width in zip(zip(*pairs), shape)]
    found = [Factors(tf.concat(sides[0], 1), tf.concat(sides[1], 1), slope)] if pairs else []
    if wholes:
        rows = tf.add_n([tf.reduce_sum(by_row(t, size), 1, keepdims=True) for (t,) in wholes])
        found.append(Factors(tf.ones([count, 1, 1], rows.dtype), rows, slope))
    return found


def _terms(gradient: tf.Tensor, shape: Sequence[int]) -> list[list[tf.Tensor]]:
    """Each is two matrices a and b for aᵀ·b, one tensor to sum over its rows, or else empty."""
    op = bare(gradient).op
    if op.type == "AddN":
        return [term for tensor in op.inputs for term in _terms(tensor, shape)]
    if _is_flipped(op.outputs[0]):
        return [term[::-1] if len(term) == 2 else [] for term in _terms(op.inputs[0], shape[::-1])]
    if outer_factors(op):
        return [outer_factors(op)]
    op = op.inputs[0].op if op.type == "Reshape" else op
    is_bias = op.type == "BiasAddGrad" and op.get_attr("data_format") == b"NHWC"
    if not (is_bias or op.type == "Sum") or not op.inputs[0].shape.rank:
        return [[]]
    terms = op.inputs[0]
    sizes = [1] * (terms.shape.rank - len(shape)) + list(shape)
    if terms.op.type == "Einsum" or sizes[0] != 1:  # With dots, its gradient has the rows last.
        return [[]]
    return [[tf.reduce_sum(terms, [axis for axis, n in enumerate(sizes) if axis and n == 1])]]
