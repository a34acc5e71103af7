"""Matches a file's arrays to a graph's placeholders, by name."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.walk import ancestors, descendants
from hvp_tf.runtime.feeds import Feed, prepare

_BROADCASTING = ("Add", "AddV2", "Mul", "RealDiv", "SquaredDifference", "Sub")


def match(arrays: Iterable[str], placeholders: Sequence[tf.Operation]) -> dict[str, Any]:
    """The placeholder's tensor for each array that names one: in full, or by its last parts."""
    matched: dict[str, tf.Tensor] = {}
    for given in arrays:
        name = given[: -len(":0")] if given.endswith(":0") else given
        choices = [op for op in placeholders if op.name == name]
        choices = choices or [op for op in placeholders if op.name.endswith(f"/{name}")]
        if len(choices) > 1:
            raise InputError(
                f"The array {given!r} could be for any of {[op.name for op in choices]}. Save it "
                "under the full name."
            )
        for op in choices:
            rivals = [other for other, tensor in matched.items() if tensor.op is op]
            if rivals:
                raise InputError(f"The arrays {[*rivals, given]} are all for {op.name}. Keep one.")
            matched[given] = op.outputs[0]
    return matched


def cut(feed: Feed, size: int | None, graph: tf.Graph) -> tuple[list[Feed], list[int]]:
    """`feed` in batches, and their rows. An array with no batch axis goes into each whole."""
    if size is None:
        return [prepare(feed, graph)], [1]
    rows = {
        tensor: len(value)
        for tensor, value in feed.items()
        if np.ndim(value) and tensor.shape[:1].is_compatible_with([size])
    }
    if len(set(rows.values())) != 1:
        sizes = {tensor.op.name: count for tensor, count in rows.items()}
        raise InputError(
            f"--batch_size needs arrays with equally many rows, but they have {sizes}."
        )
    total = max(rows.values())
    starts = range(0, total, size)
    batches = [{t: v[i : i + size] if t in rows else v for t, v in feed.items()} for i in starts]
    return [prepare(batch, graph) for batch in batches], [min(size, total - i) for i in starts]


def suspects(arrays: Mapping[str, np.ndarray]) -> str:
    """A sentence for each array that can make a loss NaN."""
    empty = [name for name, array in arrays.items() if not array.size]
    floats = {name: array for name, array in arrays.items() if array.dtype.kind in "fc"}
    broken = [name for name, array in floats.items() if not np.isfinite(array).all()]
    return "".join(f" The array {name} is empty." for name in empty) + "".join(
        f" The array {name} has numbers that are not finite." for name in broken
    )


def crossed(names: dict[str, tf.Tensor], ops: Sequence[tf.Operation], batch: Feed) -> str | None:
    """A warning, if a column of N rows meets a vector of N: TensorFlow makes them N×N."""
    shapeless = {tensor.op: name for name, tensor in names.items() if tensor.shape.rank is None}
    after = descendants(shapeless, ops)
    for op in (op for op in ops if op in after and op.type in _BROADCASTING):
        if op.outputs[0].shape.rank is None and not compat.is_in_context(op):
            shapes = tf.get_default_session().run([tf.shape(each) for each in op.inputs], batch)
            vector, column = sorted(map(tuple, shapes), key=len)
            if len(vector) == 1 and vector != (1,) and column == (*vector, 1):
                name = next(shapeless[each] for each in ancestors(op.inputs) if each in shapeless)
                return (
                    f"Warning: at {op.name}, the array {name} makes {vector[0]} rows into "
                    f"{vector[0]}×{vector[0]}, since one side has a last axis of 1. Unless that is "
                    "meant, save the array with or without that axis, as the other side has it."
                )
    return None
