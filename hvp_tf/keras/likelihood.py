"""The negative log-likelihood that a model's loss stands for: a sum, with no penalties."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from scipy.special import expit, softmax

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.walk import ancestors
from hvp_tf.keras.models import keras_of, overrides, without_cudnn
from hvp_tf.keras.outputs import logits_of

# From logits to probabilities. A Gaussian has none.
_LINKS = {
    "mean_squared_error": None,
    "binary_crossentropy": expit,
    "categorical_crossentropy": functools.partial(softmax, axis=-1),
    "sparse_categorical_crossentropy": functools.partial(softmax, axis=-1),
}
_OWN_WAYS = ("compute_loss", "predict_step", "test_step")
NO_LOGITS = (
    "The model's output is not the one softmax or sigmoid that its loss expects. Pass a loss= with "
    "from_logits=True if it gives logits, and False if it gives probabilities. A mixture of "
    "probabilities has no logits, so apply Laplace to each of its members."
)


class Fit(NamedTuple):
    # A classifier's logits.
    output: tf.Tensor
    loss: tf.Tensor
    # Negative if a weight or a label is out of range.
    margin: tf.Tensor
    predicted: tf.Tensor


class Likelihood:
    """A Gaussian's is half the sum of squares, as for a noise of 1."""

    def __init__(self, model: Any, loss: Any) -> None:
        keras = keras_of(model)
        for name in (name for name in _OWN_WAYS if loss is None and overrides(model, name)):
            raise InputError(
                f"The model has its own {name}, which Laplace does not run. If its call takes the "
                'data as they are, name the likelihood, as in loss="mse".'
            )
        loss = tf.nest.flatten(getattr(model, "loss", None) if loss is None else loss)
        with contextlib.suppress(ValueError):  # An unknown name is refused below.
            loss = keras.losses.get(loss[0]) if len(loss) == 1 else None
        loss = None if isinstance(loss, type) else loss
        is_stock = type(loss).__module__.startswith(f"{keras.__name__}.")
        function: Any = getattr(loss, "fn", None) if is_stock else loss
        self._name = next((n for n in _LINKS if function == keras.losses.get(n)), "")
        config = loss.get_config() if hasattr(loss, "get_config") else {}
        if not self._name or config.get("axis", -1) != -1:
            raise InputError(
                "Laplace needs one loss that is a likelihood: Keras's mean squared error, or "
                'a cross entropy on the last axis. Compile with one, or give it, as loss="mse".'
            )
        self._model, self.link = model, _LINKS[self._name]
        self.is_squashed = bool(self.link and not config.get("from_logits"))
        # Keras would clip the probabilities, wherever it does not find the logits itself.
        options = {"from_logits": True} if self.link else {}
        self._call = functools.partial(function, **options)
        if config:
            self._call = loss.from_config({**config, **options}).call

    def __call__(self, x: Any, y: Any, weights: Any) -> Fit:
        with without_cudnn(self._model):
            predicted, *others = tf.nest.flatten(self._model(x, training=False))
        y, *more = tf.nest.flatten(y)
        if others or more or y is None or not isinstance(predicted, tf.Tensor):
            raise InputError("Laplace needs one array of targets, and one dense output.")
        if predicted.shape.rank is None:
            raise InputError("The output's rank is unknown. Give any tf.squeeze its axis.")
        logits = logits_of(predicted, is_squashed=self.is_squashed) if self.link else None
        if logits is None and self.is_squashed:
            raise InputError(NO_LOGITS)
        output = result = predicted if logits is None else logits
        output = tf.cast(output, tf.float32) if output.dtype.size == 2 else output
        output = output[:, None] if output.shape.rank == 1 else output
        if "sparse" not in self._name:
            y = tf.cast(y, output.dtype)
            y = y[..., None] if y.shape.rank < output.shape.rank else y
            if not y.shape.is_compatible_with(output.shape):
                raise InputError(
                    f"The targets have shape {y.shape}, and the outputs {output.shape}. They must "
                    "be equal. For class numbers, use the sparse cross entropy."
                )
            y = tf.ensure_shape(y, output.shape)  # Broadcast, it would count other observations.
        terms = self._call(y, output)
        margins, least = tf.zeros_like(terms), []
        if self.link and "sparse" not in self._name:
            margins = tf.reduce_min(tf.minimum(y, 1 - y) if self.link is expit else y, -1)
        if "categorical" not in self._name:  # Keras takes the mean over the last axis.
            terms *= tf.cast(tf.shape(output)[-1], terms.dtype) / (1 if self.link else 2)
        for factor in (*tf.nest.flatten(weights), compat.keras_mask(predicted)):
            if factor is not None:
                factor = tf.squeeze(factor, -1) if factor.shape.rank > terms.shape.rank else factor
                axes = (..., *[None] * (terms.shape.rank - factor.shape.rank))
                factor = tf.cast(factor, terms.dtype)[axes]
                terms, margins = terms * factor, margins * factor
                least.append(tf.reduce_min(factor))
        if result.op not in ancestors([terms]):  # Keras has looked behind a softmax.
            raise InputError(NO_LOGITS)
        return Fit(
            result, tf.reduce_sum(terms), tf.reduce_min([tf.reduce_min(margins), *least]), predicted
        )
