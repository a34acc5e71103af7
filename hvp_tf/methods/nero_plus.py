"""NeroPlus: Adam's step, and then Nero's limits on each neuron's weights."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable, Mapping, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_number
from hvp_tf.methods.nero import DenseOptimizer, check_decay
from hvp_tf.methods.parts import assign_all


@dataclasses.dataclass(frozen=True)
class _Options:
    learning_rate: Any
    beta1: float
    beta2: float
    epsilon: float
    by_neuron: bool
    weight_decay: float
    l2: float
    zero_mean: bool
    max_norm: float | None
    fixed_norm: bool

    def __post_init__(self) -> None:
        if not compat.is_tensor(self.learning_rate):
            check_number(self.learning_rate, "learning_rate")
        for name in ("beta1", "beta2"):
            check_decay(getattr(self, name), name)
        for name in ("epsilon", "weight_decay", "l2"):
            check_number(getattr(self, name), name)
        if self.max_norm is not None:
            check_number(self.max_norm, "max_norm", positive=True)


class NeroPlus(DenseOptimizer):
    """Takes Adam's step, then centres each neuron's weights and scales them to `max_norm`.

    A neuron's weights are those that share an index on a variable's last axis. Without
    `fixed_norm`, a neuron is scaled only if its norm exceeds `max_norm`. With `by_neuron`, a
    neuron's weights share the mean of their second moments. `l2` adds l2·w to the gradient, and
    `weight_decay` subtracts learning_rate·weight_decay·w from the weights.

    `overrides` maps a variable to its own options. A vector or scalar variable is centred or scaled
    only if its overrides ask for that, and it then counts as one neuron.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        by_neuron: bool = False,
        weight_decay: float = 0.0,
        l2: float = 0.0,
        zero_mean: bool = True,
        max_norm: float | None = 1.0,
        fixed_norm: bool = True,
        overrides: Mapping[Any, Mapping[str, Any]] | None = None,
        name: str = "NeroPlus",
    ) -> None:
        super().__init__(use_locking=False, name=name)
        adam = learning_rate, beta1, beta2, epsilon, by_neuron, weight_decay, l2
        self._learning_rate = learning_rate
        self._defaults = _Options(*adam, zero_mean, max_norm, fixed_norm)
        self._overrides: dict[tf.Operation, Mapping[str, Any]] = {}
        for given, options in (overrides or {}).items():
            for unknown in set(options).difference(vars(self._defaults)):
                raise InputError(
                    f"{unknown!r} is no option. Choose from {[*vars(self._defaults)]}."
                )
            for variable in plain_variables([given]):
                self._overrides[compat.variable_source(variable).op] = options
                self._options(variable)

    def project(self, variables: Iterable[Any]) -> tf.Operation:
        """An op that centres and scales each neuron's weights. Run it before the first step."""
        listed = plain_variables(variables)
        with building(listed[0].graph if listed else tf.get_default_graph(), "project"):
            return assign_all(listed, [_limited(v.read_value(), self._options(v)) for v in listed])

    def _options(self, variable: tf.Variable) -> _Options:
        changes: dict[str, Any] = {"learning_rate": self._learning_rate}
        if variable.shape.rank < 2:
            changes.update(zero_mean=False, max_norm=None, by_neuron=False)
        changes.update(self._overrides.get(compat.variable_source(variable).op, {}))
        options = dataclasses.replace(self._defaults, **changes)
        incoming = variable.shape[:-1] if variable.shape.rank > 1 else variable.shape
        if options.zero_mean and incoming.num_elements() == 1:
            raise InputError(
                f"Each neuron of {variable.name!r} has one weight, which centring would make 0. "
                'Give it overrides={variable: {"zero_mean": False}}.'
            )
        return options

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        for variable in var_list:
            neurons = variable.shape[-1:] if variable.shape.rank > 1 else []
            compat.number_slot(self, variable, "mean", variable.shape)
            shape = neurons if self._options(variable).by_neuron else variable.shape
            compat.number_slot(self, variable, "square", shape)
            compat.number_slot(self, variable, "steps", [])

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        options, value = self._options(var), var.read_value()
        slots = [self.get_slot(var, name) for name in ("mean", "square", "steps")]
        grad = grad + options.l2 * value if options.l2 else grad
        squared = tf.reduce_mean(grad**2, _axes(value)) if options.by_neuron else grad**2
        mean = options.beta1 * slots[0] + (1 - options.beta1) * grad
        square = options.beta2 * slots[1] + (1 - options.beta2) * squared
        steps = slots[2] + 1
        size = tf.sqrt(square / (1 - options.beta2**steps)) + options.epsilon
        step = tf.div_no_nan(mean / (1 - options.beta1**steps), size) + options.weight_decay * value
        rate = tf.convert_to_tensor(options.learning_rate, dtype_hint=tf.float64)
        moved = _limited(value - tf.cast(rate, value.dtype) * step, options)
        return assign_all([var, *slots], [moved, mean, square, steps])


def _axes(weights: tf.Tensor) -> list[int]:
    """Of a neuron's incoming weights."""
    return list(range(weights.shape.rank - (weights.shape.rank > 1)))


def _limited(weights: tf.Tensor, options: _Options) -> tf.Tensor:
    if options.zero_mean:
        weights -= tf.reduce_mean(weights, _axes(weights))
    if options.max_norm is None:
        return weights
    norm = tf.sqrt(tf.reduce_sum(tf.square(weights), _axes(weights)))
    divisor = norm if options.fixed_norm else tf.maximum(norm, options.max_norm)
    return options.max_norm * tf.div_no_nan(weights, divisor)
