"""Simplifies the linear ops between a product's layers, so that they make few passes over memory.

Each moving tensor is held as `Terms`. It is computed only where an op of another kind reads it, or
where several results would each repeat its sum.
"""

from __future__ import annotations

from typing import Any, Callable, Hashable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.tuning.arrays import Arrays, reduced
from hvp_tf.compile.tuning.einsums import as_matmul
from hvp_tf.compile.tuning.rewrite import Rewrite, Tensors
from hvp_tf.compile.tuning.terms import Algebra, Term, Terms, scaled, tensor_of
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import own_ops
from hvp_tf.graph.refusal import gate
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.linear import SLOPES, Linear, as_linear, operand
from hvp_tf.rules.precision import EXACT_ENOUGH
from hvp_tf.rules.shapes import RESHAPES
from hvp_tf.rules.sizes import Shape, Sizes

# These keep the work on a long chain of ops in proportion to its length.
_MOST_TERMS, _MOST_FACTORS, _MOST_DEPTH = 8, 8, 6
# TensorFlow's kernels cannot broadcast more.
_MOST_AXES = 5
# Of the numbers in a matrix that is kept a second time, transposed.
_MOST_TURNED = 2**16
_FED_SIZE = "A size was fed that differs from its tensor's. Use tf.placeholder_with_default for it."

_View = Callable[[tf.Tensor, Any], tf.Tensor]


