"""The TRPO helpers of OpenAI Baselines: `tf_util` and `cg`."""

from __future__ import annotations

import os
from typing import Any, Iterable

import numpy as np

import hvp_tf
from hvp_tf.compat import tf
from hvp_tf.graph.scopes import building
from hvp_tf.runtime import sessions
from hvp_tf.runtime.params import assignment
from legacy_compat._cg import cg
from legacy_compat._function import Function, adjust_shape
from legacy_compat._tensors import flatten_tensor_variables

__all__ = [
    "ALREADY_INITIALIZED",
    "GetFlat",
    "SetFromFlat",
    "adjust_shape",
    "cg",
    "flatgrad",
    "function",
    "get_session",
    "initialize",
    "intprod",
    "make_session",
    "numel",
    "single_threaded_session",
    "var_shape",
]

# Filled for old code that reads it. `initialize` asks the session instead.
ALREADY_INITIALIZED: set[Any] = set()


def make_session(
    config: Any = None, num_cpu: int | None = None, make_default: bool = False, graph: Any = None
) -> tf.Session:
    if config is None:
        threads = int(os.environ.get("RCALL_NUM_CPU", 0)) if num_cpu is None else num_cpu
        config = tf.ConfigProto(
            allow_soft_placement=True,
            inter_op_parallelism_threads=threads,
            intra_op_parallelism_threads=threads,
            gpu_options=tf.GPUOptions(allow_growth=True),
        )
    return (tf.InteractiveSession if make_default else tf.Session)(config=config, graph=graph)


# TensorFlow forgets a default session that nothing else refers to.
_own_session: list[tf.Session] = []


def get_session(config: Any = None) -> tf.Session:
    """Returns the default session, and creates one if there is none."""
    if tf.get_default_session() is None:
        _own_session[:] = [make_session(config, make_default=True)]
    return tf.get_default_session()


def single_threaded_session() -> tf.Session:
    return make_session(num_cpu=1)


def initialize() -> None:
    """Initialises the variables that have no value in the default session."""
    session = get_session()
    hvp_tf.initialize_uninitialized(session)
    with session.graph.as_default():
        ALREADY_INITIALIZED.update(tf.global_variables())


def function(
    inputs: Iterable[Any], outputs: Any, updates: Any = None, givens: Any = None
) -> Function:
    """A function of `inputs`, by position or name, that runs `updates` and returns `outputs`."""
    return Function(inputs, outputs, updates, givens, get_session)


def var_shape(x: Any) -> list[int]:
    x.shape.assert_is_fully_defined()
    return x.shape.as_list()


def intprod(x: Any) -> int:
    return int(np.prod(x))


def numel(x: Any) -> int:
    return intprod(var_shape(x))


def flatgrad(loss: tf.Tensor, var_list: Iterable[Any], clip_norm: Any = None) -> tf.Tensor:
    """The flat gradient of the sum of `loss`. `clip_norm` clips each variable's gradient."""
    params = hvp_tf.FlatParams(var_list)
    gradient = hvp_tf.flat_gradient(tf.reduce_sum(loss), params)
    if clip_norm is None:
        return gradient
    return params.flatten(tf.clip_by_norm(part, clip_norm) for part in params.unflatten(gradient))


class GetFlat:
    """Call this to get the variables' values as one flat array."""

    def __init__(self, var_list: Iterable[Any]) -> None:
        self.op = flatten_tensor_variables(var_list)

    def __call__(self) -> np.ndarray:
        return sessions.run(sessions.resolve(None, self.op.graph), self.op)


class SetFromFlat:
    """Call this with a flat array to write it to the variables."""

    def __init__(self, var_list: Iterable[Any], dtype: Any = tf.float32) -> None:
        params = hvp_tf.FlatParams(var_list)
        # Through a narrower placeholder, float64 variables would be rounded in silence.
        dtype = params.dtype if params.dtype.size > tf.as_dtype(dtype).size else dtype
        with building(params.graph, "SetFromFlat"):
            self.theta = tf.placeholder(dtype, [params.size], name="theta")
            self.op = assignment(params, tf.cast(self.theta, params.dtype))
        self._run = hvp_tf.compile_function([self.theta], self.op)

    def __call__(self, theta: Any) -> None:
        self._run(np.array(theta))  # A copy, since a variable may adopt the memory that it is fed.
