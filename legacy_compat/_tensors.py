"""The tensor helpers that garage and rllab share."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

import hvp_tf
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import dense
from hvp_tf.graph.settings import check_count


def compile_function(inputs: Iterable[Any], outputs: Any, log_name: str | None = None) -> Any:
    """Returns a function that feeds its arguments to `inputs`, and evaluates `outputs`."""
    return hvp_tf.compile_function(inputs, outputs)


def flatten_tensor_variables(ts: Iterable[Any]) -> tf.Tensor:
    return tf.concat([tf.reshape(dense(t), [-1]) for t in ts], axis=0)


def unflatten_tensor_variables(
    flatarr: Any, shapes: Sequence[Any], symb_arrs: Any = None
) -> list[tf.Tensor]:
    """Splits a flat vector into tensors of these shapes. `symb_arrs` is ignored."""
    shapes = [tf.TensorShape(shape) for shape in shapes]
    parts = tf.split(flatarr, [shape.num_elements() for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes)]


def new_tensor(name: str, ndim: int, dtype: Any) -> tf.Tensor:
    return tf.placeholder(dtype, [None] * ndim, name)


def new_tensor_like(name: str, arr_like: Any) -> tf.Tensor:
    return new_tensor(name, len(arr_like.shape), tf.as_dtype(arr_like.dtype).base_dtype)


def get_target_ops(
    variables: Sequence[Any], target_variables: Sequence[Any], tau: Any = None
) -> Any:
    """Returns ops that copy the variables to their targets.

    With `tau`, returns a pair: those ops, and ops for target ← tau·source + (1 − tau)·target.
    """
    shapes = [[v.shape.as_list() for v in each] for each in (variables, target_variables)]
    if shapes[0] != shapes[1]:
        raise InputError(f"The variables have shapes {shapes[0]}, but the targets {shapes[1]}.")
    pairs = list(zip(variables, target_variables))
    copies = [target.assign(source) for source, target in pairs]
    if tau is None:
        return copies
    return copies, [target.assign(tau * source + (1 - tau) * target) for source, target in pairs]


class LazyDict:
    """A dict of functions. Reading a key calls its function once, and caches the result."""

    def __init__(self, **thunks: Callable[[], Any]) -> None:
        self._thunks = thunks
        self._values: dict[str, Any] = {}
        self.replaced: frozenset[str] = frozenset()

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._thunks[key]()
        return self._values[key]

    def __contains__(self, key: str) -> bool:
        return key in self._thunks

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._thunks else default

    def set(self, key: str, value: Callable[[], Any]) -> None:
        self.replaced |= frozenset(self._thunks.keys() & {key})
        self._thunks[key] = value
        self._values.pop(key, None)

    __setitem__ = set


def as_tuple(values: Iterable[Any] | None) -> tuple[Any, ...]:
    return () if values is None else tuple(values)


def row_count(inputs: Sequence[Any]) -> int:
    sizes = [len(value) if np.ndim(value) else None for value in inputs]
    if len(set(sizes)) != 1 or not sizes[0]:
        raise InputError(
            f"Sliced or sampled inputs need the same number of rows, above 0, but have {sizes}. "
            "Pass those without rows as extra inputs."
        )
    return sizes[0]


def slices(inputs: Sequence[Any], count: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    """Chunks of max(1, rows // count) rows, each with its weight."""
    if count == 1:
        yield tuple(inputs), 1
        return
    rows = row_count(inputs)
    size = max(1, rows // count)
    for start in range(0, rows, size):
        yield tuple(value[start : start + size] for value in inputs), min(size, rows - start)


def sliced_fun(f: Callable[..., Any], n_slices: int) -> Callable[..., Any]:
    """Returns `g(sliced_inputs, non_sliced_inputs=None)`, which evaluates `f` in slices.

    `g` splits `sliced_inputs` along their first axis, and averages the results of `f`, weighted by
    the slices' sizes.
    """
    check_count(n_slices, "The number of slices", least=1)

    def sliced(sliced_inputs: Iterable[Any], non_sliced_inputs: Iterable[Any] | None = None) -> Any:
        totals: list[Any] = []
        rows = 0
        for chunk, weight in slices(tuple(sliced_inputs), n_slices):
            result = f(*chunk, *as_tuple(non_sliced_inputs))
            parts = [weight * np.asarray(part) for part in tf.nest.flatten(result)]
            totals = [a + b for a, b in zip(totals, parts)] if rows else parts
            rows += weight
        return tf.nest.pack_sequence_as(result, [total / rows for total in totals])

    return sliced
