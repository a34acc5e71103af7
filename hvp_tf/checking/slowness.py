"""Words what sent an operator's products down a slow route."""

from __future__ import annotations

from typing import Sequence

from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.walk import ancestors, bare


def slow_routes(point: Point, losses: Sequence[tf.Tensor]) -> tuple[str, ...]:
    """One note for each loop that the products at `point` could not open."""
    if not point.sequences.refusals:
        return ()
    copies = [(point[tensor], op) for op in ancestors(losses) for tensor in op.outputs]
    sites = {bare(copy).op: op for copy, op in reversed(copies) if isinstance(copy, tf.Tensor)}
    notes = []
    for loop, refusal in point.sequences.refusals.items():
        place = f" at {describe(sites[loop])}" if loop in sites else ""
        notes.append(
            f"Each product runs the loop{place} again, which is several times slower: the "
            f"{refusal.op.type} op {refusal.op.name!r} {refusal.reason}."
        )
    return tuple(notes)
