"""What we need of a Keras model, on Keras 3 and on tf-keras, without changing it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from typing import Any, Callable, Iterable, Iterator

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.eager.captures import Captures
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import numbered
from hvp_tf.runtime.params import FlatParams

_CACHES = (
    "_cluster_coordinator",
    "_compile_metrics",
    "_distribute_strategy",
    "_distribution_strategy",
    "test_function",
)


def keras_of(model: Any) -> Any:
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return importlib.import_module("tf_keras" if "tf_keras" in packages else "keras")


def overrides(model: Any, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(
        keras_of(model).Model, method
    )


def has_own_evaluate(model: Any) -> bool:
    """One with other arguments only shares the name."""
    try:
        inspect.signature(model.evaluate).bind(
            x=None, y=None, verbose=0, return_dict=True, callbacks=[]
        )
    except TypeError:
        return False
    return overrides(model, "evaluate")


def check_model(model: Any) -> None:
    if compat.RELEASE < (2, 8):  # Its models have no `compute_loss`.
        loss = "the loss tensor" if compat.IS_TF1 else "the loss as a function of a batch"
        raise InputError(
            f"hvp_tf.keras needs TensorFlow 2.8 or later, and this is {tf.__version__}. Upgrade, "
            f"or give hvp_tf.Hessian {loss}, and model.trainable_variables."
        )
    if not tf.executing_eagerly():
        raise InputError(
            "hvp_tf.keras needs eager mode: load the model and call this outside any graph or "
            "tf.function. In a graph, give the loss tensor to hvp_tf.Hessian."
        )
    if not hasattr(model, "compute_loss"):
        raise InputTypeError(f"Expected a Keras model, got {type(model).__name__}.")
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Model) and keras.backend.backend() != "tensorflow":
        raise InputError(
            f"Keras runs on {keras.backend.backend()}, and hvp_tf needs TensorFlow. Save the "
            "model, and load it in a process that has KERAS_BACKEND=tensorflow."
        )


def build(model: Any, x: Any) -> None:
    """As the first step of `fit` would."""
    with model.distribute_strategy.scope():
        model(x, training=False)
    for state in _states(model):
        state.assign(tf.zeros_like(state))


def stand_ins(model: Any, loss: Any, *, eagerly: bool) -> Callable[[], Any]:
    """Makes the same layers as they then are, compiled once with no metrics and no strategy.

    Compiling the model itself would reset its optimizer, and evaluating it would leave traces in
    its caches. Another `loss` replaces all of the model's own ways to compute one.
    """
    keras = keras_of(model)
    options = compat.compiled_losses(model) if loss is None else {"loss": loss}
    blank = keras.Model()
    blank.output_names = getattr(model, "output_names", None)
    before = dict(vars(blank))
    blank.compile("sgd", **options, run_eagerly=eagerly, jit_compile=False)
    changed = {k: v for k, v in vars(blank).items() if before.get(k, blank) is not v}

    def stand_in() -> Any:
        fresh = {name: None for name in _CACHES if name in vars(model)}
        twin = object.__new__(type(model))
        vars(twin).update(
            {**vars(model), **fresh, **changed, "optimizer": vars(model).get("optimizer")}
        )
        for name in ("compute_loss", "test_step") if loss is not None else ():
            vars(twin)[name] = functools.partial(getattr(keras.Model, name), twin)
        return twin

    return stand_in


class _Reached(BaseException):
    """Ends a call of a model's own `evaluate`, whatever that catches."""


