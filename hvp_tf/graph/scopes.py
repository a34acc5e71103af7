"""Where new ops go, and when."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from typing import Any, Callable, Generic, Iterator, TypeVar

from tqdm import tqdm

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import FinalizedGraphError
from hvp_tf.graph import interrupts

_Result = TypeVar("_Result")

_QUIET_SECONDS = 2.0
# A graph has one loop or branch under construction for all threads, so they must take turns.
_LOCKS: Any = weakref.WeakKeyDictionary()
_thread = threading.local()


@contextlib.contextmanager
def lengthy(graph: tf.Graph, task: str) -> Iterator[None]:
    """Work on `graph` that may take long. It shows progress, and Ctrl-C ends it cleanly."""
    with contextlib.ExitStack() as stack:
        if not hasattr(_thread, "task"):
            stack.enter_context(interrupts.deferred())
            _thread.task = task
            stack.callback(delattr, _thread, "task")
            if sys.stderr is not None and sys.stderr.isatty():
                done = threading.Event()
                bar = threading.Thread(target=_show, args=(graph, task, done), daemon=True)
                bar.start()
                stack.callback(bar.join)
                stack.callback(done.set)
        yield


@contextlib.contextmanager
def _turn_to_build(graph: tf.Graph, name: str) -> Iterator[None]:
    with _LOCKS.setdefault(graph, threading.RLock()), lengthy(graph, f"building {name}"):
        yield


def _show(graph: tf.Graph, task: str, done: threading.Event) -> None:
    if not done.wait(_QUIET_SECONDS):
        with tqdm(bar_format=f"hvp_tf: {task} ({{n}} ops, {{elapsed}})", leave=False) as bar:
            while not done.wait(0.2):
                bar.n = graph.version
                bar.refresh()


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
    with _turn_to_build(graph, name), graph.as_default():  # noqa: SIM117 (no room on one line)
        with graph.control_dependencies(None), building(graph, name):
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
    """The same for ops, which go to the top level of `graph`.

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
