"""The public flat view of variables."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.point import Point, substitute
from hvp_tf.compat import tf
from hvp_tf.graph.layout import Layout, as_array, as_tensor, check_graph
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.runtime import sessions


class FlatParams(Layout):
    """Variables seen as one vector: in list order, each row-major.

    They may be ref, resource, partitioned or Keras variables, all float32 or all float64.
    """

    def __init__(self, variables: Iterable[Any]) -> None:
        super().__init__(variables)
        self._setter = Lazy(self.graph, "FlatParams", self._build_setter)

    def build(self) -> FlatParams:
        """Adds the ops that `set` needs."""
        self._setter()
        return self

    def get(self, session: Any = None) -> np.ndarray:
        """The variables' values."""
        return self.flatten(sessions.run(sessions.resolve(session, self.graph), self.variables))

    def set(self, flat: Any, session: Any = None) -> None:
        """Writes all the variables in one run."""
        # This copies, as it must: a variable may adopt the memory that it is fed.
        values = as_array(flat, "The flat vector", (self.size,), self.dtype)
        session = sessions.resolve(session, self.graph)
        placeholder, assign = self._setter()
        sessions.run(session, assign, {placeholder: values})

    def substitute(self, flat: Any, tensors: Any, *, hold_stopped: bool = False) -> Any:
        """`tensors` as they would be if the variables held `flat`, in the same structure.

        With `hold_stopped`, the results of `stop_gradient` keep their present values.
        """
        with building(self.graph, "substitute"):
            flat = as_tensor(flat, "The flat vector", (self.size,), self.dtype)
            structure = tf.nest.map_structure(self._as_graph_tensor, tensors)
            leaves = tf.nest.flatten(structure, expand_composites=True)
            originals = [leaf for leaf in leaves if leaf is not None]
            if hold_stopped:
                point = Point(self, values=originals)
                copies = iter(point.moved(self, flat, [point[tensor] for tensor in originals]))
            else:
                copies = iter(substitute(self, flat, originals))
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


def assignment(params: Layout, flat: Any) -> tf.Operation:
    with building(params.graph, "assign"):
        parts = params.unflatten(flat)
        return tf.group([v.assign(part, read_value=False) for v, part in zip(params, parts)])


def as_params(params: Iterable[Any]) -> FlatParams:
    return params if isinstance(params, FlatParams) else FlatParams(params)
