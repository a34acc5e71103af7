"""Rewrites a product that will run many times, moving work from each run to their shared part."""

from __future__ import annotations

import enum

from hvp_tf.autodiff.tuning.collapsing import Collapsing
from hvp_tf.autodiff.tuning.tiles import Tiling
from hvp_tf.compat import tf


class Tuning(enum.IntEnum):
    """How much to rewrite. Each level includes those before."""

    NONE = 0
    KERNELS = 1
    TILES = 2
    # The result is right only under a condition, which the caller must test in each run.
    ASSUMING = 3


def tuned(result: tf.Tensor, probe: tf.Tensor, level: Tuning) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """A faster `result`, and the conditions under which it is right."""
    collapsing = Collapsing(result, probe, may_assume=level >= Tuning.ASSUMING)
    result = collapsing.run()
    if not tf.config.experimental.list_physical_devices("GPU"):  # The rest suits a CPU's kernels.
        result = Tiling(result, probe, cuts=level >= Tuning.TILES).run()
    return result, collapsing.assumptions()
