"""A model's curvature, as an operator that is traced once and bound to data many times."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from typing import Any, Callable, Iterable, Iterator

from scipy.sparse.linalg import LinearOperator

from hvp_tf import compat
from hvp_tf.curvature.operator import Operator
from hvp_tf.eager.captures import Captures
from hvp_tf.eager.recipe import is_eager_value
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import same_variables
from hvp_tf.graph.settings import check_number
from hvp_tf.keras import batch as one
from hvp_tf.keras.comparing import OtherLossError, reporting_data
from hvp_tf.keras.data import Given, ModelData, as_data
from hvp_tf.keras.models import Weights, check_model, fixed_rows
from hvp_tf.keras.traced import MATRICES, Options, TracedModel
from hvp_tf.runtime import sessions
from hvp_tf.runtime.cutting import FEW_ROWS

# A call leaves its losses in the layers, which models may share.
TURN = threading.RLock()
_LOSS_NAMES = ("loss", "compute_loss", "_compile_loss", "compiled_loss")
# A penalty that is zero at the present weights escapes the comparison, so it is watched too.
_PENALTY_NAMES = ("_trainable_variables", "_regularizer")
# Keras's default batch size, and the most rows that we put in a batch whose size must be known.
_USUAL_ROWS = 32
_MOST_FIXED_ROWS = 1024
_MOST_TRACES = 8


def operator(
    model: Any,
    *,
    loss: Any = None,
    matrix: str = "hessian",
    training: bool = False,
    damping: Any = 0.0,
    variables: Iterable[Any] | None = None,
) -> ModelOperator:
    """The curvature of the model's loss, plus damping·I, as an operator to bind many times.

    Each `bind` takes new data and reads the current weights. The model is traced at the first
    `bind`, and again only if its settings or the data's dtypes or row shapes change. `variables` is
    a subset of `model.trainable_variables`, by default all. `damping` is a number or a variable.
    The other options are those of `keras.bind`.
    """
    return ModelOperator(model, Options(loss, matrix, training, damping), variables)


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
    """The Hessian of the model's loss in `model.trainable_variables`, as a fixed SciPy operator.

    The data are as for `model.evaluate`, and `class_weight` is as for `fit`. The loss is what
    `evaluate` would report for all the data in one batch, whatever the `batch_size`. The traced
    loss is compared with `evaluate` on a few examples, and a difference raises. `loss` replaces the
    compiled loss. `matrix` is "hessian", "gauss_newton", "empirical_fisher" or "finite_difference".
    The model is not changed. To bind one model many times, use `keras.operator`.
    """
    return operator(model, loss=loss, matrix=matrix, training=training).bind(
        as_data(x, y), sample_weight=sample_weight, class_weight=class_weight, batch_size=batch_size
    )


class ModelOperator(Operator):
    """`params` are those of the latest `bind`: freezing a layer changes them."""

    is_curvature = True

    def __init__(self, model: Any, options: Options, variables: Iterable[Any] | None) -> None:
        check_matrix(options.matrix)
        check_model(model)
        self._model, self._options = model, options
        self.loss, self.damping = options.loss, options.damping
        damping = self.damping.numpy() if is_eager_value(self.damping) else self.damping
        check_number(damping, "damping")
        with compat.outside_strategy():
            self._chosen = None if variables is None else Weights(model, variables)
            self._weights = self._trainable()
        super().__init__(self._chosen or self._weights)
        self._captures: Captures | None = None
        # By the data's form and a batch's rows, the latest last. None where that cannot be traced.
        self._traces: dict[tuple[str, int | None], TracedModel | None] = {}

    def bind(  # type: ignore[override]
        self,
        data: Any,
        session: None = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        batch_size: int | None = None,
    ) -> LinearOperator:
        """One fixed matrix, as a SciPy operator: on these data, with the weights as they are.

        `data` is x, (x, y) or (x, y, weights); or else a list, a dataset, a loader or a generator
        of such batches. The options are those of `keras.bind`.
        """
        sessions.check_absent(session)
        return super().bind(self._read(data, sample_weight, class_weight, batch_size))

    @contextlib.contextmanager
    def on(self, session: Any, feeds: Any) -> Iterator[tuple[Any, ...]]:
        sessions.check_absent(session)
        data = self._read(feeds)
        with TURN, compat.outside_strategy(), reporting_data():
            self.latest = traced = self._traced(data)
            made, batches = traced.on(data)
            yield made, traced.stage.session, batches

    def some_outputs(self, data: ModelData) -> Any:
        """The model's, for a few of the rows."""
        return self._traced(data).some_outputs(data)

    def use(self, consumer: Callable[..., Any]) -> Any:
        raise InputError("A Keras operator has no tensors. Call its bind(data).")

    def add_ops(self) -> None:
        """There is no graph that the user could finalise."""

    def _read(self, data: Any, *options: Any) -> Any:
        check_model(self._model)
        if isinstance(data, ModelData):  # The callback reads its data once.
            return data
        return ModelData(self._model, Given(data, *options))

    def _trainable(self) -> Weights:
        check_built(self._model)
        weights = Weights(self._model)
        check_trainable(self._chosen or (), weights)
        return weights

    def _traced(self, data: ModelData) -> TracedModel:
        """A trace that gives the model's own loss on these data."""
        weights = self._trainable()
        is_same = bool(self._traces) and same_variables(weights, self._weights)
        if any(each and each.stage.has_old_tables() for each in self._traces.values()):
            is_same = False
        if is_same and self._captures and not self._captures.changes()[0]:
            with contextlib.suppress(OtherLossError):  # Something unseen may have changed.
                return self._first_that_serves(data)
        self._weights, self.params, self._traces = weights, self._chosen or weights, {}
        self._captures = Captures([self._model, self._options.loss], _LOSS_NAMES + _PENALTY_NAMES)
        return self._first_that_serves(data)

    def _first_that_serves(self, data: ModelData) -> TracedModel:
        """A failure is kept only if another size serves, since the data may be at fault."""
        errors: dict[tuple[str, int | None], InputError] = {}
        for size in _sizes(self._model, data):
            key = repr(data.form), size
            traced = self._traces.get(key)
            if traced:
                traced.compare(data)
            elif key not in self._traces:
                try:
                    traced = self._new_trace(data, size)
                except InputError as error:
                    errors[key] = error
                    if size is None and isinstance(error, OtherLossError):
                        # Unless a known number of rows mends it, do not try a large one.
                        self._new_trace(data, min(FEW_ROWS, next(filter(None, data.rows))))
            if traced:
                known = {**self._traces, **dict.fromkeys(errors), key: traced}
                self._traces = dict(list(known.items())[-_MOST_TRACES:])
                return traced
        raise next(iter(errors.values()), OtherLossError("No number of rows serves."))

    def _new_trace(self, data: ModelData, size: int | None) -> TracedModel:
        assert self._captures
        try:
            model, options = self._model, self._options
            traced = TracedModel(model, options, self._weights, self.params, data.form, size)
            traced.compare(data)
        finally:
            self._captures.settle()
        return traced


def _sizes(model: Any, data: ModelData) -> list[int | None]:
    """The numbers of rows to trace for, until one serves. None leaves it open."""
    state = fixed_rows(model)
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
    declared = [tensor.shape[0] for tensor in one.members(getattr(model, "inputs", None))]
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


def check_trainable(chosen: Iterable[Any], trainable: Weights) -> None:
    known = {id(variable.handle) for variable in trainable}
    for variable in chosen:
        if id(variable.handle) not in known:
            raise InputError(
                f"Variable {variable.name!r} is not one of the model's trainable variables. "
                "Unfreeze it, or leave it out of variables."
            )
