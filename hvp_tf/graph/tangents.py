"""Jacobian-vector products: how fast tensors change when the leaves move along a direction."""

from __future__ import annotations

from typing import Callable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.backprop import transposed_gradients
from hvp_tf.graph.replay import clone
from hvp_tf.graph.walk import differentiable_path, key

_Rule = Callable[[tf.Operation, Sequence[tf.Tensor]], Sequence[tf.Tensor]]


def _linear(op: tf.Operation, tangents: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    def fixed(tensor: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(tensor) if tensor.dtype.is_floating else tensor

    return clone(op, [fixed(x) if dx is None else dx for x, dx in zip(op.inputs, tangents)])


def _bilinear(op: tf.Operation, tangents: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    (x, y), (dx, dy) = op.inputs, tangents
    terms = [clone(op, [a, b])[0] for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
    return [tf.add_n(terms)]


def _elementwise(op: tf.Operation, tangents: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    # A diagonal Jacobian is its own transpose.
    gradient = compat.gradient_function(op)
    assert gradient is not None
    return tf.nest.flatten(gradient(op, tangents[0]))


_RULES: dict[str, _Rule] = {
    kind: rule
    for rule, kinds in (
        (_linear, "Add AddN AddV2 AvgPool BiasAdd ConcatV2 ExpandDims GatherV2 Identity Mean Neg"),
        (_linear, "Pack Pad Reshape Slice Split SplitV Squeeze StridedSlice Sub Sum Transpose"),
        (_bilinear, "BatchMatMul BatchMatMulV2 Conv2D DepthwiseConv2dNative MatMul Mul"),
        (_elementwise, "Elu Exp LeakyRelu Relu Relu6 Rsqrt Selu Sigmoid Softplus Square Tanh"),
    )
    for kind in kinds.split()
}


def push_forward(
    results: Sequence[tf.Tensor], leaves: Sequence[tf.Tensor], direction: Sequence[tf.Tensor]
) -> list[tf.Tensor | None]:
    """J·direction for each result; None where that is zero."""
    path = differentiable_path(leaves, results)
    if not all(link.op.type in _RULES for link in path):
        return transposed_gradients(results, leaves, direction)  # Slower, but general.
    tangents = {key(leaf): tangent for leaf, tangent in zip(leaves, direction)}
    for op, _, _ in path:
        moved = _RULES[op.type](op, [tangents.get(key(tensor)) for tensor in op.inputs])
        tangents.update(zip(map(key, op.outputs), moved))
    return [tangents.get(key(result)) for result in results]
