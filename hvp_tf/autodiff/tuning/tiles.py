"""Cuts the batch into tiles, for ops that keep its rows apart or only sum over them.

A small layer is too little work to split among threads, but whole tiles can run side by side, and
their intermediates stay in the cache.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from hvp_tf.autodiff.tuning.kernels import Kernels, add
from hvp_tf.autodiff.tuning.rewrite import Rewrite, Tensors
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.rows import as_rows, on_some_rows, row_inputs, row_tensors, sums_rows
from hvp_tf.rules.shapes import is_one_axis, row_shape

_TILES = 4
# Each tile has its own weight gradients and ops, which a big or deep network would pay for.
_MOST_PARAMETERS = 2**18
_MOST_OPS = 128
# Where an op needs the whole batch, the tiles are copied together.
_MOST_JOINS = 2

_LAYERS = ("MatMul", "Conv2D", "Conv2DBackpropInput", "DepthwiseConv2dNative")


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
        self._tiled = self._worth_tiling() if is_small else set()

    def visit(self, op: tf.Operation) -> None:
        moving, result = list(map(self.moves, op.inputs)), op.outputs[0]
        if op in self._tiled:
            rows = row_inputs(op)
            columns = [
                self._parts(tensor) if index in rows else [self.value(tensor)] * _TILES
                for index, tensor in enumerate(op.inputs)
            ]
            tiles = list(zip(*columns))
            if sums_rows(op):
                self.replace(result, self._kernels.total(op, tiles, moving))
            else:
                parts = [self._on_tile(op, inputs, moving) for inputs in tiles]
                self.forms[key(result)] = _Tiles(parts, self._whole_shape(op))
        elif sums_rows(op):
            self.replace(result, self._kernels.total(op, [[*map(self.value, op.inputs)]], moving))
        elif op.type == "Conv2D":
            inputs = list(map(self.value, op.inputs))
            self.replace(result, self._kernels.convolution(op, inputs, moving))
        elif op.type == "AddN" and all(len(self.readers[key(t)]) == 1 for t in op.inputs):
            self.replace(result, add(list(map(self.value, op.inputs))))
        else:
            self.copy(op)

    def compute(self, tensor: tf.Tensor, form: _Tiles) -> tf.Tensor:
        whole = tf.concat(form.parts, 0)
        return whole if form.shape is None else tf.reshape(whole, form.shape)

    def _worth_tiling(self) -> set[tf.Operation]:
        tiled: set[tf.Operation] = set()
        cut: set[Key] = set()
        for op in self.ops:
            rows = row_tensors(op)
            if rows and (op.type in _LAYERS or sums_rows(op) or cut.intersection(map(key, rows))):
                tiled.add(op)
                if not sums_rows(op):
                    cut.add(key(op.outputs[0]))
        joins = sum(not tiled.issuperset(self.readers[each]) for each in cut)
        return tiled if len(tiled) <= _MOST_OPS and joins <= _MOST_JOINS else set()

    def _on_tile(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], moving: list[bool]
    ) -> tf.Tensor:
        if op.type != "Conv2D":
            return on_some_rows(op, inputs)
        return as_rows(op, self._kernels.convolution(op, inputs, moving))

    def _whole_shape(self, op: tf.Operation) -> tf.Tensor | None:
        if is_one_axis(op.outputs[0]):
            return None
        if op.type == "Reshape":
            return self.value(op.inputs[1])
        return next(self.forms[key(t)].shape for t in row_tensors(op) if key(t) in self.forms)

    def _parts(self, tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        if key(tensor) in self.forms:
            return self.forms[key(tensor)].parts
        if key(tensor) not in self._splits:
            # A fixed tensor with the same rows lets the sizes be worked out once.
            rows = (row_tensors(op) for op in self.readers[key(tensor)])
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
