"""Tells a `stop_gradient` that means "constant" from one that is only a shortcut."""

from __future__ import annotations

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import ancestors, post_order

# The name that a replay gives to its copies of the first kind.
HELD = "hvp_held"


def is_held(op: tf.Operation) -> bool:
    return op.type == "StopGradient" and op.name.rpartition("/")[2].startswith(HELD)


def is_shortcut(stop: tf.Operation) -> bool:
    return not is_held(stop) and (_is_in_moments(stop) or _is_in_custom_gradient(stop))


def _is_in_moments(stop: tf.Operation) -> bool:
    """`nn.moments` stops the mean inside the variance, which is right to first order only."""
    return stop.inputs[0].op.type == "Mean" and any(
        user.type == "Mean" and user.name.rpartition("/")[2].startswith("variance")
        for difference in stop.outputs[0].consumers()
        if difference.type == "SquaredDifference"
        for user in difference.outputs[0].consumers()
    )


def _is_in_custom_gradient(stop: tf.Operation) -> bool:
    """Whether `stop` lies between the arguments and the results of one `custom_gradient`."""
    before = set(ancestors(stop.inputs))
    wrappers = {
        user
        for op in before
        for output in op.outputs
        for user in output.consumers()
        if user.type == "IdentityN" and user not in before and compat.gradient_override(user)
    }
    if not wrappers:
        return False
    after = set(post_order([stop], lambda op: [u for t in op.outputs for u in t.consumers()]))
    # The results come first. A stop that precedes an argument too is the caller's.
    return any(op.inputs[0].op in after and op.inputs[-1].op not in after for op in wrappers)
