"""Rewrites a product that will run many times, moving work from each run to their shared part."""

from __future__ import annotations

import enum
from typing import Container, Mapping

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.loops.closing import ops_on_cycles
from hvp_tf.compile.loops.ties import Tie, Ties
from hvp_tf.compile.tuning.collapsing import Collapsing
from hvp_tf.compile.tuning.rewrite import Tensors
from hvp_tf.compile.tuning.simplifying import Simplifying
from hvp_tf.compile.tuning.sums import Summing
from hvp_tf.compile.tuning.tiles import Tiling
from hvp_tf.graph.walk import Key
from hvp_tf.rules.rows import Kind, Role, Roles


class Tuning(enum.IntEnum):
    """How much to rewrite. Each level includes those before."""

    NONE = 0
    TILES = 1
    # The result is right only under a condition, which the caller must test in each run.
    ASSUMING = 2


def tuned(
    results: Tensors,
    probes: Tensors,
    level: Tuning,
    heights: Mapping[Key, Key],
    looped: Container[tf.Operation] = (),
) -> tuple[list[tf.Tensor], Tensors]:
    """Faster `results`, and the conditions under which they are right.

    The first of each is the product and its vector. Any others belong to opened loops, as the
    `heights` of their ties do, and the `looped` ops, which lead from one step to the next.
    """
    may_assume = level >= Tuning.ASSUMING
    # A loop can hold only some kinds of op, and assumed sizes need guards. `Collapsing` minds both.
    if may_assume or len(probes) > 1:
        roles = Roles({name: Role(Kind.ROWS, batch=loop) for name, loop in heights.items()})
        collapsing = Collapsing(results, probes, roles, looped, may_assume=may_assume)
        found, assumptions = collapsing.run(), collapsing.assumptions()
    else:
        found, assumptions = Simplifying(results, probes).run(), []
    if len(probes) > 1:
        ties = Ties()
        ties.update((port.op, Tie(port, source)) for port, source in zip(probes[1:], found[1:]))
        found = Summing(found, probes, ops_on_cycles(found[0], ties)).run()
    if not compat.has_gpu():  # The rest suits a CPU's kernels.
        found = Tiling(found, probes, cuts=len(probes) == 1).run()
    return found, assumptions
