"""Finds the places where kinks might cancel, so that TensorFlow's sides give a wrong derivative.

A *seam* is a point where an op is not smooth. Most are plain kinks: a relu after a bias can always
be moved to TensorFlow's side, so its derivative is one that the loss has. The others are *doubts*,
which `autodiff/smoothness.py` examines in the runs that touch them. Ordinary networks have none.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import operator
from typing import Hashable, Iterable, Mapping, NamedTuple, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import Key, can_vary, key, post_order, producers
from hvp_tf.rules.ops.kinks import is_never_negative
from hvp_tf.rules.rule import Seam, SeamKind, linear, number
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
# Where squares, cosines and divergences have their extremes.
_EXTREMES = (0, 1, -1)


class Site(NamedTuple):
    """One of the user's ops that has a seam, with the inputs and the result of its copy."""

    op: tf.Operation
    # The op of the outermost graph that is or holds it.
    outermost: tf.Operation
    seam: Seam
    inputs: Sequence[tf.Tensor]
    result: tf.Tensor
    # If `TiedKinks` knows the op's kinks: their atoms, and what widens those.
    group: tuple[Hashable, Hashable] | None
    # Whether other kinks tie with them, and take the same side.
    is_settled: bool


# A run touches a doubt if it touches all of its sites.
Doubt = Sequence[Site]


def doubts(result: tf.Tensor, leaves: Sequence[tf.Tensor], sites: Sequence[Site]) -> list[Doubt]:
    """The doubts among those `sites` that `result` is computed from."""
    graphs = dict.fromkeys(site.result.graph for site in sites)
    ends = [*(t for graph in graphs if graph is not result.graph for t in graph.outputs), result]
    given = set(map(key, leaves))

    def parents(op: tf.Operation) -> list[tf.Operation]:
        return [] if op.type == "StopGradient" else producers(op.inputs, given)

    ops = set(post_order(producers(ends, given), parents)) if sites else set()
    sites = [site for site in sites if site.result.op in ops]
    if not sites:
        return []
    kinds = {key(site.result): site.op.type for site in sites}
    lineages = _Lineages(leaves, kinds, ends)
    kinks = [_Kink(site, lineages, site.result.graph is not result.graph) for site in sites]
    found: list[Doubt] = [[kink.site] for kink in kinks if kink.is_doubtful()]
    families = collections.defaultdict(list)
    for kink in kinks:
        families[kink.argument.variables].append(kink)
    for family in families.values():
        for first, second in itertools.combinations(family, 2):
            if first.may_cancel(second) and second.may_cancel(first):
                found.append([first.site, second.site])
    return found


class _Bend(enum.IntEnum):
    """How curved a function is."""

    NONE = 0
    MONOTONE = 1
    # It may have an extreme.
    TURNING = 2


class _Mirror(enum.IntEnum):
    """How one entry may be a negative multiple of another."""

    NONE = 0
    # Through opposite rows in a layer that has no bias, or in differences between entries.
    IN_DATA = 1
    IN_OPS = 2


class _Lineage(NamedTuple):
    """What the ops before a tensor tell of how it can meet a kink.

    Sets are the bits of integers. `bend`, `mirror` and `form` cover the ops since the last bias.
    """

    variables: int = 0
    # The kinks that lie on some path to it, and on every path.
    after: int = 0
    through: int = 0
    # Whether it only holds entries of a variable.
    is_weight: bool = False
    is_after_layer: bool = False
    # The variables that are added to it last, so that they can lower all its entries at once.
    bias: int = 0
    bend: _Bend = _Bend.NONE
    mirror: _Mirror = _Mirror.NONE
    # Equal for tensors that the same ops compute, from other rows or columns.
    form: int = 0