def passed_on(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """What the model's own `evaluate` gives to Keras's, which does not run."""
    base = keras_of(model).Model

    def evaluate(self: Any, *positional: Any, **named: Any) -> None:
        raise _Reached(inspect.signature(base.evaluate).bind(self, *positional, **named).arguments)

    below = type("Below", (base,), {"evaluate": evaluate})
    twin: Any = object.__new__(type(type(model).__name__, (type(model), below), {}))
    vars(twin).update(vars(stand_ins(model, None, eagerly=True)()))
    try:
        twin.evaluate(**arguments, verbose=0)
    except _Reached as reached:
        return dict(reached.args[0])
    return arguments


def state_of(model: Any) -> list[tf.Tensor]:
    """The handles of all that an `evaluate` may write."""
    reached = Captures([model], ["test_step"]).values if overrides(model, "test_step") else []
    metrics = [each for each in reached if isinstance(each, keras_of(model).metrics.Metric)]
    owners = [*model.metrics, *metrics, getattr(model, "preprocessor", None)]
    variables = [
        *model.non_trainable_variables,
        *(each for each in reached if isinstance(each, compat.Variable)),
        *(v for o in owners for v in getattr(o, "variables", ())),
    ]
    return handles_of(variables)


def handles_of(variables: Iterable[Any]) -> list[tf.Tensor]:
    """Of each of their copies, where a strategy has made several."""
    parts = [compat.variable_parts(variable)[0] for variable in variables]
    copies = (each for part in parts for each in getattr(part, "values", [part]))
    return [each.handle for each in copies if hasattr(each, "handle")]


def fixed_rows(model: Any) -> int | None:
    """The rows of a stateful layer's state."""
    return next((state.shape[0] for state in _states(model)), None)


def _states(model: Any) -> list[Any]:
    layers = (layer for layer in compat.keras_layers(model) if getattr(layer, "stateful", False))
    states = (state for layer in layers for state in tf.nest.flatten(getattr(layer, "states", [])))
    return [state for state in states if state is not None]


@contextlib.contextmanager
def without_cudnn(model: Any) -> Iterator[None]:
    """Where Keras sees a GPU, recurrent layers use ops that have no second derivative."""
    names = ("use_cudnn", "_could_use_gpu_kernel")
    found = [(vars(layer), name) for layer in compat.keras_layers(model) for name in names]
    found = [(own, name) for own, name in found if own.get(name)]
    before = [own[name] for own, name in found]
    for own, name in found:
        own[name] = False
    try:
        yield
    finally:
        for (own, name), value in zip(found, before):
            own[name] = value


class Weights(FlatParams):
    """`names` go by the layers of the model and its submodels, and `layers` by the innermost."""

    def __init__(self, model: Any, variables: Iterable[Any] | None = None) -> None:
        super().__init__(model.trainable_variables if variables is None else variables)
        owners: dict[int, Any] = {}
        for path, layer in _layers(model):
            for name, part in _parts(layer, path):
                for weight in part.trainable_weights:
                    key = id(compat.variable_parts(weight)[0].handle)
                    owners.setdefault(key, (path, layer.name, (name, id(part))))
        own = model.name, model.name, (model.name, id(model))
        self._owners = [owners.get(id(v.handle), own) for v in self]
        # The first layer of each name keeps it, before the others take numbers.
        parts = [part for *_, part in (*owners.values(), own)]
        order = dict.fromkeys([*dict(reversed(parts)).items(), *parts])
        names = dict(zip(order, numbered(name for name, _ in order)))
        self.layers = [names[part] for *_, part in self._owners]

    @property
    def names(self) -> list[str]:
        return numbered(
            f"{path}/{variable.name[:-2].rpartition(f'{own}/')[2].replace('/', '.')}"
            for variable, (path, own, _) in zip(self, self._owners)
        )


def _layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in model.layers:
        if hasattr(layer, "compute_loss"):
            yield from _layers(layer, f"{prefix}{layer.name}/")
        yield f"{prefix}{layer.name}", layer


def _parts(layer: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The innermost first. One that holds all the weights, as a cell does, adds no name."""
    for part in compat.keras_layers(layer, nested=False):
        is_all = len(part.trainable_weights) == len(layer.trainable_weights)
        yield from _parts(part, path if is_all else f"{path}/{part.name}")
    yield path, layer
