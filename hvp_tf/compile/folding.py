"""Respells a convolutional network as the same function, with less work on its largest tensors.

It comes before any derivative, so the forward and backward passes of each order all gain:

- A run of scales and shifts by channel, such as a frozen batch norm, becomes one of each. After a
  convolution, the scale goes into the filters.
- The shift and the activation before a max pool move behind it.
- Zeros that a convolution can add by itself are not added beforehand.
- A convolution that would mostly multiply such zeros becomes a matmul.
"""

from __future__ import annotations

import collections
from typing import Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.graph.copier import clone
from hvp_tf.graph.frame import Frame
from hvp_tf.graph.refusal import is_guarded
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import Key, PathNode, ancestors, key
from hvp_tf.rules import channels
from hvp_tf.rules.ops.convolutions import as_dense, sees_mostly_padding
from hvp_tf.rules.paths import differentiable_path

# A batch whose size is not known counts as this many rows.
_USUAL_ROWS = 128
_SAME = tf.AttrValue(s=b"SAME")


def folded(
    results: Sequence[tf.Tensor], leaves: Sequence[tf.Tensor], *, keeps_layers: bool = False
) -> list[tf.Tensor]:
    """Equal `results`, as functions of the `leaves` and of one another.

    If it `keeps_layers`, only activations move, and each weight meets the same inputs and deltas.
    """
    path = [node for node in differentiable_path(leaves, results) if _is_plain(node.op)]
    if keeps_layers:
        path = [n for n in path if channels.is_max_pool(n.op) or channels.keeps_order(n.op)]
    copier = _Folding(results, leaves, path)
    return Replay(results, zip(leaves, leaves), copier).results if copier.changed else [*results]


