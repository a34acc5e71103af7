"""How a list of variables maps to one vector."""

from __future__ import annotations

import contextlib
import copy
import itertools
from typing import Any, ContextManager, Iterable, Iterator, TypeVar

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.scopes import building

_Self = TypeVar("_Self", bound="Layout")

_EAGER_WAYS = (
    "Compute the loss and call this inside a tf.function. Or pass the loss as a function of a "
    "batch, as in Hessian(function, variables).bind(data), or call hvp_tf.keras.bind(model, x, y)."
)


def plain_variables(variables: Iterable[Any]) -> list[tf.Variable]:
    """The plain variables behind `variables`. Raises if any of them is eager."""
    plain = _unwrapped(variables)
    for variable in filter(compat.is_eager, plain):
        raise InputError(
            f"Variable {variable.name!r} was created in eager mode, and this is for the variables "
            "of a graph and a session. An eager variable has its value already. hvp_tf's "
            "operators, TrustRegion and hvp_tf.keras take it as it is."
        )
    return plain


def _unwrapped(variables: Iterable[Any]) -> list[tf.Variable]:
    """`variables` as a list, with partitioned and Keras variables replaced by plain ones."""
    if compat.is_tensor(compat.variable_parts(variables)[0]) and hasattr(variables, "assign"):
        variables = [variables]
    if isinstance(variables, (str, tf.Tensor)) or not hasattr(variables, "__iter__"):
        raise InputTypeError(f"Expected a list of variables, got {variables!r}.")
    plain = [part for variable in variables for part in compat.variable_parts(variable)]
    for variable in plain:
        if not isinstance(variable, compat.Variable):
            raise InputTypeError(
                f"Expected a variable, got {variable!r}. Pass the variables themselves, such as "
                "tf.trainable_variables(), not their names or tensors computed from them. For "
                "derivatives with respect to tensors, pass hvp_tf.Activations(tensors)."
            )
    return plain


