"""What the ops before a tensor tell of how it can meet a kink. Sets are the bits of integers."""

from __future__ import annotations

import enum
import functools
import operator
from typing import Hashable, Iterable, Mapping, NamedTuple, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, can_vary, key, post_order
from hvp_tf.rules.rule import linear, number
from hvp_tf.rules.table import passes_derivatives, rule_for

_READS = ("ReadVariableOp", "ResourceGather", "Variable", "VariableV2")
_MOVES = """
    Cast ExpandDims GatherV2 Identity IdentityN Reshape Slice Split SplitV Squeeze StridedSlice
    Transpose Unpack
"""
_LAYERS = ("BatchMatMul", "Conv2D", "Conv3D", "DepthwiseConv", "Einsum", "MatMul", "SparseTensorD")
_SUMS = ("Add", "AddN", "AddV2", "BiasAdd", "Sub")
_JOINS = ("ConcatV2", "Pack")
_SHUFFLES = ("GatherV2", "ReverseV2", "Roll", "Transpose")
_MONOTONE = """
    Asinh Atan Erf Exp Expm1 Log Log1p LogSoftmax Reciprocal Rsqrt Sigmoid Sinh Softmax Softplus
    Softsign Sqrt Tanh
"""


class Bend(enum.IntEnum):
    NONE = 0
    MONOTONE = 1
    # It may have an extreme.
    TURNING = 2


class Mirror(enum.IntEnum):
    """How one entry may be a negative multiple of another."""

    NONE = 0
    # Through opposite rows in a layer that has no bias, or in differences between entries.
    IN_DATA = 1
    IN_OPS = 2


class Lineage(NamedTuple):
    """`bend`, `mirror` and `form` tell of the ops since the last bias."""

    variables: int = 0
    # The kinks that lie on some path to it, and on every path.
    after: int = 0
    through: int = 0
    # Whether it only holds entries of a variable.
    is_weight: bool = False
    is_after_layer: bool = False
    # The variables that are added to it last, so that they can lower all its entries at once.
    bias: int = 0
    bend: Bend = Bend.NONE
    mirror: Mirror = Mirror.NONE
    # Equal for tensors that the same ops compute, from other rows or columns.
    form: int = 0


