"""Finds where a loss adds up its rows, and what it then does with the totals.

That decides how the losses of several batches combine into the loss of all their rows.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.constructs import Construct, Loop, Reader
from hvp_tf.graph.plan import Plan
from hvp_tf.graph.walk import Key, can_vary, key, post_order

_ADD_UP = ("Sum", "L2Loss", "MatMul", "Einsum", "BiasAddGrad", "Conv2DBackpropFilter")
_REDUCE = (*_ADD_UP, "Mean", "Max", "Min", "Prod", "EuclideanNorm", "All", "Any")
_DIVIDE = ("Div", "DivNoNan", "RealDiv", "Xdivy")
_MULTIPLY = ("Mul", "MulNoNan")
_REARRANGE = ("Cast", "ConcatV2", "EnsureShape", "ExpandDims", "Identity", "IdentityN", "Pack")
_PICK = ("GatherV2", "Reshape", "Slice", "Squeeze", "StridedSlice", "Unpack")
_ADD = ("Add", "AddN", "AddV2", "Mean", "Neg", "Sub", "Sum")
_LINEAR = (*_REARRANGE, *_PICK, *_ADD, "CheckNumerics", "Select", "SelectV2", "Switch", "Merge")
# The size of what these give depends on the values in the batch.
_SELECT = ("DynamicPartition", "RaggedRange", "Unique", "Where")


class Form(enum.Enum):
    FIXED = enum.auto()
    # Sizes, among which is the number of rows.
    SHAPE = enum.auto()
    ROWS = enum.auto()
    # What is left when the rows have been reduced.
    TOTAL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Growth:
    """How a tensor depends on the batch."""

    form: Form = Form.FIXED
    # Whether it changes smoothly with the parameters.
    moves: bool = False
    # Each of its terms grows as a power of the number of rows: 0 for a mean, and 1 for a sum.
    powers: frozenset[int] = frozenset([0])
    # Whether it has a term of the parameters alone, such as weight decay.
    has_prior: bool = False
    # An op that makes it something else than a sum of one term for each row.
    obstacle: tf.Operation | None = None
    # False if it follows from the batch's shapes.
    reads_values: bool = False
    # Of a sum over a fixed number of rows: that number, and that of its terms.
    sizes: frozenset[int] = frozenset()


class Totals:
    """Of the `losses`, whose batch is the tensors `rows`, and whose parameters are `sources`."""

    def __init__(
        self, losses: Sequence[tf.Tensor], rows: Sequence[tf.Tensor], sources: Iterable[tf.Tensor]
    ) -> None:
        self._reader = Reader()
        # Where the rows are reduced to something that moves.
        self.sums: list[tf.Tensor] = []
        self.means: list[tf.Tensor] = []
        # Divisions of a sum by the number of its rows, where that is a constant.
        self.divisions: list[tf.Tensor] = []
        # Totals that do not move, such as the number of rows or a mask's sum.
        self.counts: list[tf.Tensor] = []
        # Whether rows meet in more than a scalar, as under batch norm in training.
        self.has_statistics = False
        self.selects_rows = False
        self._depth = 0
        self._fixed_rows = {t.shape.as_list()[0] for t in rows if t.shape.rank and _is_static(t)}
        given = {key(t): Growth(moves=True) for t in sources}
        given.update({key(t): Growth(Form.ROWS, reads_values=True) for t in rows})
        self._known = self._follow(losses, given)
        self.losses = [self[loss] for loss in losses]
        tail = set(post_order(map(key, losses), self._totals_before))
        self.sums, self.means = (
            [t for t in ts if key(t) in tail] for ts in (self.sums, self.means)
        )
        self.counts = [t for t in self.counts if t.shape.rank == 0 or key(t) in tail]
        self.obstacle = next(filter(None, (each.obstacle for each in self.losses)), None)

    def __getitem__(self, tensor: tf.Tensor) -> Growth:
        return self._known.get(key(tensor), Growth())

    def _totals_before(self, name: Key) -> list[Key]:
        return [key(tensor) for tensor in name[0].inputs if self[tensor].form is Form.TOTAL]

    def _follow(
        self, results: Sequence[tf.Tensor], given: Mapping[Key, Growth]
    ) -> dict[Key, Growth]:
        known, plan = dict(given), Plan(results, given, self._reader, lambda assertion: False)
        for step in plan.steps:
            if not isinstance(step, Construct) and compat.function_names(step):
                step = self._reader.functional(step, plan.used)
            inputs = [known.get(key(tensor), Growth()) for tensor in step.inputs]
            outputs = [tensor for tensor in step.outputs if tensor is not None]
            if all(each.form is Form.FIXED for each in inputs):
                is_stopped = getattr(step, "type", "") == "StopGradient"
                moves = any(each.moves for each in inputs) and not is_stopped
                found = [Growth(moves=moves and can_vary(tensor)) for tensor in outputs]
            elif isinstance(step, Construct):
                found = self._through(step, inputs, outputs)
            else:
                found = [self._of(tensor, inputs) for tensor in outputs]
            for tensor, growth in zip(outputs, found):
                known.setdefault(key(tensor), growth)
        return known

    def _through(
        self, construct: Construct, inputs: list[Growth], outputs: list[tf.Tensor]
    ) -> list[Growth]:
        moves = any(each.moves for each in inputs)
        if isinstance(construct, Loop):  # Nothing tells whether its steps are the rows.
            rows = Growth(Form.ROWS, moves, reads_values=True)
            total = dataclasses.replace(rows, form=Form.TOTAL, obstacle=construct.op)
            return [total if _is_number(tensor) else rows for tensor in outputs]
        self._depth += 1
        choices = []
        for body in construct.bodies:
            known = self._follow(body.results, {k: inputs[i] for k, i in body.arguments.items()})
            choices.append([known.get(key(tensor), Growth()) for tensor in body.results])
        self._depth -= 1
        found = []
        for tensor, options in zip(outputs, zip(*choices)):
            form = max((each.form for each in options), key=lambda each: each.value)
            growth = _merged(form, options)
            if form is Form.TOTAL and growth.moves and not _moving_totals(inputs):
                if growth.powers == {1} and not growth.has_prior:
                    self._note(self.sums, tensor)
                elif growth.powers == {0}:
                    self._note(self.means, tensor)
            found.append(growth)
        return found

    def _of(self, tensor: tf.Tensor, inputs: list[Growth]) -> Growth:
        op, forms = tensor.op, {each.form for each in inputs}
        self.selects_rows |= op.type in _SELECT
        if op.type in ("Rank", "Shape", "ShapeN", "Size"):
            index = tensor.value_index
            is_free = (
                op.type != "Rank"
                and inputs[index].form is Form.ROWS
                and not _is_static(op.inputs[index])
            )
            return Growth(Form.SHAPE, powers=frozenset([1])) if is_free else Growth()
        if op.type in ("OnesLike", "ZerosLike"):
            return Growth(Form.ROWS) if forms == {Form.ROWS} else Growth()
        if op.type == "IdentityN":
            return inputs[tensor.value_index]
        if forms <= {Form.SHAPE, Form.FIXED} and _leaves_out_rows(tensor):
            return Growth()
        is_spread = not _is_static(tensor) and op.type not in (*_REARRANGE, *_PICK)
        if Form.ROWS in forms or (Form.SHAPE in forms and is_spread) or _is_list(tensor):
            growth = self._of_rows(tensor, inputs)
        elif Form.TOTAL in forms or _is_number(tensor):
            growth = _combined(op, Form.TOTAL, inputs)
            pairs = zip(op.inputs, inputs)
            is_first = not any(each.form is Form.TOTAL and can_vary(t) for t, each in pairs)
            if is_first and _is_number(tensor) and not growth.moves:
                growth = self._count(tensor, growth)
            elif growth.powers == {1} and _divides_by(op, growth.sizes):
                self._note(self.divisions, tensor)
                growth = dataclasses.replace(growth, powers=frozenset([0]))
        else:
            growth = _combined(op, Form.SHAPE, inputs)
        if op.type == "StopGradient" or not can_vary(tensor):
            return dataclasses.replace(growth, moves=False, has_prior=False)
        return growth

    def _of_rows(self, tensor: tf.Tensor, inputs: list[Growth]) -> Growth:
        op, inputs = tensor.op, list(inputs)
        for index, (each, growth) in enumerate(zip(op.inputs, inputs)):
            if growth.form is Form.TOTAL and each.shape.rank != 0 and can_vary(each):
                self.has_statistics = True
                inputs[index] = Growth(moves=growth.moves)
            elif growth.form is Form.TOTAL and growth.moves:
                inputs[index] = dataclasses.replace(growth, obstacle=growth.obstacle or each.op)
            elif growth.form is Form.SHAPE:
                inputs[index] = Growth()
        if op.type.startswith("FusedBatchNorm") and op.get_attr("is_training"):
            self.has_statistics = True
        growth = _combined(op, Form.ROWS, inputs)
        rows = [t for t, each in zip(op.inputs, inputs) if each.form is Form.ROWS]
        if growth.moves and _pairs_rows(tensor, rows):
            growth = dataclasses.replace(growth, obstacle=growth.obstacle or op)
        had_rows = not all(map(_is_static, rows)) or self._reduces_fixed_rows(op)
        loses_rows = op.type in _REDUCE and _is_static(tensor) and had_rows
        if not (loses_rows or (tensor.shape.rank == 0 and not _is_list(tensor))):
            return growth
        powers = frozenset(power + (op.type in _ADD_UP) for power in growth.powers)
        shape = rows[0].shape if rows and rows[0].shape.rank and _is_static(rows[0]) else None
        sizes = [shape.as_list()[0], shape.num_elements()] if shape else []
        growth = dataclasses.replace(growth, form=Form.TOTAL, powers=powers, sizes=frozenset(sizes))
        if not growth.moves:
            return self._count(tensor, growth) if tensor.dtype.is_floating else growth
        if op.type not in (*_ADD_UP, "Mean"):
            return dataclasses.replace(growth, obstacle=growth.obstacle or op)
        self._note(self.means if op.type == "Mean" else self.sums, tensor)
        return growth

    def _reduces_fixed_rows(self, op: tf.Operation) -> bool:
        if op.type not in ("Mean", "Sum") or not op.inputs[0].shape.rank:
            return False
        axes, shape = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.as_list()
        return (
            shape[0] in self._fixed_rows and axes is not None and 0 in np.ravel(axes) % len(shape)
        )

    def _count(self, tensor: tf.Tensor, growth: Growth) -> Growth:
        """One inside a call or a branch cannot be fetched, so nothing can allow for it."""
        self._note(self.counts, tensor)
        is_hidden = self._depth and growth.reads_values and tensor.shape.rank == 0
        return dataclasses.replace(growth, obstacle=tensor.op) if is_hidden else growth

    def _note(self, tensors: list[tf.Tensor], tensor: tf.Tensor) -> None:
        if not self._depth:
            tensors.append(tensor)


def _combined(op: tf.Operation, form: Form, inputs: Sequence[Growth]) -> Growth:
    numbers = [each for tensor, each in zip(op.inputs, inputs) if can_vary(tensor)] or inputs
    growth = _merged(form, numbers)
    growth = dataclasses.replace(growth, reads_values=any(each.reads_values for each in inputs))
    totals = _moving_totals(inputs)
    is_linear = op.type in _LINEAR
    if op.type in (*_MULTIPLY, *_DIVIDE):
        sign = -1 if op.type in _DIVIDE else 1
        powers = frozenset(a + sign * b for a in inputs[0].powers for b in inputs[1].powers)
        has_prior = any(each.has_prior for each in inputs)
        growth = dataclasses.replace(growth, powers=powers, has_prior=has_prior)
        is_linear = totals == [0] or (totals == [1] and sign == 1)
    if form is Form.TOTAL and totals and not is_linear and can_vary(op.outputs[0]):
        return dataclasses.replace(growth, obstacle=growth.obstacle or op)
    return growth


def _merged(form: Form, parts: Sequence[Growth]) -> Growth:
    varying = [each for each in parts if each.form is not Form.FIXED]
    priors = (each.has_prior or (each.form is Form.FIXED and each.moves) for each in parts)
    return Growth(
        form,
        any(each.moves for each in parts),
        frozenset(power for each in varying for power in each.powers) or frozenset([0]),
        form is Form.TOTAL and any(priors),
        next(filter(None, (each.obstacle for each in parts)), None),
        any(each.reads_values for each in parts),
        frozenset(size for each in parts for size in each.sizes),
    )


def _moving_totals(inputs: Sequence[Growth]) -> list[int]:
    return [i for i, each in enumerate(inputs) if each.form is Form.TOTAL and each.moves]


def _pairs_rows(tensor: tf.Tensor, rows: Sequence[tf.Tensor]) -> bool:
    """Whether each row of one input meets each row of another, as in a contrastive loss."""
    free = [t.shape.as_list().count(None) if t.shape.rank else 0 for t in (tensor, *rows)]
    return free == [2, 1, 1] and tensor.op.type not in (*_PICK, *_REARRANGE, "Tile", "BroadcastTo")


def _divides_by(op: tf.Operation, sizes: frozenset[int]) -> bool:
    if not sizes or op.type not in (*_DIVIDE, *_MULTIPLY):
        return False
    values = list(map(_constant, op.inputs))
    factors = [float(np.ravel(each)[0]) for each in values if np.size(each) == 1 and each]
    divisors = factors if op.type in _DIVIDE else [1 / each for each in factors if each != 1]
    return any(np.isclose(divisor, size) for divisor in divisors for size in sizes)


def _constant(tensor: tf.Tensor) -> Any:
    """TensorFlow folds neither the product of a known shape nor a size picked from it."""
    op = tensor.op
    if op.type not in ("Cast", "Prod", "StridedSlice") or tensor.shape.rank != 0:
        return tf.get_static_value(tensor)
    sizes = _constant(op.inputs[0])
    if op.type == "StridedSlice" and sizes is not None:
        place = tf.get_static_value(op.inputs[1])
        return None if place is None else sizes[tuple(place)]
    return None if sizes is None else np.prod(sizes)


def _leaves_out_rows(tensor: tf.Tensor) -> bool:
    """Whether it is a part of a shape, without the first size."""
    op = tensor.op
    if op.type == "Unpack":
        return bool(tensor.value_index)
    if op.type not in ("GatherV2", "Slice", "StridedSlice"):
        return False
    if op.type == "StridedSlice" and op.get_attr("begin_mask"):
        return False
    start, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.num_elements()
    return start is not None and bool(np.all(np.mod(start, rank) if rank else start))


def _is_static(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.is_fully_defined())


def _is_number(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0 and tensor.dtype.is_floating and not _is_list(tensor)


def _is_list(tensor: tf.Tensor) -> bool:
    """A v1 TensorArray's contents pass as a float, the last input of each op that uses them."""
    if tensor.dtype in (tf.variant, tf.resource):
        return True
    if tensor.shape.rank != 0 or tensor.dtype != tf.float32:
        return False
    is_written = re.match("TensorArray(Scatter|Split|Write)?V3", tensor.op.type)
    readers = (op for op in tensor.consumers() if op.type.startswith("TensorArray"))
    return bool(is_written) or any(op.inputs[-1] is tensor for op in readers)
