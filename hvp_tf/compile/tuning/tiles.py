"""Cuts the batch into tiles, for ops that keep its rows apart or only sum over them.

A small layer is too little work to split among threads, but whole tiles can run side by side, and
their intermediates stay in the cache.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from hvp_tf.compat import tf
from hvp_tf.compile.rebatch import on_rows, shaped_like
from hvp_tf.compile.tuning.kernels import Kernels, add
from hvp_tf.compile.tuning.rewrite import Rewrite, Tensors
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.batching import Batching, Effect
from hvp_tf.rules.ops.pooling import can_keep_winners
from hvp_tf.rules.rows import batchings, is_elementwise, outer_factors, sum_of_rows, to_result
from hvp_tf.rules.shapes import is_one_axis, row_shape

_TILES = 4
# Each tile has its own weight gradients and ops, which a big or deep network would pay for.
_MOST_PARAMETERS = 2**18
_MOST_OPS = 128
# A convolution lays out its filters again for each tile, and fills the threads by itself.
_MOST_CONVOLUTIONS = 6
# Where an op needs the whole batch, the tiles are copied together.
_MOST_JOINS = 2

_LAYERS = ("Einsum", "MatMul", "Conv2D", "Conv2DBackpropInput", "DepthwiseConv2dNative")


class _Tiles(NamedTuple):
    """Each part is [rows, *row]. If the whole has more leading axes than one, `shape` has them."""

    parts: Sequence[tf.Tensor]
    shape: tf.Tensor | None = None


class Tiling(Rewrite[_Tiles]):
    """Also chooses the layers' kernels, with or without tiles."""

    def __init__(self, results: Tensors, probes: Tensors, *, cuts: bool) -> None:
        super().__init__(results, probes)
        self._kernels = Kernels()
        self._splits: dict[Key, Sequence[tf.Tensor]] = {}
        is_small = cuts and results[0].shape.num_elements() <= _MOST_PARAMETERS
        self._tiled = self._worth_tiling() if is_small else {}

    def visit(self, op: tf.Operation) -> None:
        moving, result = list(map(self.moves, op.inputs)), op.outputs[0]
        if op in self._tiled:
            way = self._tiled[op]
            columns = [
                self._parts(tensor) if index in way.inputs else [self.value(tensor)] * _TILES
                for index, tensor in enumerate(op.inputs)
            ]
            tiles = list(zip(*columns))
            if way.effect is Effect.SUMS:
                self.replace(result, self._kernels.total(op, tiles, moving))
                return
            parts = zip(*(self._on_tile(op, inputs, moving) for inputs in tiles))
            for tensor, own in zip(op.outputs, parts):
                self.forms[key(tensor)] = _Tiles(own, self._whole_shape(op))
        elif outer_factors(op) or op.type == "Conv2DBackpropFilter":
            self.replace(result, self._kernels.total(op, [[*map(self.value, op.inputs)]], moving))
        elif op.type == "AddN" and all(len(self.readers[key(t)]) == 1 for t in op.inputs):
            self.replace(result, add(list(map(self.value, op.inputs))))
        else:
            faster = self._kernels.result(op, list(map(self.value, op.inputs)), moving)
            if faster is None:
                self.copy(op)
            else:
                self.replace(result, faster)

    def compute(self, tensor: tf.Tensor, form: _Tiles) -> tf.Tensor:
        whole = tf.concat(form.parts, 0)
        return whole if form.shape is None else tf.reshape(whole, form.shape)

    def _worth_tiling(self) -> dict[tf.Operation, Batching]:
        tiled: dict[tf.Operation, Batching] = {}
        cut: set[Key] = set()
        for op in self.ops:
            way = _on_tiles(op)
            if way is None:
                continue
            is_total = way.effect is Effect.SUMS
            is_layer = op.type in _LAYERS or (is_total and op.type != "Sum")
            if is_layer or any(key(op.inputs[i]) in cut for i in way.inputs):
                tiled[op] = way
                cut.update(() if is_total else map(key, op.outputs))
        joins = sum(any(op not in tiled for op in self.readers[each]) for each in cut)
        convolutions = sum("Conv" in op.type for op in tiled)
        is_shallow = len(tiled) <= _MOST_OPS and convolutions <= _MOST_CONVOLUTIONS
        return tiled if is_shallow and joins <= _MOST_JOINS else {}

    def _row_tensors(self, op: tf.Operation) -> list[tf.Tensor]:
        return [op.inputs[index] for index in self._tiled[op].inputs] if op in self._tiled else []

    def _on_tile(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], moving: list[bool]
    ) -> list[tf.Tensor]:
        result, row = op.outputs[0], row_shape(op.outputs[0])
        faster = self._kernels.result(op, inputs, moving)
        if faster is not None:
            return [shaped_like(result, faster)]
        if op.type == "Reshape":
            is_idle = row == row_shape(op.inputs[0])
            return [inputs[0] if is_idle else tf.reshape(inputs[0], [-1, *row])]
        if is_one_axis(result):
            return on_rows(op, self._tiled[op], inputs)
        return clone(op, inputs, keep_gradient=True)

    def _whole_shape(self, op: tf.Operation) -> tf.Tensor | None:
        if is_one_axis(op.outputs[0]):
            return None
        if op.type == "Reshape":
            return self.value(op.inputs[1])
        return next(self.forms[key(t)].shape for t in self._row_tensors(op) if key(t) in self.forms)

    def _parts(self, tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        if key(tensor) in self.forms:
            return self.forms[key(tensor)].parts
        if key(tensor) not in self._splits:
            # A fixed tensor with the same rows lets the sizes be worked out once.
            rows = (self._row_tensors(op) for op in self.readers[key(tensor)])
            beside = [t for each in rows if key(tensor) in map(key, each) for t in each]
            fixed = [t for t in beside if not self.moves(t)] if self.moves(tensor) else []
            whole = self._by_rows(tensor)
            count = tf.shape(self._by_rows(fixed[0]) if fixed else whole)[0]
            parts = tf.split(whole, (count + tf.range(_TILES)) // _TILES, num=_TILES)
            for part in parts:
                part.set_shape([None, *row_shape(tensor)])
            self._splits[key(tensor)] = parts
        return self._splits[key(tensor)]

    def _by_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        value = self.value(tensor)
        return value if is_one_axis(tensor) else tf.reshape(value, [-1, *row_shape(tensor)])


def _on_tiles(op: tf.Operation) -> Batching | None:
    """How the op takes rows, if it can take tiles. In a tile, leading axes are merged into one."""
    if op.type.startswith("MaxPoolGrad") and not can_keep_winners(op):
        return None  # Its own kernel is not to be trusted with an empty tile.
    result = op.outputs[0]
    way = Batching({0: 0}, 0) if op.type == "Reshape" else sum_of_rows(op) or to_result(result)
    if not (way and way.is_leading) or way.effect is Effect.REPEATS or way.results.stop:
        return None
    ends = [op.inputs[index] for index in way.inputs] + ([] if way.axis is None else op.outputs)
    rows = list(map(row_shape, ends))
    if not all(row and 0 not in row for row in rows):
        return None
    if op.type == "Reshape":
        return way if len({tf.TensorShape(row).num_elements() for row in rows}) == 1 else None
    if all(map(is_one_axis, ends)):
        return way
    # The op must not name axes, and must treat all those that are merged as it does the first.
    takes_any_rank = is_elementwise(op) or op.type in ("BiasAdd", "BiasAddGrad")
    merged = list(batchings(op))[: (ends[0].shape.rank or 0) - len(rows[0])]
    are_alike = all((w.inputs.keys(), w.effect) == (way.inputs.keys(), way.effect) for w in merged)
    return way if takes_any_rank and are_alike and rows.count(rows[0]) == len(rows) else None
