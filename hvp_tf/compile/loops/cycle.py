"""The ops that lead from one step to the next, as a loop."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

from hvp_tf import compat
from hvp_tf.compat import list_ops, tf
from hvp_tf.compile.loops.ties import Ties
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.copier import clone
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.walk import Key, can_vary, distinct, key, post_order
from hvp_tf.rules.broadcasts import broadcast_at
from hvp_tf.rules.rows import batchings
from hvp_tf.rules.shapes import free_axes
from hvp_tf.rules.table import rule_for

Tensors = Sequence[tf.Tensor]
Shaper = Callable[[tf.Tensor], tf.Tensor]


class Given(NamedTuple):
    """A tensor that a cycle reads. If it is a shape, it counts all steps' rows at `rows_at`."""

    key: Key
    has_rows: bool
    rows_at: int | None = None
    # A matmul would transpose it in each step, which takes as long as multiplying a few rows.
    is_transposed: bool = False

    @property
    def tensor(self) -> tf.Tensor:
        return self.key[0].outputs[self.key[1]]

    def by_steps(self, value: tf.Tensor, apart: Shaper, steps: Any, rows: Any) -> tf.Tensor:
        """Its rows `apart` as [steps, rows, ...], or else what a step of `rows` reads."""
        if self.has_rows:
            return tf.reshape(value, apart(value))
        if self.rows_at is None:
            return tf.transpose(value) if self.is_transposed else value
        # One step needs no cut, and there a sum over a broadcast may drop a lone row's axis.
        is_rows = tf.equal(tf.range(tf.size(value)), self.rows_at) & (steps > 1)
        return tf.where_v2(is_rows, tf.cast(rows, value.dtype), value)


