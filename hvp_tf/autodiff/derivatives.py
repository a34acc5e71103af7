"""Gradients, exact products and differences, as flat vectors."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from hvp_tf.autodiff.backprop import Derivatives, join
from hvp_tf.autodiff.point import DIFFERENCES, Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.compat import tf
from hvp_tf.compile.folding import folded
from hvp_tf.graph.layout import Layout, as_layout, as_tensor, check_scalar
from hvp_tf.graph.marks import cut
from hvp_tf.graph.scopes import building
from hvp_tf.graph.walk import ancestors
from hvp_tf.rules.sizes import Sizes


def flat_gradient(loss: tf.Tensor, params: Iterable[Any]) -> tf.Tensor:
    """The gradient of `loss` as one dense vector, with zeros for variables that it does not use."""
    layout = as_layout(params, loss)
    with building(layout.graph, "flat_gradient"):
        check_scalar(loss, "The loss", layout.graph)
        loss = tf.convert_to_tensor(loss)
        return Point(layout, once=[loss]).gradient(loss, layout)


def hvp(loss: tf.Tensor, params: Iterable[Any], v: Any) -> tf.Tensor:
    """The exact product of the Hessian of `loss` with the flat vector `v`."""
    layout = as_layout(params, loss)
    with building(layout.graph, "hvp"):
        check_scalar(loss, "The loss", layout.graph)
        loss = tf.convert_to_tensor(loss)
        v = as_tensor(v, "v", (layout.size,), layout.dtype)
        point = Point(layout, demands=[Demand(Need.CURVATURE, [loss])], way_out=DIFFERENCES)
        multiply = at_unit_scale(point, loss, lambda unit: pearlmutter(point, loss, layout, unit))
        return point.vouched(multiply, loss, layout)(v)


def at_unit_scale(
    point: Point, tensor: tf.Tensor, linear: Callable[[tf.Tensor], tf.Tensor]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """A linear map through `tensor`, kept from float16's narrow range if it computes in that."""
    if not point.has_float16(point[tensor]):
        return linear

    def scaled(v: tf.Tensor) -> tf.Tensor:
        largest = cut(tf.reduce_max(tf.abs(v)))
        scale = tf.where_v2(largest > 0, largest, tf.ones_like(largest))
        result = linear(v / scale)
        return tf.cast(tf.cast(result, tf.float64) * tf.cast(scale, tf.float64), result.dtype)

    return scaled


def pearlmutter(
    point: Point,
    loss: tf.Tensor,
    layout: Layout,
    v: tf.Tensor,
    seed: tf.Tensor | None = None,
    *,
    opens: bool = False,
) -> tf.Tensor:
    """H·v, as the gradient of ∇loss·v. `seed`, a 1, is where the first backward pass starts.

    If it `opens` loops, the point's `sequences` must close the result.
    """
    copy, sequences, leaves = point.scalar(loss), point.sequences, point.leaves_of(layout)
    copy = sequences.opened(folded([copy], leaves))[0] if opens else copy
    derivatives = Derivatives(
        copy, leaves, seed, sequences.ties, Sizes(ancestors([copy])) if opens else None
    )
    return join(layout, derivatives.product(layout.unflatten(v)))


def central_difference(
    point: Point,
    copies: Sequence[tf.Tensor],
    layout: Layout,
    v: tf.Tensor,
    choose_step: Callable[[tf.Tensor], Any],
) -> list[tf.Tensor]:
    """The rate at which `copies` change along `v`, from one move each way.

    `choose_step` gets a length for the move, ∛ε·(1 + |θ|·|v|/‖v‖), which balances rounding against
    truncation, and returns the one to use. Relus and other branches stay as they are at the point:
    crossing one would add a jump divided by the step.
    """
    theta = layout.flatten(point.leaves_of(layout))
    largest = tf.reduce_max(tf.abs(v))
    unit = tf.div_no_nan(v, largest)  # Squaring v itself could overflow or vanish.
    length = tf.sqrt(tf.reduce_sum(tf.square(unit)))
    unit = tf.div_no_nan(unit, length)
    root_epsilon = float(np.cbrt(np.finfo(layout.dtype.as_numpy_dtype).eps))
    step = choose_step(root_epsilon * (1 + tf.reduce_sum(tf.abs(theta * unit))))
    ahead, behind = (
        point.moved(layout, theta + sign * step * unit, copies, differenced=True)
        for sign in (1, -1)
    )
    scale = largest * length / (2 * step)
    return [(a - b) * tf.cast(scale, a.dtype) for a, b in zip(ahead, behind)]
