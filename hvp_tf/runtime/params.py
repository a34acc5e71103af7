"""The public flat views: of variables, and of tensors in their place."""

from __future__ import annotations

from typing import Any, Iterable, NoReturn, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.point import Point, substitute
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout, as_array, as_tensor, check_graph, is_eager, traced_with
from hvp_tf.graph.scopes import Lazy, Once, building
from hvp_tf.graph.walk import ancestors
from hvp_tf.runtime import sessions


class FlatParams(Layout):
    """A list of variables as one flat vector: each is flattened row-major, and they are joined.

    They may be ref, resource, partitioned, eager or Keras variables, all float32 or all float64.
    """

    def __init__(self, variables: Iterable[Any]) -> None:
        super().__init__(variables)
        self._values = (_EagerValues if is_eager(self) else _GraphValues)(self)

    def build(self) -> FlatParams:
        """Adds the ops that `set` needs, so that the graph can be finalised. Returns `self`."""
        self._access().setter()
        return self

    def get(self, session: Any = None) -> np.ndarray:
        """Returns the variables' values as one array; inside a `tf.function`, as a tensor."""
        return self._access().get(session)

    def set(self, flat: Any, session: Any = None) -> None:
        """Sets all the variables from one flat vector, in one run."""
        self._access().set(flat, session)

    def substitute(self, flat: Any, tensors: Any, *, hold_stopped: bool = False) -> Any:
        """Returns copies of `tensors`, a nest, which read `flat` in place of the variables.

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
        session = sessions.resolve(session, self._layout.graph)
        return self._layout.flatten(sessions.run(session, self._layout.variables))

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


class Activations(FlatParams):
    """Tensors to pass as `params`, for derivatives with respect to inputs or activations.

    They cannot be read or written. If any size is unknown, list all their full shapes in `shapes`.
    """

    def __init__(self, tensors: Any, *, shapes: Iterable[Sequence[int]] | None = None) -> None:
        tensors = tf.nest.flatten(tensors)
        for tensor in tensors:
            if not isinstance(tensor, tf.Tensor) or compat.is_eager(tensor):
                raise InputTypeError(f"Activations takes graph tensors, got {tensor!r}.")
            earlier = set(ancestors(tensor.op.inputs))
            for other in tensors:
                if other.op in earlier:
                    raise InputError(
                        f"{tensor.name} is computed from {other.name}, so they cannot move apart. "
                        "Take one at a time."
                    )
        listed = [tensor.shape for tensor in tensors] if shapes is None else list(shapes)
        if len(listed) != len(tensors):
            raise InputError(f"shapes must list one shape for each of the {len(tensors)} tensors.")
        Layout.__init__(self, map(_AsVariable, tensors, listed), list)

    def _access(self) -> NoReturn:
        raise InputError(
            "Activations have no values of their own and cannot be written, so no step can move "
            "them. To read them, run the tensors with a feed. For a step, pass variables."
        )


class _AsVariable:
    """As much of a variable as a flat view and a replay look at."""

    def __init__(self, tensor: tf.Tensor, shape: Any) -> None:
        self.handle, self.name, self.graph = tensor, tensor.name, tensor.graph
        self.op, self.dtype, self.shape = tensor.op, tensor.dtype, tf.TensorShape(shape)
        if not (self.shape.is_fully_defined() and self.shape.is_compatible_with(tensor.shape)):
            raise InputError(
                f"{tensor.name} has shape {tensor.shape}, and a flat vector needs all its sizes. "
                "Give them with shapes=[...], one full shape for each tensor."
            )

    def read_value(self) -> tf.Tensor:
        return tf.ensure_shape(self.handle, self.shape)
