"""Whether ops will run on a GPU."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from hvp_tf.compat.graphs import enclosing_graphs


def note_session(graph: tf.Graph, session: Any) -> None:
    """What is built in `graph` from now on suits the devices of `session`."""
    if _gpus():
        graph._hvp_tf_hides_gpus = _session_hides_gpus(session)


def _session_hides_gpus(session: Any) -> bool | None:
    inner = session._tf_sess() if hasattr(session, "_tf_sess") else session
    config = getattr(inner, "_config", None)
    return None if config is None else config.device_count.get("GPU") == 0


def _gpus() -> list[Any]:
    return tf.config.experimental.list_physical_devices("GPU")


def hides_gpus(graph: tf.Graph) -> bool:
    """Whether there are GPUs, but not for the graph's session, or else not for this process."""
    if not _gpus():
        return False
    graphs, default = enclosing_graphs(graph), tf.get_default_session()
    known = [getattr(each, "_hvp_tf_hides_gpus", None) for each in graphs]
    known.append(
        _session_hides_gpus(default) if getattr(default, "graph", None) in graphs else None
    )
    known.append(not tf.config.experimental.get_visible_devices("GPU"))
    return next(each for each in known if each is not None)


def has_gpu() -> bool:
    """For the default graph."""
    return bool(_gpus()) and not hides_gpus(tf.get_default_graph())


def uses_tf32() -> bool:
    config = tf.config.experimental
    if not getattr(config, "tensor_float_32_execution_enabled", bool)():
        return False
    details = map(config.get_device_details, _gpus())
    return any(each.get("compute_capability", ()) >= (8, 0) for each in details)
