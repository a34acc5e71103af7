"""An einsum over stacks of matrices transposes both operands and its result in each run.

As a matmul between transposes of its own, a fixed operand's runs once, and the others are shared.
"""

from __future__ import annotations

from typing import Any, Sequence

from hvp_tf.compat import tf
from hvp_tf.compile.tuning.arrays import Arrays
from hvp_tf.rules.rows import batchings
from hvp_tf.rules.sizes import product


def as_matmul(op: tf.Operation, inputs: Sequence[tf.Tensor], arrays: Arrays) -> tf.Tensor | None:
    ways: list[Any] = list(batchings(op))
    kept = sorted((way for way in ways if way.axis is not None), key=lambda way: way.axis)
    depth = [way for way in ways if way.axis is None]
    stack = [way for way in kept if len(way.inputs) == 2]
    free = [[way for way in kept if list(way.inputs) == [place]] for place in (0, 1)]
    shapes, shape = [arrays.sizes[each] for each in op.inputs], arrays.sizes[op.outputs[0]]
    counts = [len(stack + each + depth) for each in free]
    if not (stack and depth and all(free)) or counts != list(map(len, shapes)):
        return None
    left, right = sorted((0, 1), key=lambda place: free[place][0].axis)
    operands, turns = [], []
    for place, sides in ((left, [free[left], depth]), (right, [depth, free[right]])):
        outer, *inner = ([way.inputs[place] for way in each] for each in (stack, *sides))
        # The kernel can swap a matrix's two axes, so they keep the order that they have.
        turns.append(inner[0] > inner[1])
        inner.sort()
        merged = [product([shapes[place][axis] for axis in axes]) for axes in inner]
        flat = (*(shapes[place][axis] for axis in outer), *merged)
        if not arrays.can_build(flat):
            return None
        order = [*outer, *inner[0], *inner[1]]
        operands.append(arrays.reshape(arrays.transpose(inputs[place], order), flat))
    axes = [way.axis for way in (*stack, *free[left], *free[right])]
    found = arrays.matmul(operands[0], operands[1], turns)
    found = arrays.reshape(found, tuple(shape[axis] for axis in axes))
    return arrays.transpose(found, [axes.index(axis) for axis in range(len(axes))])
