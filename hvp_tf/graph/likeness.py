"""Finds the tensors that equal ops compute from equal inputs."""

from __future__ import annotations

from typing import Any, Container, Hashable, Iterable

from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, ancestors, bodies_of, key

# These differ from trace to trace.
_IGNORED = ("seed", "seed2", "token")


def alike(patterns: Any, result: tf.Tensor) -> list[Any]:
    """The tensors on the way to `result` that the same ops compute from the same inputs.

    A pattern that is not found stands for itself.
    """
    patterns = tf.nest.flatten(patterns)
    tensors = [each for each in (*patterns, result) if isinstance(each, tf.Tensor)]
    numbers = Numbering(_IGNORED)
    numbers.add(ancestors(tensors, controls=False))
    ops = ancestors([result]) if isinstance(result, tf.Tensor) else []

    def copies(pattern: Any) -> list[Any]:
        number = numbers[pattern] if isinstance(pattern, tf.Tensor) else -1
        return [tensor for op in ops for tensor in op.outputs if numbers[tensor] == number]

    return [copy for pattern in patterns for copy in copies(pattern) or [pattern]]


class Numbering:
    """Tensors share a number if the ops added compute them alike, `ignored` attributes apart.

    Any other tensor, such as an input or a variable, has a number of its own.
    """

    def __init__(self, ignored: Container[str] = ()) -> None:
        self._ignored = ignored
        self._numbers: dict[Key, int] = {}
        self._known: dict[Hashable, int] = {}

    def __getitem__(self, tensor: tf.Tensor) -> int:
        return self._numbers.setdefault(key(tensor), self._intern(key(tensor)))

    def add(self, ops: Iterable[tf.Operation]) -> None:
        """Each op must come after those that it reads."""
        for op in ops:
            if op.inputs or op.type == "Const":
                bodies = tuple(map(self._body, bodies_of(op)))
                what = op.type, self._settings(op), bodies, *map(self.__getitem__, op.inputs)
                for tensor in op.outputs:
                    self._numbers[key(tensor)] = self._intern((what, tensor.value_index))

    def _intern(self, what: Hashable) -> int:
        return self._known.setdefault(what, len(self._known))

    def _body(self, graph: tf.Graph) -> Hashable:
        self._numbers.update((key(t), self._intern(place)) for place, t in enumerate(graph.inputs))
        self.add(ancestors(graph.outputs, controls=False))
        return tuple(map(self.__getitem__, graph.outputs))

    def _settings(self, op: tf.Operation) -> Hashable:
        return frozenset(
            (name, value.SerializeToString())
            for name, value in op.node_def.attr.items()
            if not (name[0] == "_" or name in self._ignored or value.func.name or value.list.func)
        )
