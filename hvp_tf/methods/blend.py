"""Copies and running averages between two lists of variables, as for a target network."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_setting
from hvp_tf.methods.parts import assign_all


def copy_variables(target: Iterable[Any], source: Iterable[Any]) -> tf.Operation:
    """An op that copies each source variable to the matching target variable."""
    targets, sources = paired(target, source)
    with building(targets[0].graph, "copy_variables"):
        return assign_all(targets, [variable.read_value() for variable in sources])


def blend_variables(target: Iterable[Any], source: Iterable[Any], *, keep: Any) -> tf.Operation:
    """An op for target ← keep·target + (1 − keep)·source. Integer variables are just copied."""
    targets, sources = paired(target, source)
    check_setting(keep, "keep", targets[0].graph)
    if not compat.is_tensor(keep) and keep > 1:
        raise InputError(f"keep must be between 0 and 1, got {keep}.")

    def blended(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        if not new.dtype.is_floating:
            return new
        share = tf.cast(keep, new.dtype) if compat.is_tensor(keep) else float(keep)
        return share * old + (1 - share) * new

    with building(targets[0].graph, "blend_variables"):
        values = [blended(t.read_value(), s.read_value()) for t, s in zip(targets, sources)]
        return assign_all(targets, values)


def paired(target: Iterable[Any], source: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    targets, sources = plain_variables(target), plain_variables(source)
    if not targets or len(targets) != len(sources):
        raise InputError(
            f"The target has {len(targets)} variables and the source {len(sources)}. Give two "
            "lists that match one to one."
        )
    if len(set(map(id, targets))) < len(targets):
        raise InputError("A variable is in the target twice. List it once.")
    for pair in zip(targets, sources):
        kinds = [f"{v.dtype.base_dtype.name} {v.shape}" for v in pair]
        if kinds[0] != kinds[1] or pair[1].graph is not targets[0].graph:
            raise InputError(
                f"The target {pair[0].name!r} is {kinds[0]}, and its source {pair[1].name!r} is "
                f"{kinds[1]}. They must be alike, and in one graph."
            )
    return targets, sources
