"""Copies the user's ops so that each derivative is right, or raises."""

from __future__ import annotations

from typing import Any, Callable, Container, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.custom_gradients import (
    GradientCopy,
    OutOfReachError,
    Wrapping,
    is_plainly_surrogate,
    matches_differences,
)
from hvp_tf.autodiff.survey import Demand, Need, Survey
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.graph import effects
from hvp_tf.graph.copier import clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.marks import Mark, cut, has_mark, marked
from hvp_tf.graph.refusal import block_gradient, describe, gate, guarded
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.walk import Key, PathNode, key
from hvp_tf.rules.audit import missing_derivative
from hvp_tf.rules.ops.sampling import is_random
from hvp_tf.rules.paths import is_in_variance
from hvp_tf.rules.precision import in_float32, repeats_halves
from hvp_tf.rules.rule import Limit, is_inexact, is_real
from hvp_tf.rules.seams import Site
from hvp_tf.rules.table import rule_for

PLAIN_OPS = "Write this part of the model with plain ops."
_NO_GRADIENT = (
    "Wrap it in tf.stop_gradient if it is meant to be constant. Otherwise give it a gradient with "
    "tf.custom_gradient. If tf.gradients made it, use hvp_tf.flat_gradient there instead."
)


class Differentiable(Repeating):
    """`way_out` is what the caller can do about a missing second derivative."""

    def __init__(
        self,
        demands: Sequence[Demand] = (),
        *,
        boundaries: Container[Key] = (),
        way_out: str = PLAIN_OPS,
        seed: Callable[[], tf.Tensor] | None = None,
    ) -> None:
        self._demands, self._boundaries, self._way_out = demands, boundaries, way_out
        self.seed = seed or Once(effects.new_seed)
        self._surveys: dict[Frame, Survey] = {}
        # Draws inside loops and branches that no seed decides, and that further copies redo.
        self.unrepeatable: list[str] = []
        # The copied ops that are not smooth everywhere.
        self.seams: list[Site] = []

    def reuses(self, op: tf.Operation, follows_values: bool) -> bool:
        is_moved = follows_values and rule_for(op).is_reparameterised
        return super().reuses(op, follows_values) and not is_moved

    def must_retrace(self, op: tf.Operation) -> bool:
        return True

    def seeds(self, op: tf.Operation) -> bool:
        return rule_for(op).seeded is not None

    def root_seed(self) -> tf.Tensor:
        return self.seed()

    def stop(self, tensor: tf.Tensor) -> tf.Tensor:
        return marked(tf.raw_ops.StopGradient(input=tensor), Mark.HELD)

    def uncopied(self, tensor: tf.Tensor) -> tf.Tensor:
        """A function may draw, and its result can be pinned only behind another op."""
        is_value = tensor.dtype not in (tf.resource, tf.variant)
        return tf.identity(tensor) if is_value and effects.may_ignore_feeds(tensor.op) else tensor

    def finish(self, original: tf.Tensor, copy: Any) -> Any:
        is_boundary = key(original) in self._boundaries
        return marked(tf.identity(copy), Mark.BOUNDARY) if is_boundary else copy

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[tf.Tensor]:
        op, survey, results = node.op, self._survey(frame), self._copy(node, inputs, frame)
        is_plain = node.inputs and op not in survey.wrapped and op not in survey.wrappings
        seam = rule_for(op).seam(op, node.inputs) if is_plain else None
        if seam:
            used = (copy for t, copy in zip(op.outputs, results) if key(t) in frame.plan.used)
            site = Site(
                op, frame.site, seam, inputs, next(used, results[0]), *survey.ties.group_of(op)
            )
            self.seams.append(site)
        return results

    def _copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[tf.Tensor]:
        op, survey, rule = node.op, self._survey(frame), rule_for(node.op)
        if op.type == "StopGradient" and op not in survey.wrappings:
            return [self._copy_stop(node, inputs[0], survey)]
        if rule.seeded:
            return [rule.seeded(op, frame.seed_for(op), *inputs)]
        if is_random(op) and (frame.parent or not compat.is_stateful(op)):
            self.unrepeatable.append(describe(op, frame.site))
        if op in survey.wrappings and node.inputs:
            return self._copy_custom(survey.wrappings[op], inputs, frame)
        if op.type == "IdentityN":
            return list(inputs)
        if not (node.inputs and (survey.need(op) or self._is_decided(op))):
            return clone(op, inputs)
        return self._copy_on_path(node, inputs, frame)

    def demands(self, frame: Frame) -> Sequence[Demand]:
        """Of the outermost frame."""
        return self._demands

    def refusal(self, op: tf.Operation, frame: Frame, reason: str, order: int) -> str:
        if order == 1:
            return (
                f"Cannot differentiate through {describe(op, frame.site)}: {reason}. {_NO_GRADIENT}"
            )
        subject = describe(op, frame.site)
        return f"Cannot differentiate twice through {subject}: {reason}. {self._way_out}"

    def _survey(self, frame: Frame) -> Survey:
        if frame not in self._surveys:
            demands, is_wrapped = self.demands(frame), False
            if frame.parent and frame.construct:
                outer = self._survey(frame.parent)
                ends = [tensor.op for tensor in frame.construct.outputs if tensor is not None]
                need = max(map(outer.need, ends), default=Need.VALUE)
                demands = [Demand(need, frame.plan.results)] if need else []
                is_wrapped = all(op in outer.wrapped for op in ends)
            self._surveys[frame] = Survey(frame, demands, is_wrapped)
        return self._surveys[frame]

    def _is_decided(self, op: tf.Operation) -> bool:
        is_differenced = any(demand.is_differenced for demand in self._demands)
        return bool(is_differenced and rule_for(op).decided and is_real(op))

    def _copy_stop(self, node: PathNode, x: tf.Tensor, survey: Survey) -> tf.Tensor:
        if node.op in survey.wrapped or has_mark(node.op, Mark.CUT):
            return cut(x)
        return x if is_in_variance(node.op) else self.stop(x)

    def _copy_on_path(
        self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame
    ) -> list[tf.Tensor]:
        op, survey, rule = node.op, self._survey(frame), rule_for(node.op)
        need = survey.need(op)
        limit = (
            rule.limit(op, inputs, need is Need.CURVATURE, survey.readers) if rule.limit else None
        )
        if limit:
            subject = f"Cannot differentiate through {describe(op, frame.site)} at this point"
            message = f"{subject}: {limit.reason}. {limit.way_out}"
            inputs = _limited(inputs, limit, message)
        results = rule.rewrite(op, *inputs) if rule.rewrite else None
        if results is not None:
            return list(results)
        settled = survey.ties.settle(op, inputs)
        if settled is not None:
            return [settled]
        if rule.decided and self._is_decided(op):
            return list(rule.decided(op, *inputs))
        repair = rule.repair(op, need.order)
        # A gradient may become part of a loss, so it too must be fit to differentiate.
        if not repair and rule.repair(op, 2) and missing_derivative(node, 2):
            repair = rule.repair(op, 2)
        if repair and (repair.order or not missing_derivative(node, need.order)):
            return list(repair.form(op, *inputs))
        for order in range(1, need.order + 1) if missing_derivative(node, need.order) else ():
            reason = missing_derivative(node, order)
            if reason:
                return _blocked(clone(op, inputs), self.refusal(op, frame, reason, order))
        return in_float32(op, inputs) if repeats_halves(node) else clone(op, inputs)

    def _copy_custom(
        self, wrapping: Wrapping, inputs: Sequence[tf.Tensor], frame: Frame
    ) -> list[tf.Tensor]:
        op, backward = wrapping.op, wrapping.backward()
        outputs = list(inputs) if op.type == "IdentityN" else clone(op, inputs)
        if backward is None:
            reason = "its custom gradient was not saved with the graph, and seems to be a surrogate"
            is_sound = wrapping.could_be_true()
            return outputs if is_sound else _blocked(outputs, self._lost(op, frame, reason))
        results = outputs[: len(wrapping.results)]
        for original, result in zip(wrapping.results, results):
            if original.op is op:  # The gradient function may read it.
                frame.values[key(original)] = result
        opaque = self.refusal(op, frame, "its custom gradient cannot be differentiated", 2)
        untrue = self.refusal(op, frame, "its custom gradient is not its function's derivative", 2)
        try:
            gradient_copy = GradientCopy(wrapping, backward, frame, lambda: _InGradient(opaque))
            factor = None
            if self._survey(frame).need(op).order == 2:
                is_plain = is_plainly_surrogate(gradient_copy)
                verdict = None if is_plain else matches_differences(gradient_copy, frame, _Values)
                if verdict is None:
                    return _blocked(outputs, untrue)
                factor = gate(verdict, untrue, tf.float32)
        except OutOfReachError:
            reason = "its custom gradient reads a tensor that its function does not"
            return _blocked(outputs, self._lost(op, frame, reason))
        finally:
            for tensor in op.outputs:
                frame.values.pop(key(tensor), None)
        arguments = inputs[len(inputs) - len(wrapping.arguments) :]
        return gradient_copy.attach(results, arguments, factor)[: len(outputs)]

    def _lost(self, op: tf.Operation, frame: Frame, reason: str) -> str:
        return (
            f"Cannot differentiate through {describe(op, frame.site)}: {reason}. Build the model "
            "from its code, and pass all that the gradient reads as arguments."
        )


