"""Tensors in the place of variables, for derivatives with respect to an input or an activation."""

from __future__ import annotations

from typing import Any, Iterable, NoReturn, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.walk import ancestors
from hvp_tf.runtime.params import FlatParams


class Activations(FlatParams):
    """Serves as `params` wherever nothing is written. `shapes` fills in the free sizes."""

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
