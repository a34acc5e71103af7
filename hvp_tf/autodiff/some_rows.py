"""Some rows of a tensor, computed from the same rows of what comes before it."""

from __future__ import annotations

from typing import Callable, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier, clone
from hvp_tf.graph.refusal import is_guarded
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import Key, ancestors, computed_from, key, post_order
from hvp_tf.rules.rowwise import row_sources


class SomeRows:
    """Copies the ops before `tensor` on fewer rows, as far back as they keep rows apart.

    There, `take` picks the rows from the whole *entries*. It must count row i of n as row i mod n,
    which is what broadcasting and tiling do. `weights` are the copies' inputs without rows. Both
    may depend on other rows, so `result` and its derivatives are right in any case.
    """

    def __init__(
        self, tensor: tf.Tensor, leaves: Sequence[tf.Tensor], take: Callable[[tf.Tensor], tf.Tensor]
    ) -> None:
        self._moving = computed_from(set(map(key, leaves)), ancestors([tensor]))
        self._take = take
        self._taken: dict[Key, tf.Tensor] = {}
        self.entries: list[tf.Tensor] = []
        self.weights: list[tf.Tensor] = []
        for op, index in post_order([key(tensor)], self._parents):
            if (op, index) not in self._taken:
                self._copy(op.outputs[index])
        self.result = self._taken[key(tensor)]

    def _sources(self, tensor: tf.Tensor) -> Sequence[int]:
        # A guard can be replayed on fewer rows, unless their number is fixed.
        can_replay = is_guarded(tensor.op) and not tensor.shape[:1].is_fully_defined()
        is_free = tensor.op in self._moving and (can_replay or not tensor.op.control_inputs)
        return row_sources(tensor) if is_free else ()

    def _parents(self, name: Key) -> list[Key]:
        op, index = name
        return [key(op.inputs[i]) for i in self._sources(op.outputs[index])]

    def _copy(self, tensor: tf.Tensor) -> None:
        op, sources = tensor.op, self._sources(tensor)
        if not sources:
            self.entries.append(tensor)
            self._taken[key(tensor)] = self._take(tensor)
            return
        inputs = [self._taken[key(t)] if i in sources else t for i, t in enumerate(op.inputs)]
        self.weights += [t for i, t in enumerate(op.inputs) if i not in sources]
        if op.type == "Reshape":
            inputs[1] = tf.constant([-1, *tensor.shape.as_list()[1:]], inputs[1].dtype)
        elif op.type in ("BroadcastTo", "Tile"):
            first = [1] if op.type == "Tile" else tf.shape(inputs[0])[:1]
            inputs[1] = tf.concat([tf.cast(first, inputs[1].dtype), inputs[1][1:]], 0)
        rows = inputs[sources[0]].shape[:1]
        if is_guarded(op):  # The guard then tests these rows, and not the whole batch each time.
            copies = Replay([tensor], zip(op.inputs, inputs), Copier()).results
        else:
            copies = clone(op, inputs)
        for output, copy in zip(op.outputs, copies):
            if row_sources(output):
                copy.set_shape(rows.concatenate(output.shape[1:]))
                self._taken[key(output)] = copy


def one_row(index: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    start = index % tf.maximum(tf.shape(tensor)[:1], 1)
    row = tf.strided_slice(tensor, start, start + 1)
    row.set_shape(tf.TensorShape([1]).concatenate(tensor.shape[1:]))
    return row


def all_rows(count: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    times = count // tf.maximum(tf.shape(tensor)[0], 1)
    rows = tf.tile(tensor, [times] + [1] * (tensor.shape.rank - 1))
    rows.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return rows
