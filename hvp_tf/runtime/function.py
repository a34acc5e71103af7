"""Tensors as a Python function of arrays."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import prepare


def compile_function(inputs: Iterable[Any], outputs: Any) -> CompiledFunction:
    """Returns a function `f(*values, session=None)` that feeds `inputs` and fetches `outputs`.

    `outputs` is any nest of tensors, ops and None. To put off building them until the first call,
    pass a function that returns the nest.
    """
    return CompiledFunction(inputs, outputs)


class CompiledFunction:
    """What `compile_function` returns."""

    def __init__(self, inputs: Iterable[Any], outputs: Any) -> None:
        if compat.is_tensor(inputs):
            raise InputTypeError(f"inputs must be a list of tensors, got just {inputs!r}.")
        self._inputs = list(inputs)
        for position, tensor in enumerate(self._inputs):
            if not isinstance(tensor, (tf.Tensor, tf.SparseTensor)) or compat.is_eager(tensor):
                raise InputTypeError(f"Input {position} must be a graph tensor, got {tensor!r}.")
            if any(tensor is earlier for earlier in self._inputs[:position]):
                raise InputError(f"Input {_name(tensor)!r} is listed twice. List it once.")
        known = [*self._inputs, *tf.nest.flatten(outputs)]
        self._graph = next((each.graph for each in known if hasattr(each, "graph")), None)
        self._outputs = Once(lambda: self._build(outputs) if callable(outputs) else outputs)

    def build(self) -> CompiledFunction:
        """Builds the outputs now, if a function was given for them."""
        self._outputs()
        return self

    def __call__(self, *values: Any, session: Any = None) -> Any:
        if len(values) != len(self._inputs):
            names = [_name(tensor) for tensor in self._inputs]
            missing = f" Missing: {names[len(values) :]}." if len(values) < len(names) else ""
            raise InputTypeError(
                f"Expected {len(names)} values, for {names}, got {len(values)}.{missing}"
            )
        session = sessions.resolve(session, self._graph)
        self._graph = self._graph or session.graph
        feed = prepare(dict(zip(self._inputs, values)), self._graph)
        outputs = self._outputs()
        leaves = tf.nest.flatten(outputs)
        fetched = iter(sessions.run(session, [leaf for leaf in leaves if leaf is not None], feed))
        results = [None if leaf is None else next(fetched) for leaf in leaves]
        return tf.nest.pack_sequence_as(outputs, results)

    def _build(self, thunk: Any) -> Any:
        graph = self._graph or tf.get_default_graph()
        if graph.finalized:  # The function may only look up what is there.
            try:
                with graph.as_default():
                    return thunk()
            except RuntimeError as error:
                if "finalized" not in str(error):
                    raise
        with hoisted(graph, "compile_function"):
            return thunk()


def _name(tensor: Any) -> str:
    return str(tensor.values.name if isinstance(tensor, tf.SparseTensor) else tensor.name)
