"""Walks over a graph's edges. None recurses, since unrolled networks are thousands of ops deep."""

from __future__ import annotations

import collections
from typing import Callable, Container, Hashable, Iterable, NamedTuple, Sequence, Tuple, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf

_Node = TypeVar("_Node", bound=Hashable)

# Tensors inside functions are not hashable.
Key = Tuple[tf.Operation, int]

# The first input of these picks a body, and is not passed to it.
BRANCHES = ("Case", "If", "StatelessCase", "StatelessIf")
_READ_ONLY_SHAPES = ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "VariableShape", "ZerosLike")


def key(tensor: tf.Tensor) -> Key:
    return tensor.op, tensor.value_index


def distinct(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return list({key(tensor): tensor for tensor in tensors}.values())


def bare(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor that `tensor` is only an Identity of."""
    while tensor.op.type == "Identity" and not compat.gradient_override(tensor.op):
        tensor = tensor.op.inputs[0]
    return tensor


def post_order(roots: Iterable[_Node], parents: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """Everything reachable from `roots`, each after its parents (cycles apart)."""
    order: list[_Node] = []
    seen: set[_Node] = set()
    path: list[_Node] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(parents(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def producers(tensors: Iterable[tf.Tensor], given: Container[Key] = ()) -> list[tf.Operation]:
    return [tensor.op for tensor in tensors if key(tensor) not in given]


def ancestors(
    tensors: Iterable[tf.Tensor], given: Container[Key] = (), *, controls: bool = True
) -> list[tf.Operation]:
    """The ops that must run to get `tensors` when the `given` ones are known, in order."""
    return post_order(
        producers(tensors, given),
        lambda op: [*producers(op.inputs, given), *(op.control_inputs if controls else ())],
    )


def _waits_for(op: tf.Operation) -> list[tf.Operation]:
    return [*producers(op.inputs), *op.control_inputs]


def needed(roots: Iterable[tf.Operation]) -> list[tf.Operation]:
    """`roots`, and all the ops that they wait for."""
    return post_order(roots, _waits_for)


def descendants(
    roots: Iterable[tf.Operation],
    among: Iterable[tf.Operation],
    parents: Callable[[tf.Operation], Iterable[tf.Operation]] = _waits_for,
) -> set[tf.Operation]:
    """`roots`, and the ops `among` those given that wait for one."""
    children = collections.defaultdict(list)
    for op in among:
        for parent in parents(op):
            children[parent].append(op)
    return set(post_order(roots, children.__getitem__))


def downstream(sources: Container[Key], among: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The ops `among` those given that read one of the `sources`, or wait for an op that does."""
    return descendants([op for op in among if any(key(t) in sources for t in op.inputs)], among)


def computed_from(sources: Container[Key], among: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The ops `among` those given that the values of `sources` reach, and not just their shapes."""
    among = [op for op in among if op.type not in _READ_ONLY_SHAPES]
    first = [op for op in among if any(key(tensor) in sources for tensor in op.inputs)]
    return descendants(first, among, lambda op: producers(op.inputs))


def values_behind(ops: Iterable[tf.Operation]) -> set[Key]:
    """The tensors whose values, and not just their shapes, reach one of `ops`."""
    found = post_order(ops, lambda op: () if op.type in _READ_ONLY_SHAPES else producers(op.inputs))
    return {key(t) for op in found if op.type not in _READ_ONLY_SHAPES for t in op.inputs}


def frontier(
    results: Sequence[tf.Tensor], is_fixed: Callable[[tf.Tensor], bool]
) -> list[tf.Tensor]:
    """The last fixed tensors on the way to `results`. Once they are known, no other is needed."""
    redone = post_order(
        producers(results),
        lambda op: [*(t.op for t in op.inputs if not is_fixed(t)), *op.control_inputs],
    )
    return list(filter(is_fixed, distinct(tensor for op in redone for tensor in op.inputs)))


def bodies_of(op: tf.Operation) -> list[tf.Graph]:
    """The bodies of a call, `If`, `Case` or `While`; empty for any other op."""
    # A loop's state may change shape; its outputs have the shapes that always hold.
    shaped = op.outputs if op.type.endswith("While") else list(op.inputs)[op.type in BRANCHES :]
    return [compat.function_graph(op, name, shaped) for name in compat.function_names(op)]


def nested_ops(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """`ops`, and all the ops in the functions that they run."""
    return post_order(ops, lambda op: [o for body in bodies_of(op) for o in body.get_operations()])


def can_vary(tensor: tf.Tensor) -> bool:
    """Whether a derivative can flow through a tensor of this type."""
    dtype = tensor.dtype.base_dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.variant, tf.resource)


class PathNode(NamedTuple):
    """An op on a differentiable path, and which of its inputs and outputs lie on that path."""

    op: tf.Operation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
