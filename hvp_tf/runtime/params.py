"""The public flat view of variables."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.point import Point, substitute
from hvp_tf.compat import tf
from hvp_tf.graph.layout import Layout, as_array, as_tensor, check_graph, is_eager, traced_with
from hvp_tf.graph.scopes import Lazy, Once, building
from hvp_tf.runtime import sessions


class FlatParams(Layout):
    """Variables seen as one vector: in list order, each row-major.

    They may be ref, resource, partitioned, eager or Keras variables, all float32 or all float64.
    """

    def __init__(self, variables: Iterable[Any]) -> None:
        super().__init__(variables)
        self._setter: Once[Any] = (
            Once(self._trace_setter)
            if is_eager(self)
            else Lazy(self.graph, "FlatParams", self._build_setter)
        )

    def build(self) -> FlatParams:
        """Adds the ops that `set` needs."""
        self._setter()
        return self

    def get(self, session: Any = None) -> np.ndarray:
        """The variables' values. Inside a `tf.function`, they are a tensor."""
        if is_eager(self):
            sessions.check_absent(session)
            flat = self.flatten(self.variables)
            return flat.numpy() if compat.is_eager(flat) else flat
        return self.flatten(sessions.run(sessions.resolve(session, self.graph), self.variables))

    def set(self, flat: Any, session: Any = None) -> None:
        """Writes all the variables in one run."""
        if is_eager(self):
            sessions.check_absent(session)
            flat = np.asarray(flat) if tf.executing_eagerly() else flat
            self._setter()(as_tensor(flat, "The flat vector", (self.size,), self.dtype))
            return
        # This copies, as it must: a variable may adopt the memory that it is fed.
        values = as_array(flat, "The flat vector", (self.size,), self.dtype)
        session = sessions.resolve(session, self.graph)
        placeholder, assign = self._setter()
        sessions.run(session, assign, {placeholder: values})

    def substitute(self, flat: Any, tensors: Any, *, hold_stopped: bool = False) -> Any:
        """`tensors` as they would be if the variables held `flat`, in the same structure.

        With `hold_stopped`, the results of `stop_gradient` keep their present values.
        """
        params = traced_with(self, tensors)
        with building(params.graph, "substitute"):
            flat = as_tensor(flat, "The flat vector", (self.size,), self.dtype)
            structure = tf.nest.map_structure(params._as_graph_tensor, tensors)
            leaves = tf.nest.flatten(structure, expand_composites=True)
            originals = [leaf for leaf in leaves if leaf is not None]
            if hold_stopped:
                point = Point(params, values=originals)
                copies = iter(point.moved(params, flat, [point[tensor] for tensor in originals]))
            else:
                copies = iter(substitute(params, flat, originals))
            results = [None if leaf is None else next(copies) for leaf in leaves]
            return tf.nest.pack_sequence_as(structure, results, expand_composites=True)

    def _as_graph_tensor(self, value: Any) -> Any:
        if value is None or isinstance(value, (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)):
            return value
        for part in compat.variable_parts(value):
            check_graph(part, "Each thing to substitute in", self.graph)
        return tf.convert_to_tensor(value)

    def _build_setter(self) -> tuple[tf.Tensor, tf.Operation]:
        placeholder = tf.placeholder(self.dtype, [self.size], name="values")
        return placeholder, assignment(self, placeholder)

    def _trace_setter(self) -> Any:
        """One call writes them all, so that an interrupt cannot come between two."""

        def assign(flat: tf.Tensor) -> None:
            assignment(traced_with(self, flat), flat)

        return tf.function(assign, [tf.TensorSpec([self.size], self.dtype)], autograph=False)


def assignment(params: Layout, flat: Any) -> tf.Operation:
    with building(params.graph, "assign"):
        parts = params.unflatten(flat)
        return tf.group([v.assign(part, read_value=False) for v, part in zip(params, parts)])


def as_params(params: Iterable[Any], tensors: Any = ()) -> FlatParams:
    """`tensors` are what is computed from the variables."""
    return traced_with(params if isinstance(params, FlatParams) else FlatParams(params), tensors)
