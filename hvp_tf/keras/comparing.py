"""Compares our trace of a model's loss with the model's own `evaluate`, on a few rows."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, cause
from hvp_tf.keras import batch as one
from hvp_tf.keras.batch import Batch
from hvp_tf.keras.data import ModelData, dataset_of
from hvp_tf.keras.losses import ModelLoss
from hvp_tf.keras.models import (
    handles_of,
    has_own_evaluate,
    keras_of,
    overrides,
    stand_in,
    state_of,
)
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake, agrees, nudged, rounding_of
from hvp_tf.runtime.eager.stage import Stage
from hvp_tf.runtime.feeds import Feed

_WAY_OUT = (
    "It may have its own test_step or evaluate. To measure one of Keras's losses on the model's "
    "outputs, give loss=.... To measure its own, move that into compute_loss, or pass it as a "
    "function to hvp_tf.Hessian."
)


class OtherLossError(InputError):
    """Both losses run, and they differ."""


class Evaluation:
    """The model's own figures, after which all is put back."""

    def __init__(self, losses: ModelLoss, data: ModelData, stage: Stage, *, training: bool) -> None:
        self._losses, self._data, self._stage, self._training = losses, data, stage, training
        self._putting_back = functools.partial(stage.putting_back, state_of(losses.model))

    def require_same(self, loss: tf.Tensor, rows: int, count: int) -> None:
        """Raises unless it gives our `loss`, on `count` batches of so many `rows`."""
        self._compare(loss, rows, count, "")
        model = self._losses.model
        if self._losses.loss is None and overrides(model, "test_step"):
            # A term of its own may be zero just here, as a penalty is at its anchor.
            with self._stage.putting_back(handles_of(model.trainable_variables)):
                for variable in model.trainable_variables:
                    variable.assign(nudged(np.array(variable)))
                self._compare(loss, rows, count, " and with the weights moved a little")

    def _compare(self, loss: tf.Tensor, rows: int, count: int, where: str) -> None:
        stage, (batches, _) = self._stage, self._data.sample(rows, count)
        sizes = list(map(one.rows_of, batches))

        def measure(shake: Shake) -> Any:
            stage.load(shake=shake)
            feeds = [shake(feed_of(stage, batch)) for batch in batches]
            states = stage.carried(feeds) if stage.state else [{}] * len(feeds)
            found = [sessions.run(stage.session, loss, {**a, **b}) for a, b in zip(feeds, states)]
            return np.average(np.array(found, float), weights=sizes)

        with reporting_data():
            found = measure(lambda feed: feed)
        expected = self.other_than(measure, loss, rows, count)
        if expected is not None:
            raise OtherLossError(
                f"On {sum(sizes)} rows{where}, the model's evaluate gives a loss of "
                f"{expected:.6g}, but its call and compute_loss give {found:.6g}. {_WAY_OUT}"
            )

    def other_than(
        self, measure: Callable[[Shake], Any], loss: tf.Tensor, rows: int, count: int
    ) -> float | None:
        """The model's own loss, if that is not what we `measure`.

        An eager `evaluate` is quick. Only a compiled one finds the logits behind a bare softmax.
        """
        rounding = max(
            rounding_of([loss]), float(np.finfo(np.float32).eps)
        )  # That of Keras's metric.
        for eagerly in (True, False):
            try:
                expected = self._loss(rows, count, eagerly=eagerly)
            except HvpError:
                raise
            except Exception as error:  # The user's code may raise anything.
                if eagerly:
                    continue
                raise InputError(f"The model's own evaluate fails: {cause(error)}.") from error
            if agrees(measure, expected, rounding):
                return None
        return expected

    def _loss(self, rows: int, count: int, *, eagerly: bool) -> float:
        model, (batches, arguments) = self._losses.model, self._data.sample(rows, count)
        twin = stand_in(model, self._losses.loss, eagerly=eagerly)
        base, steps = functools.partial(keras_of(model).Model.evaluate, twin), []
        evaluate = twin.evaluate if has_own_evaluate(model) else base
        recorder = keras_of(model).callbacks.Callback()
        recorder.on_test_batch_end = lambda batch, logs=None: steps.append(dict(logs or {}))
        with self._putting_back():
            if self._data.is_prepared_at_random():
                evaluate, arguments = base, {"x": dataset_of(batches)}
            logs = evaluate(**arguments, verbose=0, return_dict=True, callbacks=[recorder])
        if len(steps) == 1:  # Keras 3 reports 0 for a step that returns its loss and tracks none.
            logs.update(steps[0])
        if _hides_own_loss(model, self._losses.loss):
            logs["loss"] = self._called(batches, False, eagerly)
        if "loss" not in logs:
            raise InputError(f"The model's evaluate reports {list(logs)}, and no loss. {_WAY_OUT}")
        loss = float(np.mean(np.float64(logs["loss"])))
        if self._training:  # There is no `evaluate` in training, so this adds the difference.
            trained, plain = (self._called(batches, mode, eagerly) for mode in (True, False))
            loss += trained - plain
        return loss

    def _called(self, batches: Sequence[Batch], training: bool, eagerly: bool) -> float:
        def call(*batch: Any) -> tf.Tensor:
            return self._losses(*batch, training=training)[0]

        with self._putting_back():
            run = call if eagerly else tf.function(call)
            found = [float(run(*one.as_tensors(batch))) for batch in batches]
        return float(np.average(found, weights=list(map(one.rows_of, batches))))


def _hides_own_loss(model: Any, loss: Any) -> bool:
    """Before Keras 3, `evaluate` drops what `compute_loss` returns, though `fit` lowers that."""
    is_older = "compiled_loss" in vars(model)
    has_own = loss is None and overrides(model, "compute_loss")
    return is_older and has_own and not overrides(model, "test_step")


@contextlib.contextmanager
def reporting_data() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        raise InputError(f"The loss does not run on these data: {cause(error)}.") from error


def feed_of(stage: Stage, batch: Batch) -> Feed:
    inputs = tf.nest.flatten(stage.inputs, expand_composites=True)
    return dict(zip((each for each in inputs if each is not None), one.arrays_of(batch)))
