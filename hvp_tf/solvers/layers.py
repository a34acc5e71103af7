"""Finds dense and convolutional layers from the ops that compute their weights' gradients."""

from __future__ import annotations

import dataclasses
import functools
from typing import Callable, Sequence

from hvp_tf.compat import tf
from hvp_tf.compile.rebatch import Rebatch
from hvp_tf.graph.convolutions import is_plain_convolution, patches
from hvp_tf.graph.walk import Key, ancestors, descendants, key
from hvp_tf.rules.batching import Batching
from hvp_tf.rules.rows import outer_factors
from hvp_tf.rules.rule import number

# Of the rows that a factor is made from.
SAMPLE_ROWS = 2048
# Inverting a wider factor would cost more than it saves.
_WIDEST = 2048

_PASSING = ("Identity", "Reshape", "Sum", "BiasAddGrad")


@dataclasses.dataclass(frozen=True)
class Layer:
    """A weight's gradient is Σ input·deltaᵀ over `rows` rows, of which these are a sample."""

    weights: int
    bias: int | None
    inputs: tf.Tensor
    deltas: tf.Tensor
    rows: tf.Tensor


def find_layers(
    leaves: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor | None], seeds: Sequence[tf.Tensor]
) -> list[Layer]:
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

    terms = [[] if gradient is None else _terms(gradient) for gradient in gradients]
    biases = {
        (frozenset(map(_origin, parts)), leaf.shape.num_elements()): index
        for index, (leaf, parts) in enumerate(zip(leaves, terms))
        if parts and leaf.shape.num_elements() == (leaf.shape.as_list() or [1])[-1]
        if not any(_sampler(part, leaf, samples) for part in parts)
    }
    layers = []
    for index, (leaf, parts) in enumerate(zip(leaves, terms)):
        samplers = [_sampler(part, leaf, samples) for part in parts]
        width = (leaf.shape.as_list() or [1])[-1]
        if (
            not (parts and all(samplers))
            or max(width, leaf.shape.num_elements() // width) > _WIDEST
        ):
            continue
        share = max(SAMPLE_ROWS // len(parts), 1)
        inputs, deltas, rows = zip(*(sample(share) for sample in samplers if sample))
        all_deltas = [(outer_factors(part.op) or part.op.inputs)[-1] for part in parts]
        origins = frozenset(map(_origin, all_deltas))
        bias = biases.pop((origins, width), None)
        layers.append(
            Layer(index, bias, tf.concat(inputs, 0), tf.concat(deltas, 0), tf.add_n(rows))
        )
    return layers


def _some_rows(tensors: Sequence[tf.Tensor], count: tf.Tensor | int) -> list[tf.Tensor]:
    """The same in every run. A prime stride cannot fall into step with episodes or positions."""
    total = tf.shape(tensors[0], out_type=tf.int64)[0]
    strides = tf.range(tf.minimum(tf.cast(count, tf.int64), total)) * 2_654_435_761
    chosen = strides - strides // total * total  # 1.15 has no int64 remainder for a GPU.
    return [tf.gather(tensor, chosen) for tensor in tensors]


def _terms(gradient: tf.Tensor) -> list[tf.Tensor]:
    op = gradient.op
    if op.type == "AddN":
        return [term for tensor in op.inputs for term in _terms(tensor)]
    if op.type == "SelectV2" and op.inputs[0].shape.rank == 0 and number(op.inputs[2]) == 0:
        return _terms(op.inputs[1])  # A repair, for an empty batch.
    return _terms(op.inputs[0]) if _changes_nothing(op) else [gradient]


def _changes_nothing(op: tf.Operation) -> bool:
    if op.type == "Transpose" and op.inputs[1].op.type == "InvertPermutation":  # From tensordot.
        order = tf.get_static_value(op.inputs[1].op.inputs[0])
        return order is not None and list(order) == sorted(order)
    if op.type == "Reshape":
        return bool(op.inputs[0].shape.is_compatible_with(op.outputs[0].shape))
    return bool(op.type == "Identity")


def _origin(delta: tf.Tensor) -> Key:
    """A layer's weights and its bias get their gradients from one tensor."""
    while delta.op.type in _PASSING:
        delta = delta.op.inputs[0]
    return key(delta)


def _sampler(
    term: tf.Tensor, leaf: tf.Tensor, samples: Callable[[int], Rebatch]
) -> Callable[[int], tuple[tf.Tensor, ...]] | None:
    op = term.op
    factors = outer_factors(op)
    if factors:
        return lambda count: (*map(samples(count), factors), tf.shape(factors[0])[0])
    if op.type != "Conv2DBackpropFilter" or not is_plain_convolution(op, leaf.shape):
        return None
    height, width, depth, filters = leaf.shape.as_list()

    def sample(count: int) -> tuple[tf.Tensor, ...]:
        shape = tf.shape(op.inputs[2])
        enough = tf.maximum(count // (shape[1] * shape[2]), 16)
        images, deltas = _some_rows([op.inputs[0], op.inputs[2]], enough)
        seen = patches(op, images, leaf.shape)
        rows = tf.reshape(seen, [-1, height * width * depth]), tf.reshape(deltas, [-1, filters])
        return (*_some_rows(rows, count), tf.reduce_prod(shape[:3]))

    return sample
