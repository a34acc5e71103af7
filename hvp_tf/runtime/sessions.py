"""One way to run ops, for plain and monitored sessions."""

from __future__ import annotations

from typing import Any, Callable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.refusal import raise_if_guard
from hvp_tf.runtime import callables

IN_FUNCTION = (
    "This runs on the host, so it cannot be part of a tf.function or of another graph. Call it "
    "from eager code, with the loss as a function of a batch. In a tf.function, use matvec and cg."
)


def check_absent(session: Any) -> None:
    if session is not None:
        raise InputError(
            f"Eager variables need no session, and it is given as {type(session).__name__}. To "
            "pass several arrays as a batch, put them in one tuple."
        )


def resolve(session: Any, graph: tf.Graph | None = None) -> Any:
    """`session`, or the default one, once it is known to run `graph`."""
    if graph is not None and graph.building_function:
        raise InputError(IN_FUNCTION)
    if session is None:
        session = tf.get_default_session()
    if session is None:
        raise InputError(
            "There is no default session. Pass session=..., or call this inside "
            "`with session.as_default():`. A MonitoredSession is never the default."
        )
    if not hasattr(session, "run"):
        raise InputTypeError(f"Expected a session, got {type(session).__name__}.")
    if graph is not None and getattr(session, "graph", graph) is not graph:
        raise InputError(
            "The session runs another graph than the one that holds these tensors. "
            "Open it with tf.Session(graph=tensor.graph)."
        )
    if graph is not None:
        compat.note_session(graph, session)
    return session


def is_plain(session: Any) -> bool:
    """Whether `call` reaches one of TensorFlow's own sessions, and not a wrapper around one."""
    kinds = tf.Session, tf.InteractiveSession
    return bool(call(session, lambda inner: isinstance(inner, kinds)))


def run(session: Any, fetches: Any, feed: dict[Any, Any] | None = None) -> Any:
    """Runs `fetches` past a monitored session's hooks, which would count it as a training step."""
    return call(session, lambda inner: callables.run(inner, fetches, feed or {}))


def call(session: Any, work: Callable[[Any], Any]) -> Any:
    """Calls `work` on `session`, or on the one inside a monitored session, after each recovery."""
    try:
        if hasattr(session, "run_step_fn"):
            return compat.past_hooks(session, work)
        return work(session)
    except tf.errors.InvalidArgumentError as error:
        raise_if_guard(error)
        raise
