"""Running a session without its usual cost or hooks."""

from __future__ import annotations

import dataclasses
import types
import weakref
from typing import Any, Callable, ContextManager, Sequence, TypeVar

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import ops

from hvp_tf.compat.release import IS_TF1

try:
    from tensorflow.python.framework import stack
except ImportError:  # 1.15
    stack = ops

_Class = TypeVar("_Class", bound=type)
_Result = TypeVar("_Result")


def default_session(session: Any) -> ContextManager[Any]:
    """Makes any object with a `run` method the default session."""
    return stack.default_session(session)


def is_local(session: tf.Session) -> bool:
    """Whether the session is open, and runs its graph in this process."""
    return not (session.sess_str or session._closed)


def prepare_run(
    session: tf.Session, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str]
) -> Callable[[tf.Session, Sequence[Any]], Sequence[Any]]:
    """A function of that session and the feeds' values. It does not keep the session alive."""
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
    made = session._do_call(session._make_callable_from_options, options)
    call, handle, made._handle = type(made).__call__, made._handle, None

    def run(session: tf.Session, values: Sequence[Any]) -> Sequence[Any]:
        owner = types.SimpleNamespace(_session=session, _handle=handle)
        return session._do_call(call, owner, *values)  # Its errors say where the op was made.

    return run


def feed_against_grappler() -> dict[tf.Tensor, Any]:
    """A feed that changes no result, and with which a run skips the graph optimiser if any can.

    No option of a run does that. But 1.15 gives up where a fed op does not declare its shape.
    """
    return {tf.identity(0, name="unoptimised"): np.zeros([], np.int32)} if IS_TF1 else {}


def past_hooks(monitored: Any, call: Callable[[tf.Session], _Result]) -> _Result:
    """Calls `call` on the session inside a monitored one, and again after each recovery."""
    if monitored._is_closed():
        raise RuntimeError("The session is closed. Make this call inside its `with` block.")
    # The step context itself would go on offering the session that was lost.
    return monitored.run_step_fn(lambda step_context: call(monitored._tf_sess()))


def fetchable(cls: _Class) -> _Class:
    """Lets `Session.run` and `nest` take a dataclass apart, as they do an `attrs` class."""
    cls.__attrs_attrs__ = dataclasses.fields(cls)  # type: ignore[attr-defined]
    return cls


def prepare_cleanup(session: tf.Session, key: tf.Tensor, op: tf.Operation) -> Callable[[Any], None]:
    """A function that runs `op` with a value for `key`, and raises once the session is gone.

    A finaliser may call it: it takes no lock, reads no graph, and needs none of the pool's threads.
    """
    limits = {"timeout_in_ms": 2000} if session.sess_str else {"inter_op_thread_pool": -1}
    options = config_pb2.CallableOptions(feed=[key.name], target=[op.name], run_options=limits)
    made = session._do_call(session._make_callable_from_options, options)
    call, handle, made._handle = type(made).__call__, made._handle, None
    reference = weakref.ref(session)

    def run(value: Any) -> None:
        living = reference()
        if living is None or living._closed:
            raise tf.errors.CancelledError(None, None, "The session is closed.")
        call(types.SimpleNamespace(_session=living, _handle=handle), value)

    return run
