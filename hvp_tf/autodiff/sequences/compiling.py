"""Compiles a product's long, thin loops with XLA. Otherwise their time goes into starting ops.

XLA compiles again for each shape, so it is shown only one. All the steps' rows lie end to end, and
each row follows from the one that lies a step before it. A *window* of a fixed height moves along
them by a *stride*: its height, or a step's rows if those are fewer. A *launch* is one call of XLA,
and takes a fixed number of windows.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, NamedTuple, TypeVar

from hvp_tf import compat
from hvp_tf.autodiff.sequences.cycle import Cycle, Given, Tensors, shapes, with_items
from hvp_tf.compat import list_ops, tf
from hvp_tf.graph.walk import key

# With fewer steps, compiling would take hundreds of products to pay for itself.
_LEAST_STEPS = 32
# Of the numbers in the states, for one row and for all. At twice as many, XLA gains nothing.
_MOST_WIDTH, _MOST_NUMBERS = 2**8, 2**11
_HEIGHT, _WINDOWS_PER_LAUNCH = 16, 128
# These only move and multiply numbers, so XLA's results differ from TensorFlow's by rounding.
_KINDS = """
    Add AddN AddV2 BiasAdd BroadcastTo ConcatV2 EluGrad ExpandDims Fill MatMul Mean Mul Neg Pack Pad
    RealDiv ReluGrad Reshape RsqrtGrad Select SelectV2 Shape SigmoidGrad Slice SoftplusGrad Split
    SplitV Squeeze StridedSlice StridedSliceGrad Sub Sum TanhGrad Tile Unpack ZerosLike
"""
_DTYPES = (tf.float32, tf.float64, tf.bool, tf.int32, tf.int64)

_Result = TypeVar("_Result")


class _Route(NamedTuple):
    """Rows are counted from the end at which a loop starts. Its `lag` is -1 for the last step."""

    lag: int
    most_rows: int

    def joined(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.concat([first, second][:: self.lag], 0)

    def place(self, size: Any, start: Any, count: Any = 1) -> Any:
        return start if self.lag > 0 else size - count - start

    def part(self, size: Any, start: Any, count: Any) -> Callable[[tf.Tensor], tf.Tensor]:
        """Takes `count` rows from tensors that have `size`."""
        first, sizes = self.place(size, start, count), shapes(count)
        corner = functools.lru_cache(maxsize=None)(lambda more: tf.stack([first] + [0] * more))
        return lambda tensor: tf.slice(tensor, corner(tensor.shape.rank - 1), sizes(tensor))


class _Counts(NamedTuple):
    """Of one run. `rows` are those of a step, and `padding` at each end fills a launch."""

    compiles: tf.Tensor
    rows: tf.Tensor
    stride: tf.Tensor
    windows: tf.Tensor
    launches: tf.Tensor
    total: tf.Tensor
    padding: tf.Tensor


class Compiler:
    """Builds loops as `Cycle.build` does, but with no derivatives. A residual is padded once."""

    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}

    def __call__(self, cycle: Cycle, outside: Tensors) -> list[tf.Tensor]:
        if not _can_compile(cycle):
            return cycle.build(outside)
        steps, rows, *values = outside
        route = _Route(cycle.ties[0].lag, _MOST_NUMBERS // cycle.width)
        counts = self._once(_counts, route.most_rows, steps, rows)

        padded = [
            self._once(
                _padded, None, value, self._once(_paddings, value.shape.rank, counts.padding)
            )
            if given.has_rows
            else value
            for given, value in zip(cycle.given, values)
        ]
        values = [
            value if given.has_rows else self._once(_for_window, given, value)
            for given, value in zip(cycle.given, padded)
        ]
        return compat.light_cond(
            counts.compiles,
            lambda: _launches(cycle, route, counts, values),
            lambda: cycle.build([steps, rows, *padded]),
        )

    def _once(self, build: Callable[..., _Result], option: Any, *tensors: tf.Tensor) -> _Result:
        """Outside the solver's loop, if the tensors lie there."""
        name = build, option, *map(key, tensors)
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


