"""Each row's gradient in a layer's variables, as outer products from one backward pass."""

from __future__ import annotations

from typing import Any, List, NamedTuple, Optional, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients, or_zeros
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.graph.walk import Key, bare, distinct, key
from hvp_tf.rules.outer import Term, is_flipped, only_reshapes, terms_of
from hvp_tf.rules.paths import differentiable_path, smooth_sources
from hvp_tf.rules.rows import is_elementwise


class Basis(NamedTuple):
    """Turns a layer's gradient G into leftᵀ·G·right. A bias is G's last row, and None is I."""

    left: tf.Tensor | None
    right: tf.Tensor | None
    has_bias: bool


class Factors(NamedTuple):
    """Row i's gradient is slope ∘ leftᵢᵀ·rightᵢ. Both have a row for each use of the weights.

    Of a `convolution`, `left` holds each row's images. Of a lookup, it holds the indices.
    """

    left: tf.Tensor
    right: tf.Tensor
    slope: tf.Tensor | None
    width: int
    convolution: Term | None = None
    basis: Basis | None = None

    @property
    def is_single(self) -> bool:
        """Whether the gradient's squares can be had without forming it."""
        is_once = self.right.shape.as_list()[1] == 1 and not self.convolution
        return bool(is_once or self.left.dtype.is_integer)

    @property
    def row_size(self) -> tf.Tensor:
        """The numbers that `gradients` holds for each row, beside its result."""
        return tf.shape(self.right)[1] * self.width

    def total_squares(self) -> tf.Tensor:
        """Of a single use, summed over the rows."""
        if self.left.dtype.is_integer:
            _, indices, squares = self._looked_up()
            total = tf.unsorted_segment_sum(squares, indices, self.width)
        else:
            total = tf.matmul(*self._squares(), transpose_a=True)
        return tf.reshape(total, [-1]) * (1 if self.slope is None else tf.square(self.slope))

    def norms(self, scale: tf.Tensor) -> tf.Tensor:
        """Of a single use, each row's Σ scale·gradient²."""
        scale = scale if self.slope is None else scale * tf.square(self.slope)
        scale = tf.reshape(scale, [-1, self.right.shape[2]])
        if self.left.dtype.is_integer:
            rows, indices, squares = self._looked_up()
            each = tf.reduce_sum(tf.gather(scale, indices) * squares, 1)
            return tf.unsorted_segment_sum(each, rows, tf.shape(self.left)[0])
        left, right = self._squares()
        return tf.reduce_sum(tf.matmul(left, scale) * right, 1)

    def gradients(self, rows: slice | None) -> tf.Tensor:
        left, right = (side if rows is None else side[rows] for side in self[:2])
        (count, uses, _), depth = tf.unstack(tf.shape(right)), int(right.shape[2])
        if self.convolution:
            images = tf.reshape(
                left, tf.concat([[count * tf.shape(left)[1]], tf.shape(left)[2:]], 0)
            )
            left = tf.reshape(self.convolution.patches(images), [count, uses, self.width])
        # Turning each use costs less than turning their sum, unless the uses are many.
        is_early = self.basis and (self.right.shape.as_list()[1] or 0) <= min(self.width, depth)
        left, right = self._turned(left, right) if is_early else (left, right)
        if left.dtype.is_integer:
            outer = tf.unsorted_segment_sum(right, self._keys(left), count * self.width)
        elif self.is_single:
            outer = tf.reshape(left, [-1, left.shape[2], 1]) * right
        else:
            outer = tf.matmul(left, right, transpose_a=True)
        basis = self.basis or Basis(None, None, has_bias=False)
        if self.basis and not is_early:
            if basis.has_bias:
                outer = tf.concat([outer, tf.reduce_sum(right, 1, keepdims=True)], 1)
            outer = _times(outer, basis.right)
            outer = outer if basis.left is None else tf.matmul(basis.left, outer, transpose_a=True)
        flat = tf.reshape(outer, [-1, (self.width + basis.has_bias) * depth])
        return flat if self.slope is None else flat * self.slope

    def _squares(self) -> list[tf.Tensor]:
        return [tf.square(tf.squeeze(side, 1)) for side in self._turned(*self[:2])]

    def _turned(self, left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not self.basis:
            return left, right
        if self.basis.has_bias:
            left = tf.pad(left, [[0, 0], [0, 0], [0, 1]], constant_values=1)
        return _times(left, self.basis.left), _times(right, self.basis.right)

    def _keys(self, indices: tf.Tensor) -> tf.Tensor:
        rows = tf.range(tf.shape(indices, out_type=tf.int64)[0])[:, None]
        return rows * self.width + tf.cast(indices[:, :, 0], tf.int64)

    def _looked_up(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each row and index that meet, and the squared gradient there."""
        keys, places = tf.unique(tf.reshape(self._keys(self.left), [-1]))
        deltas = tf.reshape(self.right, [-1, self.right.shape[2]])
        rows, totals = keys // self.width, tf.unsorted_segment_sum(deltas, places, tf.size(keys))
        return rows, keys - rows * self.width, tf.square(totals)


def _times(stack: tf.Tensor, matrix: tf.Tensor | None) -> tf.Tensor:
    if matrix is None:
        return stack
    product = tf.matmul(tf.reshape(stack, [-1, matrix.shape[0]]), matrix)
    return tf.ensure_shape(tf.reshape(product, tf.shape(stack)), stack.shape)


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
            for own in [self._own[key(source)] for source in sources] or [ends]:
                own.append(weight)
        self.shared = set(smooth_sources(leaves, ends))

    def factors(self, seed: tf.Tensor, count: tf.Tensor, span: int | None) -> list[Parts]:
        """Of each leaf, for the rows' sums of seed·result. A layer has `span` rows for each."""
        leaves = [leaf for leaf in self._leaves if key(leaf) not in self.shared]
        pairs = [(weight, leaf) for leaf in leaves for weight in self._own[key(leaf)]]
        totals = gradients([self._result], [w for w, _ in pairs], [seed]) if pairs else []
        found: dict[Key, Parts] = {key(leaf): [] for leaf in leaves}
        sums: dict[Key, list[tf.Tensor]] = {}
        for (weight, leaf), total in zip(pairs, totals):
            if total is not None and leaf.shape.num_elements():
                slope = None if _is_reshaped(weight, leaf) else gradients([weight], [leaf])[0]
                own = tf.cast(total, leaf.dtype)
                own = own if weight is leaf else tf.reshape(own, leaf.shape)
                sums.setdefault(key(leaf), []).append(own if slope is None else own * slope)
                terms, old = terms_of(total, total.shape.as_list()), found[key(leaf)]
                new = terms and _parts(terms, slope, count, span, leaf.dtype)
                found[key(leaf)] = None if old is None or new is None else old + new
        # The gradients of all the rows together.
        self.totals = [tf.add_n(sums[key(x)]) if key(x) in sums else None for x in self._leaves]
        self._seed = seed
        return [found.get(key(leaf)) for leaf in self._leaves]

    def entry_gradient(self, index: tf.Tensor) -> tf.Tensor:
        """Of one number in the result, however rows mix, by the backward pass of `factors`."""
        seed = tf.one_hot(index, tf.size(self._result), dtype=self._result.dtype)
        substitute = self._seed, tf.reshape(seed, tf.shape(self._result))
        copies = iter(replayed([each for each in self.totals if each is not None], [substitute]))
        totals = or_zeros([t if t is None else next(copies) for t in self.totals], self._leaves)
        return tf.concat([tf.reshape(total, [-1]) for total in totals], 0)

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
    is_plain = (is_elementwise(op) or only_reshapes(op) for op in ops)
    return (
        found if is_alike and all(is_plain) and not any(map(compat.gradient_override, ops)) else []
    )


def _is_reshaped(weight: tf.Tensor, leaf: tf.Tensor) -> bool:
    while weight is not leaf and only_reshapes(weight.op):
        weight = weight.op.inputs[0]
    return weight is leaf


def _parts(
    terms: Sequence[Term], slope: Any, count: tf.Tensor, span: int | None, dtype: tf.DType
) -> list[Factors]:
    """Terms of one kind and the same widths are joined, as more uses of the weights."""

    def by_row(tensor: Any, *sizes: Any) -> tf.Tensor:
        shape = tensor.shape[1:].num_elements()
        tensor = tf.cast(tensor, dtype) if tensor.dtype.is_floating else tensor
        if span and shape and len(sizes) == 1 and tensor.dtype.is_floating:
            return tf.reshape(tensor, [-1, shape // sizes[0], *sizes])
        tensor = tf.reshape(tensor, [-1, *sizes])
        each = tf.shape(tensor)[0] // tf.maximum(count, 1)
        # A run whose rows do not divide has no use for this, but must not fail on it.
        return tf.reshape(tensor[: count * each], [count, each, *sizes])

    slope = None if slope is None else tf.reshape(slope, [-1])
    found, wholes = [], []
    layers: dict[tuple[int, int], list[list[tf.Tensor]]] = {}
    for term in terms:
        (width, depth), left = term.widths, term.left
        right = by_row(term.right, depth)
        if left is None:
            wholes.append(tf.reduce_sum(right, 1, keepdims=True))
        elif term.window:
            sizes = [n or tf.shape(left)[i] for i, n in enumerate(left.shape.as_list())][1:]
            found.append(Factors(by_row(left, *sizes), right, slope, width, term))
        elif term.is_layer:
            layers.setdefault(term.widths, []).append([by_row(left, width), right])
        else:
            found.append(Factors(by_row(left, 1), right, slope, width))
    for (width, _), pairs in layers.items():
        left, right = (tf.concat(side, 1) for side in zip(*pairs))
        found.append(Factors(left, right, slope, width))
    if wholes:
        found.append(Factors(tf.ones([count, 1, 1], dtype), tf.add_n(wholes), slope, 1))
    return found
