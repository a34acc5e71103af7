"""The `tf_util` helpers and `conjugate_gradient` that stable-baselines 2's TRPO uses."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import numpy as np

import hvp_tf
from hvp_tf.compat import tf
from hvp_tf.runtime import sessions
from legacy_compat import baselines
from legacy_compat._cg import RESIDUAL_TOL, cg
from legacy_compat._function import Function
from legacy_compat.baselines import ALREADY_INITIALIZED, flatgrad

__all__ = [
    "ALREADY_INITIALIZED",
    "GetFlat",
    "SetFromFlat",
    "conjugate_gradient",
    "flatgrad",
    "function",
    "get_globals_vars",
    "get_trainable_vars",
    "initialize",
    "intprod",
    "is_image",
    "make_session",
    "numel",
    "single_threaded_session",
    "var_shape",
]


def make_session(
    num_cpu: int | None = None, make_default: bool = False, graph: Any = None
) -> tf.Session:
    return baselines.make_session(None, num_cpu, make_default, graph)


def single_threaded_session(make_default: bool = False, graph: Any = None) -> tf.Session:
    return make_session(1, make_default, graph)


def initialize(sess: Any = None) -> None:
    """Initialises the variables that have no value in the session."""
    ALREADY_INITIALIZED.update(hvp_tf.initialize_uninitialized(sess))


class _Function(Function):
    def __call__(self, *arguments: Any, sess: Any = None, **run_options: Any) -> Any:
        session = sessions.resolve(sess)
        return self._run(session, self._feed(session, arguments, {}), **run_options)


def function(
    inputs: Iterable[Any], outputs: Any, updates: Any = None, givens: Any = None
) -> Callable[..., Any]:
    """Like Baselines' `function`, but calls take `sess` and the options of `Session.run`."""
    return _Function(inputs, outputs, updates, givens, tf.get_default_session)


def conjugate_gradient(
    f_ax: Callable[[Any], Any],
    b_vec: Any,
    cg_iters: int = 10,
    callback: Callable[[Any], None] | None = None,
    verbose: bool = False,
    residual_tol: float = RESIDUAL_TOL,
) -> Any:
    return cg(f_ax, b_vec, cg_iters, callback, verbose, residual_tol)


def var_shape(tensor: Any) -> list[int]:
    return baselines.var_shape(tensor)


def numel(tensor: Any) -> int:
    return baselines.numel(tensor)


def intprod(tensor: Any) -> int:
    return baselines.intprod(tensor)


def is_image(tensor: Any) -> bool:
    """Whether the shape is (height, width, channels), with 1, 3 or 4 channels."""
    return len(tensor.shape) == 3 and tensor.shape[-1] in (1, 3, 4)


def get_trainable_vars(name: str) -> list[tf.Variable]:
    return tf.trainable_variables(name)


def get_globals_vars(name: str) -> list[tf.Variable]:
    return tf.global_variables(name)


class GetFlat(baselines.GetFlat):
    def __init__(self, var_list: Iterable[Any], sess: Any = None) -> None:
        super().__init__(var_list)
        self.operation, self.sess = self.op, sess

    def __call__(self) -> np.ndarray:
        return sessions.run(sessions.resolve(self.sess, self.op.graph), self.op)


class SetFromFlat(baselines.SetFromFlat):
    def __init__(self, var_list: Iterable[Any], dtype: Any = tf.float32, sess: Any = None) -> None:
        super().__init__(var_list, dtype)
        self.operation, self.sess = self.op, sess

    def __call__(self, theta: Any) -> None:
        self._run(np.array(theta), session=self.sess)
