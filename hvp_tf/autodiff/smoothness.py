"""Refuses a derivative that is wrong where the loss is smooth, because kinks cancel there.

In a run that touches one of the doubts of `rules/seams.py`, the derivative is also taken beside the
point, along several rays, and followed back to the point. At a true kink the rays disagree, and the
result keeps its side. If they all agree with each other and not with the result, that is wrong.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.backprop import gradients, join
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Moving
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.marks import cut
from hvp_tf.graph.refusal import describe, gate
from hvp_tf.graph.replay import Replay
from hvp_tf.rules.seams import Doubt, Site

# So many lines, each with two rays, must agree for a refusal. Most runs need only one or two.
_LINES = 12
# The rays' lengths, in fourth roots of epsilon. Long ones keep the digits of a quotient such as
# sin(x)/x, and short ones cross no other kinks.
_LENGTHS = np.array([8, 1, 1 / 8])
# How much further from the rays a wrong result is than they are from each other.
_MARGIN = 4
_ROUNDINGS = 256
_MOST_NAMED = 3

_REFUSAL = (
    "Cannot differentiate at this point: the loss is smooth here, but it is written with a kink or "
    "a filled gap at {}, and the derivative would be wrong. Move the parameters slightly off this "
    "point, or write that part smoothly: with a norm's square, say, or a Taylor series in the gap."
)


class _Beside(Moving):
    """The model's own assertions need not hold beside the point."""

    def keeps(self, assertion: tf.Operation) -> bool:
        return False

    def passed_in(self, value: Any) -> Any:
        """Inside a v1 loop, a v2 loop whose inputs are all fixed would start again, and hang."""
        return tf.identity(value) if isinstance(value, tf.Tensor) else value


def factor(
    point: Any,
    doubts: Sequence[Doubt],
    copy: tf.Tensor,
    layout: Layout,
    multiply: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> tf.Tensor | None:
    """A gate for a product that `multiply` gives, or else for the slope of a `Point`'s `copy`."""
    if not doubts:
        return None
    leaves, rounding = point.leaves_of(layout), point.rounding(copy)
    value = tf.reduce_sum(tf.cast(copy, tf.float64) * _scattered(tf.shape(copy), -2))
    vector = tf.identity(tf.zeros([layout.size], layout.dtype))
    results = [value[None], join(layout, gradients([value], leaves))]
    results += point.sequences.closed([multiply(vector)]) if multiply else []
    results = [tf.cast(each, tf.float64) for each in results]
    sizes = [1] + [layout.size] * (len(results) - 1)

    def at(theta: tf.Tensor) -> tf.Tensor:
        probe = tf.cast(_scattered([layout.size], -1), layout.dtype)
        given = [*zip(leaves, layout.unflatten(theta)), (vector, probe)]
        return tf.concat(Replay(results, given, _Beside(stops=True)).results, 0)

    def advance(level: Any, line: Any, before: tf.Tensor) -> list[Any]:
        theta = cut(layout.flatten(leaves))
        length = tf.gather(rounding**0.25 * _LENGTHS, level) * _scattered([], _LINES + line)
        move = tf.cast(length * _scattered([layout.size], line), theta.dtype) * (1 + tf.abs(theta))
        places = theta + move * tf.constant([[0], [1], [-1], [0.5], [-0.5]], theta.dtype)
        found = tf.reshape(each_row(at, places, tf.float64), [5, sum(sizes)])
        new = _followed(found[1:3], found[3:])
        rays = tf.where_v2(line > 0, tf.maximum(before, new), new)
        is_off, is_clear = _judged(found[0], rays, sizes, rounding)
        following = tf.where_v2(is_clear, len(_LENGTHS), level + 1)
        return [tf.where_v2(is_off, level, following), tf.where_v2(is_off, line + 1, 0), rays]

    def proceeds(level: Any, line: Any, *_: tf.Tensor) -> tf.Tensor:
        return (level < len(_LENGTHS)) & (line < _LINES)

    touches = {id(site): site for doubt in doubts for site in doubt}
    touched = {name: _is_touched(site, copy.graph) for name, site in touches.items()}
    is_due = tf.reduce_any([tf.reduce_all([touched[id(s)] for s in doubt]) for doubt in doubts])
    # The copies drop all assertions, so they wait until the point's own have passed.
    is_due &= tf.is_finite(cut(value))
    start = [tf.where_v2(is_due, 0, len(_LENGTHS)), 0, tf.zeros([3, sum(sizes)], tf.float64)]
    line = compat.light_while(proceeds, advance, start)[1]
    named = dict.fromkeys(describe(site.op, site.outermost) for site in touches.values())
    return gate(line < _LINES, _REFUSAL.format(" or ".join(list(named)[:_MOST_NAMED])), tf.float32)


def times(tensor: tf.Tensor, gate: tf.Tensor) -> tf.Tensor:
    return tensor * tf.cast(gate, tensor.dtype)


def _scattered(shape: Any, salt: Any) -> tf.Tensor:
    """Numbers of either sign and of sizes from 1/2 to 1, which are the same in every run."""
    uniform = tf.random.stateless_uniform(shape, [17, salt], -0.5, 0.5, tf.float32)
    return tf.cast(uniform + tf.where_v2(uniform < 0, -0.5, 0.5), tf.float64)


def _is_touched(site: Site, graph: tf.Graph) -> Any:
    """Whether a run meets the seam. One inside a loop or branch cannot be seen, so it counts."""
    if site.result.graph is not graph:
        return True
    return tf.reduce_any(site.seam.touches(site.op, *map(cut, site.inputs)))


def _followed(far: tf.Tensor, near: tf.Tensor) -> tf.Tensor:
    """Three rows, each a maximum over the rays: of −limit, of the limit, and of the change."""
    limits, endless = 2 * near - far, tf.constant(np.inf, tf.float64)
    # What is not finite makes the range endless, and then nothing is off.
    ends = [tf.where_v2(tf.is_finite(limits), each, endless) for each in (-limits, limits)]
    return tf.reduce_max([*ends, tf.abs(far - near)], 1)


def _judged(here: tf.Tensor, rays: tf.Tensor, sizes: list[int], rounding: float) -> tuple[Any, Any]:
    """Whether the last derivative is off, though the others are continuous; and if it is right."""

    def largest(numbers: tf.Tensor) -> tf.Tensor:
        sized = tf.where_v2(tf.is_nan(numbers), tf.constant(np.inf, tf.float64), tf.abs(numbers))
        return tf.stack([tf.reduce_max(part) for part in tf.split(sized, sizes)])

    low, high, changes = -rays[0], rays[1], rays[2]
    middle = (low + high) / 2
    offset, spread, change, size = map(largest, (here - middle, high - low, changes, middle))
    noise = _ROUNDINGS * rounding * size
    # The value must lead back to the point's own. A gradient there may be the very thing at fault.
    jumps = tf.concat([offset[:1], spread[1:]], 0)
    is_continuous = tf.reduce_all((jumps <= 2 * change + noise)[:-1])
    is_far = offset[-1] > _MARGIN * spread[-1] + noise[-1]
    is_clear = ~is_far & (spread[-1] <= rounding**0.25 * size[-1]) & tf.is_finite(spread[-1])
    return is_far & is_continuous, is_clear
