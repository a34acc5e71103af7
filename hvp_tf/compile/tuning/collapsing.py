"""Collapses runs of elementwise ops: (x·a + x·b)·c becomes x·k, where k is computed once."""

from __future__ import annotations

import functools
from typing import Container, Dict, Hashable, Optional

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.tuning.rewrite import Rewrite, Tensors
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import Key, distinct, key, post_order
from hvp_tf.rules.broadcasts import Broadcast, broadcast_at
from hvp_tf.rules.precision import EXACT_ENOUGH
from hvp_tf.rules.rows import Roles
from hvp_tf.rules.rule import number

# Σ coefficient·base, by base. Coefficients are fixed, and None is 1.
_Terms = Dict[Key, Optional[tf.Tensor]]

_MOST_TERMS = 3
_SLOPES = ("SigmoidGrad", "TanhGrad")
_SUMS = ("Add", "AddN", "AddV2", "Sub")


class Collapsing(Rewrite[_Terms]):
    """It `may_assume` two things, which `assumptions` then tests.

    No size that is unknown is a broadcast 1, and no quotient leaves the range when taken first.
    """

    def __init__(
        self,
        results: Tensors,
        probes: Tensors,
        roles: Roles,
        looped: Container[tf.Operation],
        *,
        may_assume: bool,
    ) -> None:
        super().__init__(results, probes)
        self.release_fixed()
        self._may_assume, self._has_loops = may_assume, len(probes) > 1
        self._roles, self._looped = roles, looped
        self._sums: dict[Hashable, tf.Tensor] = {}
        self._slopes: dict[tuple[str, Key], tf.Tensor] = {}
        self._assumed: list[Broadcast] = []
        self._divisors: list[tf.Tensor] = []
        self._factors: dict[Key, tf.Tensor] = {}
        self._bounds = functools.lru_cache(maxsize=None)(self._new_bounds)
        self._quotients: list[tf.Tensor] = []
        self._shortcuts = {op: found for op in self.ops for found in self._shortcut(op)}
        self._fits = self._nothing_is_broadcast() if self._assumed else None

        def sources(op: tf.Operation) -> list[tf.Operation]:
            inputs = [self._shortcuts[op].source] if op in self._shortcuts else op.inputs
            return [tensor.op for tensor in inputs if self.moves(tensor)]

        needed = set(post_order([result.op for result in results], sources))
        self.ops = [op for op in self.ops if op in needed]

    def assumptions(self) -> list[tf.Tensor]:
        checks = [tf.is_finite(tf.add_n(self._quotients))] if self._quotients else []
        # An underflow leaves no trace, so large divisors are ruled out beforehand.
        checks += [tf.reduce_max(tf.abs(d)) < d.dtype.max**0.25 for d in distinct(self._divisors)]
        return [self._fits, *checks] if self._assumed else checks

    def visit(self, op: tf.Operation) -> None:
        is_plain = len(op.outputs) == 1 and not compat.gradient_override(op)
        found = self._collapse(op) if is_plain and op.outputs[0].dtype in EXACT_ENOUGH else None
        if found is None:
            self.copy(op)
        elif isinstance(found, dict):
            self.forms[key(op.outputs[0])] = found
        else:
            self.replace(op.outputs[0], found)

    def compute(self, tensor: tf.Tensor, form: _Terms) -> tf.Tensor:
        terms = tuple((base, None if scale is None else key(scale)) for base, scale in form.items())
        # Equal sums are shared. A second one, outside a loop, would make the loop stack each term.
        if terms not in self._sums:
            self._sums[terms] = self._sum(form)
        return self._sums[terms]

    def _sum(self, form: _Terms) -> tf.Tensor:
        bases = [self.value(op.outputs[index]) for op, index in form]
        parts = [x if scale is None else x * scale for x, scale in zip(bases, form.values())]
        if self._divisors:
            scales = [scale for scale in form.values() if scale is not None]
            self._quotients += [tf.cast(tf.reduce_sum(scale), tf.float32) for scale in scales]
        return functools.reduce(tf.add, parts)

    def _nothing_is_broadcast(self) -> tf.Tensor:
        pairs = {_shapes_of(each): (each.own, each.other) for each in self._assumed}.values()
        own, other = ([tf.cast(self.value(s), tf.int32) for s in side] for side in zip(*pairs))
        both = list(map(tf.broadcast_dynamic_shape, own, other))
        return tf.reduce_all(tf.equal(tf.concat(own, 0), tf.concat(both, 0)))

    def _factor(self, op: tf.Operation, index: int) -> tf.Tensor:
        """Coefficients are computed even where the assumed sizes are wrong, and must not raise."""
        tensor, value = op.inputs[index], self.value(op.inputs[index])
        if op in self._looped:  # Its sizes always fit, and the loop cuts it into steps.
            return value
        if not (self._assumed and value.shape.rank) or value.shape.is_fully_defined():
            return value
        if key(tensor) not in self._factors:
            sizes = value.shape.as_list()
            whole = sum(2**axis for axis, size in enumerate(sizes) if size is not None)
            bounds = self._bounds(len(sizes))
            self._factors[key(tensor)] = tf.strided_slice(value, *bounds, whole, whole)
        return self._factors[key(tensor)]

    def _new_bounds(self, rank: int) -> list[tf.Tensor]:
        """Of a slice that takes all where the sizes fit, and else one entry."""
        ones = tf.constant([1] * rank)
        return [tf.constant([0] * rank), tf.where_v2(self._fits, tf.int32.max, ones), ones]

    def _shortcut(self, op: tf.Operation) -> list[Broadcast]:
        found = broadcast_at(op) if op.outputs and op.outputs[0].dtype in EXACT_ENOUGH else None
        if found is None or self.moves(found.own) or self.moves(found.other):
            return []
        if found.is_idle or found.is_idle_by(self._roles):
            return [found]
        if found.is_of_bias and found.is_undone:
            return [found]
        if self._may_assume and found.looks_idle:
            self._assumed.append(found)
            return [found]
        return []

    def _collapse(self, op: tf.Operation) -> _Terms | tf.Tensor | None:
        moving = [tensor for tensor in op.inputs if self.moves(tensor)]
        if op in self._shortcuts:
            found = self._shortcuts[op]
            if found.is_of_bias:
                return tf.raw_ops.BiasAddGrad(out_backprop=self.value(found.source))
            return self._terms(found.source)
        if op.type == "Identity":
            return self._terms(moving[0])
        if op.type == "Neg" or (op.type == "Sub" and self._is_zero(op.inputs[0])):
            return self._negated(moving[0])
        if op.type == "Mul" and len(moving) == 1:
            return self._scaled(moving[0], self._factor(op, int(self.moves(op.inputs[0]))))
        if op.type in _SLOPES and self._has_loops and not self.moves(op.inputs[0]):
            return self._scaled(moving[0], self._slope(op))
        if op.type == "RealDiv" and self._may_assume and not self.moves(op.inputs[1]):
            divisor = self._factor(op, 1)
            if not 1e-6 < abs(number(divisor) or 0) < 1e6:
                self._divisors.append(divisor)
            terms = self._terms(moving[0]).items()
            return {base: _or_one(scale, divisor.dtype) / divisor for base, scale in terms}
        if op.type in _SUMS and len(moving) == len(op.inputs):
            return self._merged(op) or self._with_bias(op)
        return None

    def _terms(self, tensor: tf.Tensor) -> _Terms:
        terms = self.forms.get(key(tensor), {key(tensor): None})
        # A cell's gates share sums. Each of them would read a coefficient for each term.
        is_shared = self._has_loops and len(terms) > 1 and len(self.readers[key(tensor)]) > 1
        return {key(tensor): None} if is_shared else terms

    def _is_zero(self, tensor: tf.Tensor) -> bool:
        return not self.moves(tensor) and tensor.shape.rank == 0 and number(tensor) == 0

    def _scaled(self, tensor: tf.Tensor, factor: tf.Tensor) -> _Terms:
        terms = self._terms(tensor).items()
        return {base: factor if scale is None else scale * factor for base, scale in terms}

    def _slope(self, op: tf.Operation) -> tf.Tensor:
        """Only loops have runs long enough to pay for reading one more residual."""
        y = self._factor(op, 0)
        if (op.type, key(y)) not in self._slopes:
            self._slopes[op.type, key(y)] = clone(op, [y, tf.ones_like(y)])[0]
        return self._slopes[op.type, key(y)]

    def _negated(self, tensor: tf.Tensor) -> _Terms:
        terms = self._terms(tensor).items()
        return {base: -_or_one(scale, tensor.dtype) for base, scale in terms}

    def _merged(self, op: tf.Operation) -> _Terms | None:
        """None where the terms have no prospect of meeting again, and so are best added now."""
        bases = [base for tensor in op.inputs for base in self._terms(tensor)]
        is_spent = any(
            self._terms(tensor).get(base, False) is None and len(self.readers[base]) == 1
            for tensor in op.inputs
            for base in self._terms(tensor)
            if bases.count(base) == 1
        )
        if is_spent or len(set(bases)) > _MOST_TERMS:
            return None
        merged: _Terms = {}
        for index, tensor in enumerate(op.inputs):
            terms = self._negated(tensor) if op.type == "Sub" and index else self._terms(tensor)
            for base, scale in terms.items():
                if base in merged:
                    scale = _or_one(merged[base], tensor.dtype) + _or_one(scale, tensor.dtype)
                merged[base] = scale
        return merged

    def _with_bias(self, op: tf.Operation) -> tf.Tensor | None:
        """A sum with a row repeated for the whole batch among its terms, without the repeating."""
        biases = [_repeated_row(tensor) for tensor in op.inputs]
        rest = [tensor for tensor, bias in zip(op.inputs, biases) if bias is None]
        if op.type != "AddN" or not rest or len(rest) != len(biases) - 1:
            return None
        (bias,) = (tf.reshape(self.value(each), [-1]) for each in biases if each is not None)
        first, *others = map(self.value, rest)
        total = tf.nn.bias_add(first, bias)  # TensorFlow can fuse it into a layer.
        return tf.add_n([total, *others]) if others else total


def _repeated_row(tensor: tf.Tensor) -> tf.Tensor | None:
    found = broadcast_at(tensor.op)
    if found and found.is_of_bias and not found.is_undone:
        return found.source
    if tensor.op.type not in ("Tile", "BroadcastTo") or (tensor.shape.rank or 0) < 2:
        return None
    row, width = tensor.op.inputs[0], tensor.shape.as_list()[-1]
    is_row = width and row.shape.num_elements() == width and row.shape.as_list()[-1:] == [width]
    return row if is_row else None


def _or_one(scale: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    return tf.ones([], dtype) if scale is None else scale


def _shapes_of(broadcast: Broadcast) -> tuple[Key, ...]:
    shapes = (broadcast.own, broadcast.other)
    return tuple(key(s.op.inputs[0] if s.op.type == "Shape" else s) for s in shapes)
