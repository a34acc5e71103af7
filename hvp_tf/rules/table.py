"""The one place where an op's rule is looked up."""

from __future__ import annotations

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.rules.ops import (
    arithmetic,
    convolutions,
    fourier,
    images,
    indexing,
    kinks,
    layers,
    linalg,
    pooling,
    reductions,
    sampling,
)
from hvp_tf.rules.rule import Rule

FAMILIES = (
    arithmetic,
    convolutions,
    fourier,
    images,
    indexing,
    kinks,
    layers,
    linalg,
    pooling,
    reductions,
    sampling,
)
RULES: dict[str, Rule] = dict(pair for family in FAMILIES for pair in family.RULES)

_PLAIN = Rule()


def rule_for(op: tf.Operation) -> Rule:
    return RULES.get(op.type, _PLAIN)


def passes_derivatives(op: tf.Operation) -> bool:
    rule = rule_for(op)
    return not rule.is_flat or bool(compat.gradient_override(op) or rule.repair(op, 1))
