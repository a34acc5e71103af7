"""A private copy of a model, safe to differentiate and to move to other parameters."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from hvp_tf import compat
from hvp_tf.autodiff import smoothness
from hvp_tf.autodiff.backprop import gradients, join
from hvp_tf.autodiff.differentiable import PLAIN_OPS, Differentiable, Resampling
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Moving, is_held
from hvp_tf.compile.loops.closing import Sequences
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.layout import Layout, is_eager, sources
from hvp_tf.graph.marks import Mark, marked
from hvp_tf.graph.refusal import describe, gate
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.stand_ins import stand_in
from hvp_tf.graph.walk import Key, ancestors, descendants, key, nested_ops
from hvp_tf.rules import precision
from hvp_tf.rules.paths import smooth_ancestors
from hvp_tf.rules.seams import Doubt, doubts

_Map = Callable[[tf.Tensor], tf.Tensor]

# The way out, for a caller who wants the Hessian of a loss.
DIFFERENCES = (
    "Use hvp_tf.FiniteDifference, which needs only first derivatives, or write this part of the "
    "model with plain ops."
)


class Point:
    """Copies of the user's tensors at the present parameters, over fresh leaves.

    Those in `once` have gradients, and `demands` asks for more: each derivative is right or raises.
    A Point that is made `beside` another has the same random draws.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        values: Sequence[tf.Tensor] = (),
        once: Sequence[tf.Tensor] = (),
        demands: Sequence[Demand] = (),
        boundaries: Sequence[tf.Tensor] = (),
        way_out: str = PLAIN_OPS,
        beside: Point | None = None,
    ) -> None:
        self.layout = layout
        self._sources = sources(layout)
        self.leaves: list[tf.Tensor] = beside.leaves if beside else list(map(_leaf, layout))
        demands = [Demand(Need.GRADIENT, once), *demands]
        self._copier: Differentiable = Differentiable(
            demands,
            boundaries={key(tensor) for tensor in boundaries},
            way_out=way_out,
            seed=beside._copier.seed if beside else None,
        )
        wanted = [*values, *boundaries, *(t for demand in demands for t in demand.results)]
        self._copies = _replay_model(wanted, layout, self.leaves, self._copier).values
        self.sequences = Sequences(self.leaves)
        # Filled by the programs that freeze the variables, which share them.
        self.frozen_copies: dict[Key, Any] = {}

    def __getitem__(self, tensor: tf.Tensor) -> tf.Tensor:
        """The copy of one of the user's tensors."""
        return self._copies.get(key(tensor), tensor)

    def replaces(self, tensor: tf.Tensor) -> bool:
        """Whether a value fed to the user's `tensor` would not reach the copy."""
        return self[tensor] is not tensor and not any(tensor is each for each in self._sources)

    def leaves_of(self, layout: Layout) -> list[tf.Tensor]:
        leaves = {key(source): leaf for source, leaf in zip(self._sources, self.leaves)}
        return [leaves[key(source)] for source in sources(layout)]

    def scalar(self, tensor: tf.Tensor) -> tf.Tensor:
        """The copy of `tensor`, which must turn out to be one number."""
        copy = self[tensor]
        if copy.shape.is_fully_defined():
            return copy if copy.shape.rank == 0 else tf.reshape(copy, [])
        # A backward pass reads this factor. Grappler would take a reshape's word for the size.
        message = f"{tensor.name} must be one number. Reduce it with tf.reduce_mean."
        return tf.reduce_sum(copy) * gate(tf.equal(tf.size(copy), 1), message, copy.dtype)

    def gradient(
        self, tensor: tf.Tensor, layout: Layout, seed: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The flat gradient of one of the user's tensors, or of Σ seed·tensor."""
        ys, seeds = ([self.scalar(tensor)], None) if seed is None else ([self[tensor]], [seed])
        gradient = join(layout, gradients(ys, self.leaves_of(layout), seeds))
        return self.vouched_slope(gradient, tensor, layout)

    def fast_scalar(self, tensor: tf.Tensor) -> tf.Tensor:
        """As `scalar`, but from the loops that `fast_gradient` runs anyway."""
        return self.sequences.closed([self._opened(tensor)])[0]

    def fast_gradient(self, tensor: tf.Tensor, layout: Layout) -> tf.Tensor:
        """The gradient, faster through loops. `tf.gradients` cannot take it two orders further."""
        sequences, leaves = self.sequences, self.leaves_of(layout)
        parts = gradients([self._opened(tensor)], leaves, ties=sequences.ties)
        return self.vouched_slope(sequences.closed([join(layout, parts)])[0], tensor, layout)

    def vouched(self, multiply: _Map, loss: tf.Tensor, layout: Layout) -> _Map:
        """A product with a curvature of `loss`, but refused where cancelling kinks spoil it."""
        factor = smoothness.factor(self, self._doubts(loss), self[loss], layout, multiply)
        return multiply if factor is None else lambda v: smoothness.times(multiply(v), factor)

    def vouched_slope(
        self, result: tf.Tensor, tensor: tf.Tensor, layout: Layout, multiply: _Map | None = None
    ) -> tf.Tensor:
        """`result`, but refused where cancelling kinks spoil `tensor`'s slope, or that product."""
        factor = smoothness.factor(self, self._doubts(tensor), self[tensor], layout, multiply)
        return result if factor is None else smoothness.times(result, factor)

    def moved(
        self,
        layout: Layout,
        flat: tf.Tensor,
        copies: Sequence[tf.Tensor],
        *,
        hold_stopped: bool = True,
        differenced: bool = False,
    ) -> list[tf.Tensor]:
        """`copies` as they would be at `flat`, with what is held left as it is here."""
        self.require_repeatable()
        copier = Moving(stops=hold_stopped, differenced=differenced)
        return Replay(copies, self.substitutes(layout, flat), copier).results

    def fast_moved(
        self, layout: Layout, flat: tf.Tensor, tensors: Sequence[tf.Tensor], *, hold_stopped: bool
    ) -> list[tf.Tensor]:
        """The user's scalar `tensors` as they would be at `flat`, computed by opened loops."""
        self.require_repeatable()
        opened, copier = list(map(self._opened, tensors)), Moving(stops=hold_stopped)
        return self.sequences.moved(opened, self.substitutes(layout, flat), copier)

    def substitutes(self, layout: Layout, flat: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return list(zip(self.leaves_of(layout), layout.unflatten(flat)))

    def has_stops(self, copy: tf.Tensor) -> bool:
        """Whether holding what the user stopped can change `copy` at other parameters."""
        return any(map(is_held, self._moving(copy)))

    def has_float16(self, copy: tf.Tensor) -> bool:
        return any(t.dtype == tf.float16 for op in self._moving(copy) for t in op.outputs)

    def rounding(self, copy: tf.Tensor, *, differenced: bool = False) -> float:
        """The epsilon of the coarsest arithmetic between the parameters and `copy`."""
        ops = self._moving(copy)
        tensors = [*self.leaves, *(tensor for op in ops for tensor in op.outputs)]
        return precision.rounding(() if differenced else ops, tensors)

    def require_repeatable(self) -> None:
        """Raises unless further copies and further runs can have this one's random draws."""
        for subject in self._copier.unrepeatable:
            raise UnsupportedOpError(
                f"Cannot repeat the draw of {subject}, so it would change between products. Draw "
                "outside any loop, branch or function, and pass the result in. For a fractional "
                "pool, set deterministic=True."
            )

    def _doubts(self, tensor: tf.Tensor) -> list[Doubt]:
        return doubts(self[tensor], self.leaves, self._copier.seams)

    def _opened(self, tensor: tf.Tensor) -> tf.Tensor:
        return self.sequences.opened([self.scalar(tensor)])[0]

    def _moving(self, copy: tf.Tensor) -> list[tf.Operation]:
        return nested_ops(descendants([leaf.op for leaf in self.leaves], ancestors([copy])))


def substitute(layout: Layout, flat: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`tensors` as they would be if the variables held `flat`."""
    return _replay_model(tensors, layout, layout.unflatten(flat), Resampling()).results


def _leaf(variable: tf.Variable) -> tf.Tensor:
    leaf = marked(tf.identity(variable.read_value()), Mark.LEAF)
    leaf.set_shape(variable.shape)
    return leaf


def _replay_model(
    tensors: Sequence[tf.Tensor],
    layout: Layout,
    values: Sequence[tf.Tensor],
    copier: Differentiable,
) -> Replay:
    if is_eager(layout):
        _check_traced_together(tensors, layout)
    return Replay(tensors, [(s, stand_in(s, v)) for s, v in zip(sources(layout), values)], copier)


def _check_traced_together(tensors: Sequence[tf.Tensor], layout: Layout) -> None:
    """A loop's or a branch's body takes what was computed before it as a constant."""
    handles = {id(compat.variable_source(variable)) for variable in layout}

    def taken(inner: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        entries = [op.outputs[0] for op in smooth_ancestors(inner) if op.type == "Placeholder"]
        return [outer for outer in map(compat.captured, entries) if outer is not None]

    before = [t for t in tensors if t.graph is not layout.graph]
    before += [t for t in taken(tensors) if t.dtype != tf.resource]
    for tensor in filter(compat.is_symbolic, before):
        found = [tensor]
        while found:
            found = taken(list(filter(compat.is_symbolic, found)))
            if handles.intersection(map(id, found)):
                raise UnsupportedOpError(
                    f"{describe(tensor.op)} depends on the variables, and lies outside the loop, "
                    "branch or function that uses it. Compute all of the loss in one of them, or "
                    "wrap that tensor in tf.stop_gradient if it is meant to be constant."
                )
