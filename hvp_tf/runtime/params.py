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
        self._values = (_EagerValues if is_eager(self) else _GraphValues)(self)

    def build(self) -> FlatParams:
        """Adds the ops that `set` needs."""
        self._access().setter()
        return self

    def get(self, session: Any = None) -> np.ndarray:
        """The variables' values. Inside a `tf.function`, they are a tensor."""
        return self._access().get(session)

    def set(self, flat: Any, session: Any = None) -> None:
        """Writes all the variables in one run."""
        self._access().set(flat, session)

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

    def _access(self) -> _GraphValues | _EagerValues:
        return self._values


class _GraphValues:
    """Reads and writes a graph's variables, through a session."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.setter = layout, Lazy(layout.graph, "FlatParams", self._build_setter)

    def get(self, session: Any) -> np.ndarray:
        layout = self._layout
        return layout.flatten(
            sessions.run(sessions.resolve(session, layout.graph), layout.variables)
        )

    def set(self, flat: Any, session: Any) -> None:
        layout = self._layout
        # This copies, as it must: a variable may adopt the memory that it is fed.
        values = as_array(flat, "The flat vector", (layout.size,), layout.dtype)
        session = sessions.resolve(session, layout.graph)
        placeholder, assign = self.setter()
        sessions.run(session, assign, {placeholder: values})

    def _build_setter(self) -> tuple[tf.Tensor, tf.Operation]:
        placeholder = tf.placeholder(self._layout.dtype, [self._layout.size], name="values")
        return placeholder, assignment(self._layout, placeholder)


class _EagerValues:
    """Reads and writes eager variables."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.setter = layout, Once(self._trace_setter)

    def get(self, session: Any) -> np.ndarray:
        sessions.check_absent(session)
        flat = self._layout.flatten(self._layout.variables)
        return flat.numpy() if compat.is_eager(flat) else flat

    def set(self, flat: Any, session: Any) -> None:
        sessions.check_absent(session)
        layout, flat = self._layout, np.asarray(flat) if tf.executing_eagerly() else flat
        self.setter()(as_tensor(flat, "The flat vector", (layout.size,), layout.dtype))

    def _trace_setter(self) -> Any:
        """One call writes them all, so that an interrupt cannot come between two."""
        layout = self._layout

        def assign(flat: tf.Tensor) -> None:
            assignment(traced_with(layout, flat), flat)

        return tf.function(assign, [tf.TensorSpec([layout.size], layout.dtype)], autograph=False)


def assignment(params: Layout, flat: Any) -> tf.Operation:
    with building(params.graph, "assign"):
        parts = params.unflatten(flat)
        return tf.group([v.assign(part, read_value=False) for v, part in zip(params, parts)])


def as_params(params: Iterable[Any], tensors: Any = ()) -> FlatParams:
    """`tensors` are what is computed from the variables."""
    return traced_with(params if isinstance(params, FlatParams) else FlatParams(params), tensors)