class Lineages:
    """Of all that `ends` are computed from. `kinks` gives the type of the op behind a result.

    The last of `ends` lies outside all loops and branches, and the others are bodies' results.
    """

    def __init__(
        self, leaves: Sequence[tf.Tensor], kinks: Mapping[Key, str], ends: Sequence[tf.Tensor]
    ) -> None:
        self._kinks, self._outer = kinks, compat.enclosing_graphs(ends[-1].graph)
        self._bits: dict[Hashable, int] = {}
        self._known = {key(leaf): self._weight(key(leaf)) for leaf in leaves}
        # The kinks before a layer, before any curved op, and beside a path that joins theirs.
        self.before_layers = self.before_curves = self.bypassed = 0
        # Each kink's bit, which it shares with the same kink on other rows; and those in bodies.
        self.kink_bits: dict[Key, int] = {}
        self._inner = 0
        for name in post_order([*map(key, ends), *kinks], self._parents):
            if name not in self._known:
                self._known[name] = self._visit(name[0].outputs[name[1]])

    def _bit(self, name: Hashable) -> int:
        return self._bits.setdefault(name, 1 << len(self._bits))

    def carries(self, tensor: tf.Tensor) -> bool:
        return bool(self._of(tensor).variables)

    def joined(self, tensors: Sequence[tf.Tensor]) -> Lineage:
        """That of a linear function of `tensors`."""
        every = list(map(self._of, tensors))
        parts = [part for part in every if part.variables] or [Lineage()]
        if len(every) == 1:
            return every[0]
        return Lineage(
            variables=_union(part.variables for part in parts),
            after=_union(part.after for part in every),
            through=functools.reduce(operator.and_, (part.through for part in parts)),
            is_after_layer=any(part.is_after_layer for part in parts),
            bend=max(part.bend for part in parts),
            mirror=max(part.mirror for part in parts),
            form=hash(tuple(map(self._form, tensors))),
        )

    def _of(self, tensor: tf.Tensor) -> Lineage:
        return self._known.get(key(tensor), Lineage())

    def _form(self, tensor: tf.Tensor) -> Hashable:
        if self.carries(tensor) or not tensor.dtype.is_floating:
            return self._of(tensor).form
        value = number(tensor) if tensor.shape.rank == 0 else None
        return key(tensor) if value is None else str(value)

    def _weight(self, name: Hashable) -> Lineage:
        return Lineage(self._bit(name), is_weight=True, form=hash(name))

    def _parents(self, name: Key) -> list[Key]:
        op = name[0]
        if name in self._known:
            return []
        is_inner = op.type == "Placeholder" and op.graph not in self._outer
        outer = compat.captured(op.outputs[0]) if is_inner else None
        return [key(outer)] if compat.is_symbolic(outer) else list(map(key, op.inputs))

    def _visit(self, tensor: tf.Tensor) -> Lineage:
        op, name = tensor.op, key(tensor)
        if op.type in _READS and can_vary(tensor):
            return self._weight(op.inputs[0].op if op.inputs else op)
        if op.type == "Placeholder" and op.graph not in self._outer:
            is_state = tensor.dtype.is_floating and not self._parents(name)
            own = Lineage(self._bit(name), form=hash(name)) if is_state else Lineage()
            return next((self._known[each] for each in self._parents(name)), own)
        found = self.joined(list(op.inputs))
        if name in self._kinks:
            bit = self.kink_bits[name] = self._bit((self._kinks[name], found.form))
            self._inner |= 0 if op.graph in self._outer else bit
        if not (found.variables and can_vary(tensor) and passes_derivatives(op)):
            return Lineage(after=found.after | self.kink_bits.get(name, 0))
        parts = [self._of(each) for each in op.inputs if self.carries(each)]
        if name in self._kinks:
            return self._kinked(found, parts, name)
        if op.type in _MOVES.split() and len(parts) == 1:
            return parts[0]
        found = found._replace(is_weight=False, bias=0, form=hash((op.type, found.form)))
        if compat.function_names(op):
            found = found._replace(after=found.after | self._inner)
        bias = self._bias(op, parts)
        if bias:
            return found._replace(bias=bias, bend=Bend.NONE, mirror=Mirror.NONE, form=bias)
        is_layer = op.type.startswith(_LAYERS) and any(part.is_weight for part in parts)
        if is_layer:
            self.before_layers |= found.after
            mirror = max(found.mirror, Mirror.IN_DATA)
            return found._replace(is_after_layer=True, bend=Bend.NONE, mirror=mirror)
        return self._mixed(op, found, parts)

    def _kinked(self, found: Lineage, parts: Sequence[Lineage], name: Key) -> Lineage:
        kind, bit = self._kinks[name], self.kink_bits[name]
        return found._replace(
            after=found.after | bit,
            through=found.through | bit,
            is_weight=False,
            # The two ends of a clip never meet.
            bias=parts[0].bias if kind == "Minimum" and len(parts) == 1 else 0,
            form=hash((kind, found.form)),
        )

    def _bias(self, op: tf.Operation, parts: Sequence[Lineage]) -> int:
        if op.type.startswith("FusedBatchNorm"):
            return self._of(op.inputs[2]).variables
        if op.type == "Mul" and len(parts) == 1:
            factor = next(each for each in op.inputs if not self.carries(each))
            is_positive = factor.shape.rank == 0 and factor.dtype.is_floating
            return parts[0].bias if is_positive and (number(factor) or 0) > 0 else 0
        terms = list(map(self._of, op.inputs)) if op.type in _SUMS else []
        for index, term in enumerate(terms[: 1 if op.type == "Sub" else None]):
            others = terms[:index] + terms[index + 1 :]
            if term.is_weight and any(other.is_after_layer for other in others):
                return term.variables
            if term.bias & ~_union(other.variables for other in others):
                return term.bias
        return 0

    def _mixed(self, op: tf.Operation, found: Lineage, parts: Sequence[Lineage]) -> Lineage:
        pairs = [
            (a, b) for i, a in enumerate(parts) for b in parts[:i] if a.variables == b.variables
        ]
        is_scaling = op.type in ("Mul", "RealDiv") or op.type.startswith(_LAYERS)
        is_weighed = is_scaling and len(parts) == 1
        is_weighed &= op.type != "RealDiv" or self.carries(op.inputs[0])
        is_linear = is_weighed or _is_linear(op)
        if op.type in _JOINS:
            is_mirrored = any(a.form != b.form and not a.bias & b.bias for a, b in pairs)
            return found._replace(mirror=Mirror.IN_OPS) if is_mirrored else found
        if not op.type.startswith("Select"):
            self.bypassed |= _union(a.through ^ b.through for a, b in pairs)
        first = next(filter(self.carries, op.inputs))
        if is_weighed and (op.type.startswith(_LAYERS) or _is_widened(first, op)):
            found = found._replace(mirror=Mirror.IN_OPS)
        elif op.type == "Sub" and pairs and pairs_both_ways(op):
            found = found._replace(mirror=max(found.mirror, Mirror.IN_DATA))
        if is_linear:
            is_sum = pairs or op.type in ("Mean", "Sum", "AvgPool") or op.type.startswith(_LAYERS)
            return found._replace(bend=Bend.TURNING) if is_sum and found.bend else found
        self.before_curves |= found.after
        is_monotone = op.type in _MONOTONE.split() or (is_scaling and not pairs)
        return found._replace(bend=max(found.bend, Bend.MONOTONE if is_monotone else Bend.TURNING))


def _is_widened(tensor: tf.Tensor, op: tf.Operation) -> bool:
    """Whether the op surely broadcasts it."""
    shape, result = tensor.shape, op.outputs[0].shape
    if shape.rank is None or result.rank is None:
        return False
    sizes = [1] * (result.rank - shape.rank) + shape.as_list()
    return any(size == 1 != whole for size, whole in zip(sizes, result.as_list()))


def pairs_both_ways(op: tf.Operation) -> bool:
    """Whether an op on two forms of one tensor may meet both (a, b) and (b, a)."""
    return any(_is_widened(x, op) or _shuffles(x.op) for x in op.inputs)


def _shuffles(op: tf.Operation) -> bool:
    strides = tf.get_static_value(op.inputs[3]) if op.type == "StridedSlice" else None
    return op.type in _SHUFFLES or (strides is not None and bool((strides < 0).any()))


def _is_linear(op: tf.Operation) -> bool:
    is_container = any(tensor.dtype == tf.variant for tensor in (*op.inputs, *op.outputs))
    is_listing = is_container and not compat.function_names(op)
    return is_listing or op.type in _SUMS or rule_for(op).forward is linear


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