def collected_variables(graph: tf.Graph, *keys: str) -> list[tf.Variable]:
    """Each variable of these collections once: by default, the global and the local ones."""
    names = keys or (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
    found = plain_variables(v for name in names for v in graph.get_collection(name))
    return list({compat.variable_source(variable).op: variable for variable in found}.values())


def _home(variable: tf.Variable) -> tf.Graph | None:
    return None if compat.is_eager(variable) else variable.graph


def _check_members(variables: list[tf.Variable]) -> None:
    if not variables:
        raise InputError("The list of variables is empty. Check the scope that selected them.")
    first, seen = variables[0], set()
    for variable in variables:
        name, dtype = variable.name, variable.dtype.base_dtype
        if id(compat.variable_source(variable)) in seen:
            raise InputError(f"Variable {name!r} is listed twice. List each variable once.")
        seen.add(id(compat.variable_source(variable)))
        if _home(variable) is not _home(first):
            raise InputError(f"Variables {first.name!r} and {name!r} are in different graphs.")
        if dtype not in (tf.float32, tf.float64):
            raise InputError(
                f"Variable {name!r} is {dtype.name}, not float32 or float64. Leave it out."
            )
        if dtype != first.dtype.base_dtype:
            raise InputError(
                f"Variable {first.name!r} is {first.dtype.base_dtype.name} but {name!r} is "
                f"{dtype.name}. One vector has one dtype: make a separate list for each."
            )
        if not variable.shape.is_fully_defined():
            raise InputError(f"Variable {name!r} has shape {variable.shape}. Give it a full one.")


def dense(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.IndexedSlices):
        return tf.unsorted_segment_sum(tensor.values, tensor.indices, tensor.dense_shape[0])
    return tensor


class Layout:
    """Variables seen as one vector: in list order, each row-major."""

    def __init__(self, variables: Iterable[Any], unwrap: Any = _unwrapped) -> None:
        self._variables: list[Any] = unwrap(variables)
        _check_members(self._variables)
        self._shapes = [tuple(variable.shape.as_list()) for variable in self._variables]
        self._sizes = [int(np.prod(shape)) for shape in self._shapes]
        self._graph = _home(self._variables[0])

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables; a partitioned one stands here as its parts."""
        return list(self._variables)

    @property
    def names(self) -> list[str]:
        """The variables' names. Eager ones may share theirs, and then get a number."""
        return numbered(variable.name.partition(":")[0] for variable in self._variables)

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @property
    def dtype(self) -> tf.DType:
        return self._variables[0].dtype.base_dtype

    @property
    def graph(self) -> tf.Graph:
        """The variables' graph. For eager ones, it is that of the function which uses them."""
        if self._graph is None:
            raise InputError(
                f"This builds ops in a graph, and the variables are eager. {_EAGER_WAYS}"
            )
        return self._graph

    def __iter__(self) -> Iterator[tf.Variable]:
        return iter(self._variables)

    def __repr__(self) -> str:
        count = len(self._variables)
        return f"<{type(self).__name__}: {count} variables, {self.size} {self.dtype.name} values>"

    def flatten(self, parts: Iterable[Any]) -> Any:
        """Joins each variable's part into one vector. Tensors give a tensor, arrays an array."""
        parts = [part.value if compat.is_keras_variable(part) else part for part in parts]
        if len(parts) != len(self._variables):
            raise InputError(
                f"Expected {len(self._variables)} parts, one for each variable, got {len(parts)}."
            )
        names = [f"The part for {variable.name!r}" for variable in self._variables]
        if not any(map(compat.is_tensor, parts)):
            arrays = [as_array(*each, self.dtype) for each in zip(parts, names, self._shapes)]
            return np.concatenate([array.ravel() for array in arrays])
        with self._building("flatten"):
            tensors = [as_tensor(*each, self.dtype) for each in zip(parts, names, self._shapes)]
            return _joined([_reshaped(t, (n,)) for t, n in zip(tensors, self._sizes)])

    def unflatten(self, flat: Any) -> list[Any]:
        """Splits a vector into each variable's part. A tensor gives tensors, an array arrays."""
        name, shape = "The flat vector", (self.size,)
        if not compat.is_tensor(flat):
            pieces = np.split(as_array(flat, name, shape, self.dtype), np.cumsum(self._sizes[:-1]))
            return [piece.reshape(shape) for piece, shape in zip(pieces, self._shapes)]
        with self._building("unflatten"):
            pieces = tf.split(as_tensor(flat, name, shape, self.dtype), self._sizes)
            return [_reshaped(piece, shape) for piece, shape in zip(pieces, self._shapes)]

    def _building(self, name: str) -> ContextManager[Any]:
        return contextlib.nullcontext() if is_eager(self) else building(self.graph, name)


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number added to each that has come before."""
    found: dict[str, None] = {}
    for name in names:
        tries = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        found[next(each for each in tries if each not in found)] = None
    return list(found)


def is_eager(layout: Layout) -> bool:
    return compat.is_eager(next(iter(layout)))


def traced_with(layout: _Self, tensors: Any) -> _Self:
    """`layout`, with eager variables placed in the function that holds `tensors` or is traced."""
    if not is_eager(layout) or callable(tensors):
        return layout
    leaves = filter(compat.is_symbolic, tf.nest.flatten(tensors, expand_composites=True))
    graphs = [tensor.graph for tensor in leaves] or [tf.get_default_graph()]
    innermost = max(graphs, key=lambda graph: len(compat.enclosing_graphs(graph)))
    seen = copy.copy(layout)
    seen._graph = innermost if innermost.building_function else None
    return seen


def sources(layout: Layout) -> list[tf.Tensor]:
    """For each variable, the tensor through which ops of the layout's graph reach it."""
    found = [compat.variable_source(variable) for variable in layout]
    if not is_eager(layout):
        return found
    with layout.graph.as_default():
        return [layout.graph.capture(handle) for handle in found]


def _reshaped(tensor: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)


def _joined(vectors: list[tf.Tensor], most: int = 256) -> tf.Tensor:
    """Joins in two stages, along two axes: Grappler is very slow on one wide concat."""
    if len(vectors) <= most:
        return tf.concat(vectors, 0)
    rows = [tf.concat(vectors[i : i + most], 0)[None] for i in range(0, len(vectors), most)]
    return tf.reshape(tf.concat(rows, 1), [-1])


def as_layout(params: Iterable[Any], tensors: Any = ()) -> Layout:
    """`params` as a layout, in the graph of the `tensors` that are computed from them."""
    return traced_with(params if isinstance(params, Layout) else Layout(params), tensors)


def same_variables(first: Layout, second: Layout) -> bool:
    ours, theirs = ([id(compat.variable_source(v)) for v in each] for each in (first, second))
    return ours == theirs


def _check_shape(name: str, found: Any, expected: Any) -> None:
    found = tf.TensorShape(found)
    if not found.is_compatible_with(expected):
        raise InputError(f"{name} must have shape {expected}, but has {tuple(found.as_list())}.")


def as_array(value: Any, name: str, shape: tuple[int | None, ...], dtype: tf.DType) -> np.ndarray:
    """A copy of `value` as an array of this shape and dtype."""
    if value is None:
        raise InputError(f"{name} is None. For a gradient with zeros filled in, use flat_gradient.")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise InputTypeError(f"{name} must hold real numbers, but holds {array.dtype}.")
    _check_shape(name, array.shape, shape)
    return array.astype(dtype.as_numpy_dtype)


def as_tensor(value: Any, name: str, shape: Any, dtype: tf.DType) -> tf.Tensor:
    """`value` as a tensor of this shape and dtype. Unknown sizes are checked at run time."""
    value = value.value if compat.is_keras_variable(value) else value
    if compat.is_symbolic(value):
        check_graph(value, name, tf.get_default_graph())
    elif not (compat.is_eager(value) and compat.is_eager_outside_functions()):
        return tf.constant(as_array(value, name, shape, dtype))
    tensor = tf.convert_to_tensor(dense(value))
    if tensor.dtype.base_dtype != dtype:
        raise InputTypeError(
            f"{name} must be {dtype.name}, like the variables, but is "
            f"{tensor.dtype.base_dtype.name}. Convert it with tf.cast."
        )
    _check_shape(name, tensor.shape, shape)
    return tensor if tensor.shape.is_fully_defined() else tf.ensure_shape(tensor, shape)


def check_graph(tensor: Any, name: str, graph: tf.Graph) -> None:
    """Raises unless `tensor` is a graph tensor that ops of `graph` can use."""
    if isinstance(tensor, compat.Variable) and compat.is_eager(tensor) and graph.building_function:
        return
    if not compat.is_symbolic(tensor):
        ways = f" {_EAGER_WAYS}" if graph.building_function else ""
        raise InputTypeError(f"{name} must be a graph tensor, but is {tensor!r}.{ways}")
    if tensor.graph not in compat.enclosing_graphs(graph):
        raise InputError(
            f"{name} ({tensor.name!r}) is not in the variables' graph. Build both in one graph, "
            "and pass what a loop or function returns, not a tensor from inside it."
        )


def check_scalar(tensor: Any, name: str, graph: tf.Graph) -> None:
    """Raises unless `tensor` is one floating-point number in `graph`."""
    check_graph(tensor, name, graph)
    if not tensor.dtype.is_floating:
        raise InputTypeError(f"{name} must be floating-point, but is {tensor.dtype.name}.")
    if tensor.shape.rank and any(size not in (1, None) for size in tensor.shape.as_list()):
        raise InputError(
            f"{name} ({tensor.name!r}) must be one number, but has shape {tensor.shape}. "
            "Reduce it with tf.reduce_mean or tf.reduce_sum."
        )
