"""The one place where an op's rule is looked up."""

from __future__ import annotations

import importlib
import pkgutil

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.rules import ops
from hvp_tf.rules.rule import Rule

_NAMES = (f"{ops.__name__}.{module.name}" for module in pkgutil.iter_modules(ops.__path__))
FAMILIES = [module for module in map(importlib.import_module, _NAMES) if hasattr(module, "RULES")]
RULES: dict[str, Rule] = dict(pair for family in FAMILIES for pair in family.RULES)

_PLAIN = Rule()


def rule_for(op: tf.Operation) -> Rule:
    return RULES.get(op.type, _PLAIN)


def passes_derivatives(op: tf.Operation) -> bool:
    rule = rule_for(op)
    return not rule.is_flat or bool(compat.gradient_override(op) or rule.repair(op, 1))
