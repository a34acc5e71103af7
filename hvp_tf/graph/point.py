"""A private copy of a model, safe to differentiate and to move to other parameters."""

from __future__ import annotations

from typing import Any, Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import effects, kinks, repairs, stops
from hvp_tf.graph.audit import missing_derivative
from hvp_tf.graph.backprop import gradients, join
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.refusal import block_gradient, describe
from hvp_tf.graph.replay import Replay, Rules, clone
from hvp_tf.graph.stand_ins import stand_in
from hvp_tf.graph.walk import Key, Link, ancestors, key

_WAYS_OUT = {
    1: "Wrap it in tf.stop_gradient if it is meant to be constant. Otherwise give it a gradient "
    "with tf.custom_gradient, outside any loop, branch or tf.function, and use "
    "hvp_tf.FiniteDifference for products. If tf.gradients made it, use hvp_tf.flat_gradient "
    "there instead.",
    2: "Use hvp_tf.FiniteDifference, which needs only first derivatives, or write this part of "
    "the model with plain ops.",
}


class Point:
    """Copies of the user's tensors at the present parameters, over fresh leaves.

    Those in `once` can be differentiated once, and those in `twice` twice: each derivative is right
    or raises.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        values: Sequence[tf.Tensor] = (),
        once: Sequence[tf.Tensor] = (),
        twice: Sequence[tf.Tensor] = (),
        taps: Sequence[tf.Tensor] = (),
    ) -> None:
        self.layout = layout
        self._sources = [compat.variable_source(variable) for variable in layout]
        self.leaves = [tf.identity(variable.read_value()) for variable in layout]
        for leaf, variable in zip(self.leaves, layout):
            leaf.set_shape(variable.shape)
        orders = {**dict.fromkeys(ancestors(once), 1), **dict.fromkeys(ancestors(twice), 2)}
        self._rules = _Differentiable(orders, {key(tensor) for tensor in taps})
        self._replay = _replay_model([*values, *once, *twice], layout, self.leaves, self._rules)

    def __getitem__(self, tensor: tf.Tensor) -> tf.Tensor:
        """The copy of one of the user's tensors."""
        return self._replay.values.get(key(tensor), tensor)

    def replaces(self, tensor: tf.Tensor) -> bool:
        """Whether a value fed to the user's `tensor` would not reach the copy."""
        return self[tensor] is not tensor and not any(tensor is each for each in self._sources)

    def leaves_of(self, layout: Layout) -> list[tf.Tensor]:
        leaves = {key(source): leaf for source, leaf in zip(self._sources, self.leaves)}
        return [leaves[key(compat.variable_source(variable))] for variable in layout]

    def scalar(self, tensor: tf.Tensor) -> tf.Tensor:
        """The copy of `tensor`, which must turn out to be one number."""
        copy = self[tensor]
        return copy if copy.shape.rank == 0 else tf.reshape(copy, [])

    def gradient(
        self, tensor: tf.Tensor, layout: Layout, seed: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The flat gradient of one of the user's tensors, or of Σ seed·tensor."""
        ys, seeds = ([self.scalar(tensor)], None) if seed is None else ([self[tensor]], [seed])
        flat = join(layout, gradients(ys, self.leaves_of(layout), seeds))
        if not self._rules.kept_custom_gradient:
            return flat
        # A custom gradient is a closure over the user's tensors. Point it at the copies.
        copies = [(op.outputs[i], copy) for (op, i), copy in self._replay.values.items()]
        fixed = [(copy, copy) for _, copy in copies if isinstance(copy, tf.Tensor)]
        return Replay([flat], [*copies, *fixed]).results[0]

    def moved(
        self,
        layout: Layout,
        flat: tf.Tensor,
        copies: Sequence[tf.Tensor],
        *,
        hold_branches: bool = False,
    ) -> list[tf.Tensor]:
        """`copies` as they would be at `flat`, with what the user stopped left as it is here."""
        return Replay(copies, self.substitutes(layout, flat), _Holding(hold_branches)).results

    def at(self, layout: Layout, flat: tf.Tensor, copies: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """`copies` as they would be if the variables held `flat`."""
        return Replay(copies, self.substitutes(layout, flat)).results

    def substitutes(self, layout: Layout, flat: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return list(zip(self.leaves_of(layout), layout.unflatten(flat)))


def substitute(layout: Layout, flat: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`tensors` as they would be if the variables held `flat`."""
    return _replay_model(tensors, layout, layout.unflatten(flat), _Resampling({}, ())).results


def _replay_model(
    tensors: Sequence[tf.Tensor], layout: Layout, values: Sequence[tf.Tensor], rules: Rules
) -> Replay:
    sources = [compat.variable_source(variable) for variable in layout]
    return Replay(tensors, [(s, stand_in(s, v)) for s, v in zip(sources, values)], rules)


class _Differentiable(Rules):
    """Repairs or blocks each op, for as many derivatives as `orders` asks of its site."""

    def __init__(self, orders: dict[tf.Operation, int], taps: Container[Key]) -> None:
        self._orders = orders
        self._taps = taps
        self.kept_custom_gradient = False

    def opens(self, op: tf.Operation) -> bool:
        return True

    def stop(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(tensor, name=stops.HELD)

    def finish(self, original: tf.Tensor, copy: Any) -> Any:
        return tf.identity(copy, name=repairs.TAP) if key(original) in self._taps else copy

    def copy(self, link: Link, inputs: Sequence[tf.Tensor], site: tf.Operation) -> list[tf.Tensor]:
        op, order = link.op, self._orders.get(site, 0)
        if op.type == "StopGradient":
            return [inputs[0] if stops.is_shortcut(op) else self.stop(inputs[0])]
        if not link.inputs:
            return clone(op, inputs)
        if compat.gradient_override(op) and not compat.is_tensorflows_own_gradient(op):
            # A closure over tensors inside a loop or function cannot be pointed at their copies.
            if order == 1 and (op is site or op.type != "IdentityN"):
                self.kept_custom_gradient = True
                return clone(op, inputs, keep_gradient=True)
            return _blocked(op, inputs, site, "it has a custom gradient", max(order, 1))
        if order == 0:
            return clone(op, inputs)

        repair = repairs.FIRST_ORDER.get(op.type)
        # A gradient may become part of a loss, so it too must be fit to differentiate.
        if op.type in repairs.SECOND_ORDER and (order == 2 or missing_derivative(link, 2)):
            repair = repairs.SECOND_ORDER[op.type]
        results = repair(op, *inputs) if repair else None
        if results is not None:
            return list(results)
        if missing_derivative(link, order):
            lowest = 1 if missing_derivative(link, 1) else order
            return _blocked(op, inputs, site, str(missing_derivative(link, lowest)), lowest)
        return clone(op, inputs)


def _blocked(
    op: tf.Operation, inputs: Sequence[tf.Tensor], site: tf.Operation, reason: str, order: int
) -> list[tf.Tensor]:
    times = "twice " if order == 2 else ""
    message = f"Cannot differentiate {times}through {describe(op, site)}: {reason}. "
    return [block_gradient(result, message + _WAYS_OUT[order]) for result in clone(op, inputs)]


class _Resampling(_Differentiable):
    """At other parameters, a sample from the model's own distribution is drawn again."""

    def shares(self, op: tf.Operation) -> bool:
        return op.type in effects.NOISE


class _Holding(Rules):
    def __init__(self, hold_branches: bool) -> None:
        self._hold_branches = hold_branches

    def opens(self, op: tf.Operation) -> bool:
        return bool(self.held_inputs(op))

    def held_inputs(self, op: tf.Operation) -> Container[int]:
        if stops.is_held(op) or op.type == "StatelessMultinomial":
            return (0,)
        return kinks.branch_inputs(op) if self._hold_branches else ()
