"""A curvature matrix at one point, ready to multiply."""

from __future__ import annotations

import enum
from typing import Callable, TypeVar

from hvp_tf.autodiff.template import Template, VectorFunction
from hvp_tf.autodiff.tuning import Tuning
from hvp_tf.compat import tf
from hvp_tf.graph.layout import Layout

Result = TypeVar("Result")


class Route(enum.IntEnum):
    """How products were computed."""

    GAUSS_NEWTON = 0
    HESSIAN = 1
    FINITE_DIFFERENCE = 2
    # By an `hvp_approach` object of a drop-in optimizer.
    CALLBACK = 3


class Product:
    """Undamped products that all share one forward and one backward pass."""

    def __init__(
        self, multiply: VectorFunction, layout: Layout, route: Route, tuning: Tuning = Tuning.NONE
    ) -> None:
        self.template = Template(multiply, layout.dtype, tf.TensorShape([layout.size]), tuning)
        self.route = tf.constant(int(route))

    def use(
        self, consumer: Callable[[VectorFunction], Result], damping: tf.Tensor | None
    ) -> Result:
        """Builds `consumer`, such as a whole solve, on the function v ↦ A·v + damping·v."""
        return consumer(damped(self.template, damping))


def damped(multiply: VectorFunction, damping: tf.Tensor | None) -> VectorFunction:
    return multiply if damping is None else lambda v: multiply(v) + damping * v
