"""Finds, in one trace of a model, the tensors that another trace of it gives."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.constructs import Reader
from hvp_tf.graph.walk import ancestors

# These differ from trace to trace.
_IGNORED = ("seed", "seed2", "token")


def alike(patterns: Any, result: tf.Tensor) -> list[Any]:
    """The tensors on the way to `result` that the same ops compute from the same inputs.

    A pattern that is not found stands for itself.
    """
    patterns = tf.nest.flatten(patterns)
    tensors = [each for each in (*patterns, result) if isinstance(each, tf.Tensor)]
    kinds = _Kinds().of(tensors, {})
    ops = ancestors([result]) if isinstance(result, tf.Tensor) else []

    def copies(pattern: Any) -> list[Any]:
        kind = kinds[pattern.op] if isinstance(pattern, tf.Tensor) else -1
        return [op.outputs[pattern.value_index] for op in ops if kinds.get(op) == kind]

    return [copy for pattern in patterns for copy in copies(pattern) or [pattern]]


class _Kinds:
    """Numbers the ops. Two have one number if they compute the same, random draws apart."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._reader = Reader()

    def of(
        self, results: Sequence[tf.Tensor], arguments: Mapping[tf.Operation, int]
    ) -> dict[tf.Operation, int]:
        kinds: dict[tf.Operation, int] = {}
        for op in ancestors(results, controls=lambda op: ()):
            description: Hashable
            if not op.inputs and op.type != "Const":  # An input, a variable or a table.
                description = arguments.get(op, op)
            else:
                description = op.type, _settings(op), *map(self._body, self._reader.functions(op))
            inputs = tuple((kinds[tensor.op], tensor.value_index) for tensor in op.inputs)
            kinds[op] = self._numbers.setdefault((description, inputs), len(self._numbers))
        return kinds

    def _body(self, graph: tf.Graph) -> Hashable:
        kinds = self.of(graph.outputs, {t.op: index for index, t in enumerate(graph.inputs)})
        return tuple((kinds[tensor.op], tensor.value_index) for tensor in graph.outputs)


def _settings(op: tf.Operation) -> Hashable:
    return frozenset(
        (name, value.SerializeToString())
        for name, value in op.node_def.attr.items()
        if not (name.startswith("_") or name in _IGNORED or value.func.name or value.list.func)
    )
