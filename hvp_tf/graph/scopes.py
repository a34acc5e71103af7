"""Where new ops go, and when."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Generic, Iterator, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import FinalizedGraphError

_Result = TypeVar("_Result")


@contextlib.contextmanager
def building(graph: tf.Graph, name: str) -> Iterator[None]:
    """Sends ops to `graph`, or to the loop or branch of it that is being built."""
    if graph.finalized:
        raise FinalizedGraphError(
            f"{name} needs new ops, but the graph is finalized. Create what you need, and call "
            "its .build(), before finalizing the graph or opening a MonitoredSession."
        )
    default = tf.get_default_graph()
    target = default if graph in compat.enclosing_graphs(default) else graph
    with target.as_default(), tf.name_scope(name):
        yield


@contextlib.contextmanager
def building_on(name: str, *values: Any) -> Iterator[None]:
    """In the graph of whichever of `values` has one."""
    graphs = [
        each.graph
        for each in tf.nest.flatten(values)
        if compat.is_tensor(each) and not compat.is_eager(each)
    ]
    with building(graphs[0] if graphs else tf.get_default_graph(), name):
        yield


@contextlib.contextmanager
def hoisted(graph: tf.Graph, name: str) -> Iterator[None]:
    """Sends ops to the top level of `graph`, out of any loop or branch, so all can share them."""
    with graph.as_default(), graph.control_dependencies(None), building(graph, name):
        yield


class Once(Generic[_Result]):
    """Calls `build` when its result is first needed, and again only if that call failed."""

    def __init__(self, build: Callable[[], _Result]) -> None:
        self._build = build
        self._built: list[_Result] = []
        self._lock = threading.RLock()

    def __call__(self) -> _Result:
        with self._lock:
            if not self._built:
                self._built.append(self._build())
        return self._built[0]
