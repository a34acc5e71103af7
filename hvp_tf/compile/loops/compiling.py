"""Compiles a product's long, thin loops with XLA, which makes a few passes of a step's many ops.

XLA compiles again for each shape. So steps and rows are padded with zeros, up to one of few sizes.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, NamedTuple, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.loops.cycle import Cycle, Given, Tensors, shapes
from hvp_tf.graph.walk import key

# With fewer steps, compiling would take hundreds of products to pay for itself.
_LEAST_STEPS = 32
# Of the numbers in the states: for one row, for all, and for all if the rows need much padding.
_MOST_WIDTH, _MOST_NUMBERS, _MOST_PADDED = 2**8, 2**14, 2**11
_SIZES = [size << shift for shift in range(2, 29) for size in (2, 3)]
# These only move and multiply numbers, so XLA's results differ from TensorFlow's by rounding.
_KINDS = """
    Add AddN AddV2 BiasAdd BroadcastTo ConcatV2 Einsum EluGrad ExpandDims Fill MatMul Mean Mul Neg
    Pack Pad RealDiv ReluGrad Reshape RsqrtGrad Select SelectV2 Shape SigmoidGrad Slice
    SoftplusGrad Split SplitV Squeeze StridedSlice StridedSliceGrad Sub Sum TanhGrad Tile
    Transpose Unpack ZerosLike
"""
_DTYPES = (tf.float32, tf.float64, tf.bool, tf.int32, tf.int64)

_Result = TypeVar("_Result")


class _Extents(NamedTuple):
    """Whether a run compiles; its steps and rows; and the same with their padding."""

    compiles: tf.Tensor
    steps: tf.Tensor
    rows: tf.Tensor
    length: tf.Tensor
    height: tf.Tensor


class Compiler:
    """Builds loops as `Cycle.build` does, but with no derivatives. A residual is padded once."""

    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}

    def __call__(self, cycle: Cycle, outside: Tensors) -> list[tf.Tensor]:
        if not _can_compile(cycle):
            return cycle.build(outside)
        steps, rows, *values = outside
        extents = self._once(_extents, cycle.width, steps, rows)
        values = [self._once(_padded, g, value, *extents) for g, value in zip(cycle.given, values)]

        def run(steps: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
            return cycle.run(steps, *inputs, for_xla=True)

        inputs = [steps, extents.length, extents.height, *values]
        settings = [index for index, each in enumerate(inputs) if index and each.dtype.is_integer]
        results = compat.light_cond(
            extents.compiles,
            lambda: compat.xla_call(run, inputs, settings),
            lambda: cycle.run(*inputs),
        )
        return cycle.joined([result[:steps, :rows] for result in results], steps * rows)

    def _once(self, build: Callable[..., _Result], option: Any, *tensors: tf.Tensor) -> _Result:
        """Outside the solver's loop, if the tensors lie there."""
        name = option, *map(key, tensors)
        if name not in self._made:
            is_inside = any(compat.is_in_context(tensor.op) for tensor in tensors)
            with contextlib.nullcontext() if is_inside else tf.control_dependencies(None):
                self._made[name] = build(option, *tensors)
        return self._made[name]


def _can_compile(cycle: Cycle) -> bool:
    if os.environ.get("HVP_TF_XLA") == "0" or compat.has_gpu() or not compat.has_xla():
        return False
    tensors: Tensors = [*cycle.outside, *cycle.stacked]
    is_usual = cycle.kinds.issubset(_KINDS.split()) and all(t.dtype in _DTYPES for t in tensors)
    # XLA would compile again for each value of an integer, and for each size of a row.
    is_steady = all(
        given.tensor.shape[1:].is_fully_defined() and not given.tensor.dtype.is_integer
        for given in cycle.given
        if given.has_rows
    )
    return is_usual and is_steady and 0 < cycle.width <= _MOST_WIDTH


def _extents(width: int, steps: tf.Tensor, rows: tf.Tensor) -> _Extents:
    sizes, both = tf.constant(_SIZES), tf.stack([steps, rows])
    padded = tf.reduce_min(tf.where_v2(sizes >= both[:, None], sizes, tf.int32.max), 1)
    most = tf.where_v2(padded[1] - rows > rows // 8, _MOST_PADDED, _MOST_NUMBERS) // width
    compiles = (steps >= _LEAST_STEPS) & (rows > 0) & (rows <= most)
    return _Extents(compiles, steps, rows, *tf.unstack(tf.where_v2(compiles, padded, both)))


def _padded(given: Given, value: tf.Tensor, *extents: tf.Tensor) -> tf.Tensor:
    _, steps, rows, length, height = extents
    value = given.by_steps(value, shapes(steps, rows), steps, height)
    if not given.has_rows:
        return value
    row = given.tensor.shape.as_list()[1:]
    paddings = [[0, length - steps], [0, height - rows]] + [[0, 0]] * len(row)
    padded = tf.pad(value, paddings)
    padded.set_shape([None, None, *row])
    return padded
