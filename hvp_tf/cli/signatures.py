"""A loss from a TensorFlow 2 SavedModel: an output of a signature, or Keras's loss of one."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Callable, Mapping

import numpy as np
import tensorflow.compat.v2 as tf2

from hvp_tf import compat
from hvp_tf.checkpoint_files import plain_folder
from hvp_tf.cli import sources
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.export.loading import UNREADABLE
from hvp_tf.runtime.cutting import FEW_ROWS
from hvp_tf.runtime.feeds import checked_array

NAME_A_LOSS = "Name one of Keras's, as in --loss=sparse_categorical_crossentropy."
_LOGITS = "_from_logits"


def keras_loss(name: str) -> Callable[..., tf.Tensor]:
    """A function of the targets and the outputs. A cross-entropy's name may end in _from_logits."""
    plain = name[: -len(_LOGITS)] if name.endswith(f"crossentropy{_LOGITS}") else name
    try:
        keras = importlib.import_module("keras") if compat.HAS_KERAS_APART else tf.keras
        loss = keras.losses.get(plain)
    except ValueError:
        raise InputError(f"There is no loss {name!r}. {NAME_A_LOSS}") from None
    options = {} if plain == name else {"from_logits": True}
    return lambda y, outputs: loss(y, outputs, **options)


def check_outputs(name: str, outputs: Any) -> None:
    """A cross entropy clips what is no probability, and so measures something else unseen."""
    if name.endswith("crossentropy"):
        for values in map(np.float64, tf.nest.flatten(outputs)):
            if values.size and (values.min() < 0 or values.max() > 1):
                raise InputError(
                    f"--loss={name} takes probabilities, but the model gives numbers from "
                    f"{values.min():.3g} to {values.max():.3g}. For logits, use "
                    f"--loss={name}{_LOGITS}."
                )


def loss_of(
    source: sources.Source, name: str | None, data: Mapping[str, np.ndarray]
) -> tuple[Callable[..., tf.Tensor], list[tf.Variable], tuple[Any, Any], list[str]]:
    """The loss, its variables, its arguments for all the rows, and the arrays that those hold."""
    ends = sources.signature_ends(source.meta_graph, "outputs")
    default = [each for each in ends if "/" not in each]
    if not name or (name not in ends and len(default) != 1):
        raise InputError(
            f"Give --loss: one of the outputs {list(ends)} that is a loss. For a model with one "
            f"output, and an array y of targets: {NAME_A_LOSS}"
        )
    compare = None if name in ends else keras_loss(name)
    signature, output, _ = ends[default[0] if compare else name]
    try:
        with plain_folder(str(source.file.parent)) as folder:
            model = tf2.saved_model.load(folder, list(source.meta_graph.meta_info_def.tags))
    except (*UNREADABLE, OSError) as error:
        sources.check_values(str(source.file.parent / "variables" / "variables"))
        raise InputError(f"TensorFlow cannot load {source.file.parent} ({cause(error)}).") from None
    specs = model.signatures[signature].structured_input_signature[1]
    names = {each: "x" if len(specs) == 1 and each not in data else each for each in specs}
    used = [*names.values(), *"y"[: bool(compare)]]
    missing = [each for each in used if each not in data]
    if missing:
        raise InputError(
            f"The loss needs the arrays {missing}, and --data has {list(data) or 'nothing'}. Save "
            "them under those names."
        )

    def loss(x: dict[str, tf.Tensor], y: Any) -> tf.Tensor:
        x = {each: tf.cast(x[each], specs[each].dtype) for each in specs}
        result = model.signatures[signature](**x)[output]  # The model keeps its variables alive.
        return tf.reduce_mean(compare(y, result)) if compare else result

    variables = [v for v in model.signatures[signature].trainable_variables if v.dtype.is_floating]
    if not variables:
        raise InputError(f"The signature {signature} uses no trainable variable.")
    x = {n: checked_array(data[names[n]], n, specs[n].dtype, tf.TensorShape(None)) for n in specs}
    if compare:
        few = {
            n: tf.constant(x[n][:FEW_ROWS] if x[n].ndim else x[n], specs[n].dtype) for n in specs
        }
        with contextlib.suppress(tf.errors.OpError, TypeError):  # Its use will tell.
            check_outputs(name, model.signatures[signature](**few)[output].numpy())
    return loss, variables, (x, data["y"] if compare else None), used
