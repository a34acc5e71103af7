"""Logs curvature during `fit`."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf2

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.settings import check_count
from hvp_tf.keras import batch as one
from hvp_tf.keras.binding import check_matrix, operator
from hvp_tf.keras.comparing import reporting_data
from hvp_tf.keras.data import Given, ModelData, as_data
from hvp_tf.keras.models import build, check_model
from hvp_tf.spectrum.hook import Meter, summary_of

# Before 2.6, Keras is part of TensorFlow. After it, tf.keras may lead to a package that is absent.
_keras: Any = importlib.import_module("keras") if compat.HAS_KERAS_APART else tf.keras


class CurvatureCallback(_keras.callbacks.Callback):
    """Adds sharpness, trace and trace_error to an epoch's logs, and so to the History.

    Sharpness is the largest eigenvalue. The values are measured after the first epoch and then at
    intervals of `every_epochs`, and are NaN in other epochs. With a `log_dir`, they also go to
    TensorBoard. `trace=False` measures the sharpness alone. The other options are those of `bind`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        loss: Any = None,
        batch_size: int | None = None,
        matrix: str = "hessian",
        training: bool = False,
        log_dir: Any = None,
        every_epochs: int = 1,
        trace: bool = True,
        products: int = 30,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_matrix(matrix)
        check_count(every_epochs, "every_epochs", least=1)
        self._given = Given(as_data(x, y), sample_weight, class_weight, batch_size)
        self._data: ModelData | None = None
        self._options: dict[str, Any] = {"loss": loss, "matrix": matrix, "training": training}
        self._folder = None if log_dir is None else os.fspath(log_dir)
        self._every, self._meter = every_epochs, Meter(trace, products, seed)

    def on_train_begin(self, logs: Any = None) -> None:
        """Takes one product, so that what is wrong with the data shows before any training."""
        model = self.model
        check_model(model)
        if not self._data or self._data.model is not model:  # A generator can be read only once.
            self._data = ModelData(model, self._given)
        if not model.built:
            build(model, one.as_tensors(self._data.sample(self._given.batch_size or 32)[0][0][0]))
        self._curvature = operator(model, **self._options)
        with reporting_data():
            bound = self._curvature.bind(self._data)
            bound @ np.ones(bound.shape[0])
        self._writer: Any = None
        self._epochs = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures, self._epochs = {}, self._epochs + 1
        if (self._epochs - 1) % self._every == 0:
            bound = self._curvature.bind(self._data)
            figures = self._meter.measure(bound, f"after epoch {epoch + 1}")
        if logs is not None:
            logs.update({name: figures.get(name, math.nan) for name in self._meter.names})
        if figures and self._folder:
            self._writer = self._writer or tf2.summary.create_file_writer(self._folder)
            with self._writer.as_default():
                tf2.summary.experimental.write_raw_pb(
                    summary_of(figures).SerializeToString(), epoch
                )
            self._writer.flush()

    # tf-keras asks this of a callback, whose base may be Keras 3's.
    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks
