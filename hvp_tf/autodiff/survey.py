"""Finds out which derivatives each op of a frame must have."""

from __future__ import annotations

import enum
from typing import Container, Iterable, NamedTuple, Sequence

from hvp_tf.autodiff.custom_gradients import Wrapping, wrapping_of
from hvp_tf.compat import tf
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.walk import can_vary, downstream, key, post_order, producers
from hvp_tf.rules.paths import smooth_ancestors
from hvp_tf.rules.table import passes_derivatives
from hvp_tf.rules.ties import TiedKinks


class Need(enum.IntEnum):
    VALUE = 0
    GRADIENT = 1
    # J·v may come from differentiating the backward pass, but in its seeds alone.
    JACOBIAN = 2
    CURVATURE = 3

    @property
    def order(self) -> int:
        return min(self, 2)


class Demand(NamedTuple):
    """`need` holds for the ops between `results` and the `ends`, or else the variables."""

    need: Need
    results: Sequence[tf.Tensor]
    ends: Sequence[tf.Tensor] = ()
    is_differenced: bool = False


class Survey:
    def __init__(self, frame: Frame, demands: Iterable[Demand], is_wrapped: bool) -> None:
        self._ops = ops = frame.plan.ops
        self._plan = frame.plan
        passing = [op for op in ops if passes_derivatives(op) and any(map(can_vary, op.outputs))]
        self._live = downstream(frame.live, passing)
        found = {op: wrapping_of(op, frame) for op in ops if op.type != "Const"}
        self.wrappings: dict[tf.Operation, Wrapping] = {op: w for op, w in found.items() if w}
        # The ops that only compute the value of a function with a custom gradient.
        self.wrapped: Container[tf.Operation] = set(ops) if is_wrapped else self._only_wrapped()
        self._needs: dict[tf.Operation, Need] = {}
        for need, results, ends, _ in sorted(demands, key=lambda demand: demand.need):
            self._needs.update(dict.fromkeys(self._backward_pass(results, ends), need))
        self.ties = TiedKinks(frame, self._live.intersection(self._needs))

    def need(self, op: tf.Operation) -> Need:
        return self._needs.get(op, Need.VALUE)

    def readers(self, tensor: tf.Tensor) -> list[tf.Operation]:
        """The ops that bring `tensor` a derivative. For a result, its own op stands for them."""
        is_result = any(tensor is result for result in self._plan.results)
        return [op for op in tensor.consumers() if op in self._needs] + [tensor.op] * is_result

    def _backward_pass(
        self, results: Sequence[tf.Tensor], ends: Sequence[tf.Tensor]
    ) -> list[tf.Operation]:
        def inputs_of(op: tf.Operation) -> Iterable[tf.Tensor]:
            is_gradient_copy = (
                op in self._live and op in self.wrappings and self.wrappings[op].backward()
            )
            return self.wrappings[op].arguments if is_gradient_copy else op.inputs

        return smooth_ancestors(results, {*map(key, ends), *self._plan.given}, inputs_of)

    def _only_wrapped(self) -> set[tf.Operation]:
        if not self.wrappings:
            return set()

        def parents(op: tf.Operation) -> list[tf.Operation]:
            inputs = self.wrappings[op].arguments if op in self.wrappings else op.inputs
            return producers(inputs, self._plan.given)

        outside = post_order(producers(self._plan.results, self._plan.given), parents)
        return {op for each in self.wrappings.values() for op in each.body}.difference(outside)
