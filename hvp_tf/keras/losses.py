"""A model's loss, as functions of a batch."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.walk import ancestors, distinct, frontier


class ModelLoss:
    """Keras computes it, so masks, weights and overrides of `compute_loss` all count."""

    def __init__(self, model: Any, loss: Any, *, training: bool) -> None:
        self._model, self._training = model, training
        keras = importlib.import_module(package_of(model))
        self._judge = model
        if loss is not None:  # Compiling the model itself would reset its optimizer.
            self._judge = keras.Model()
            self._judge.output_names = getattr(model, "output_names", None)
            self._judge.compile(loss=loss)
        elif _overrides(model, keras, "train_step") and not (
            getattr(model, "loss", None) or _overrides(model, keras, "compute_loss")
        ):
            raise InputError(
                "The model has no compiled loss, and may compute one in its own train_step. Give "
                "loss=..., or pass that loss as a function to hvp_tf.Hessian."
            )

    def total(self, x: Any, y: Any = None, sample_weight: Any = None) -> tf.Tensor:
        return self._loss(x, y, self._predict(x), sample_weight)

    def with_outputs(self, x: Any, y: Any = None, sample_weight: Any = None) -> list[Any]:
        """The loss, and the outputs as it reads them: Keras takes a softmax's logits."""
        predicted = self._predict(x)
        loss, ends = self._loss(x, y, predicted, sample_weight), tf.nest.flatten(predicted)
        network = set(ancestors(ends))
        read = frontier([loss], lambda tensor: tensor.op in network)
        choices = distinct(t for end in ends for t in (end, *_logits(end)))
        return [loss, [t for t in choices if any(t is each for each in read)] or ends]

    def of_each_row(self, x: Any, y: Any = None, sample_weight: Any = None) -> tf.Tensor:
        """Keras reduces inside `compute_loss`, so that is given one row after another."""
        predicted = self._predict(x)
        dtype = self._loss(x, y, predicted, sample_weight).dtype  # It builds its metrics here.
        whole = (x, y, predicted, sample_weight)
        tensors = distinct(
            each
            for tensor in tf.nest.flatten(whole)
            if tensor is not None
            for each in (tensor, *compat.keras_notes(tensor).values())
        )

        def loss_of(parts: list[tf.Tensor]) -> tf.Tensor:
            rows = {id(tensor): part[None] for tensor, part in zip(tensors, parts)}
            for tensor in tensors:
                for name, note in compat.keras_notes(tensor).items():
                    setattr(rows[id(tensor)], name, rows[id(note)])
            return self._loss(*tf.nest.map_structure(lambda tensor: rows.get(id(tensor)), whole))

        return tf.map_fn(loss_of, tensors, fn_output_signature=tf.TensorSpec([], dtype))

    def _predict(self, x: Any) -> Any:
        return self._model(x, training=self._training)

    def _loss(self, x: Any, y: Any, predicted: Any, sample_weight: Any) -> tf.Tensor:
        judge, extra = self._judge, self._model.losses
        is_plain = not _overrides(judge, importlib.import_module(package_of(judge)), "compute_loss")
        if is_plain and not getattr(judge, "loss", None):
            if not extra or y is not None:
                raise InputError("The model has no loss. Compile it with one, or give loss=....")
            return _total(extra)
        if is_plain and y is None:
            raise InputError("The loss needs targets. Give y, or batches that are tuples (x, y).")
        takes_mode = "training" in inspect.signature(judge.compute_loss).parameters
        mode = {"training": self._training} if takes_mode else {}
        loss = judge.compute_loss(x, y, predicted, sample_weight, **mode)
        return loss if judge is self._model else _total([loss, *extra])


def package_of(model: Any) -> str:
    """The name under which its Keras is imported."""
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next((name for name in packages if name == "tf_keras"), "keras")


def _overrides(model: Any, keras: Any, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def _logits(output: tf.Tensor) -> list[tf.Tensor]:
    notes = [note for note in compat.keras_notes(output).values() if note.dtype.is_floating]
    return notes or ([output.op.inputs[0]] if output.op.type in ("Softmax", "Sigmoid") else [])


def _total(losses: list[Any]) -> tf.Tensor:
    dtype = tf.float64 if any(each.dtype == tf.float64 for each in losses) else tf.float32
    return tf.add_n([tf.reduce_sum(tf.cast(each, dtype)) for each in losses])
