"""The function whose Hessian an operator claims to be, by values alone."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.autodiff.point import Point
from hvp_tf.checking.widening import Widening
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Moving
from hvp_tf.curvature.curvature import Term
from hvp_tf.graph import effects
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import ancestors, nested_ops
from hvp_tf.rules.ops.sampling import is_random
from hvp_tf.rules.precision import widened
from hvp_tf.runtime.program import Program


def plain_point(point: Point, terms: Sequence[Term], loss: tf.Tensor) -> Point:
    """A copy with the same draws as `point`, and with no repair, since it needs no derivative."""
    boundaries = [tensor for term in terms for tensor in term.linear_outputs]
    losses = [loss, *(term.loss for term in terms)]
    return Point(point.layout, values=losses, boundaries=boundaries, beside=point)


def can_run_beside_copy(tensor: tf.Tensor) -> bool:
    """Whether the user's own `tensor` writes nothing, and draws only what its copy shares."""

    def differs(op: tf.Operation, outer: tf.Operation) -> bool:
        is_shared = op is outer and op.graph.is_fetchable(op)
        return effects.writes_variable(op) or (is_random(op) and not is_shared)

    return not any(differs(op, each) for each in ancestors([tensor]) for op in nested_ops([each]))


class Values:
    """`program` gives the function at the parameters plus a move, with stops held."""

    def __init__(
        self, plain: Point, terms: Sequence[Term], layout: Layout, *, widens: bool
    ) -> None:
        move = tf.placeholder(tf.float64, [layout.size], name="move")
        leaves = plain.leaves_of(layout)
        self._start = [tf.identity(widened(leaf)) for leaf in leaves]
        sizes = [leaf.shape.num_elements() for leaf in leaves]
        self._moves = [tf.reshape(m, t.shape) for m, t in zip(tf.split(move, sizes), leaves)]
        parts, copier = [], Widening(widens=widens)
        for term in terms:
            moving = [plain[tensor] for tensor in term.linear_outputs if plain.replaces(tensor)]
            wide = Replay([plain[term.loss], *moving], zip(leaves, self._start), copier).results
            parts.append(term.scale * tf.reshape(widened(self._moved(wide[0], wide[1:])), []))
        self.program = Program(plain, [tf.add_n(parts)], [move], frozen=True)
        self.rounding = copier.rounding

    def _moved(self, loss: tf.Tensor, linearised: Sequence[tf.Tensor]) -> tf.Tensor:
        halves, wholes = (self._at(fraction, linearised) for fraction in (0.5, 1.0))
        # The tangent line, to third order. It is taken from one side, so that a kink still shows.
        lines = [4 * half - whole - 2 * z for z, half, whole in zip(linearised, halves, wholes)]
        return self._at(1.0, [loss], list(zip(linearised, lines)))[0]

    def _at(
        self,
        fraction: float,
        tensors: Sequence[tf.Tensor],
        others: Sequence[tuple[tf.Tensor, tf.Tensor]] = (),
    ) -> list[tf.Tensor]:
        moved = [(x, x + fraction * move) for x, move in zip(self._start, self._moves)]
        return Replay(tensors, [*moved, *others], Moving(stops=True)).results
