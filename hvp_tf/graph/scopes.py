"""Where new ops go, and when."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, Callable, Generic, Iterator, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import FinalizedGraphError
from hvp_tf.waiting import lengthy

_Result = TypeVar("_Result")

# A graph has one loop or branch under construction for all threads, so they must take turns.
_LOCKS: Any = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _turn_to_build(graph: tf.Graph, name: str) -> Iterator[None]:
    lock = _LOCKS.setdefault(graph, threading.RLock())
    with lock, lengthy(f"building {name}", lambda: graph.version):
        yield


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
    with _turn_to_build(graph, name), target.as_default(), tf.name_scope(name):
        yield


@contextlib.contextmanager
def building_on(name: str, *values: Any) -> Iterator[None]:
    """Sends ops to the graph of the first graph tensor in `values`, or to the default one."""
    graphs = [each.graph for each in tf.nest.flatten(values) if compat.is_symbolic(each)]
    with building(graphs[0] if graphs else tf.get_default_graph(), name):
        yield


@contextlib.contextmanager
def hoisted(graph: tf.Graph, name: str) -> Iterator[None]:
    """Sends ops to the top level of `graph`, out of any loop or branch, so all can share them."""
    turn = _turn_to_build(graph, name)
    with turn, graph.as_default(), graph.control_dependencies(None), building(graph, name):
        yield


class Once(Generic[_Result]):
    """Calls `build` when its result is first needed, and again only if that call failed."""

    def __init__(self, build: Callable[[], _Result]) -> None:
        self._build = build
        self._built: list[_Result] = []
        self._lock = threading.RLock()

    def __call__(self) -> _Result:
        if not self._built:
            with self._turn():
                if not self._built:
                    self._built.append(self._build())
        return self._built[0]

    def _turn(self) -> Any:
        return self._lock


class Lazy(Once[_Result]):
    """Builds ops when they are first needed, at the top level of `graph`.

    What is `late` belongs to something that the user has built or run already, and was put off
    only to save time. So it is added even if the graph has been finalised since.
    """

    def __init__(
        self, graph: tf.Graph, name: str, build: Callable[[], _Result], *, late: bool = False
    ) -> None:
        super().__init__(build)
        self._graph, self._name, self._late = graph, name, late

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        graph, name = self._graph, self._name
        opened = compat.reopened(graph) if self._late else contextlib.nullcontext()
        with _turn_to_build(graph, name), opened, hoisted(graph, name):
            yield
