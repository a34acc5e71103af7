"""Which TensorFlow this is."""

from __future__ import annotations

import functools

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels

try:
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled
except ImportError:  # 1.15
    from tensorflow.python.framework.test_util import IsMklEnabled


RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
IS_TF1 = RELEASE < (2, 0)
HAS_KERAS_APART = RELEASE >= (2, 6)


def uses_onednn() -> bool:
    """Whether oneDNN's float32 kernels replace TensorFlow's own in this process."""
    return bool(IsMklEnabled())


def has_xla() -> bool:
    return bool(cpu_kernels("XlaLaunch"))


@functools.lru_cache(maxsize=None)
def cpu_kernels(op_type: str) -> list[dict[str, set[int]]]:
    """For each of the op's kernels, the dtypes that it allows for the attributes that it limits."""
    return [
        {each.name: set(each.allowed_values.list.type) for each in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type == "CPU" and not kernel.label
    ]


@functools.lru_cache(maxsize=None)
def is_installed(op_type: str) -> bool:
    graph = tf.Graph()
    try:
        return bool((getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type))
    except (tf.errors.OpError, RuntimeError):
        return False
