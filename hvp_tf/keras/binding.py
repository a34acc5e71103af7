"""A model and its data, as a bound operator."""

from __future__ import annotations

import sys
from typing import Any, Iterator

from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature, Deferred
from hvp_tf.curvature.empirical_fisher import EmpiricalFisher
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import numbered
from hvp_tf.keras.data import batches
from hvp_tf.keras.losses import ModelLoss
from hvp_tf.runtime.eager.recipe import Recipe, Traced
from hvp_tf.runtime.params import FlatParams

MATRICES = ("hessian", "gauss_newton", "empirical_fisher")


def bind(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    loss: Any = None,
    batch_size: int | None = None,
    matrix: str = "hessian",
    training: bool = False,
) -> LinearOperator:
    """One fixed matrix over `model.trainable_variables`, as a SciPy operator.

    The data are as for `model.evaluate`, and so is the loss: the compiled one, or else `loss`, plus
    `model.losses`. Without a `batch_size`, arrays are one batch. `matrix` is "hessian",
    "gauss_newton" or "empirical_fisher". The model is left exactly as it is.
    """
    operator = operator_of(model, loss=loss, matrix=matrix, training=training)
    return operator.bind(batches(x, y, sample_weight, batch_size))


def operator_of(model: Any, *, loss: Any, matrix: str, training: bool) -> Curvature:
    """Its batches are tuples of x, y and the sample weights."""
    check_matrix(matrix)
    _check_model(model)
    params, losses = Weights(model), ModelLoss(model, loss, training=training)
    if matrix == "hessian":
        return Deferred(params, Recipe(Hessian, Traced(losses.total), params))
    if matrix == "empirical_fisher":
        return Deferred(params, Recipe(EmpiricalFisher, Traced(losses.of_each_row), params))

    def gauss_newton(ends: Any, params: FlatParams) -> GaussNewton:
        return GaussNewton(ends[0], params, outputs=ends[1])

    return Deferred(params, Recipe(gauss_newton, Traced(losses.with_outputs), params))


def check_matrix(matrix: str) -> None:
    if matrix not in MATRICES:
        raise InputError(f"matrix must be one of {', '.join(map(repr, MATRICES))}; got {matrix!r}.")


def _check_model(model: Any) -> None:
    if compat.IS_TF1 or not tf.executing_eagerly():
        raise InputError(
            "hvp_tf.keras needs TensorFlow 2 in eager mode: load the model and call this outside "
            "any graph or tf.function. In a graph, give the loss tensor to hvp_tf.Hessian."
        )
    if not hasattr(model, "compute_loss"):
        raise InputTypeError(f"Expected a Keras model, got {type(model).__name__}.")
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Model) and keras.backend.backend() != "tensorflow":
        raise InputError(
            f"Keras runs on {keras.backend.backend()}, and hvp_tf needs TensorFlow. Save the "
            "model, and load it in a process that has KERAS_BACKEND=tensorflow."
        )
    if not (model.built and model.trainable_variables):
        raise InputError(
            "The model has no trainable variables. Call it once to build it, or unfreeze a layer."
        )


class Weights(FlatParams):
    """Each variable is named after its layer, which is one of `model.layers` or of a submodel's."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.trainable_variables)
        owners: dict[int, tuple[str, str]] = {}
        for path, layer in _layers(model):
            for weight in layer.trainable_weights:
                owners.setdefault(id(compat.variable_parts(weight)[0].handle), (path, layer.name))
        self._owners = [owners.get(id(v.handle), (model.name,) * 2) for v in self]

    @property
    def names(self) -> list[str]:
        return numbered(
            f"{path}/{variable.name[:-2].rpartition(f'{own}/')[2].replace('/', '.')}"
            for variable, (path, own) in zip(self, self._owners)
        )


def _layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in model.layers:
        if hasattr(layer, "compute_loss"):
            yield from _layers(layer, f"{prefix}{layer.name}/")
        yield f"{prefix}{layer.name}", layer
