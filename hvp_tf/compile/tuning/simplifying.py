"""Simplifies the linear ops between a product's layers, so that they make few passes over memory.

Each moving tensor is held as `Terms`, and is computed only where an op of another kind reads it,
or where several results would each repeat its sum.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Hashable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.tuning.arrays import Arrays
from hvp_tf.compile.tuning.rewrite import Rewrite, Tensors
from hvp_tf.compile.tuning.terms import Algebra, Term, Terms, scaled, tensor_of
from hvp_tf.graph.marks import Mark, has_mark
from hvp_tf.graph.walk import Key, descendants, key
from hvp_tf.rules.linear import RESHAPES, SLOPES, Linear, as_linear, operand
from hvp_tf.rules.rows import batchings
from hvp_tf.rules.sizes import Shape, Size, Sizes, product

# A cap keeps the work on a long chain of sums in proportion to its length.
_MOST_TERMS, _MOST_DEPTH = 8, 6
# In half precision, a product of coefficients could leave the range.
_EXACT_ENOUGH = (tf.float32, tf.float64)


class Simplifying(Rewrite[Terms]):
    def __init__(self, results: Tensors, probes: Tensors) -> None:
        super().__init__(results, probes)
        self._sizes = Sizes()
        self._witnesses: dict[Size, Callable[[], tf.Tensor]] = {}
        self._arrays = Arrays(
            self._sizes, functools.lru_cache(None)(lambda s: self._witnesses[s]())
        )
        self._algebra = Algebra(self._arrays)
        # The one term that stands for several, once they have been added up.
        self._settled: dict[Terms, Terms] = {}
        for op in self.waiting:
            if op.outputs and not self.moves(op.outputs[0]):
                self.copy(op)
        for tensor in (t for op in self.ops for t in op.inputs if not self.moves(t)):
            self._witness(tensor)
        ops = self.split.ops
        # No user can feed these, and none waits for an assertion, so their inputs may stand in.
        own = descendants(
            [op for op in ops if op.type == "Identity" and has_mark(op, Mark.LEAF)], ops
        )
        self._own = {op for op in own if op in self.split.moving or not op.control_inputs}
        self._linear: dict[tf.Operation, Linear] = {}
        self._shared: set[Key] = set()
        self._plan(results)

    def visit(self, op: tf.Operation) -> None:
        result = op.outputs[0]
        if op in self._linear:
            self._combine(result, self._linear[op])
            return
        for tensor in op.inputs:
            if tensor.dtype in _EXACT_ENOUGH and not self.moves(tensor):
                self._share(tensor)
        if not (self._is_plain(op) and self._rearrange(op)):
            self.copy(op)

    def compute(self, tensor: tf.Tensor, form: Terms) -> tf.Tensor:
        return self._whole(form, self._sizes[tensor])

    def replace(self, tensor: tf.Tensor, value: tf.Tensor) -> None:
        super().replace(tensor, value)
        self._sizes.alias(value, tensor)

    def _plan(self, results: Tensors) -> None:
        """Finds the ops that are needed, and the tensors whose terms would reach several ends."""
        ends: dict[Key, Hashable] = {key(result): None for result in results}
        needed = []
        for op in reversed(self.ops):
            if not any(key(tensor) in ends for tensor in op.outputs):
                continue
            needed.append(op)
            found = as_linear(op, self.moves, self._sizes) if self._is_plain(op) else None
            inputs, end, name = op.inputs, op, key(op.outputs[0])  # type: Any, Hashable, Key
            if (
                found
                and self._can_build(found.shape)
                and self._can_build(self._sizes[op.outputs[0]])
            ):
                self._linear[op], inputs = found, [tensor for _, tensor in found.parts]
                end = op if found.axes or name in self._shared else ends[name]
            for tensor in inputs:
                if ends.setdefault(key(tensor), end) != end:
                    self._shared.add(key(tensor))
        self.ops = needed[::-1]

    def _combine(self, result: tf.Tensor, linear: Linear) -> None:
        scale, factors = self._factors(linear)
        terms: list[Term] = []
        for number, tensor in linear.parts:
            own = self._terms(tensor)
            grows = not self._arrays.fits(linear.shape, self._sizes[tensor])
            passes = sum(not self._algebra.absorbs(term, factors) for term in own)
            if grows or passes > 1 or key(tensor) in self._shared or len(own) > _MOST_TERMS:
                own = self._settle(own)
            terms += scaled(own, number * scale, factors)
        form, shape = self._algebra.merged(terms), linear.shape
        if linear.axes:
            found = self._algebra.summed(form, shape, linear.axes)
            form = found or (Term(key(self._arrays.sum(self._whole(form, shape), linear.axes))),)
            shape = tuple(1 if a in linear.axes else shape[a] for a in range(-len(shape), 0))
        wanted = self._sizes[result]
        if len(wanted) == len(shape):
            self.forms[key(result)] = form
        else:
            core = self._algebra.total(form)
            is_full = self._arrays.fits(shape, self._sizes[core])
            whole = core if is_full else self._arrays.broadcast(core, shape)
            self.replace(result, self._arrays.reshape(whole, wanted))

    def _terms(self, tensor: tf.Tensor) -> Terms:
        form = self.forms.get(key(tensor))
        return self._settled.get(form, form) if form else (Term(key(self.value(tensor))),)

    def _settle(self, form: Terms) -> Terms:
        if form[1:] and form not in self._settled:
            self._settled[form] = self._algebra.settled(form)
        return self._settled.get(form, form)

    def _whole(self, form: Terms, shape: Shape) -> tf.Tensor:
        core = self._algebra.total(self._settled.get(form, form))
        self._settled[form] = (Term(key(core)),)
        return self._arrays.broadcast(core, shape)

    def _factors(self, linear: Linear, depth: int = _MOST_DEPTH) -> tuple[float, list[Key]]:
        if linear.factor is None:
            return 1.0, []
        if linear.function:
            return 1.0, [key(self._arrays.apply(linear.function, self.value(linear.factor)))]
        return self._factored(linear.factor, depth)

    def _factored(self, tensor: tf.Tensor, depth: int) -> tuple[float, list[Key]]:
        """A fixed tensor as a number and factors, where those are smaller or lack only scalars."""
        op, shape, whole = tensor.op, self._sizes[tensor], (1.0, [key(self.value(tensor))])
        found = depth and op in self._own and op.type != "Identity" and self._is_plain(op)
        linear = found and as_linear(op, lambda t: t is operand(op), self._sizes)
        if not linear or linear.axes or op.type in SLOPES or len(linear.shape) != len(shape):
            return whole
        ((number, source),) = linear.parts
        (a, some), (b, others) = self._factored(source, depth - 1), self._factors(linear, depth - 1)
        shapes = [each for each in (self._sizes[tensor_of(f)] for f in some + others) if each]
        is_whole = shapes[1:] and any(self._arrays.fits(shape, each) for each in shapes)
        return whole if is_whole else (number * a * b, some + others)

    def _share(self, tensor: tf.Tensor) -> None:
        """Equal reshapes of a fixed tensor become one, so that later passes prepare it once."""
        source, shape = tensor, self._sizes[tensor]
        while source.op in self._own and source.op.type in RESHAPES:
            source = source.op.inputs[0]
        if source is not tensor and self._sizes[source] is not None and self._can_build(shape):
            self.replace(tensor, self._arrays.reshape(self.value(source), shape))

    def _rearrange(self, op: tf.Operation) -> bool:
        """Lets runs of reshapes and of transposes cancel, with those inside an einsum."""
        result, shapes = op.outputs[0], [self._sizes[t] for t in (op.outputs[0], *op.inputs)]
        if None in shapes or not self._can_build(shapes[0]):
            return False
        order = self._sizes.integers(op.inputs[1]) if op.type == "Transpose" else None
        if op.type in RESHAPES:
            source, terms = op.inputs[0], self._terms(op.inputs[0])
            are_bare = all(
                not t.factors and self._sizes[tensor_of(t.base)] == shapes[1] for t in terms
            )
            if terms[1:] and are_bare and key(source) not in self._shared:  # They may join a sum.
                bases = (self._arrays.reshape(tensor_of(t.base), shapes[0]) for t in terms)
                self.forms[key(result)] = tuple(
                    Term(key(x), t.number) for x, t in zip(bases, terms)
                )
                return True
            found = self._arrays.reshape(self.value(op.inputs[0]), shapes[0])
        elif order and min(order) == 0:
            found = self._arrays.transpose(self.value(op.inputs[0]), order)
        elif op.type == "Einsum" and len(op.inputs) == 2:
            found = self._stacked_product(op)
        else:
            found = None
        if found is not None:
            self.replace(result, found)
        return found is not None

    def _stacked_product(self, op: tf.Operation) -> tf.Tensor | None:
        """An einsum would transpose both operands and its result in each run, and slowly."""
        ways, shape = list(batchings(op)), self._sizes[op.outputs[0]]
        kept = sorted((way for way in ways if way.axis is not None), key=lambda way: way.axis or 0)
        stack = [way for way in kept if len(way.inputs) == 2]
        free = [[way for way in kept if list(way.inputs) == [place]] for place in (0, 1)]
        depth = [way for way in ways if way.axis is None]
        if not (stack and depth and all(free)) or len(kept) != len(shape):
            return None
        if len(stack) + len(free[0]) + len(depth) != len(self._sizes[op.inputs[0]]):
            return None
        places = sorted((0, 1), key=lambda place: free[place][0].axis or 0)
        plans = []
        for place, side in zip(places, (1, -1)):
            sizes, pair = self._sizes[op.inputs[place]], [free[place], depth][::side]
            groups = [[way.inputs[place] for way in each] for each in (stack, *pair)]
            turn = groups[1] > groups[2]
            groups[1:] = sorted(groups[1:])
            merged = [product([sizes[axis] for axis in group]) for group in groups[1:]]
            plans.append((place, sum(groups, []), (*(sizes[a] for a in groups[0]), *merged), turn))
        if not all(self._can_build(each) for _, _, each, _ in plans):
            return None
        x, y = (
            self._arrays.reshape(self._arrays.transpose(self.value(op.inputs[place]), order), each)
            for place, order, each, _ in plans
        )
        axes: list[Any] = [way.axis for way in (*stack, *free[places[0]], *free[places[1]])]
        found = self._arrays.matmul(x, y, [turn for *_, turn in plans])
        found = self._arrays.reshape(found, tuple(shape[axis] for axis in axes))
        return self._arrays.transpose(found, [axes.index(axis) for axis in range(len(axes))])

    def _witness(self, tensor: tf.Tensor) -> None:
        """Notes the sizes that a fixed tensor can tell, by its own shape or as a shape."""
        for axis, size in enumerate(self._sizes.entries(tensor) or () if tensor.shape.rank else ()):
            self._witnesses.setdefault(
                size, lambda i=axis: tf.cast(self.value(tensor)[i], tf.int32)
            )  # type: ignore[misc]
        for axis, size in enumerate(self._sizes[tensor] or ()):
            self._witnesses.setdefault(size, lambda i=axis: tf.shape(self.value(tensor))[i])  # type: ignore[misc]

    def _can_build(self, shape: Sequence[Any] | None) -> bool:
        return shape is not None and all(isinstance(s, int) or s in self._witnesses for s in shape)

    @staticmethod
    def _is_plain(op: tf.Operation) -> bool:
        return op.outputs[0].dtype in _EXACT_ENOUGH and not compat.gradient_override(op)
