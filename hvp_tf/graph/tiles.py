"""Cuts a network's batch into tiles, where its rows provably do not interact.

A small layer is too little work to split among threads, but whole tiles can run side by side, and
their intermediates stay in the cache.
"""

from __future__ import annotations

from typing import Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.replay import Replay, clone
from hvp_tf.graph.walk import Key, Link, differentiable_path, key

_TILES = 4
# Each tile has its own weight gradients and ops, which a big or deep network would pay for.
_MOST_PARAMETERS = 2**18
_MOST_OPS = 64

_LAYERS = ("MatMul", "Conv2D", "DepthwiseConv2dNative")
_ARITHMETIC = ("Add", "AddV2", "BiasAdd", "Mul", "Sub")
_UNARY = ("Elu", "Identity", "LeakyRelu", "Relu", "Relu6", "Selu", "Sigmoid", "Softplus", "Tanh")


class Tiling:
    """`results` equal `outputs`, and their derivatives work tile by tile if that is possible."""

    def __init__(self, outputs: Sequence[tf.Tensor], leaves: Sequence[tf.Tensor]) -> None:
        self.results = list(outputs)
        self._slices: list[tuple[tf.Tensor, tf.Tensor]] = []
        path = differentiable_path(leaves, outputs)
        if len(path) > _MOST_OPS or sum(x.shape.num_elements() for x in leaves) > _MOST_PARAMETERS:
            return
        batched = _batched_tensors(path)
        if not batched or any(key(output) not in batched for output in outputs):
            return
        data, *computed = batched.values()
        sizes = (tf.shape(data)[0] + tf.range(_TILES)) // _TILES
        tiles = {key(data): tf.split(data, sizes, num=_TILES)}
        for tensor in computed:
            tiles[key(tensor)] = [_on_tile(tensor.op, tiles, index) for index in range(_TILES)]
            self._slices.extend(zip(tiles[key(tensor)], tf.split(tensor, sizes, num=_TILES)))
        self.results = [tf.concat(tiles[key(output)], axis=0) for output in outputs]

    def sharing_forward_pass(self, derivative: tf.Tensor) -> tf.Tensor:
        """A derivative of `results`, reading slices of the whole batch's intermediates."""
        return Replay([derivative], self._slices).results[0]


def _on_tile(op: tf.Operation, tiles: dict[Key, list[tf.Tensor]], index: int) -> tf.Tensor:
    inputs = [tiles[key(tensor)][index] if key(tensor) in tiles else tensor for tensor in op.inputs]
    if op.type == "Reshape":
        return tf.reshape(inputs[0], [-1, *op.outputs[0].shape.as_list()[1:]])
    return clone(op, inputs)[0]


def _batched_tensors(path: Sequence[Link]) -> dict[Key, tf.Tensor]:
    """The first layer's input and all that comes from it; nothing if any op may mix their rows."""
    batched: dict[Key, tf.Tensor] = {}
    for op, live, _ in path:
        if not batched and op.type in _LAYERS and 0 not in live:
            batched[key(op.inputs[0])] = op.inputs[0]
        rows = [key(tensor) in batched for tensor in op.inputs]
        if any(rows):
            if not _keeps_rows_apart(op, rows):
                return {}
            batched[key(op.outputs[0])] = op.outputs[0]
    return batched


def _keeps_rows_apart(op: tf.Operation, rows: Sequence[bool]) -> bool:
    result = op.outputs[0].shape
    if not result.rank or result.rank < 2:
        return False
    if op.type in _LAYERS:
        return not rows[1] and not (op.type == "MatMul" and op.get_attr("transpose_a"))
    if op.type == "Reshape":
        row_size = op.inputs[0].shape[1:].num_elements()
        return bool(row_size) and row_size == result[1:].num_elements()
    if op.type in _ARITHMETIC:  # An operand without rows must not broadcast along them.
        ranks = [tensor.shape.rank for tensor in op.inputs]
        return None not in ranks and [rank == result.rank for rank in ranks] == list(rows)
    return op.type in _UNARY
