"""Private parts of `tf.train.Optimizer`."""

from __future__ import annotations

import copy
from typing import Any

import tensorflow.compat.v1 as tf


def rate_attribute(optimizer: tf.train.Optimizer) -> str | None:
    return next((name for name in ("_learning_rate", "_lr") if hasattr(optimizer, name)), None)


def with_rate(optimizer: tf.train.Optimizer, rate: tf.Tensor) -> tf.train.Optimizer:
    """An optimizer that shares this one's slots, and has another learning rate."""
    twin = copy.copy(optimizer)
    setattr(twin, str(rate_attribute(optimizer)), rate)
    return twin


def number_slot(optimizer: Any, variable: tf.Variable, name: str, shape: Any) -> tf.Variable:
    """A slot of zeros, in a shape of its own."""
    shape, dtype = tf.TensorShape(shape), variable.dtype.base_dtype
    return optimizer._get_or_make_slot_with_initializer(
        variable, tf.zeros_initializer(), shape, dtype, name, f"{optimizer.get_name()}_{name}"
    )