class _Folding(Repeating):
    """An op that leaves its work to a later one gives its images as they are."""

    def __init__(
        self, results: Sequence[tf.Tensor], leaves: Sequence[tf.Tensor], path: Sequence[PathNode]
    ) -> None:
        self._moving = {node.op: node.inputs for node in path}
        readers = ancestors(results, set(map(key, leaves)))
        reads = [t for op in readers if op.type not in ("Shape", "Size") for t in op.inputs]
        self._uses: dict[Key, int] = collections.Counter(map(key, [*reads, *results]))
        places = {op: channels.affine_input(op) for op in self._moving}
        self._places = {op: place for op, place in places.items() if place is not None}
        # By their last op. Each op but that is read only by the next.
        self._runs: dict[tf.Operation, list[tf.Operation]] = {}
        for op in self._places:
            source = self._images(op)
            self._runs[op] = [*(self._runs.pop(source.op, []) if self._is_own(source) else []), op]
        self._moved = {op: self._before(op) for op in self._moving if channels.is_max_pool(op)}
        self._later = {op for moved in self._moved.values() for op in moved}
        self._runs = {last: run for last, run in self._runs.items() if self._gains(run)}
        self._later.update(op for run in self._runs.values() for op in run[:-1])
        self._shifts: dict[tf.Operation, tf.Tensor | None] = {}
        self._padded = set(filter(self._can_pad, self._moving))
        self._layers = self._padded.union(filter(sees_mostly_padding, self._moving))
        self.changed = {*self._runs, *self._later, *self._layers}

    def must_copy(self, op: tf.Operation) -> bool:
        return op in self.changed

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Frame) -> list[tf.Tensor]:
        op = node.op
        if op in self._runs:
            images, self._shifts[op] = self._scaled(self._runs[op], frame)
            return [images if op in self._later else self._finish(op, images)]
        if op in self._later and channels.is_hidden_by_relu(op):
            return [tf.pad(*inputs, constant_values=inputs[0].dtype.min)]
        if op in self._later:
            return [inputs[self._places.get(op, 0)]]
        if op in self._layers:
            return [self._convolved(op, inputs[1], frame)]
        results = super().copy(node, inputs, frame)
        for earlier in self._moved.get(op, ()):
            results = [self._finish(earlier, results[0])]
        return results

    def _is_own(self, tensor: tf.Tensor) -> bool:
        """Whether its one reader may change it."""
        return self._uses[key(tensor)] == 1 and (tensor.op in self._moving or is_guarded(tensor.op))

    def _images(self, op: tf.Operation) -> tf.Tensor:
        return op.inputs[self._places[op]]

    def _before(self, pool: tf.Operation) -> list[tf.Operation]:
        """What can move behind it, in order. Of a run, that is the shift, and its last op."""
        tensor, found = pool.inputs[0], []
        while self._is_own(tensor) and self._is_passed(tensor.op):
            found += [] if is_guarded(tensor.op) else [tensor.op]
            tensor = tensor.op.inputs[0]
            # Only the relu itself is sure to turn a border of the lowest number into zeros.
            if any(map(channels.is_hidden_by_relu, found[:-1])):
                break
        is_run = self._is_own(tensor) and tensor.op in self._runs
        return [*found, tensor.op][::-1] if is_run else found[::-1]

    def _is_passed(self, op: tf.Operation) -> bool:
        is_border = channels.is_hidden_by_relu(op) and self._is_own(op.inputs[0])
        return is_border or is_guarded(op) or channels.keeps_order(op)

    def _gains(self, run: list[tf.Operation]) -> bool:
        is_long = len(run) > 1 and run[0].outputs[0].shape.rank > 3
        is_shorter = any(map(channels.scales, run)) and (is_long or self._layer(run))
        return bool(is_shorter or run[-1] in self._later)

    def _layer(self, run: list[tf.Operation]) -> tf.Operation | None:
        """The convolution before it, if its filters are the cheaper place for the scale."""
        images = self._images(run[0])
        if self._is_own(images) and channels.keeps_channels(images.op):
            images = images.op.inputs[0]
        layer = images.op
        if not (self._is_own(images) and channels.is_convolution(layer)):
            return None
        moves = any(1 - self._places[op] in self._moving[op] for op in filter(channels.scales, run))
        if moves and 1 not in self._moving[layer]:  # Frozen filters would start to move.
            return None
        size = tf.TensorShape([images.shape.as_list()[0] or _USUAL_ROWS, *images.shape[1:]])
        is_larger = size.is_fully_defined() and (
            layer.inputs[1].shape.num_elements() > size.num_elements()
        )
        return None if is_larger else layer

    def _can_pad(self, op: tf.Operation) -> bool:
        is_free = channels.is_convolution(op) and self._is_own(op.inputs[0])
        return is_free and channels.is_padded_as_same(op)

    def _scaled(self, run: list[tf.Operation], frame: Frame) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The run's result without its shift, and that shift."""
        both, source = channels.Affine(), self._images(run[0])
        for op in run:
            both = both.then(op, frame.value(op.inputs[1 - self._places[op]]))
        layer = self._layer(run)
        if both.scale is not None and layer:
            filters = channels.scaled_filters(layer, frame.value(layer.inputs[1]), both.scale)
            images = self._convolved(layer, filters, frame)
            return images if source.op is layer else clone(source.op, [images])[0], both.shift
        images = frame.value(source)
        return images if both.scale is None else images * both.scale, both.shift

    def _convolved(self, op: tf.Operation, filters: tf.Tensor, frame: Frame) -> tf.Tensor:
        if op in self._padded:
            (result,) = clone(op, [frame.value(op.inputs[0].op.inputs[0]), filters], padding=_SAME)
        else:
            (result,) = clone(op, [frame.value(op.inputs[0]), filters])
        return as_dense(result.op) if sees_mostly_padding(result.op) else result

    def _finish(self, op: tf.Operation, images: tf.Tensor) -> tf.Tensor:
        """Does the work that the op has left."""
        if op not in self._runs:
            return clone(op, [images])[0] if channels.keeps_order(op) else images
        return images if self._shifts[op] is None else tf.nn.bias_add(images, self._shifts[op])


def _is_plain(op: tf.Operation) -> bool:
    return not (op.control_inputs or compat.gradient_override(op))
