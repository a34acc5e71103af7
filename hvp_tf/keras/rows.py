"""What must hold before each row of the data can have a result of its own."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Sequence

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
from hvp_tf.runtime.feeds import Feed
from hvp_tf.runtime.holding import checksum
from hvp_tf.runtime.planning import some_places

# For a model in which each row takes a backward pass over its whole batch.
SLOW_BATCH = 16
# A shuffle shows within so many batches.
_REREAD = 32
_NOT_APART = (
    "A row's outputs depend on other rows, or on earlier calls. Remove any training=True from the "
    "calls of batch norm, dropout and noise layers, and any state or statistics over the batch. "
    "Mask padding, or give it a fixed length."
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


def check_apart(stage: Stage, outputs: Sequence[tf.Tensor], data: ModelData) -> None:
    """Raises unless a few rows keep their `outputs` in other places, beside others, and alone."""
    ops = ancestors(outputs)
    for op in filter(is_random, nested_ops(ops)):
        raise InputError(
            f"The model holds the random op {op.name!r}. Remove any training=True from the calls "
            "of its layers. If the op is never meant to run, rebuild the model without its layer."
        )
    if stage.carries:
        raise InputError(_NOT_APART)
    few, size = few_rows(stage, data)[:1], tf.nest.flatten(stage.form)[0].shape[0]
    count, weights = one.rows_of(few), _without_zeros(stage, ops)

    def run(places: np.ndarray, shake: Shake = lambda feed: feed) -> list[np.ndarray]:
        feed = {**weights, **feed_of(stage.inputs[:1], one.take_at(few, places))}
        found = sessions.run(stage.session, outputs, shake(feed))
        for z in (z for z in found if np.shape(z)[:1] != places.shape):
            raise InputError(
                f"{len(places)} rows give outputs of shape {np.shape(z)}. Each output must be "
                "dense, and have the rows first. Apply a softmax or sigmoid last, after any "
                "reshape or TimeDistributed."
            )
        return found

    def measure(shake: Shake) -> np.ndarray:
        found: list[np.ndarray] = []
        for places in choices:
            try:
                news = run(places, shake)
            except tf.errors.InvalidArgumentError:  # As for a text with no words, if it is alone.
                news = [z[places] for z in whole]
            found += [_over(z[places], new).ravel() for z, new in zip(whole, news)]
        return np.concatenate(found)

    whole = run(np.arange(count))
    choices = [np.arange(size or count + 1) // 2, *([] if size else np.c_[:count])]
    expected = np.concatenate([z[places].ravel() for places in choices for z in whole])
    if np.isfinite(expected).all() and not agrees(measure, expected, rounding_of(outputs)):
        raise InputError(_NOT_APART)


def few_rows(stage: Stage, data: ModelData) -> one.Batch:
    """From the largest of the first batches. Its shortest and longest rows are among them."""
    batch = max(itertools.islice(filter(one.rows_of, data.batches), _REREAD), key=one.rows_of)
    count, size = one.rows_of(batch), tf.nest.flatten(stage.form)[0].shape[0]
    places = some_places(count, size or min(count, FEW_ROWS))
    lengths = sum(map(_lengths, one.members(batch[0])))
    if np.ptp(lengths):
        places[[0, -1]] = np.argmin(lengths), np.argmax(lengths)
    return one.take_at(batch, places)


def _lengths(part: Any) -> Any:
    """Of each row, if it is of a kind that a model may pad."""
    if isinstance(part, tf.RaggedTensor):
        return part.row_lengths().numpy()
    if isinstance(part, np.ndarray) and part.dtype == object:
        return tf.strings.length(part).numpy().reshape(len(part), -1).sum(1)
    return 0


def _over(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The old, with the new where both have numbers: padding may give them other lengths."""
    both, common = old.astype(float), tuple(map(slice, np.minimum(old.shape, new.shape)))
    both[common] = new[common]
    return both


def _without_zeros(stage: Stage, ops: Sequence[tf.Operation]) -> Feed:
    """The trainable weights. A zero among them could hide how the rows interact."""
    handles = {v.handle.op for v in stage.session.graph.get_collection("trainable_variables")}
    reads = [op.outputs[0] for op in ops if op.type == "ReadVariableOp"]
    reads = [read for read in reads if read.op.inputs[0].op in handles]
    values = sessions.run(stage.session, reads)
    return {t: np.where(v == 0, 0.1, v).astype(v.dtype) for t, v in zip(reads, values)}
