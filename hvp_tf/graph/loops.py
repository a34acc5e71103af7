"""Our own loops over rows."""

from __future__ import annotations

from typing import Any, Callable

from hvp_tf import compat
from hvp_tf.compat import tf


def each_row(
    function: Callable[[tf.Tensor], Any], rows: tf.Tensor, dtypes: Any, *, at_once: int = 1
) -> Any:
    """`function` of each row, stacked. Few run `at_once`, so memory does not grow with the rows."""
    count = tf.shape(rows)[0]
    found: list[tf.Tensor] = []

    def advance(index: tf.Tensor, *arrays: tf.TensorArray) -> list[Any]:
        found[:] = tf.nest.flatten(function(tf.gather(rows, index)))
        return [index + 1, *(array.write(index, each) for array, each in zip(arrays, found))]

    start = [0, *(tf.TensorArray(dtype, count) for dtype in tf.nest.flatten(dtypes))]
    _, *arrays = compat.light_while(lambda index, *_: index < count, advance, start, at_once)
    results = [array.stack() for array in arrays]
    for result, row in zip(results, found):
        result.set_shape(rows.shape[:1].concatenate(row.shape))
    return tf.nest.pack_sequence_as(dtypes, results)