class Cycle:
    """Runs a cycle's ops on one step's rows at a time.

    It takes the `outside` tensors, and gives the `stacked` ones for all the steps: enough for the
    `results`, and for those of the `ops` that lie outside it. The `measures` need only a shape.
    """

    def __init__(
        self, cycle: list[tf.Operation], ties: Ties, ops: list[tf.Operation], results: Tensors
    ) -> None:
        self._ties = [ties[op] for op in cycle if op in ties]
        self._inside = inside = set(cycle)
        self.measures = [op for op in ops if _measures_rows(op) and op.inputs[0].op in inside]
        others = (op for op in ops if op not in inside and not _measures_rows(op))
        wanted = [*results, *(tensor for op in others for tensor in ties.inputs(op))]
        read = [tensor for tensor in wanted if tensor.op in inside]
        # What has no rows, such as a shape, is computed again outside.
        rowless = post_order(
            [t.op for t in read if not _has_rows(t)],
            lambda op: [t.op for t in op.inputs if t.op in inside and not _has_rows(t)],
        )
        read += [tensor for op in rowless if not _measures_rows(op) for tensor in op.inputs]
        self.stacked = distinct(t for t in read if t.op in inside and _has_rows(t))
        self.kept = distinct(map(self._origin, self.stacked))
        ends = [*(tie.source for tie in self._ties), *self.stacked]

        def own(tensors: Tensors) -> list[tf.Operation]:
            return [t.op for t in tensors if t.op in inside and t.op not in ties]

        self._ops = post_order(own(ends), lambda op: own(_operands(op)))
        self.width = sum(tie.port.shape[1:].num_elements() for tie in self._ties)
        self.kinds = {op.type for op in self._ops if not _passes_on(op)}
        roles = [self._role(op, index) for op in self._ops for index in range(len(_operands(op)))]
        roles += [Given(key(t), True) for t in ends]
        self.given = [each for each in dict.fromkeys(roles) if each.key[0] not in inside]
        self.outside = [self._ties[0].steps, self._ties[0].rows, *(g.tensor for g in self.given)]

    def build(self, outside: Tensors) -> list[tf.Tensor]:
        """The `kept` tensors. Each of the `stacked` ones equals one of those."""
        steps, rows, *values = outside
        apart = shapes(steps, rows)
        values = [g.by_steps(value, apart, steps, rows) for g, value in zip(self.given, values)]
        return self.joined(self.run(steps, steps, rows, *values), steps * rows)

    def run(
        self, steps: Any, length: Any, rows: Any, *values: tf.Tensor, for_xla: bool = False
    ) -> list[tf.Tensor]:
        """Results of [length, rows, ...], of which it fills `steps`. `values` are by steps."""
        single, last = shapes(rows), steps - 1
        states = [tf.zeros(single(tie.port), tie.port.dtype) for tie in self._ties]
        lists = [list_ops.tensor_list_reserve(single(t), length, t.dtype) for t in self.kept]

        def advance(count: tf.Tensor, before: Tensors, lists: Tensors) -> list[Any]:
            step = count if self._ties[0].lag > 0 else last - count
            after, kept = self._step(before, values, _taker(step, for_xla))
            for state, value in zip(states, after):
                value.set_shape(state.shape)
            put = functools.partial(tf.raw_ops.TensorListSetItem, index=step)
            return [count + 1, after, [put(input_handle=a, item=b) for a, b in zip(lists, kept)]]

        repeat = compat.xla_while if for_xla else compat.light_while
        lists = repeat(lambda count, *_: count < steps, advance, [0, states, lists])[2]
        pairs = zip(lists, self.kept)
        return [list_ops.tensor_list_stack(items, t.dtype, -1, single(t)) for items, t in pairs]

    def joined(self, results: Tensors, count: tf.Tensor) -> list[tf.Tensor]:
        """The results of `run`, as `count` rows."""
        whole = shapes(count)
        return [tf.reshape(result, whole(like)) for result, like in zip(results, self.kept)]

    def copies(self, outside: Tensors, kept: Tensors) -> dict[Key, tf.Tensor]:
        """Of the `stacked` tensors and the `measures`."""
        found, whole = dict(zip(map(key, self.kept), kept)), shapes(outside[0] * outside[1])
        for original, copy in zip(self.kept, kept):
            copy.set_shape(original.shape)
        copies = {key(tensor): found[key(self._origin(tensor))] for tensor in self.stacked}
        return {**copies, **{key(op.outputs[0]): whole(op.inputs[0]) for op in self.measures}}

    def _step(
        self, states: Tensors, values: Tensors, take: Callable[[tf.Tensor], tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The next states, and the `kept` tensors. `take` gives this step's rows of a value."""
        now = {g: take(value) if g.has_rows else value for g, value in zip(self.given, values)}
        found = {key(tie.port): state for tie, state in zip(self._ties, states)}

        def value(role: Given) -> tf.Tensor:
            return now[role] if role in now else found[role.key]

        for op in self._ops:
            roles = [self._role(op, index) for index in range(len(_operands(op)))]
            inputs = list(map(value, roles))
            if _passes_on(op):
                found[key(op.outputs[0])] = inputs[0]
                continue
            for tensor, copy in zip(op.outputs, _copied(op, inputs, roles)):
                copy.set_shape(tensor.shape)
                found[key(tensor)] = copy
        ends = [*(tie.source for tie in self._ties), *self.kept]
        results = [value(Given(key(tensor), True)) for tensor in ends]
        return results[: len(states)], results[len(states) :]

    def _origin(self, tensor: tf.Tensor) -> tf.Tensor:
        """The first tensor in the loop that has the same value."""
        while _passes_on(tensor.op) and _has_rows(_operands(tensor.op)[0]):
            (source,) = _operands(tensor.op)
            if source.op not in self._inside:
                break
            tensor = source
        return tensor

    def _role(self, op: tf.Operation, index: int) -> Given:
        tensor = _operands(op)[index]
        has_rows = tensor.op in self._inside or _takes_rows(op, index)
        is_transposed = op.type == "MatMul" and index == 1 and op.get_attr("transpose_b")
        return Given(key(tensor), has_rows, _rows_at(op, index), is_transposed)


def shapes(*leading: Any) -> Shaper:
    """Gives a tensor's shape with `leading` sizes for its rows. Equal ones are built once."""
    known = functools.lru_cache(maxsize=None)(lambda *row: tf.stack([*leading, *row]))

    def shape(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.shape[1:].is_fully_defined():
            return known(*tensor.shape.as_list()[1:])
        return tf.concat([known(), tf.shape(tensor)[1:]], 0)

    return shape


def _taker(step: tf.Tensor, for_xla: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """A slice copies nothing, but 1.15's XLA wants it at a constant place."""
    if for_xla:
        return lambda steps: tf.gather(steps, step)
    start = tf.reshape(step, [1])
    bounds = start, start + 1, tf.constant([1])
    return lambda steps: tf.strided_slice(steps, *bounds, shrink_axis_mask=1)


def _takes_rows(op: tf.Operation, index: int) -> bool:
    """Whether an op on a cycle reads each step's own rows there, or one value in all the steps."""
    tensor = _operands(op)[index]
    if tensor.shape[:1].is_fully_defined():  # Only a run knows the number of rows.
        return False
    if _passes_on(op):
        return True
    way = next((way for way in batchings(op) if way.axis == 0 and way.is_leading), None)
    if way is None and not tensor.dtype.is_integer:
        raise UnsupportedOpError(
            f"Cannot tell whether {describe(op)}, in a loop's derivative, reads a batch's rows."
        )
    return way is not None and index in way.inputs


def _copied(op: tf.Operation, inputs: Tensors, roles: Sequence[Given]) -> list[tf.Tensor]:
    if any(role.is_transposed for role in roles):
        return clone(op, inputs, keep_gradient=True, transpose_b=tf.AttrValue(b=False))
    # A choice between whole rows is several times faster than one that broadcasts.
    if op.type == "SelectV2" and _has_rows(op.outputs[0]):
        mask, *sides, result = (t.shape.as_list() for t in (*op.inputs, *op.outputs))
        if mask == [None] + [1] * (len(result) - 1) and result in sides:
            shape = tf.shape(inputs[1 + sides.index(result)])
            x, y = (
                t if s == result else tf.broadcast_to(t, shape) for t, s in zip(inputs[1:], sides)
            )
            return [tf.raw_ops.Select(condition=tf.reshape(inputs[0], [-1]), x=x, y=y)]
    return clone(op, inputs, keep_gradient=True)


def _operands(op: tf.Operation) -> list[tf.Tensor]:
    """All that has rows here has equally many, so no broadcast of them needs undoing."""
    found = broadcast_at(op)
    return [found.source] if found and found.looks_idle else list(op.inputs)


def _passes_on(op: tf.Operation) -> bool:
    return op.type == "Identity" or len(_operands(op)) < len(op.inputs)


def _has_rows(tensor: tf.Tensor) -> bool:
    """For a tensor on a cycle, which is either made of the rows or of their shape."""
    return free_axes(tensor) == [0] and not tensor.dtype.is_integer


def _measures_rows(op: tf.Operation) -> bool:
    return op.type == "Shape" and op.outputs[0].dtype == tf.int32 and _has_rows(op.inputs[0])


def _rows_at(op: tf.Operation, index: int) -> int | None:
    """Which of the sizes in that input are the rows of an op on a cycle. A tile's are multiples."""
    if _passes_on(op) or rule_for(op).sizes != index or op.type == "Tile":
        return None
    sizes = op.inputs[index].op
    # A tile's gradient puts each multiple before its size. 1.15 tiles in a sum's gradient.
    is_tiles = sizes.type == "Reshape" and sizes.inputs[0].op.type == "Transpose"
    return int(is_tiles) if can_vary(op.outputs[0]) else None
