"""What must hold before each row of the data can have a result of its own."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.eager.data import arrays_of, feed_of
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import InputError
from hvp_tf.keras import batch as one
from hvp_tf.keras.data import Given, ModelData
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import rounding_of
from hvp_tf.runtime.cutting import FEW_ROWS
from hvp_tf.runtime.holding import checksum

# For a model in which each row takes a backward pass over its whole batch.
SLOW_BATCH = 16
# A shuffle shows within so many batches.
_REREAD = 32


def check_order(given: Given) -> None:
    """A result for each row is of no use unless the user can tell which row that was."""
    source = given.source
    is_fixed = isinstance(source, (Iterator, Sequence)) or hasattr(source, "on_epoch_end")
    if given.arrays is None and isinstance(source, Iterable) and not is_fixed:
        first, second = (
            [checksum(arrays_of(one.as_batch(each))) for each in itertools.islice(source, _REREAD)]
            for _ in "ab"
        )
        if first != second:
            raise InputError(
                "The batches change with each pass, so the results could not be matched to their "
                "rows. Turn shuffling off, or keep batches = list(dataset) and pass iter(batches)."
            )


def check_apart(stage: Stage, outputs: Sequence[tf.Tensor], data: ModelData) -> None:
    """Raises unless a few rows keep their `outputs` in other places and beside other rows."""
    size = tf.nest.flatten(stage.form)[0].shape[0]
    (few,), _ = data.sample(size or FEW_ROWS)
    places = np.arange(one.rows_of(few)) // 2
    feeds = (feed_of(stage.inputs, batch) for batch in (few, one.take_at(few, places)))
    for tensor, *pair in zip(outputs, *(sessions.run(stage.session, outputs, f) for f in feeds)):
        if any(np.shape(z)[:1] != places.shape for z in pair):
            raise InputError(
                f"{len(places)} rows give outputs of shape {np.shape(pair[0])}. Each output must "
                "be dense, and have the rows first. Apply a softmax or sigmoid last, after any "
                "reshape or TimeDistributed."
            )
        expected, found = pair[0][places].astype(float), pair[1].astype(float)
        if expected.size and np.isfinite(expected).all():
            allowed = 16 * rounding_of([tensor]) * np.abs(expected).max() + 1e-4 * np.ptp(expected)
            if not np.abs(found - expected).max() <= allowed:
                raise InputError(
                    "A row's outputs depend on the other rows of its batch, or on chance. Remove "
                    "any training=True from the calls of batch norm, dropout and noise layers, "
                    "and compute no statistics over the batch."
                )
