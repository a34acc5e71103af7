"""Finds the places where kinks might cancel, so that TensorFlow's sides give a wrong derivative.

A *seam* is a point where an op is not smooth. Most are plain kinks: a relu after a bias can always
be moved to TensorFlow's side, so its derivative is one that the loss has. The others are *doubts*,
which `autodiff/smoothness.py` examines in the runs that touch them. Ordinary networks have none.
"""

from __future__ import annotations

import collections
import itertools
from typing import Hashable, NamedTuple, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.walk import key, post_order, producers
from hvp_tf.rules.lineage import Bend, Lineage, Lineages, Mirror, pairs_both_ways
from hvp_tf.rules.ops.roots import is_never_negative
from hvp_tf.rules.rule import Seam, SeamKind, number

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
    """Among the `sites` that `result` is computed from."""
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
    lineages = Lineages(leaves, kinds, ends)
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


class _Kink:
    def __init__(self, site: Site, lineages: Lineages, is_inside: bool) -> None:
        self.site, self._lineages, self._bit = site, lineages, lineages.kink_bits[key(site.result)]
        self._kind = site.seam.kind
        tensors = list(filter(lineages.carries, site.inputs))
        self.argument: Lineage = lineages.joined(tensors)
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
        """The two depend on the same variables."""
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
        if self._is_between and pairs_both_ways(self.site.op):
            is_one_tensor = len({self._lineages.joined([x]).variables for x in inputs}) == 1
            mirror = max(mirror, Mirror(is_one_tensor))
        if mirror is not Mirror.IN_DATA:
            return mirror is Mirror.IN_OPS
        # One test that chooses for several ops, as in a sigmoid's cross-entropy, hides no kink.
        is_idle = self.site.is_settled and self.site.result.dtype.is_bool
        return not (self._is_hidden or is_idle) and self._lies_at([0])

    def _may_only_touch(self) -> bool:
        """Its argument may never reach TensorFlow's side, as in relu(1 − cos x)."""
        if self.argument.bend is not Bend.TURNING or self._kind is SeamKind.POOL:
            return False
        op, is_floored = self.site.op, not self._lineages.carries(self.site.inputs[-1])
        if op.type == "Maximum" and is_floored and is_never_negative(op.inputs[0]):
            return False  # A floor under a sum of squares, as in l2_normalize. A tie takes the sum.
        if self.argument.is_after_layer:
            has_level = self._kind is SeamKind.SIDES and not self._is_between
            return has_level and not self._is_hidden and self._lies_at(_EXTREMES)
        return not self._is_between or self._lies_at(())

    def _lies_at(self, levels: Sequence[int]) -> bool:
        """One between two tensors may lie anywhere, unless it follows a clip, as in PPO."""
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
