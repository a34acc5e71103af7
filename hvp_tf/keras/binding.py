"""A model and its data, as a bound operator."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any, Iterable

from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.errors import InputError
from hvp_tf.keras import batch as one
from hvp_tf.keras.comparing import OtherLossError, reporting_data
from hvp_tf.keras.data import Given, ModelData
from hvp_tf.keras.losses import ModelLoss
from hvp_tf.keras.models import Weights, check_model, fixed_rows
from hvp_tf.keras.traced import TracedModel
from hvp_tf.runtime.cutting import FEW_ROWS
from hvp_tf.runtime.eager.captures import Captures
from hvp_tf.runtime.params import FlatParams

MATRICES = ("hessian", "gauss_newton", "empirical_fisher")

# A call leaves its losses in the layers, which models may share.
_TURN = threading.RLock()
_LOSS_NAMES = ("loss", "compute_loss", "_compile_loss", "compiled_loss")
# Keras's default batch size, and the most rows that we put in a batch whose size must be known.
_USUAL_ROWS = 32
_MOST_FIXED_ROWS = 1024


def bind(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    class_weight: Any = None,
    loss: Any = None,
    batch_size: int | None = None,
    matrix: str = "hessian",
    training: bool = False,
) -> LinearOperator:
    """One fixed matrix over `model.trainable_variables`, as a SciPy operator.

    The data are as for `model.evaluate`, and `class_weight` is as for `fit`. The loss is the one
    that `evaluate` reports for all the rows in one batch, whatever the `batch_size`; where ours
    differs from it on a few rows, this raises. `loss` replaces the compiled one. `matrix` is
    "hessian", "gauss_newton" or "empirical_fisher". The model is left exactly as it is.
    """
    check_matrix(matrix)
    check_model(model)
    check_built(model)
    data = ModelData(model, Given(x, y, sample_weight, class_weight, batch_size))
    return ModelCurvature(model, data, loss=loss, matrix=matrix, training=training).bind()


class ModelCurvature:
    """Binds one model's data again and again. It traces anew if the model's settings change."""

    def __init__(self, model: Any, data: ModelData, *, loss: Any, **options: Any) -> None:
        self._model, self._data, self._loss, self._options = model, data, loss, options
        self._known: tuple[Captures, Weights, TracedModel] | None = None

    def bind(self, variables: Iterable[Any] | None = None) -> LinearOperator:
        with _TURN, compat.outside_strategy():
            if not self._known or self._known[0].changes()[0]:
                captures = Captures([self._model, self._loss], _LOSS_NAMES)
                params = Weights(self._model)
                self._known = captures, params, self._traced(params)
                captures.settle()
            _, params, traced = self._known
            with reporting_data():
                operator, batches = traced.on_data()
                if variables is not None:
                    params = Weights(self._model, variables)
                    operator = operator.block(traced.stage.twins(params))
                bound = operator.bind(batches, traced.stage.session)
        bound.params = params
        return bound

    def some_outputs(self) -> Any:
        """The model's, for a few rows. `bind` comes first."""
        assert self._known
        return self._known[2].some_outputs()

    def _traced(self, params: FlatParams) -> TracedModel:
        losses, errors = ModelLoss(self._model, self._loss), []

        def trace(size: int | None) -> TracedModel:
            return TracedModel(losses, params, self._data, size, **self._options)

        for size in self._sizes():
            try:
                return trace(size)
            except InputError as error:
                errors.append(error)
            if size is None and isinstance(errors[0], OtherLossError):
                # Unless a known number of rows mends it, there is no need to try a large one.
                trace(min(FEW_ROWS, next(filter(None, self._data.rows))))
        raise errors[0]

    def _sizes(self) -> list[int | None]:
        """The numbers of rows to trace for, until one serves. None leaves it open."""
        data, state = self._data, fixed_rows(self._model)
        common, asked = functools.reduce(math.gcd, data.rows), data.given.batch_size
        if state:
            if common % state or (asked or state) != state:
                raise InputError(
                    f"The model keeps a state for {state} rows, so each batch must have that many. "
                    f"Give a multiple of {state} rows, and leave out batch_size."
                )
            return [state]
        most = min(common, asked or _MOST_FIXED_ROWS)
        largest = next(size for size in range(most, 0, -1) if common % size == 0)
        declared = [tensor.shape[0] for tensor in one.members(getattr(self._model, "inputs", None))]
        fixed = (size for size in (largest, *declared, _USUAL_ROWS) if size and common % size == 0)
        return [None, *dict.fromkeys(fixed)]


def check_matrix(matrix: str) -> None:
    if matrix not in MATRICES:
        raise InputError(f"matrix must be one of {', '.join(map(repr, MATRICES))}; got {matrix!r}.")


def check_built(model: Any) -> None:
    if not (model.built and model.trainable_variables):
        raise InputError(
            "The model has no trainable variables. Call it once to build it, or unfreeze a layer."
        )