class _Lineages:
    """The lineage of each tensor before the `ends`. `kinks` has each site's result and op type.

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

    def joined(self, tensors: Sequence[tf.Tensor]) -> _Lineage:
        """The lineage of a linear function of `tensors`."""
        every = list(map(self._of, tensors))
        parts = [part for part in every if part.variables] or [_Lineage()]
        if len(every) == 1:
            return every[0]
        return _Lineage(
            variables=_union(part.variables for part in parts),
            after=_union(part.after for part in every),
            through=functools.reduce(operator.and_, (part.through for part in parts)),
            is_after_layer=any(part.is_after_layer for part in parts),
            bend=max(part.bend for part in parts),
            mirror=max(part.mirror for part in parts),
            form=hash(tuple(map(self._form, tensors))),
        )

    def _of(self, tensor: tf.Tensor) -> _Lineage:
        return self._known.get(key(tensor), _Lineage())

    def _form(self, tensor: tf.Tensor) -> Hashable:
        if self.carries(tensor) or not tensor.dtype.is_floating:
            return self._of(tensor).form
        value = number(tensor) if tensor.shape.rank == 0 else None
        return key(tensor) if value is None else str(value)

    def _weight(self, name: Hashable) -> _Lineage:
        return _Lineage(self._bit(name), is_weight=True, form=hash(name))

    def _parents(self, name: Key) -> list[Key]:
        op = name[0]
        if name in self._known:
            return []
        is_inner = op.type == "Placeholder" and op.graph not in self._outer
        outer = compat.captured(op.outputs[0]) if is_inner else None
        return [key(outer)] if compat.is_symbolic(outer) else list(map(key, op.inputs))

    def _visit(self, tensor: tf.Tensor) -> _Lineage:
        op, name = tensor.op, key(tensor)
        if op.type in _READS and can_vary(tensor):
            return self._weight(op.inputs[0].op if op.inputs else op)
        if op.type == "Placeholder" and op.graph not in self._outer:
            is_state = tensor.dtype.is_floating and not self._parents(name)
            own = _Lineage(self._bit(name), form=hash(name)) if is_state else _Lineage()
            return next((self._known[each] for each in self._parents(name)), own)
        found = self.joined(list(op.inputs))
        if name in self._kinks:
            bit = self.kink_bits[name] = self._bit((self._kinks[name], found.form))
            self._inner |= 0 if op.graph in self._outer else bit
        if not (found.variables and can_vary(tensor) and passes_derivatives(op)):
            return _Lineage(after=found.after | self.kink_bits.get(name, 0))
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
            return found._replace(bias=bias, bend=_Bend.NONE, mirror=_Mirror.NONE, form=bias)
        is_layer = op.type.startswith(_LAYERS) and any(part.is_weight for part in parts)
        if is_layer:
            self.before_layers |= found.after
            mirror = max(found.mirror, _Mirror.IN_DATA)
            return found._replace(is_after_layer=True, bend=_Bend.NONE, mirror=mirror)
        return self._mixed(op, found, parts)

    def _kinked(self, found: _Lineage, parts: Sequence[_Lineage], name: Key) -> _Lineage:
        kind, bit = self._kinks[name], self.kink_bits[name]
        return found._replace(
            after=found.after | bit,
            through=found.through | bit,
            is_weight=False,
            # The two ends of a clip never meet.
            bias=parts[0].bias if kind == "Minimum" and len(parts) == 1 else 0,
            form=hash((kind, found.form)),
        )

    def _bias(self, op: tf.Operation, parts: Sequence[_Lineage]) -> int:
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

    def _mixed(self, op: tf.Operation, found: _Lineage, parts: Sequence[_Lineage]) -> _Lineage:
        pairs = [
            (a, b) for i, a in enumerate(parts) for b in parts[:i] if a.variables == b.variables
        ]
        is_scaling = op.type in ("Mul", "RealDiv") or op.type.startswith(_LAYERS)
        is_weighed = is_scaling and len(parts) == 1
        is_weighed &= op.type != "RealDiv" or self.carries(op.inputs[0])
        is_linear = is_weighed or _is_linear(op)
        if op.type in _JOINS:
            is_mirrored = any(a.form != b.form and not a.bias & b.bias for a, b in pairs)
            return found._replace(mirror=_Mirror.IN_OPS) if is_mirrored else found
        if not op.type.startswith("Select"):
            self.bypassed |= _union(a.through ^ b.through for a, b in pairs)
        first = next(filter(self.carries, op.inputs))
        if is_weighed and (op.type.startswith(_LAYERS) or _is_widened(first, op)):
            found = found._replace(mirror=_Mirror.IN_OPS)
        elif op.type == "Sub" and pairs and _pairs_both_ways(op):
            found = found._replace(mirror=max(found.mirror, _Mirror.IN_DATA))
        if is_linear:
            is_sum = pairs or op.type in ("Mean", "Sum", "AvgPool") or op.type.startswith(_LAYERS)
            return found._replace(bend=_Bend.TURNING) if is_sum and found.bend else found
        self.before_curves |= found.after
        is_monotone = op.type in _MONOTONE.split() or (is_scaling and not pairs)
        return found._replace(
            bend=max(found.bend, _Bend.MONOTONE if is_monotone else _Bend.TURNING)
        )


def _is_widened(tensor: tf.Tensor, op: tf.Operation) -> bool:
    """Whether the op surely broadcasts it."""
    shape, result = tensor.shape, op.outputs[0].shape
    if shape.rank is None or result.rank is None:
        return False
    sizes = [1] * (result.rank - shape.rank) + shape.as_list()
    return any(size == 1 != whole for size, whole in zip(sizes, result.as_list()))


def _pairs_both_ways(op: tf.Operation) -> bool:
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


class _Kink:
    """A site, with what lies before and after it."""

    def __init__(self, site: Site, lineages: _Lineages, is_inside: bool) -> None:
        self.site, self._lineages, self._bit = site, lineages, lineages.kink_bits[key(site.result)]
        self._kind = site.seam.kind
        tensors = list(filter(lineages.carries, site.inputs))
        self.argument: _Lineage = lineages.joined(tensors)
        self._is_between = len(tensors) > 1
        # A later layer weighs each of its results apart.
        feeds_layer = bool(lineages.before_layers & self._bit)
        self._is_hidden = feeds_layer or (is_inside and self.argument.is_after_layer)
        self._is_biased = bool(self.argument.bias) and self._kind is SeamKind.SIDES

    def is_doubtful(self) -> bool:
        # A lone sign gives neither side's slope to a product such as sign(x)·x.
        if self._kind is SeamKind.GAP or (self.site.op.type == "Sign" and not self.site.is_settled):
            return True
        if self._kind is SeamKind.ROOT:  # A sum of norms has a true kink.
            return bool(self._lineages.before_curves & self._bit)
        return self._meets_its_mirror() or self._may_only_touch() or self._is_shared_and_bypassed()

    def may_cancel(self, later: _Kink) -> bool:
        """Whether two kinks on the same variables may tie at once, and from opposite sides."""
        if self._bit == later._bit or (self._is_biased and later._is_biased):
            return False
        follows = bool(later.argument.after & self._bit)
        if self.site.group and later.site.group and not _both_compare(self.site, later.site):
            (atoms, widening), (other_atoms, other_widening) = self.site.group, later.site.group
            if atoms == other_atoms and (follows or widening == other_widening):
                return False
        is_layer = (
            later._is_hidden or later._is_biased or SeamKind.POOL in (self._kind, later._kind)
        )
        return not (later.argument.through & self._bit or (follows and is_layer))

    def _meets_its_mirror(self) -> bool:
        """Two of its own entries may tie at once, from opposite sides."""
        mirror, inputs = self.argument.mirror, self.site.inputs
        if self._is_between and _pairs_both_ways(self.site.op):
            is_one_tensor = len({self._lineages.joined([x]).variables for x in inputs}) == 1
            mirror = max(mirror, _Mirror(is_one_tensor))
        if mirror is not _Mirror.IN_DATA:
            return mirror is _Mirror.IN_OPS
        # One test that chooses for several ops, as in a sigmoid's cross-entropy, hides no kink.
        is_idle = self.site.is_settled and self.site.result.dtype.is_bool
        return not (self._is_hidden or is_idle) and self._lies_at([0])

    def _may_only_touch(self) -> bool:
        """Its argument may never reach TensorFlow's side, as in relu(1 − cos x)."""
        if self.argument.bend is not _Bend.TURNING or self._kind is SeamKind.POOL:
            return False
        op, is_floored = self.site.op, not self._lineages.carries(self.site.inputs[-1])
        if op.type == "Maximum" and is_floored and is_never_negative(op.inputs[0]):
            return False  # A floor under a sum of squares, as in l2_normalize. A tie takes the sum.
        if self.argument.is_after_layer:
            has_level = self._kind is SeamKind.SIDES and not self._is_between
            return has_level and not self._is_hidden and self._lies_at(_EXTREMES)
        return not self._is_between or self._lies_at(())

    def _lies_at(self, levels: Sequence[int]) -> bool:
        """Whether it may lie at one of `levels`. One between tensors may, unless after a clip."""
        if self._is_between:
            return not self.argument.after
        fixed = [
            x for x in self.site.inputs if x.dtype.is_floating and not self._lineages.carries(x)
        ]
        return not fixed or any(number(x) in levels for x in fixed)

    def _is_shared_and_bypassed(self) -> bool:
        """An even share is neither side's derivative, as in max(w)·(Σw − max(w))."""
        is_bypassed = bool(self._lineages.bypassed & self._bit)
        return self._kind is SeamKind.SHARES and is_bypassed and not self._is_hidden


def _both_compare(first: Site, second: Site) -> bool:
    """x < 0 and x > 0 leave a gap."""
    return first.result.dtype.is_bool and second.result.dtype.is_bool
