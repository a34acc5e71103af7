"""Where derivatives flow."""

from __future__ import annotations

from typing import Callable, Container, Iterable, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, PathNode, can_vary, downstream, key, post_order, producers
from hvp_tf.rules.table import passes_derivatives


def smooth_ancestors(
    results: Sequence[tf.Tensor],
    given: Container[Key] = (),
    inputs_of: Callable[[tf.Operation], Iterable[tf.Tensor]] = lambda op: op.inputs,
) -> list[tf.Operation]:
    """The ops that a backward pass from `results` goes through, up to the `given` tensors."""

    def varying(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        return [op for op in producers(filter(can_vary, tensors), given) if passes_derivatives(op)]

    return post_order(varying(results), lambda op: varying(inputs_of(op)))


def differentiable_path(
    sources: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
) -> list[PathNode]:
    """The ops through which `results` change smoothly with `sources`, in order."""
    starts = {key(source) for source in sources}
    ops = smooth_ancestors(results, starts)
    on_path = downstream(starts, ops)
    used = {key(t) for t in results} | {key(t) for op in on_path for t in op.inputs}
    live = set(starts)
    path = []
    for op in filter(on_path.__contains__, ops):
        inputs = tuple(i for i, tensor in enumerate(op.inputs) if key(tensor) in live)
        if inputs:
            outputs = [t for t in op.outputs if can_vary(t) and key(t) in used]
            live.update(map(key, outputs))
            path.append(PathNode(op, inputs, tuple(t.value_index for t in outputs)))
    return path


def smooth_sources(sources: Sequence[tf.Tensor], results: Sequence[tf.Tensor]) -> list[Key]:
    """Those of the `sources` with which `results` change smoothly."""
    path = differentiable_path(sources, results)
    reached = {*map(key, results), *(key(n.op.inputs[i]) for n in path for i in n.inputs)}
    return [key(source) for source in sources if key(source) in reached]
