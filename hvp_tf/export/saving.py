"""Freezes, encodes, writes and tests an export."""

from __future__ import annotations

import pathlib
from typing import Any, Container, Mapping

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.export import formats, graph_defs, loading, writing
from hvp_tf.export.ends import Ends, ExportError
from hvp_tf.export.freezing import Frozen
from hvp_tf.export.paths import as_path
from hvp_tf.export.runtimes import GraphModel, Model
from hvp_tf.graph.settings import check_number
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import Feed, prepare

# The size of each free axis in made-up inputs. TensorFlow 1.15's converter assumes 1.
_MADE_UP_SIZE = 3


def save(
    path: Any,
    inputs: Mapping[str, tf.Tensor],
    outputs: Mapping[str, tf.Tensor],
    *,
    session: Any = None,
    format: str | None = None,
    constants: Mapping[Any, Any] | None = None,
    samples: Mapping[Any, Any] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Exports the ops that compute `outputs` from `inputs`, with the variables' current values.

    `constants` gives values for other placeholders, such as a training switch. The new file must
    load before it replaces an older one. If you give `samples`, an array for each input, the file's
    outputs must also match the session's. The allowed error is `tolerance` times the output's
    largest magnitude, or times 1 if that is more.
    """
    path = as_path(path)
    if path.name == loading.SAVED_MODEL:  # Any other format would spoil the folder that it lies in.
        path, format = path.parent, format or "saved_model"
    ends, format = Ends.checked(inputs, outputs), formats.choose(path, format)
    check_number(tolerance, "tolerance")
    session = sessions.resolve(session, ends.graph)
    writing.check_target(path, as_folder=format == "saved_model")
    feed = None if samples is None else sample_feed(ends, samples)
    frozen = Frozen(ends, _constant_feed(ends, constants or {}), session)
    with writing.reported(path):  # A converter works on temporary files.
        content = formats.encode(frozen.graph_def, ends, format, path)

    with writing.staged(path, content, as_folder=format == "saved_model") as draft:
        model = _reopen(draft, ends, format)
        trial: Any
        if feed is not None:
            arrays = {name: feed[tensor] for name, tensor in ends.inputs.items()}
            trial = arrays, frozen.expected(feed)
        else:
            # A converter rewrites every op, so its work is never taken on trust.
            trial = _made_up(frozen.graph_def, ends) if format in formats.CONVERTED else None
        if trial:
            arrays, expected = trial
            _compare(model, arrays, expected, frozen.random_outputs, tolerance)


def sample_feed(ends: Ends, samples: Mapping[Any, Any]) -> Feed:
    if not isinstance(samples, Mapping):
        raise InputTypeError(
            f"samples must be a dict with a value for each input, got {samples!r}."
        )
    named = {ends.inputs.get(k, k) if isinstance(k, str) else k: v for k, v in samples.items()}
    feed = prepare(named, ends.graph)
    missing = [name for name, tensor in ends.inputs.items() if tensor not in feed]
    if missing or len(feed) > len(ends.inputs):
        raise InputError(f"samples must have a value for each of {list(ends.inputs)}, and no more.")
    return feed


def _constant_feed(ends: Ends, constants: Mapping[Any, Any]) -> Feed:
    feed = prepare(constants, ends.graph)
    for tensor in feed:
        if not isinstance(tensor, tf.Tensor):
            raise InputTypeError(f"The keys of constants must be tensors, got {tensor!r}.")
        if any(tensor is each for each in ends.inputs.values()):
            raise InputError(f"{tensor.name} is both an input and a constant. Choose one.")
    return feed


def _reopen(draft: pathlib.Path, ends: Ends, format: str) -> Model:
    try:
        model = loading.load(draft)
    except ExportError as error:
        raise ExportError(
            f"The {format} export was not written, as it does not load: {error}"
        ) from None
    if set(model.outputs) != set(ends.outputs) or not set(model.inputs) <= set(ends.inputs):
        raise ExportError(
            f"The {format} export would have the inputs {list(model.inputs)} and the outputs "
            f"{list(model.outputs)}. See that no output is an input, a constant or another output."
        )
    return model


def _made_up(graph_def: tf.GraphDef, ends: Ends) -> Any:
    """Inputs, and the frozen graph's outputs for them; or None if it cannot run them."""
    random, arrays = np.random.RandomState(0), {}
    for name, tensor in ends.inputs.items():
        if tensor.shape.rank is None or tensor.dtype == tf.string:
            return None
        shape = [_MADE_UP_SIZE if size is None else size for size in tensor.shape.as_list()]
        values = random.uniform(0.1, 1.0 if tensor.dtype.is_floating else 2.0, shape)
        arrays[name] = np.asarray(values, tensor.dtype.as_numpy_dtype)
    with tf.Session(graph=graph_defs.imported(graph_def)) as session:
        names = ({name: f"{name}:0" for name in each} for each in (ends.inputs, ends.outputs))
        try:
            return arrays, GraphModel("frozen", session, *names)(**arrays)
        except tf.errors.OpError:
            return None


def _compare(
    model: Model,
    arrays: dict[str, Any],
    expected: Mapping[str, Any],
    random: Container[str],
    tolerance: float,
) -> None:
    way_out = "Nothing was written. Give the inputs fixed shapes, or choose another format."
    try:
        found = model(**{name: arrays[name] for name in model.inputs})
    except Exception as error:  # Each runtime has errors of its own.
        kind = "" if isinstance(error, HvpError) else f"{type(error).__name__}: "
        raise ExportError(f"The {model.format} export fails. {kind}{error} {way_out}") from None
    for name, value in found.items():
        truth = np.asarray(expected[name])
        if value.shape != truth.shape:
            problem = f"has shape {value.shape}, not {truth.shape}. {way_out}"
        elif name in random or _agree(value, truth, tolerance):
            continue
        elif truth.dtype.kind in "fc":
            problem = (
                f"is off by {np.abs(value - truth).max():.2g}. Nothing was written. If that is "
                "only rounding, raise the tolerance; if not, choose another format."
            )
        else:
            problem = f"has other values. {way_out}"
        raise ExportError(f"In the {model.format} export, {name!r} {problem}")


def _agree(value: np.ndarray, truth: np.ndarray, tolerance: float) -> bool:
    if truth.dtype.kind not in "fc":
        return bool(np.array_equal(value, truth))
    size = np.abs(truth[np.isfinite(truth)]).max(initial=1.0)
    return bool(np.allclose(value, truth, rtol=0, atol=tolerance * size, equal_nan=True))
