"""What must hold before each row of the data can have a result of its own."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.eager.data import arrays_of, feed_of
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import InputError
from hvp_tf.graph.walk import ancestors, nested_ops
from hvp_tf.keras import batch as one
from hvp_tf.keras.data import Given, ModelData
from hvp_tf.rules.ops.sampling import is_random
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake, agrees, rounding_of
from hvp_tf.runtime.cutting import FEW_ROWS
from hvp_tf.runtime.holding import checksum
from hvp_tf.runtime.planning import some_places

# For a model in which each row takes a backward pass over its whole batch.
SLOW_BATCH = 16
# A shuffle shows within so many batches.
_REREAD = 32
_NOT_APART = (
    "A row's outputs depend on other rows, or on chance. Remove any training=True from the calls "
    "of batch norm, dropout and noise layers, and any state or statistics over the batch. Mask "
    "padding, or give it a fixed length."
)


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


def check_apart(
    stage: Stage, outputs: Sequence[tf.Tensor], data: ModelData, *, may_load: bool = True
) -> None:
    """Raises unless a few rows keep their `outputs` in other places, beside others, and alone."""
    if stage.carries or any(map(is_random, nested_ops(ancestors(outputs)))):
        raise InputError(_NOT_APART)
    few, size = few_rows(stage, data), tf.nest.flatten(stage.form)[0].shape[0]
    count = one.rows_of(few)
    choices = [np.arange(size or count + 1) // 2, *([] if size else np.c_[[0, count - 1]])]

    def run(places: np.ndarray, shake: Shake = lambda feed: feed) -> list[np.ndarray]:
        feed = shake(feed_of(stage.inputs[:1], one.take_at(few, places)[:1]))
        found = sessions.run(stage.session, outputs, feed)
        for z in (z for z in found if np.shape(z)[:1] != places.shape):
            raise InputError(
                f"{len(places)} rows give outputs of shape {np.shape(z)}. Each output must be "
                "dense, and have the rows first. Apply a softmax or sigmoid last, after any "
                "reshape or TimeDistributed."
            )
        return found

    def holds() -> bool:
        whole = run(np.arange(count))

        def measure(shake: Shake) -> np.ndarray:
            pairs = ((p, *each) for p in choices for each in zip(run(p, shake), whole))
            return np.concatenate([_over(z[places], new).ravel() for places, new, z in pairs])

        expected = np.concatenate([z[places].ravel() for places in choices for z in whole])
        return not np.isfinite(expected).all() or agrees(measure, expected, rounding_of(outputs))

    if may_load:  # A weight of zero could hide how the rows interact.
        stage.load(shake=lambda feed: {t: _without_zeros(value) for t, value in feed.items()})
    try:
        if not holds():
            raise InputError(_NOT_APART)
    finally:
        if may_load:
            stage.load()


def few_rows(stage: Stage, data: ModelData) -> one.Batch:
    """From the largest of the first batches."""
    batch = max(itertools.islice(filter(one.rows_of, data.batches), _REREAD), key=one.rows_of)
    count, size = one.rows_of(batch), tf.nest.flatten(stage.form)[0].shape[0]
    return one.take_at(batch, some_places(count, size or min(count, FEW_ROWS)))


def _over(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The old, with the new where both have numbers: padding may give them other lengths."""
    both, common = old.astype(float), tuple(map(slice, np.minimum(old.shape, new.shape)))
    both[common] = new[common]
    return both


def _without_zeros(value: np.ndarray) -> np.ndarray:
    is_float = getattr(value, "dtype", None) in ("f4", "f8")
    return np.where(value == 0, 0.1, value).astype(value.dtype) if is_float else value
