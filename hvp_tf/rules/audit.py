"""Finds out whether TensorFlow has all the derivatives of an op, by asking for them.

`tf.gradients` takes a missing derivative for zero. So each kind of op is differentiated once, alone
in a scratch graph, where a gradient that is dropped or ignored shows.
"""

from __future__ import annotations

from typing import Hashable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph import constructs
from hvp_tf.graph.layout import dense
from hvp_tf.graph.walk import PathNode, ancestors
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.table import passes_derivatives, rule_for

# Containers and control flow cannot be differentiated alone. Their derivatives are tested instead.
_TRUSTED = ("TensorList", "EmptyTensorList", "Optional", *constructs.SWITCH, *constructs.MERGE)

# Nearly every model has these, so a test audits them, and spares each process the time.
_COMMON = """
    Add AddN AddV2 BiasAdd BroadcastTo ConcatV2 Exp ExpandDims Identity Log LogSoftmax MatMul Mean
    Mul Neg RealDiv Relu Reshape Sigmoid Softmax Split Square Squeeze StridedSlice Sub Sum Tanh
    Transpose
"""
AUDITED = frozenset(_COMMON.split())

# Facts about TensorFlow's gradient functions, the same for every graph.
_complete: set[Hashable] = set()


def missing_derivative(node: PathNode, order: int) -> str | None:
    """What keeps `node.op` from being differentiated `order` times, or None if nothing does."""
    op, rule = node.op, rule_for(node.op)
    inputs = tuple(i for i in node.inputs if i not in rule.decides)
    trusted = op.type.startswith(_TRUSTED) or compat.function_names(op)
    if trusted or not (inputs and node.outputs and passes_derivatives(op)):
        return None
    if rule.gap and order >= rule.gap.order and rule.gap.when(op):
        return rule.gap.reason
    if op.type in AUDITED:
        return None
    attrs = sorted((k, v.SerializeToString()) for k, v in op.node_def.attr.items() if k[0] != "_")
    fact = (op.type, tuple(attrs), inputs, node.outputs, order)
    if fact in _complete:
        return None
    with tf.Graph().as_default():
        gap = _find_gap(PathNode(op, inputs, node.outputs), order)
    if gap is None:
        _complete.add(fact)
    return gap


def _find_gap(node: PathNode, order: int) -> str | None:
    inputs = [_stand_in(tensor, i not in node.inputs) for i, tensor in enumerate(node.op.inputs)]
    try:
        op = compat.create_like(node.op, inputs, name="op")
        for output, original in zip(op.outputs, node.op.outputs):
            output.set_shape(original.shape)
        function = compat.gradient_function(op)
        if function is None:
            return "TensorFlow has no gradient for it"
        seeds = [_stand_in(output, False) for output in op.outputs]
        # Backpropagation gives zeros for unused results, and some gradients rely on seeing that.
        incoming = [s if i in node.outputs else tf.zeros_like(s) for i, s in enumerate(seeds)]
        found = function(op, *incoming)
    except Exception as error:  # Gradient functions raise whatever they like.
        cause = str(error).partition("\n")[0] or type(error).__name__
        return f"TensorFlow has no gradient for it ({cause})"

    found = [dense(each) for each in (found if isinstance(found, (list, tuple)) else [found])]
    for index in node.inputs:
        if found[index] is None:
            return f"TensorFlow has no gradient for its input {index}"
    for index in node.outputs:
        if not (seeds[index].consumers() or any(seeds[index] is each for each in found)):
            return f"TensorFlow's gradient ignores its output {index}"
    if order == 1:
        return None

    gradients = [found[index] for index in node.inputs]
    sources = [*(inputs[i] for i in node.inputs), *(seeds[i] for i in node.outputs)]
    for backward in ancestors(gradients):
        if backward.type == "StopGradient" and differentiable_path(sources, backward.inputs):
            return "its gradient is computed with a stop_gradient"
    for step in differentiable_path(sources, gradients):
        gap = None if rule_for(step.op).repair(step.op, 1) else missing_derivative(step, 1)
        if gap:
            return f"its gradient is computed by {step.op.type}, and {gap}"
    return None


def _stand_in(tensor: tf.Tensor, keep_value: bool) -> tf.Tensor:
    """A tensor in the scratch graph that tells a gradient function as much as `tensor` does."""
    value = tf.get_static_value(tensor) if keep_value and tensor.dtype.is_integer else None
    if value is None:
        return tf.placeholder(tensor.dtype.base_dtype, tensor.shape)
    return tf.constant(value, tensor.dtype.base_dtype)