def _counts(most_rows: int, steps: tf.Tensor, rows: tf.Tensor) -> _Counts:
    compiles = (steps >= _LEAST_STEPS) & (rows > 0) & (rows <= most_rows)
    stride, total = tf.maximum(tf.minimum(rows, _HEIGHT), 1), steps * rows
    windows = -(-total // stride)
    launches = -(-windows // _WINDOWS_PER_LAUNCH)
    reach = ((launches - 1) * stride + _HEIGHT) * _WINDOWS_PER_LAUNCH
    padding = tf.where_v2(compiles, reach - total, 0)
    return _Counts(compiles, rows, stride, windows, launches, total, padding)


def _for_window(given: Given, value: tf.Tensor) -> tf.Tensor:
    return given.for_step(value, _HEIGHT)


def _paddings(rank: int, padding: tf.Tensor) -> tf.Tensor:
    return padding * tf.constant([[1, 1]] + [[0, 0]] * (rank - 1))


def _padded(_: None, value: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
    padded = tf.raw_ops.Pad(input=value, paddings=paddings)
    padded.set_shape([None, *value.shape.as_list()[1:]])
    return padded


def _launches(cycle: Cycle, route: _Route, counts: _Counts, values: Tensors) -> list[tf.Tensor]:
    padded, count = counts.total + 2 * counts.padding, len(cycle.ties)

    def advance(index: tf.Tensor, pasts: Tensors, lists: Tensors) -> list[Any]:
        done = index * _WINDOWS_PER_LAUNCH
        take = route.part(
            padded, counts.padding + done * counts.stride, _HEIGHT * _WINDOWS_PER_LAUNCH
        )
        parts = [take(value) if g.has_rows else value for g, value in zip(cycle.given, values)]
        numbers = [tf.minimum(counts.windows - done, _WINDOWS_PER_LAUNCH), counts.rows]
        inputs = [*numbers, *pasts, *parts]
        settings = [i for i, each in enumerate(inputs) if i > 1 and each.dtype.is_integer]
        results = compat.xla_call(functools.partial(_launch, cycle, route), inputs, settings)
        place = route.place(counts.launches, index)
        return [index + 1, results[:count], with_items(lists, place, results[count:])]

    recent, launch = shapes(route.most_rows), shapes(_WINDOWS_PER_LAUNCH, _HEIGHT)
    pasts = [tf.zeros(recent(tie.port), tie.port.dtype) for tie in cycle.ties]
    lists = [list_ops.tensor_list_reserve(launch(t), counts.launches, t.dtype) for t in cycle.kept]
    lists = compat.light_while(lambda i, *_: i < counts.launches, advance, [0, pasts, lists])[2]

    first, joined = route.place(_HEIGHT, 0, counts.stride), shapes(-1)
    bounds = tf.stack([0, 0, first]), tf.stack([0, 0, first + counts.stride]), tf.constant([1] * 3)
    take = route.part(counts.launches * counts.stride * _WINDOWS_PER_LAUNCH, 0, counts.total)
    results = []
    for items, like in zip(lists, cycle.kept):
        windows = list_ops.tensor_list_stack(items, like.dtype, -1, launch(like))
        strides = tf.strided_slice(windows, *bounds, begin_mask=3, end_mask=3)
        results.append(take(tf.reshape(strides, joined(like))))
    return results


def _launch(
    cycle: Cycle, route: _Route, windows: tf.Tensor, rows: tf.Tensor, *inputs: tf.Tensor
) -> list[tf.Tensor]:
    """Takes and gives each state's *past*, its latest rows. Also gives the kept windows."""
    pasts, values = inputs[: len(cycle.ties)], inputs[len(cycle.ties) :]
    most, stride = route.most_rows, tf.minimum(rows, _HEIGHT)

    def advance(index: tf.Tensor, pasts: Tensors, lists: Tensors) -> list[Any]:
        window = shapes(_HEIGHT)
        step_before = route.part(most + _HEIGHT, most - rows, _HEIGHT)
        before = [step_before(route.joined(p, tf.zeros(window(p), p.dtype))) for p in pasts]
        take = route.part(_HEIGHT * _WINDOWS_PER_LAUNCH, index * stride, _HEIGHT)
        after, kept = cycle.step(before, values, take)
        latest = route.part(most + _HEIGHT, stride, most)
        pasts = [latest(route.joined(past, new)) for past, new in zip(pasts, after)]
        return [index + 1, pasts, with_items(lists, route.place(_WINDOWS_PER_LAUNCH, index), kept)]

    window = shapes(_HEIGHT)
    lists = [
        list_ops.tensor_list_reserve(window(t), _WINDOWS_PER_LAUNCH, t.dtype) for t in cycle.kept
    ]
    _, pasts, lists = compat.xla_while(lambda i, *_: i < windows, advance, [0, list(pasts), lists])
    stack = list_ops.tensor_list_stack
    return [*pasts, *(stack(items, t.dtype, -1, window(t)) for items, t in zip(lists, cycle.kept))]
