"""Reading and changing a graph's ops."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

import tensorflow.compat.v1 as tf


def is_stateful(op: tf.Operation) -> bool:
    return bool(op.op_def.is_stateful)


def enclosing_graphs(graph: tf.Graph) -> list[tf.Graph]:
    """`graph`, then each graph in which it is being traced as a function."""
    graphs = [graph]
    while graphs[-1].building_function and hasattr(graphs[-1], "outer_graph"):
        graphs.append(graphs[-1].outer_graph)
    return graphs


class _FinalForOthers:
    """A graph's "finalized" flag, which is false for the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread


@contextlib.contextmanager
def reopened(graph: tf.Graph) -> Iterator[None]:
    """Lets this thread add to a finalised graph. No session sees the new ops half made."""
    before = graph._finalized
    graph._finalized = before and _FinalForOthers()
    try:
        with graph._mutation_lock() if before else contextlib.nullcontext():
            yield
    finally:
        if before:
            graph._finalized = before


def birth(op: tf.Operation) -> int:
    """Its graph's version, just after the op was added."""
    return int(op._id)


def creation_stack(op: tf.Operation) -> list[tuple[str, int, str]]:
    """The file, line and function of each call that led to `op`, outermost first."""
    return [(frame[0], frame[1], frame[2]) for frame in op.traceback or ()]


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Has the ops that read `old` read `new`. No session may have seen them."""
    for op in old.consumers():
        for index in [i for i, tensor in enumerate(op.inputs) if tensor is old]:
            op._update_input(index, new)


def make_wait(op: tf.Operation, other: tf.Operation) -> None:
    op._add_control_input(other)


def text_attribute(op: tf.Operation, name: str) -> str | None:
    try:
        return op.get_attr(name).decode()
    except ValueError:
        return None


def set_text_attribute(op: tf.Operation, name: str, text: str) -> None:
    op._set_attr(name, tf.AttrValue(s=text.encode()))


def is_colocated(op: tf.Operation) -> bool:
    return bool(op.colocation_groups() != [f"loc:@{op.name}".encode()])


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)
