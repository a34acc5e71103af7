"""The ops that lead from one step to the next, as a loop."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.sequences.ties import Ties
from hvp_tf.autodiff.tuning.broadcasts import broadcast_at
from hvp_tf.compat import list_ops, tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import Key, distinct, key, post_order
from hvp_tf.rules.rowwise import SIZES, is_elementwise

Tensors = Sequence[tf.Tensor]


class Given(NamedTuple):
    """A tensor that a cycle reads. If it `is_size`, it is a shape that counts all steps' rows."""

    key: Key
    has_rows: bool
    is_size: bool = False

    @property
    def tensor(self) -> tf.Tensor:
        return self.key[0].outputs[self.key[1]]

    def by_steps(self, value: tf.Tensor, steps: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Rows become [steps, rows, ...], and a size becomes that of one step."""
        if self.is_size:
            is_rows = tf.equal(tf.range(tf.size(value)), _axis_of_rows(self.tensor)) & (value >= 0)
            return tf.where_v2(is_rows, tf.cast(rows, value.dtype), value)
        if not self.has_rows:
            return value
        row = self.tensor.shape[1:]
        sizes = row.as_list() if row.is_fully_defined() else tf.unstack(tf.shape(value))[1:]
        return tf.reshape(value, [steps, rows, *sizes])


class Cycle:
    """Runs a cycle's ops on one step's rows at a time.

    It takes the `outside` tensors, and gives the `stacked` ones for all the steps.
    """

    def __init__(self, cycle: list[tf.Operation], ties: Ties, read: list[tf.Tensor]) -> None:
        self._ties = [ties[op] for op in cycle if op in ties]
        self._inside = inside = set(cycle)
        # What has no rows, such as a shape, is computed again outside.
        rowless = post_order(
            [t.op for t in read if not _has_rows(t)],
            lambda op: [t.op for t in op.inputs if t.op in inside and not _has_rows(t)],
        )
        wanted = [*(tie.port for tie in self._ties), *read, *(t for o in rowless for t in o.inputs)]
        self.stacked = distinct(t for t in wanted if t.op in inside and _has_rows(t))
        self._kept = distinct(map(self._origin, self.stacked))
        ends = [*(tie.source for tie in self._ties), *self.stacked]

        def own(tensors: Tensors) -> list[tf.Operation]:
            return [t.op for t in tensors if t.op in inside and t.op not in ties]

        self._ops = post_order(own(ends), lambda op: own(_operands(op)))
        self.width = sum(tie.port.shape[1:].num_elements() for tie in self._ties)
        self.kinds = {op.type for op in self._ops if not _passes_on(op)}
        roles = [self._role(op, index) for op in self._ops for index in range(len(_operands(op)))]
        roles += [Given(key(t), _may_have_rows(t)) for t in ends]
        self.given = [each for each in dict.fromkeys(roles) if each.key[0] not in inside]
        self.outside = [self._ties[0].steps, self._ties[0].rows, *(g.tensor for g in self.given)]

    def build(self, outside: Tensors) -> list[tf.Tensor]:
        steps, rows, *values = outside
        values = [given.by_steps(value, steps, rows) for given, value in zip(self.given, values)]
        return self.joined(self.run(steps, steps, rows, *values))

    def run(
        self, steps: Any, length: Any, rows: Any, *values: tf.Tensor, for_xla: bool = False
    ) -> list[tf.Tensor]:
        """Results of [length, rows, ...], of which it fills `steps`. `values` are by steps."""
        shapes = [[rows, *t.shape.as_list()[1:]] for t in self._kept]
        lists = [
            list_ops.tensor_list_reserve(s, length, t.dtype) for s, t in zip(shapes, self._kept)
        ]
        states = [tf.zeros([rows, *t.port.shape.as_list()[1:]], t.port.dtype) for t in self._ties]
        last = steps - 1

        def advance(count: tf.Tensor, before: Any, lists: Any) -> list[Any]:
            step = count if self._ties[0].lag > 0 else last - count
            take = _taker(step, for_xla)
            now = {g: take(value) if g.has_rows else value for g, value in zip(self.given, values)}
            found = self._step(before, now)
            after = [found(tie.source) for tie in self._ties]
            for state, value in zip(states, after):
                value.set_shape(state.shape)
            lists = [
                tf.raw_ops.TensorListSetItem(input_handle=each, index=step, item=found(tensor))
                for each, tensor in zip(lists, self._kept)
            ]
            return [count + 1, after, lists]

        repeat = compat.xla_while if for_xla else compat.light_while
        lists = repeat(lambda count, *_: count < steps, advance, [0, states, lists])[2]
        return [
            list_ops.tensor_list_stack(items, like.dtype, element_shape=shape)
            for items, like, shape in zip(lists, self._kept, shapes)
        ]

    def joined(self, results: Tensors) -> list[tf.Tensor]:
        """The `stacked` tensors, from the results of `run`."""
        found = {}
        for result, like in zip(results, self._kept):
            count = tf.reduce_prod(tf.shape(result)[:2])
            found[key(like)] = tf.reshape(result, [count, *like.shape.as_list()[1:]])
        return [found[key(self._origin(tensor))] for tensor in self.stacked]

    def _origin(self, tensor: tf.Tensor) -> tf.Tensor:
        """The first tensor in the loop that has the same value."""
        while _passes_on(tensor.op) and _has_rows(_operands(tensor.op)[0]):
            (source,) = _operands(tensor.op)
            if source.op not in self._inside:
                break
            tensor = source
        return tensor

    def _role(self, op: tf.Operation, index: int) -> Given:
        tensor, is_copied = _operands(op)[index], not _passes_on(op)
        is_setting = is_copied and tensor.dtype.is_integer and not is_elementwise(op)
        is_size = is_copied and SIZES.get(op.type) == index
        return Given(key(tensor), _may_have_rows(tensor) and not is_setting, is_size)

    def _step(self, states: Any, now: dict[Given, tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
        found = {key(tie.port): state for tie, state in zip(self._ties, states)}

        def value(role: Given) -> tf.Tensor:
            return now[role] if role in now else found[role.key]

        for op in self._ops:
            inputs = [value(self._role(op, index)) for index in range(len(_operands(op)))]
            if _passes_on(op):
                found[key(op.outputs[0])] = inputs[0]
                continue
            for tensor, copy in zip(op.outputs, _copied(op, inputs)):
                copy.set_shape(tensor.shape)
                found[key(tensor)] = copy
        return lambda tensor: value(Given(key(tensor), _may_have_rows(tensor)))


def _taker(step: tf.Tensor, for_xla: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """A slice copies nothing, but 1.15's XLA wants it at a constant place."""
    if for_xla:
        return lambda steps: tf.gather(steps, step)
    start = tf.reshape(step, [1])
    bounds = start, start + 1, tf.constant([1])
    return lambda steps: tf.strided_slice(steps, *bounds, shrink_axis_mask=1)


def _may_have_rows(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank and tensor.shape.as_list()[0] is None)


def _copied(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """A choice between whole rows is several times faster than one that broadcasts."""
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
    is_rows = _may_have_rows(tensor) and tensor.shape[1:].is_fully_defined()
    return is_rows and not tensor.dtype.is_integer


def _axis_of_rows(sizes: tf.Tensor) -> int:
    """A tile's gradient puts each multiple before its size. 1.15 tiles in a sum's gradient."""
    return int(sizes.op.type == "Reshape" and sizes.op.inputs[0].op.type == "Transpose")
