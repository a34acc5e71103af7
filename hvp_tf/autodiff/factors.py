"""Each row's gradient in a layer's variables, as outer products from one backward pass."""

from __future__ import annotations

from typing import Any, List, NamedTuple, Optional, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.graph.walk import Key, bare, distinct, key
from hvp_tf.rules.outer import Term, is_flipped, joined, only_reshapes, terms_of
from hvp_tf.rules.paths import differentiable_path, smooth_sources
from hvp_tf.rules.rows import is_elementwise


class Factors(NamedTuple):
    """Row i's gradient is slope ∘ leftᵢᵀ·rightᵢ. Both have a row for each use of the weights."""

    left: tf.Tensor
    right: tf.Tensor
    slope: tf.Tensor | None
    # Of a table in which rows are looked up. Then `left` holds their indices.
    height: int = 0

    @property
    def is_single(self) -> bool:
        """Whether the gradient's squares can be had without forming it."""
        return bool(self.height or self.left.shape.as_list()[1] == 1)

    def total_squares(self) -> tf.Tensor:
        if self.height:
            _, indices, squares = self._looked_up()
            total = tf.unsorted_segment_sum(squares, indices, self.height)
        else:
            total = tf.matmul(*self._squares(), transpose_a=True)
        return tf.reshape(total, [-1]) * (1 if self.slope is None else tf.square(self.slope))

    def norms(self, scale: tf.Tensor) -> tf.Tensor:
        """Each row's Σ scale·gradient²."""
        scale = scale if self.slope is None else scale * tf.square(self.slope)
        scale = tf.reshape(scale, [-1, self.right.shape[2]])
        if self.height:
            rows, indices, squares = self._looked_up()
            each = tf.reduce_sum(tf.gather(scale, indices) * squares, 1)
            return tf.unsorted_segment_sum(each, rows, tf.shape(self.left)[0])
        left, right = self._squares()
        return tf.reduce_sum(tf.matmul(left, scale) * right, 1)

    def gradients(self, rows: tf.Tensor | None) -> tf.Tensor:
        left, right = (side if rows is None else tf.gather(side, rows) for side in self[:2])
        if self.height:
            places = self._keys(left), tf.shape(left)[0] * self.height
            outer = tf.unsorted_segment_sum(right, *places)
        elif self.is_single:
            outer = tf.reshape(left, [-1, left.shape[2], 1]) * right
        else:
            outer = tf.matmul(left, right, transpose_a=True)
        flat = tf.reshape(outer, [-1, (self.height or left.shape[2]) * right.shape[2]])
        return flat if self.slope is None else flat * self.slope

    def _squares(self) -> list[tf.Tensor]:
        return [tf.square(tf.squeeze(side, 1)) for side in self[:2]]

    def _keys(self, indices: tf.Tensor) -> tf.Tensor:
        rows = tf.range(tf.shape(indices, out_type=tf.int64)[0])[:, None]
        return rows * self.height + indices[:, :, 0]

    def _looked_up(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each row and index that meet, and the squared gradient there."""
        keys, places = tf.unique(tf.reshape(self._keys(self.left), [-1]))
        deltas = tf.reshape(self.right, [-1, self.right.shape[2]])
        rows, totals = keys // self.height, tf.unsorted_segment_sum(deltas, places, tf.size(keys))
        return rows, keys - rows * self.height, tf.square(totals)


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
        self.result, self.leaves = result, leaves
        self._own: dict[Key, list[tf.Tensor]] = {key(leaf): [] for leaf in leaves}
        ends = list(entries)
        for weight in distinct(self._plain(each) for each in weights if each.dtype.is_floating):
            sources = [leaf for leaf in leaves if leaf is weight] or _followed(weight, leaves)
            for own in [self._own[key(source)] for source in sources] or [ends]:
                own.append(weight)
        self.shared = set(smooth_sources(leaves, ends))

    def backward(self, tensors: Sequence[tf.Tensor], seeds: Any) -> list[list[Term] | None]:
        """From the result, or what it sums. Gives each leaf's terms, if they are all it has."""
        leaves = [leaf for leaf in self.leaves if key(leaf) not in self.shared]
        pairs = [(weight, leaf) for leaf in leaves for weight in self._own[key(leaf)]]
        totals = gradients(tensors, [w for w, _ in pairs], seeds) if pairs else []
        self._seed = seeds[0]
        # By leaf: a weight's gradient, its terms, and the weight's slope in the leaf.
        self._uses: dict[Key, list[Any]] = {key(leaf): [] for leaf in leaves}
        for (weight, leaf), total in zip(pairs, totals):
            if total is not None and leaf.shape.num_elements():
                slope = None if _is_reshaped(weight, leaf) else gradients([weight], [leaf])[0]
                self._uses[key(leaf)].append((total, terms_of(total, total.shape.as_list()), slope))
        uses = (self._uses.get(key(leaf), ()) for leaf in self.leaves)
        return [joined([terms if s is None else None for _, terms, s in own]) for own in uses]

    def factors(self, leaf: tf.Tensor, count: tf.Tensor, span: int | None) -> Parts:
        """After `backward`. A layer has `span` rows for each of the result's `count`."""
        uses = self._uses.get(key(leaf), [(None, None, None)])
        return joined([t and _parts(t, slope, count, span, leaf.dtype) for _, t, slope in uses])

    def entry_gradient(self, index: tf.Tensor) -> tf.Tensor:
        """Of one number in the result, however rows mix, by the pass of `backward`."""
        seed = tf.one_hot(index, tf.size(self.result), dtype=self.result.dtype)
        substitute = self._seed, tf.reshape(seed, tf.shape(self.result))
        totals = iter(replayed([t for own in self._uses.values() for t, *_ in own], [substitute]))
        parts = [tf.zeros([leaf.shape.num_elements()], leaf.dtype) for leaf in self.leaves]
        for place, leaf in enumerate(self.leaves):
            for *_, slope in self._uses[key(leaf)]:
                flat = tf.reshape(tf.cast(next(totals), leaf.dtype), [-1])
                parts[place] += flat if slope is None else flat * tf.reshape(slope, [-1])
        return tf.concat(parts, 0)

    def _plain(self, weight: tf.Tensor) -> tf.Tensor:
        while key(weight) not in self._own and (bare(weight) is not weight or is_flipped(weight)):
            weight = weight.op.inputs[0]
        return weight


def _followed(weight: tf.Tensor, leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The leaves that `weight` moves with, if each of its numbers follows one of each of theirs."""
    sources, size = smooth_sources(leaves, [weight]), weight.shape.num_elements()
    found = [leaf for leaf in leaves if key(leaf) in sources]
    ops = [node.op for node in differentiable_path(found, [weight])]
    tensors = [*found, *(tensor for op in ops for tensor in op.outputs)]
    is_alike = all(tensor.shape.num_elements() == size for tensor in tensors)
    is_plain = all(is_elementwise(op) or only_reshapes(op) for op in ops)
    return found if is_alike and is_plain and not any(map(compat.gradient_override, ops)) else []


def _is_reshaped(weight: tf.Tensor, leaf: tf.Tensor) -> bool:
    while weight is not leaf and only_reshapes(weight.op):
        weight = weight.op.inputs[0]
    return weight is leaf


def _parts(
    terms: Sequence[Term], slope: Any, count: tf.Tensor, span: int | None, dtype: tf.DType
) -> Parts:
    """Terms of one kind are joined, as more uses of the weights."""

    def by_row(tensor: Any, width: int, span: int | None) -> tf.Tensor:
        size = tensor.shape[1:].num_elements()
        tensor = tf.cast(tensor, dtype) if tensor.dtype.is_floating else tensor
        if span and size:
            return tf.reshape(tensor, [-1, size // width, width])
        tensor = tf.reshape(tensor, [-1, width])
        each = tf.shape(tensor)[0] // tf.maximum(count, 1)
        # A run whose rows do not divide has no use for this, but must not fail on it.
        return tf.reshape(tensor[: count * each], [count, each, width])

    pairs, wholes = [t for t in terms if t.is_layer], [t for t in terms if t.left is None]
    lookups = [term for term in terms if term.left is not None and not term.is_layer]
    if any(term.window or term.widths != pairs[0].widths for term in pairs):
        return None
    slope, found = None if slope is None else tf.reshape(slope, [-1]), []
    if pairs:
        sides = ([by_row(t[i], t.widths[i], span) for t in pairs] for i in (0, 1))
        found.append(Factors(tf.concat(next(sides), 1), tf.concat(next(sides), 1), slope))
    if lookups:
        left = tf.concat([tf.cast(by_row(t.left, 1, None), tf.int64) for t in lookups], 1)
        right = tf.concat([by_row(t.right, t.widths[1], None) for t in lookups], 1)
        found.append(Factors(left, right, slope, lookups[0].widths[0]))
    if wholes:
        sums = (tf.reduce_sum(by_row(t.right, t.widths[1], span), 1, keepdims=True) for t in wholes)
        found.append(Factors(tf.ones([count, 1, 1], dtype), tf.add_n(list(sums)), slope))
    return found
