"""Finds dense and convolutional layers from the ops that compute their weights' gradients."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.compile.rebatch import Rebatch
from hvp_tf.graph.walk import ancestors, descendants
from hvp_tf.rules.batching import Batching
from hvp_tf.rules.outer import Term, terms_of


@dataclasses.dataclass(frozen=True)
class Layer:
    """A weight's gradient is Σ input·deltaᵀ over `rows` rows, of which these are a sample."""

    weights: int
    bias: int | None
    inputs: tf.Tensor
    deltas: tf.Tensor
    rows: tf.Tensor

    @property
    def members(self) -> list[int]:
        return [index for index in (self.weights, self.bias) if index is not None]

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights as a matrix, with the bias as its last row."""
        return int(self.inputs.shape[1]) + (self.bias is not None), int(self.deltas.shape[1])

    def moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean of input·inputᵀ, and the sum of delta·deltaᵀ: K-FAC's two factors."""
        inputs, deltas = self.inputs, self.deltas
        if self.bias is not None:
            inputs = tf.pad(inputs, [[0, 0], [0, 1]], constant_values=1)
        count = tf.cast(tf.maximum(tf.shape(inputs)[0], 1), inputs.dtype)
        a, g = (tf.matmul(side, side, transpose_a=True) for side in (inputs, deltas))
        return a / count, g * (tf.cast(self.rows, inputs.dtype) / count)


def find_layers(
    leaves: Sequence[tf.Tensor],
    gradients: Sequence[tf.Tensor | None],
    seeds: Sequence[tf.Tensor],
    sample_rows: int = 2048,
) -> list[Layer]:
    """The layers among the variables. A weight that is used several times pools its rows.

    The backward pass from the `seeds` is run on the sampled rows alone, as far as it can be.
    """
    ends = [gradient for gradient in gradients if gradient is not None]
    backward = descendants([seed.op for seed in seeds], ancestors(ends)) if seeds else ()

    def accepts(op: tf.Operation, way: Batching) -> bool:
        # A lone row's sample is that row. It can be broadcast, but not tiled to the others' count.
        return op in backward and way.is_leading and not way.adds_rows

    @functools.lru_cache(maxsize=None)
    def samples(count: int) -> Rebatch:
        return Rebatch(lambda tensor, rows: _some_rows([tensor], count)[0], accepts)

    def sample(term: Term, count: int, dtype: tf.DType) -> list[tf.Tensor]:
        sides: Any = term[:2]
        if all(s.shape.rank == 2 and s.shape[1:] == [n] for s, n in zip(sides, term.widths)):
            rows, sides = tf.shape(sides[0])[0], map(samples(count), sides)
        else:
            rows = tf.size(term.right) // term.widths[1]
            if term.window:
                each = tf.maximum(rows // tf.maximum(tf.shape(term.right)[0], 1), 1)
                images, deltas = _some_rows(sides, tf.maximum(count // each, 16))
                sides = term.patches(images), deltas
            sides = _some_rows([tf.reshape(s, [-1, n]) for s, n in zip(sides, term.widths)], count)
        return [*(tf.cast(side, dtype) for side in sides), rows]

    def origins(terms: Sequence[Term]) -> Any:
        counts = collections.Counter(term.origin for term in terms)
        return frozenset(counts.items()), terms[0].widths[1]

    found = {
        index: terms_of(gradient, leaf.shape.as_list())
        for index, (leaf, gradient) in enumerate(zip(leaves, gradients))
        if gradient is not None and leaf.shape.num_elements()
    }
    biases = {
        origins(terms): index
        for index, terms in found.items()
        if terms and all(term.left is None for term in terms) and _is_bias(leaves[index].shape)
    }
    layers = []
    for index, terms in found.items():
        if terms and all(term.is_layer and term.widths == terms[0].widths for term in terms):
            share, dtype = max(sample_rows // len(terms), 1), leaves[index].dtype.base_dtype
            inputs, deltas, rows = zip(*(sample(term, share, dtype) for term in terms))
            bias = biases.pop(origins(terms), None)
            layers.append(
                Layer(index, bias, tf.concat(inputs, 0), tf.concat(deltas, 0), tf.add_n(rows))
            )
    return layers


def _is_bias(shape: tf.TensorShape) -> bool:
    """Whether it is broadcast along the leading axes alone."""
    sizes = [size > 1 for size in shape.as_list()]
    return sizes == sorted(sizes)


def _some_rows(tensors: Sequence[tf.Tensor], count: tf.Tensor | int) -> list[tf.Tensor]:
    """The same in every run. A prime stride cannot fall into step with episodes or positions."""
    total = tf.shape(tensors[0], out_type=tf.int64)[0]
    strides = tf.range(tf.minimum(tf.cast(count, tf.int64), total)) * 2_654_435_761
    chosen = strides - strides // total * total  # 1.15 has no int64 remainder for a GPU.
    return [tf.gather(tensor, chosen) for tensor in tensors]
