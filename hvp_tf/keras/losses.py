"""A model's loss, as a function of a batch."""

from __future__ import annotations

import inspect
from typing import Any

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.keras.models import overrides, stand_ins, without_cudnn


class ModelLoss:
    """Keras computes it, so masks, weights and overrides of `compute_loss` all count."""

    def __init__(self, model: Any, loss: Any) -> None:
        self.model, self.loss = model, loss
        self._is_plain = loss is not None or not overrides(model, "compute_loss")
        self._is_compiled = loss is not None or bool(getattr(model, "loss", None))
        if overrides(model, "train_step") and self._is_plain and not self._is_compiled:
            raise InputError(
                "The model has no compiled loss, and may compute one in its own train_step. Give "
                "loss=..., or pass that loss as a function to hvp_tf.Hessian."
            )
        self._twin = stand_ins(model, loss, eagerly=True)()

    def __call__(self, x: Any, y: Any, sample_weight: Any, *, training: bool) -> list[Any]:
        """The loss, and the model's outputs."""
        with without_cudnn(self.model):
            predicted = self.model(x, training=training)
        if self._is_plain and not self._is_compiled and (y is not None or not self.model.losses):
            raise InputError("The model has no loss. Compile it with one, or give loss=....")
        if self._is_plain and self._is_compiled and y is None:
            raise InputError("The loss needs targets. Give y, or batches that are tuples (x, y).")
        compute = self._twin.compute_loss
        mode = {"training": training} if "training" in inspect.signature(compute).parameters else {}
        loss = tf.convert_to_tensor(compute(x, y, predicted, sample_weight, **mode))
        return [_reported(loss), predicted]


def _reported(loss: tf.Tensor) -> tf.Tensor:
    """Of a loss that is not reduced, `evaluate` reports the mean."""
    return loss if loss.shape.rank == 0 else tf.reduce_mean(loss)
