"""The data that `model.evaluate` takes, as tuples of x, y and sample weights."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count
from hvp_tf.runtime.eager.data import with_arrays
from hvp_tf.runtime.feeds import Batches


def batches(x: Any, y: Any, sample_weight: Any, batch_size: int | None) -> Any:
    is_loader = hasattr(x, "on_epoch_end")  # A PyDataset, or a Sequence of tf-keras.
    if is_loader or hasattr(x, "element_spec") or isinstance(x, (Batches, Iterator)):
        if not (y is None and sample_weight is None and batch_size is None):
            raise InputError(
                "x gives whole batches, so leave out y, sample_weight and batch_size. Each batch "
                "is a tuple (x, y) or (x, y, sample_weight)."
            )
        return [x[index] for index in range(len(x))] if is_loader else x
    whole = tuple(map(_arrays, (x, y, sample_weight)))
    counts = {len(a) if a.ndim else None for a in tf.nest.flatten(whole) if a is not None}
    if len(counts) != 1 or not all(counts):
        shapes = tf.nest.map_structure(lambda a: None if a is None else str(a.shape), whole)
        raise InputError(
            "x, y and sample_weight must have equally many rows, and at least one. Their shapes "
            f"are {shapes}."
        )
    if batch_size is None:
        return whole
    check_count(batch_size, "batch_size", least=1)

    def batch(start: int) -> Any:
        rows = slice(start, start + batch_size)
        return tf.nest.map_structure(lambda a: None if a is None else a[rows], whole)

    return list(map(batch, range(0, counts.pop() or 0, batch_size)))


def _arrays(value: Any) -> Any:
    return tf.nest.map_structure(lambda a: None if a is None else np.asarray(a), with_arrays(value))
