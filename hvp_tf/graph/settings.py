"""Checks on numeric options, some of which may be tensors."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import check_scalar


def check_number(value: Any, name: str, *, positive: bool = False) -> None:
    if not isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, got {value!r}.")
    if not (math.isfinite(value) and (value > 0 if positive else value >= 0)):
        least = "above 0" if positive else "0 or more"
        raise InputError(f"{name} must be finite and {least}, got {value!r}.")


def check_count(value: Any, name: str, *, least: int = 0) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, got {value!r}.")


def check_setting(value: Any, name: str, graph: tf.Graph) -> None:
    """Raises unless `value` is a number that is not negative, or a scalar tensor of `graph`."""
    if isinstance(value, tf.Tensor) and compat.is_eager(value):
        check_number(value.numpy(), name)
    elif compat.is_tensor(value):
        check_scalar(value, name, graph)
    else:
        check_number(value, name)


def setting_tensor(value: Any, dtype: tf.DType) -> tf.Tensor:
    """A checked setting as a scalar tensor."""
    if compat.is_tensor(value):
        return tf.cast(tf.reshape(value, []), dtype)
    return tf.constant(float(value), dtype)
