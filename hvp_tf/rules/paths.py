"""Where derivatives flow, and where a stop is not meant to end them."""

from __future__ import annotations

from typing import Callable, Container, Iterable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, PathNode, can_vary, downstream, key, post_order, producers
from hvp_tf.rules.rule import bilinear, linear
from hvp_tf.rules.table import passes_derivatives, rule_for

# Through these a v2 loop or branch keeps a tensor for its backward pass.
_KEEPERS = ("OptionalFromValue", "TensorListPushBack")
# Linear between their kinks, as are the ops whose forward rule is `linear`.
_STRAIGHT = ("AddN", "Cast", "LeakyRelu", "Max", "MaxPool", "Maximum", "Minimum", "Relu", "Relu6")
_SCALING = ("RealDiv", (0,))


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


def is_multilinear(sources: Sequence[tf.Tensor], results: Sequence[tf.Tensor]) -> bool:
    """Whether, between kinks, the `results` are linear in each of the `sources` alone."""
    moved_by = {key(source): 1 << place for place, source in enumerate(sources)}
    for op, places, _ in differentiable_path(sources, results):
        forward, seen = rule_for(op).forward, 0
        is_product = forward is bilinear or op.type == "Einsum"
        is_straight = forward is linear or op.type in _STRAIGHT or (op.type, places) == _SCALING
        if compat.gradient_override(op) or not (is_product or is_straight):
            return False
        for each in (moved_by[key(op.inputs[place])] for place in places):
            if is_product and seen & each:
                return False
            seen |= each
        moved_by.update(dict.fromkeys(map(key, op.outputs), seen))
    return True


def is_in_variance(stop: tf.Operation) -> bool:
    """Whether it is the one `stop_gradient` that does not mean "constant": that in a variance.

    On 1.15, `nn.moments` computes mean((x − stop_gradient(mean(x)))²). The stop changes neither the
    value nor the gradient, and spoils the second derivative.
    """
    mean = stop.inputs[0].op
    if mean.type != "Mean" or not mean.get_attr("keep_dims"):
        return False

    def subtracts(op: tf.Operation, kind: str) -> bool:
        return (
            op.type == kind and op.inputs[1].op is stop and _is_same(op.inputs[0], mean.inputs[0])
        )

    users = _users(stop)
    squares = [op for op in users if subtracts(op, "SquaredDifference")]
    slopes = [op for op in users if subtracts(op, "Sub") and _is_in_gradient(op)]
    averages = [user for op in squares for user in _users(op)]
    is_only_use = len(squares) + len(slopes) == len(users)
    return bool(averages) and is_only_use and all(_is_like(op, mean) for op in averages)


def _is_same(a: tf.Tensor, b: tf.Tensor) -> bool:
    """Each use of a resource variable reads it anew."""
    are_reads = a.op.type == b.op.type == "ReadVariableOp"
    return a is b or (are_reads and a.op.inputs[0] is b.op.inputs[0])


def _users(op: tf.Operation) -> list[tf.Operation]:
    readers = (user for user in op.outputs[0].consumers() if user.type not in _KEEPERS)
    return [user for user in readers if any(map(can_vary, user.outputs))]


def _is_like(op: tf.Operation, mean: tf.Operation) -> bool:
    """Whether `op` averages over the same axes."""
    if op.type != "Mean":
        return False
    ours, theirs = (tf.get_static_value(each.inputs[1]) for each in (op, mean))
    is_known = ours is not None and theirs is not None
    return op.inputs[1] is mean.inputs[1] or (is_known and set(ours.flat) == set(theirs.flat))


def _is_in_gradient(difference: tf.Operation) -> bool:
    """SquaredDifference's gradient is (2·seed)·(x − y), whose ops all wait for the seed."""
    seeds = set(difference.control_inputs)
    factors = (t.op for user in _users(difference) if user.type == "Mul" for t in user.inputs)
    return any(op.type == "Mul" and op.inputs[1].op in seeds for op in factors)
