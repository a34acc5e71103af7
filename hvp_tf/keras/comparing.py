"""Compares our trace of a model's loss with the model's own `evaluate`, on a few rows."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.eager.data import feed_of
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import HvpError, InputError, cause
from hvp_tf.keras import batch as one
from hvp_tf.keras.batch import Batch
from hvp_tf.keras.data import ModelData, dataset_of, is_plain, packed
from hvp_tf.keras.losses import ModelLoss
from hvp_tf.keras.models import (
    handles_of,
    has_own_evaluate,
    keras_of,
    overrides,
    stand_ins,
    state_of,
)
from hvp_tf.runtime import sessions
from hvp_tf.runtime.agreement import Shake, agrees, nudged, rounding_of

_WAY_OUT = (
    "It may have its own test_step or evaluate. To measure one of Keras's losses on the model's "
    "outputs, give loss=.... To measure its own, move that into compute_loss, or pass it as a "
    "function to hvp_tf.Hessian."
)


class OtherLossError(InputError):
    """Both losses run, and they differ."""


class Evaluation:
    """The model's own figures, after which all is put back. `loss` is our trace on the `stage`."""

    def __init__(self, losses: ModelLoss, stage: Stage, loss: tf.Tensor, *, training: bool) -> None:
        self._losses, self._stage, self._traced, self._training = losses, stage, loss, training
        # Keras's metric is float32.
        self._rounding = max(rounding_of([loss]), float(np.finfo(np.float32).eps))
        self._has_agreed = False
        self._eager_stand_in = stand_ins(losses.model, losses.loss, eagerly=True)

    def require_same(self, data: ModelData, rows: int) -> None:
        """Raises unless the model gives our loss, on batches of so many `rows`."""
        self._compare(data, rows, "")
        model = self._losses.model
        if self._losses.loss is None and overrides(model, "test_step"):
            # A term of its own may be zero just here, as a penalty is at its anchor.
            with self._stage.putting_back(handles_of(model.trainable_variables)):
                for variable in model.trainable_variables:
                    variable.assign(nudged(np.array(variable)))
                self._compare(data, rows, " and with the weights moved a little")
        self._has_agreed |= not self._is_stock(data)

    def _compare(self, data: ModelData, rows: int, where: str) -> None:
        stage, loss, count = self._stage, self._traced, 2 if self._stage.state else 1
        batches, _ = data.sample(rows, count)
        sizes = list(map(one.rows_of, batches))

        def measure(shake: Shake) -> Any:
            stage.load(shake=shake)
            feeds = [shake(feed_of(stage.inputs, batch)) for batch in batches]
            states = stage.carried(feeds) if stage.state else [{}] * len(feeds)
            found = [sessions.run(stage.session, loss, {**a, **b}) for a, b in zip(feeds, states)]
            return np.average(np.array(found, float), weights=sizes)

        with reporting_data():
            found = measure(lambda feed: feed)
        expected = self.other_than(measure, data, rows, count)
        if expected is not None:
            raise OtherLossError(
                f"On {sum(sizes)} rows{where}, the model's evaluate gives a loss of "
                f"{expected:.6g}, but its call and compute_loss give {found:.6g}. {_WAY_OUT}"
            )

    def other_than(
        self, measure: Callable[[Shake], Any], data: ModelData, rows: int, count: int
    ) -> float | None:
        """The model's own loss, if that is not what we `measure`.

        Once `evaluate` has agreed, its `test_step` alone will do, which spares a dataset's setup.
        An eager `evaluate` is quick. Only a compiled one finds the logits behind a bare softmax.
        """
        model, ways = self._losses.model, [(self._evaluated, True), (self._evaluated, False)]
        if self._is_stock(data) or (self._has_agreed and not has_own_evaluate(model)):
            ways.insert(0, (self._stepped, True))
        for logs_of, eagerly in ways:
            try:
                twin = self._eager_stand_in
                twin = twin if eagerly else stand_ins(model, self._losses.loss, eagerly=False)
                logs = logs_of(twin(), data, rows, count)
                expected = self._loss(logs, data.sample(rows, count)[0], eagerly=eagerly)
            except HvpError:
                raise
            except Exception as error:  # The user's code may raise anything.
                if eagerly:
                    continue
                raise InputError(f"The model's own evaluate fails: {cause(error)}.") from error
            if agrees(measure, expected, self._rounding):
                return None
        return expected

    def _is_stock(self, data: ModelData) -> bool:
        """Whether `evaluate` would do no more than hand these arrays to Keras's own `test_step`."""
        names = ("evaluate", "make_test_function", "test_step")
        is_own = any(overrides(self._losses.model, name) for name in names)
        return not is_own and is_plain(data.given.arrays) and data.given.class_weight is None

    def _stepped(self, twin: Any, data: ModelData, rows: int, count: int) -> dict[str, Any]:
        with self._putting_back():
            twin.reset_metrics()
            return [twin.test_step(packed(batch)) for batch in data.sample(rows, count)[0]][-1]

    def _evaluated(self, twin: Any, data: ModelData, rows: int, count: int) -> dict[str, Any]:
        model, (batches, arguments) = self._losses.model, data.sample(rows, count)
        base, steps = functools.partial(keras_of(model).Model.evaluate, twin), []
        evaluate = twin.evaluate if has_own_evaluate(model) else base
        recorder = keras_of(model).callbacks.Callback()
        recorder.on_test_batch_end = lambda batch, logs=None: steps.append(dict(logs or {}))
        with self._putting_back():
            if data.is_prepared_at_random():
                evaluate, arguments = base, {"x": dataset_of(batches)}
            logs = evaluate(**arguments, verbose=0, return_dict=True, callbacks=[recorder])
        if len(steps) == 1:  # Keras 3 reports 0 for a step that returns its loss and tracks none.
            logs.update(steps[0])
        return logs

    def _loss(self, logs: dict[str, Any], batches: Sequence[Batch], *, eagerly: bool) -> float:
        if _hides_own_loss(self._losses.model, self._losses.loss):
            logs["loss"] = self._called(batches, False, eagerly)
        if "loss" not in logs:
            raise InputError(f"The model's evaluate reports {list(logs)}, and no loss. {_WAY_OUT}")
        loss = float(np.mean(np.float64(logs["loss"])))
        if self._training:  # There is no `evaluate` in training, so this adds the difference.
            trained, plain = (self._called(batches, mode, eagerly) for mode in (True, False))
            loss += trained - plain
        return loss

    def _putting_back(self) -> ContextManager[None]:
        return self._stage.putting_back(state_of(self._losses.model))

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
