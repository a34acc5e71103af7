"""Nero, of Liu, Bernstein, Meister and Yue (2021)."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_number
from hvp_tf.methods.parts import assign_all

_DEFAULT_SIZE = 0.01


class DenseOptimizer(tf.train.Optimizer):
    """A subclass supplies `_apply_dense`, which serves for every variable and gradient."""

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._apply_dense(grad, var)

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        return self._resource_apply_sparse(grad.values, var, grad.indices)

    def _resource_apply_sparse(self, grad: tf.Tensor, var: Any, indices: tf.Tensor) -> tf.Operation:
        return self._apply_dense(tf.unsorted_segment_sum(grad, indices, var.shape[0]), var)


class Nero(DenseOptimizer):
    """Rotates each neuron's incoming weights, while keeping them at mean 0 and norm 1.

    A neuron's weights are those that share an index on a variable's last axis. A vector or scalar
    variable is treated as a bias or gain, and each of its elements is updated separately. Its step
    is scaled by the elements' mean magnitude at the first step, or by 0.01 if that is 0.
    """

    def __init__(
        self, learning_rate: Any = 0.01, *, beta: float = 0.999, name: str = "Nero"
    ) -> None:
        super().__init__(use_locking=False, name=name)
        if not compat.is_tensor(learning_rate):
            check_number(learning_rate, "learning_rate")
        check_decay(beta, "beta")
        self._learning_rate, self._beta = learning_rate, float(beta)

    def project(self, variables: Iterable[Any]) -> tf.Operation:
        """An op that centres and normalises each neuron's weights. Run it before the first step."""
        weights = [variable for variable in plain_variables(variables) if _incoming(variable)]
        with building(weights[0].graph if weights else tf.get_default_graph(), "project"):
            return assign_all(weights, [_projected(v.read_value(), _incoming(v)) for v in weights])

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        for variable in var_list:
            compat.number_slot(self, variable, "square", variable.shape[-1:])
            compat.number_slot(self, variable, "steps", [])
            if not _incoming(variable):
                compat.number_slot(self, variable, "size", [])

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        axes, value = _incoming(var), var.read_value()
        slots = [
            self.get_slot(var, name) for name in ("square", "steps", "size")[: 2 if axes else 3]
        ]
        square = self._beta * slots[0] + (1 - self._beta) * tf.reduce_sum(tf.square(grad), axes)
        steps = slots[1] + 1
        rate = tf.cast(
            tf.convert_to_tensor(self._learning_rate, dtype_hint=tf.float64), value.dtype
        )
        step = rate * tf.div_no_nan(grad, tf.sqrt(square / (1 - self._beta**steps)))
        if axes:
            return assign_all([var, *slots], [_projected(value - step, axes), square, steps])
        first = tf.reduce_mean(tf.abs(value))
        first = tf.where_v2(first > 0, first, tf.constant(_DEFAULT_SIZE, value.dtype))
        size = tf.where_v2(slots[2] > 0, slots[2], first)
        return assign_all([var, *slots], [value - size * step, square, steps, size])


def check_decay(value: Any, name: str) -> None:
    check_number(value, name)
    if value >= 1:
        raise InputError(f"{name} must be below 1, got {value}.")


def _incoming(variable: tf.Variable) -> list[int]:
    """The axes of a neuron's weights."""
    axes = list(range(variable.shape.rank - 1))
    if axes and variable.shape[:-1].num_elements() == 1:
        raise InputError(
            f"Each neuron of {variable.name!r} has one weight, which cannot have mean 0 and norm "
            "1. Make it a vector, or leave it to another optimizer."
        )
    return axes


def _projected(weights: tf.Tensor, axes: list[int]) -> tf.Tensor:
    centred = weights - tf.reduce_mean(weights, axes)
    return tf.div_no_nan(centred, tf.sqrt(tf.reduce_sum(tf.square(centred), axes)))
