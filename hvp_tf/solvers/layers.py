"""Finds dense and convolutional layers from the ops that compute their weights' gradients."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.compile.rebatch import Rebatch
from hvp_tf.graph.convolutions import patches
from hvp_tf.graph.walk import ancestors, descendants
from hvp_tf.rules.batching import Batching
from hvp_tf.rules.outer import Term, terms_of

# Of the rows that a factor is made from.
SAMPLE_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its variables' places, and one term of the weights' gradient for each use of them."""

    weights: int
    bias: int | None
    terms: Sequence[Term]

    @property
    def members(self) -> list[int]:
        return [index for index in (self.weights, self.bias) if index is not None]

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights as a matrix, with the bias as its last row."""
        width, depth = self.terms[0].widths
        return width + (self.bias is not None), depth


@dataclasses.dataclass(frozen=True)
class SampledLayer(Layer):
    """The weights' gradient is Σ input·deltaᵀ over `rows` rows, of which these are a sample."""

    inputs: tf.Tensor
    deltas: tf.Tensor
    rows: tf.Tensor


def layers_among(leaves: Sequence[tf.Tensor], terms: Sequence[list[Term] | None]) -> list[Layer]:
    """From each leaf's gradient. A bias belongs to the weights whose deltas it adds up."""

    def deltas(own: list[Term]) -> Any:
        return frozenset(collections.Counter(t.origin for t in own).items()), own[0].widths[1]

    def is_bias(own: list[Term], leaf: tf.Tensor) -> bool:
        is_long = [size > 1 for size in leaf.shape.as_list()]  # Only leading axes are broadcast.
        return all(term.left is None for term in own) and is_long == sorted(is_long)

    found = [(i, own) for i, own in enumerate(terms) if own and leaves[i].shape.num_elements()]
    biases = {deltas(own): index for index, own in found if is_bias(own, leaves[index])}
    return [
        Layer(index, biases.pop(deltas(own), None), own)
        for index, own in found
        if all(term.is_layer and term.widths == own[0].widths for term in own)
    ]


def find_layers(
    leaves: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor | None], seeds: Sequence[tf.Tensor]
) -> list[SampledLayer]:
    """The layers among the variables. A weight that is used several times pools its rows.

    The backward pass from the `seeds` is run on the sampled rows alone, as far as it can be.
    """
    ends = [gradient for gradient in gradients if gradient is not None]
    backward = descendants([seed.op for seed in seeds], ancestors(ends))

    def accepts(op: tf.Operation, way: Batching) -> bool:
        # A lone row's sample is that row. It can be broadcast, but not tiled to the others' count.
        return op in backward and way.is_leading and not way.adds_rows

    @functools.lru_cache(maxsize=None)
    def samples(count: int) -> Rebatch:
        return Rebatch(lambda tensor, rows: _some_rows([tensor], count)[0], accepts)

    def sample(term: Term, count: int) -> list[tf.Tensor]:
        sides: Any = term[:2]
        if all(side.shape.rank == 2 for side in sides):
            rows, sides = tf.shape(sides[0])[0], list(map(samples(count), sides))
        else:
            rows = tf.size(term.right) // term.widths[1]
            if term.window:
                each = tf.maximum(rows // tf.maximum(tf.shape(term.right)[0], 1), 1)
                images, deltas = _some_rows(sides, tf.maximum(count // each, 16))
                sides = patches(term.window, images, term.window.outputs[0].shape), deltas
            sides = _some_rows([tf.reshape(s, [-1, n]) for s, n in zip(sides, term.widths)], count)
        return [*(tf.cast(side, leaves[0].dtype.base_dtype) for side in sides), rows]

    pairs, found = zip(gradients, leaves), []
    terms = [g if g is None else terms_of(g, leaf.shape.as_list()) for g, leaf in pairs]
    for layer in layers_among(leaves, terms):
        share = max(SAMPLE_ROWS // len(layer.terms), 1)
        inputs, deltas, rows = zip(*(sample(term, share) for term in layer.terms))
        joined = tf.concat(inputs, 0), tf.concat(deltas, 0), tf.add_n(rows)
        found.append(SampledLayer(layer.weights, layer.bias, layer.terms, *joined))
    return found


def _some_rows(tensors: Sequence[tf.Tensor], count: tf.Tensor | int) -> list[tf.Tensor]:
    """The same in every run. A prime stride cannot fall into step with episodes or positions."""
    total = tf.shape(tensors[0], out_type=tf.int64)[0]
    strides = tf.range(tf.minimum(tf.cast(count, tf.int64), total)) * 2_654_435_761
    chosen = strides - strides // total * total  # 1.15 has no int64 remainder for a GPU.
    return [tf.gather(tensor, chosen) for tensor in tensors]
