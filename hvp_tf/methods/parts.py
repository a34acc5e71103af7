"""What several methods are made of: checked vectors, state, repeatable noise and safe writes."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import Layout, as_array, as_tensor
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.settings import check_count


def flat_or_number(value: Any, name: str, layout: Layout, *, positive: bool = False) -> tf.Tensor:
    """A flat vector. One number stands for all its entries."""
    is_number = (value.shape.rank if compat.is_tensor(value) else np.ndim(value)) == 0
    shape = () if is_number else (layout.size,)
    if positive and not compat.is_tensor(value):
        if not (as_array(value, name, shape, layout.dtype) > 0).all():
            raise InputError(f"{name} must be above 0 everywhere.")
        positive = False
    tensor = as_tensor(value, name, shape, layout.dtype)
    if positive:
        tensor *= checked_one(tensor > 0, [f"{name} must be above 0."], layout.dtype)
    return tensor + tf.zeros([layout.size], layout.dtype)


def present_values(layout: Layout) -> tf.Tensor:
    return detach(layout.flatten([variable.read_value() for variable in layout]))


def detach(value: Any) -> tf.Tensor:
    """A copy. A ref variable's read is its own memory, and would change with a later write."""
    return tf.raw_ops.DeepCopy(x=value)


def assign_all(variables: Sequence[tf.Variable], values: Sequence[Any]) -> tf.Operation:
    """Writes none until all the values are computed, so one that fails leaves all as they were."""
    values = [
        detach(tf.convert_to_tensor(value, v.dtype.base_dtype))
        for v, value in zip(variables, values)
    ]
    with tf.control_dependencies(values):
        return tf.group([v.assign(value, read_value=False) for v, value in zip(variables, values)])


def state_variable(layout: Layout, name: str, initial_value: Any) -> tf.Variable:
    """Saved in checkpoints, and kept beside the parameters, as an optimizer's slot is."""
    with layout.graph.colocate_with(layout.variables[0]):
        return tf.Variable(initial_value, trainable=False, name=name, use_resource=True)


class Noise:
    """Normal draws that a variable decides, so that a restored run repeats them."""

    def __init__(self, layout: Layout, seed: int | None) -> None:
        if seed is not None:
            check_count(seed, "seed")
        first = (
            tf.random.uniform([], 0, 2**62, tf.int64)
            if seed is None
            else tf.constant(seed, tf.int64)
        )
        self.state = state_variable(layout, "seed", tf.stack([first, 0]))
        self._dtype = layout.dtype

    def draw(self, shape: Sequence[int], state: tf.Tensor, ahead: Any = 0) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self.advanced(state, ahead), dtype=self._dtype)

    @staticmethod
    def advanced(state: tf.Tensor, count: Any) -> tf.Tensor:
        return state + tf.cast(count, tf.int64) * tf.constant([0, 1], tf.int64)


def stacked(value: Any) -> Any:
    """A list of tensors or of arrays as one. Anything else as it is."""
    if not isinstance(value, (list, tuple)):
        return value
    if any(map(compat.is_tensor, value)):
        return tf.stack(value)
    if len({np.shape(row) for row in value}) > 1:
        raise InputError(f"The rows must have one shape, but have {[np.shape(r) for r in value]}.")
    return np.array(value) if any(isinstance(row, np.ndarray) for row in value) else value


def as_matrix(value: Any, name: str, dtype: tf.DType | None = None) -> tf.Tensor:
    """With a row for each member. An array of whole numbers or plain lists become float32."""
    value = stacked(value)
    if dtype is None:
        dtype = tf.as_dtype(getattr(value, "dtype", np.float32)).base_dtype
        dtype = dtype if dtype.is_floating else tf.float32
    matrix = as_tensor(value, name, (None, None), dtype)
    if matrix.shape.as_list()[0] == 0:
        raise InputError(f"{name} has no rows.")
    return matrix