class Simplifying(Rewrite[Terms]):
    """It assumes nothing of the sizes: an op whose meaning depends on them stays as it is."""

    def __init__(self, results: Tensors, probes: Tensors) -> None:
        super().__init__(results, probes)
        self._linear: dict[tf.Operation, Linear] = {}
        self._shared: set[Key] = set()
        # The one term that stands for several, once they have been added up.
        self._settled: dict[Terms, Terms] = {}
        # None of these waits for an assertion, so their inputs may stand in for them.
        own = own_ops(self.split.ops)
        self._own = {op for op in own if op in self.split.moving or not op.control_inputs}
        self._trusted: list[tf.Tensor] = []
        fixed = [op for op in self.split.ops if op not in self.split.moving]
        self._sizes = Sizes(fixed, self._trusted)
        self._arrays = Arrays(self._sizes)
        self._algebra = Algebra(self._arrays)
        self.release_fixed()
        for op in self.ops:
            for tensor in (each for each in op.inputs if not self.moves(each)):
                is_shape = tensor.shape.rank == 1 and tensor.op.type in (
                    "ConcatV2",
                    "Pack",
                    "Shape",
                )
                entries = self._sizes.entries(tensor) if is_shape else None
                self._arrays.witness(self.value(tensor), entries or ())
        self._plan(results)

    def run(self) -> list[tf.Tensor]:
        results, sizes = super().run(), self._trusted
        # A copy of an op gives what it would if its result were not fed.
        pairs = [(t, clone(t.op, list(t.op.inputs))[t.value_index]) for t in sizes]
        tests = [tf.reduce_all(tf.equal(*pair)) for pair in pairs]
        return [t * gate(tests, _FED_SIZE, t.dtype) if tests else t for t in results]

    def visit(self, op: tf.Operation) -> None:
        if op in self._linear:
            self._combine(op.outputs[0], self._linear[op])
            return
        for tensor in op.inputs:
            if tensor.dtype in EXACT_ENOUGH and not self.moves(tensor):
                self._share(tensor)
        if not (_is_plain(op) and (self._rearrange(op) or self._turn_weights(op))):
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
            inputs, end, result = list(op.inputs), op, op.outputs[0]
            found = as_linear(op, self.moves, self._sizes) if _is_plain(op) else None
            shapes = (found.shape, self._sizes[result]) if found else ()
            if (
                found
                and len(found.shape) <= _MOST_AXES
                and all(map(self._arrays.can_build, shapes))
            ):
                self._linear[op], inputs = found, [tensor for _, tensor in found.parts]
                end = op if found.axes or key(result) in self._shared else ends[key(result)]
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
            own = tuple(self._algebra.shortened(term, _MOST_FACTORS) for term in own)
            terms += scaled(own, number * scale, factors)
        form, shape, axes = self._algebra.merged(terms), linear.shape, linear.axes
        if axes:
            found = self._algebra.summed(form, shape, axes)
            form = found or (Term(key(self._arrays.sum(self._whole(form, shape), axes))),)
            shape = reduced(shape, axes)
        if len(self._sizes[result]) == len(shape):
            self.forms[key(result)] = form
        else:
            self.replace(
                result, self._arrays.reshape(self._whole(form, shape), self._sizes[result])
            )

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
        """A fixed tensor as a number and factors, where all are smaller or all but one scalars."""
        op, shape, whole = tensor.op, self._sizes[tensor], (1.0, [key(self.value(tensor))])
        if not (depth and op in self._own and _is_plain(op)) or op.type in ("Identity", *SLOPES):
            return whole
        if not op.inputs:
            is_number = op.type == "Const" and not shape
            return (float(tf.get_static_value(tensor)), []) if is_number else whole
        source = operand(op)
        linear = as_linear(op, lambda each: each is source, self._sizes)
        if not linear or linear.axes or linear.parts[1:] or len(linear.shape) != len(shape):
            return whole
        (a, some), (b, others) = self._factored(source, depth - 1), self._factors(linear, depth - 1)
        shapes = [each for each in (self._sizes[tensor_of(f)] for f in some + others) if each]
        is_whole = shapes[1:] and any(self._arrays.fits(shape, each) for each in shapes)
        return whole if is_whole else (linear.parts[0][0] * a * b, some + others)

    def _share(self, tensor: tf.Tensor) -> None:
        """Equal reshapes of a fixed tensor become one, so that later passes prepare it once."""
        source, shape = tensor, self._sizes[tensor]
        while source.op in self._own and source.op.type in RESHAPES:
            source = source.op.inputs[0]
        if source is not tensor and self._sizes[source] and self._arrays.can_build(shape):
            self.replace(tensor, self._arrays.reshape(self.value(source), shape))

    def _rearrange(self, op: tf.Operation) -> bool:
        """Lets runs of reshapes and of transposes cancel, or vanish into a stack's matmul."""
        if op.type not in (*RESHAPES, "BatchMatMulV2", "Einsum", "Transpose"):
            return False
        result, arrays, found = op.outputs[0], self._arrays, None
        if None in [self._sizes[t] for t in op.inputs] or not arrays.can_build(self._sizes[result]):
            return False
        order = self._sizes.integers(op.inputs[1]) if op.type == "Transpose" else None
        if op.type in RESHAPES:
            self._spread(op, arrays.reshape, arrays.reshape, self._sizes[result])
        elif order and min(order) == 0:
            self._spread(op, arrays.transposed_instead, arrays.transpose, order)
        elif op.type == "Einsum":
            found = as_matmul(op, list(map(self.value, op.inputs)), arrays)
        elif op.type == "BatchMatMulV2":
            x, y = map(self.value, op.inputs)
            found = arrays.matmul(x, y, [op.get_attr("adj_x"), op.get_attr("adj_y")])
        if found is not None:
            self.replace(result, found)
        return found is not None or key(result) in self.forms

    def _spread(self, op: tf.Operation, of_term: _View, of_whole: _View, setting: Any) -> None:
        """Views each term of a bare sum by itself, since they may yet join a longer one."""
        tensor, terms = op.inputs[0], self._terms(op.inputs[0])
        is_bare = all(
            not term.factors and self._sizes[tensor_of(term.base)] == self._sizes[tensor]
            for term in terms
        )
        if is_bare and key(tensor) not in self._shared:
            form = [
                Term(key(of_term(tensor_of(term.base), setting)), term.number) for term in terms
            ]
        else:
            form = [Term(key(of_whole(self.value(tensor), setting)))]
        self.forms[key(op.outputs[0])] = tuple(form)

    def _turn_weights(self, op: tf.Operation) -> bool:
        """A matmul is slower if it must transpose its right operand."""
        if op.type != "MatMul" or op.get_attr("transpose_a") or not op.get_attr("transpose_b"):
            return False
        rows, weights = op.inputs
        if self.moves(weights) or not 0 < (weights.shape.num_elements() or 0) <= _MOST_TURNED:
            return False
        turned = self._arrays.transpose(self.value(weights), [1, 0])
        self.replace(op.outputs[0], tf.matmul(self.value(rows), turned))
        return True


def _is_plain(op: tf.Operation) -> bool:
    return op.outputs[0].dtype in EXACT_ENOUGH and not compat.gradient_override(op)