class Resampling(Differentiable):
    """At other parameters, a sample from the model's own distribution is drawn again."""

    def reuses(self, op: tf.Operation, follows_values: bool) -> bool:
        return super().reuses(op, follows_values) and not follows_values


class _Values(Differentiable):
    """Runs a wrapped function beside its arguments, where its own assertions need not hold."""

    def keeps(self, assertion: tf.Operation) -> bool:
        return False

    def _copy_custom(
        self, wrapping: Wrapping, inputs: Sequence[tf.Tensor], frame: Frame
    ) -> list[tf.Tensor]:
        return clone(wrapping.op, inputs)


class _InGradient(Differentiable):
    """Copies a custom gradient's ops. Whatever would lose their derivative raises `message`."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self._message = message

    def keeps(self, assertion: tf.Operation) -> bool:
        return False

    def demands(self, frame: Frame) -> Sequence[Demand]:
        return [Demand(Need.GRADIENT, frame.plan.results)]

    def refusal(self, op: tf.Operation, frame: Frame, reason: str, order: int) -> str:
        return self._message

    def stop(self, tensor: tf.Tensor) -> tf.Tensor:
        return block_gradient(tensor, self._message)


def _limited(inputs: Sequence[tf.Tensor], limit: Limit, message: str) -> list[tf.Tensor]:
    if limit.spares_xla:
        return [guarded(inputs[0], limit.is_sound, message), *inputs[1:]]
    factor = gate(limit.is_sound, message, tf.float32)
    return [x * tf.cast(factor, x.dtype.base_dtype) if is_inexact(x) else x for x in inputs]


def _blocked(results: Sequence[tf.Tensor], message: str) -> list[tf.Tensor]:
    return [block_gradient(result, message) for result in results]
