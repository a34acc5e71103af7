"""Runs ops on other rows than they were built for."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, Tuple

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier, clone
from hvp_tf.graph.refusal import is_guarded
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import Key, key, post_order
from hvp_tf.rules.batching import Batching
from hvp_tf.rules.broadcasts import broadcast_at
from hvp_tf.rules.rows import to_result
from hvp_tf.rules.table import rule_for


class Rows(NamedTuple):
    """Where a tensor has a batch's rows: `span` places along the `axis` for each."""

    axis: int = 0
    span: int = 1


_Part = Tuple[Key, Rows]


def on_rows(op: tf.Operation, way: Batching, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The results that have rows, where the `inputs` that have them have any number."""
    assert way.axis is not None
    inputs, sizes = list(inputs), rule_for(op).sizes
    if way.resize and sizes is not None:
        inputs[sizes] = way.resize(inputs)
    if is_guarded(op):  # The guard then tests these rows, and not the whole batch each time.
        copies = Replay(op.outputs, zip(op.inputs, inputs), Copier()).results
    else:
        copies = clone(op, inputs)
    place, axis = next(iter(way.inputs.items()))
    count = inputs[place].shape.rank and inputs[place].shape.as_list()[axis]
    count = None if count is None else int(count * way.scale)
    pairs = zip(op.outputs[way.results], copies[way.results])
    return [shaped_like(result, copy, way.axis, count) for result, copy in pairs]


def shaped_like(
    tensor: tf.Tensor, copy: tf.Tensor, axis: int = 0, count: int | None = None
) -> tf.Tensor:
    """`copy`, with `count` rows like the tensor's. With none, oneDNN's convolutions misshape it."""
    sizes = tensor.shape.as_list()
    sizes[axis] = count
    if "Conv" in copy.op.type and compat.uses_onednn() and not count and all(sizes[1:]):
        # The op in between keeps Grappler from dropping reshapes that seem to change nothing.
        return tf.reshape(tf.ensure_shape(tf.reshape(copy, [-1]), [None]), [-1, *sizes[1:]])
    copy.set_shape(sizes)
    return copy


class Rebatch:
    """Computes some leading rows of tensors from the same rows of what comes before them.

    It copies ops as far back as they keep rows apart and the caller `accepts` them. There, `take`
    picks the rows from the whole *entries*. Where ops that repeat rows are accepted, it must count
    row i of n as row i mod n. `weights` are the copies' inputs without rows. Both may depend on
    other rows, so the results and their derivatives are right in any case.
    """

    def __init__(
        self,
        take: Callable[[tf.Tensor, Rows], tf.Tensor],
        accepts: Callable[[tf.Operation, Batching], bool],
    ) -> None:
        self._take, self._accepts = take, accepts
        self._taken: dict[_Part, tf.Tensor] = {}
        self.entries: list[tf.Tensor] = []
        self.weights: list[tf.Tensor] = []

    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        def parents(part: _Part) -> list[_Part]:
            return [] if part in self._taken else list(self._sources(part)[1].values())

        wanted = _origin(tensor), Rows()
        for part in post_order([wanted], parents):
            if part not in self._taken:
                self._copy(part)
        return self._taken[wanted]

    def _sources(self, part: _Part) -> tuple[Batching | None, dict[int, _Part]]:
        """How its op makes the part, and from which parts of its inputs."""
        (op, index), rows = part
        way = to_result(op.outputs[index], rows.axis)
        if not (way and self._accepts(op, way)) or rows.span % way.scale:
            return None, {}
        span = int(rows.span / way.scale)
        return way, {i: (_origin(op.inputs[i]), Rows(a, span)) for i, a in way.inputs.items()}

    def _copy(self, part: _Part) -> None:
        ((op, index), rows), (way, sources) = part, self._sources(part)
        if way is None:
            self.entries.append(op.outputs[index])
            self._taken[part] = self._take(op.outputs[index], rows)
            return
        inputs = [self._taken[sources[i]] if i in sources else t for i, t in enumerate(op.inputs)]
        self.weights += [t for i, t in enumerate(op.inputs) if i not in sources]
        for result, copy in zip(op.outputs[way.results], on_rows(op, way, inputs)):
            self._taken[key(result), rows] = copy


def _origin(tensor: tf.Tensor) -> Key:
    """The same values, before a backward pass undoes a broadcast that is not there."""
    found = broadcast_at(tensor.op)
    if found and found.is_idle and found.source.shape.rank:
        return _origin(found.source)
    return key(tensor)
