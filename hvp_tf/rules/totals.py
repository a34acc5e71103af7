"""Finds where a loss adds up its rows, and what it then does with the totals.

That decides how the losses of several batches combine into the loss of all their rows.
"""

from __future__ import annotations

import enum
import re
from typing import Container, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.constructs import Branch, Construct, Loop, Plan
from hvp_tf.graph.stand_ins import is_flow
from hvp_tf.graph.walk import Key, ancestors, can_vary, key, post_order
from hvp_tf.rules.batching import Effect, reduction
from hvp_tf.rules.rows import from_input, presumed_axis
from hvp_tf.rules.shapes import constant, free_axes, is_static, leaves_out
from hvp_tf.rules.table import rule_for

_ADD_UP = ("Sum", "L2Loss", "MatMul", "Einsum", "BiasAddGrad", "Conv2DBackpropFilter")
_SEGMENTS = re.compile("(Unsorted)?Segment|(Dense)?Bincount|ScatterNd")
_DIVIDE = ("Div", "DivNoNan", "RealDiv", "Xdivy")
_MULTIPLY = ("Mul", "MulNoNan")
_REARRANGE = ("Cast", "ConcatV2", "EnsureShape", "ExpandDims", "Identity", "IdentityN", "Pack")
_PICK = ("GatherV2", "Reshape", "Slice", "Squeeze", "StridedSlice", "Unpack")
_ADD = ("Add", "AddN", "AddV2", "Mean", "Neg", "Sub", "Sum")
_PASS = ("CheckNumerics", "Merge", "Select", "SelectV2", "StopGradient", "Switch")
_LINEAR = (*_REARRANGE, *_PICK, *_ADD, *_PASS)
# The size of what these give depends on the values in the batch.
SELECTING = ("DynamicPartition", "RaggedRange", "Unique", "Where")


class Form(enum.Enum):
    FIXED = enum.auto()
    # Sizes, among which is the number of rows.
    SHAPE = enum.auto()
    ROWS = enum.auto()
    # What is left when the rows have been reduced.
    TOTAL = enum.auto()


class Growth(NamedTuple):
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
    # For a sum over a fixed number of rows: how many rows it adds up, and how many terms.
    sizes: frozenset[int] = frozenset()
    # Whether it is a total that batch norm has made of a variance.
    normalises: bool = False
    # Where the rows lie, in the tensor or in the one whose shape it is.
    axis: int | None = None


class Totals:
    """Follows the `losses` from their batch, the tensors `rows`. `sources` are the parameters."""

    def __init__(
        self, losses: Sequence[tf.Tensor], rows: Sequence[tf.Tensor], sources: Iterable[tf.Tensor]
    ) -> None:
        # Where the rows are reduced to something that moves.
        self.sums: list[tf.Tensor] = []
        self.means: list[tf.Tensor] = []
        # Divisions of a sum by the number of its rows, where that is a constant.
        self.divisions: list[tf.Tensor] = []
        # Totals that do not move, such as the number of rows or a mask's sum.
        self.counts: list[tf.Tensor] = []
        # Whether there is batch norm in training.
        self.has_statistics = False
        self.selects_rows = False
        self._depth = 0
        self._before_variances: set[tf.Operation] = set()
        self._statistics: list[Key] = []
        self._fixed_rows = {t.shape.as_list()[0] for t in rows if t.shape.rank and is_static(t)}
        given = {key(t): Growth(moves=True) for t in sources}
        for tensor in rows:
            axis = 0 if 0 in free_axes(tensor) else None
            given[key(tensor)] = Growth(Form.ROWS, reads_values=True, axis=axis)
        self._known = self._follow(Plan(losses, given, lambda assertion: False), given)
        self.losses = [self[loss] for loss in losses]
        self.obstacle = next(filter(None, (each.obstacle for each in self.losses)), None)
        for count in list(filter(self._is_term, self.counts)):
            self.counts = [each for each in self.counts if each is not count]
            (self.means if count.op.type == "Mean" else self.sums).append(count)
        tail = set(post_order(map(key, losses), self._totals_before))
        self.sums = [tensor for tensor in self.sums if key(tensor) in tail]
        self.means = [tensor for tensor in self.means if key(tensor) in tail]
        statistics = set(post_order(self._statistics, self._totals_before))
        self.counts = [t for t in self.counts if key(t) not in statistics and self._is_used(t)]

    def __getitem__(self, tensor: tf.Tensor) -> Growth:
        return self._known.get(key(tensor), Growth())

    def _totals_before(self, name: Key) -> list[Key]:
        return [key(tensor) for tensor in name[0].inputs if self[tensor].form is Form.TOTAL]

    def _is_term(self, count: tf.Tensor) -> bool:
        """Whether the loss is linear in this total of the data, as in mean(x)·f(θ)."""

        def readers(name: Key) -> list[Key]:
            ops = name[0].outputs[name[1]].consumers()
            return [key(t) for op in ops for t in op.outputs if self[t].form is not Form.FIXED]

        def is_linear(op: tf.Operation) -> bool:
            others = [self[t] for t in op.inputs if key(t) not in after]
            is_plain = not any(each.reads_values for each in others)
            is_scaled = op.type in _MULTIPLY or (op.type in _DIVIDE and key(op.inputs[0]) in after)
            return op.type in _ADD or (
                is_plain and (op.type in _LINEAR or (is_scaled and bool(others)))
            )

        if count.op.type not in ("Mean", "Sum") or not count.dtype.is_floating:
            return False
        after = set(post_order([key(count)], readers))
        later = after - {key(count)}
        return all(self._known[name].form is Form.TOTAL and is_linear(name[0]) for name in later)

    def _is_used(self, count: tf.Tensor) -> bool:
        """Whether the loss uses `count` as a number. An integer may serve only for a shape."""

        def readers(op: tf.Operation) -> list[tf.Operation]:
            totals = (t for t in op.outputs if self[t].form is Form.TOTAL and not can_vary(t))
            return [reader for tensor in totals for reader in tensor.consumers()]

        results = (t for op in post_order([count.op], readers) for t in op.outputs)
        return any(can_vary(tensor) and self[tensor].form is Form.TOTAL for tensor in results)

    def _follow(self, plan: Plan, given: Mapping[Key, Growth]) -> dict[Key, Growth]:
        known = dict(given)
        roots = [op.inputs[0] for op in plan.ops if _is_deviation(op)]
        self._before_variances.update(ancestors(roots, given))
        for step in plan.steps:
            if not isinstance(step, Construct) and compat.function_names(step):
                step = plan.functional(step)
            inputs = [known.get(key(tensor), Growth()) for tensor in step.inputs]
            outputs = [tensor for tensor in step.outputs if tensor is not None]
            if all(each.form is Form.FIXED for each in inputs):
                is_stopped = getattr(step, "type", "") == "StopGradient"
                moves = any(each.moves for each in inputs) and not is_stopped
                found = [Growth(moves=moves and can_vary(tensor)) for tensor in outputs]
            elif isinstance(step, Loop):
                found = [_after_loop(step, inputs, tensor) for tensor in outputs]
            elif isinstance(step, Construct):
                found = self._through(plan, step, inputs)
            else:
                found = [self._of(tensor, inputs) for tensor in outputs]
            for tensor, growth in zip(outputs, found):
                known.setdefault(key(tensor), growth)
        return known

    def _through(self, plan: Plan, construct: Construct, inputs: list[Growth]) -> list[Growth]:
        self._depth += 1
        choices = []
        for body in construct.bodies:
            given = {name: inputs[index] for name, index in body.arguments.items()}
            known = self._follow(plan.inside(body), given)
            choices.append([known.get(key(tensor), Growth()) for tensor in body.results])
        self._depth -= 1
        by_values = inputs[0].reads_values or (
            self.selects_rows and inputs[0].form is not Form.FIXED
        )
        found = []
        for tensor, options in zip(construct.outputs, zip(*choices)):
            form = max((each.form for each in options), key=lambda each: each.value)
            growth = _merged(form, options)._replace(axis=options[0].axis)
            if isinstance(construct, Branch) and by_values:  # Each batch would choose for itself.
                growth = _blocked(growth, construct.op)
            if form is Form.TOTAL and growth.moves and not _moving_totals(inputs):
                is_sum = growth.powers == {1} and not growth.has_prior
                self._note(self.sums if is_sum else self.means, tensor)
            found.append(growth)
        return found

    def _of(self, tensor: tf.Tensor, inputs: list[Growth]) -> Growth:
        op, forms = tensor.op, {each.form for each in inputs}
        self.selects_rows |= op.type in SELECTING
        if op.type in ("Rank", "Shape", "ShapeN", "Size"):
            source = inputs[tensor.value_index]
            is_free = source.form is Form.ROWS and not is_static(op.inputs[tensor.value_index])
            shape = Growth(Form.SHAPE, powers=frozenset([1]), axis=source.axis)
            return shape if is_free and op.type != "Rank" else Growth()
        if op.type in ("OnesLike", "ZerosLike"):
            return Growth(Form.ROWS, axis=inputs[0].axis) if forms == {Form.ROWS} else Growth()
        if op.type == "IdentityN":
            return inputs[tensor.value_index]
        if forms <= {Form.SHAPE, Form.FIXED} and leaves_out(tensor, inputs[0].axis or 0):
            return Growth()
        is_spread = not is_static(tensor) and op.type not in (*_REARRANGE, *_PICK)
        if Form.ROWS in forms or (Form.SHAPE in forms and is_spread) or _is_list(tensor):
            growth = self._of_rows(tensor, inputs)
        elif Form.TOTAL in forms or _is_number(tensor):
            growth = self._of_totals(tensor, inputs)
        else:
            growth = _combined(op, Form.SHAPE, inputs)
            growth = growth._replace(
                axis=inputs[0].axis if op.type in ("Cast", "Identity") else None
            )
            if op.type in ("Add", "AddV2", "Maximum", "Minimum", "Sub") and Form.FIXED in forms:
                growth = growth._replace(obstacle=op)  # Batches' sizes no longer add up.
        # A stopped total still has the value of one that moves.
        if (op.type == "StopGradient" and growth.form is not Form.TOTAL) or not can_vary(tensor):
            return growth._replace(moves=False, has_prior=False)
        return growth

    def _of_totals(self, tensor: tf.Tensor, inputs: list[Growth]) -> Growth:
        op, growth = tensor.op, _combined(tensor.op, Form.TOTAL, inputs)
        if _is_deviation(op) and (growth.moves or tensor.shape.num_elements() != 1):
            return growth._replace(normalises=True)
        if all(each.form is not Form.TOTAL for each in inputs):
            return self._count(tensor, growth)
        if growth.powers == {1} and _divides_by(op, growth.sizes):
            self._note(self.divisions, tensor)
            return growth._replace(powers=frozenset([0]))
        return growth

    def _of_rows(self, tensor: tf.Tensor, inputs: list[Growth]) -> Growth:
        op = tensor.op
        inputs = [self._beside_rows(*pair) for pair in zip(op.inputs, inputs)]
        self.has_statistics |= op.type.startswith("FusedBatchNorm") and op.get_attr("is_training")
        growth, axis = _combined(op, Form.ROWS, inputs), inputs[0].axis
        rows = [t for t, each in zip(op.inputs, inputs) if each.form is Form.ROWS]
        if _mixes(op, axis) or _pairs(tensor, rows):
            growth = _blocked(growth, op)
        if not self._reduces(tensor, rows, axis):
            return growth._replace(axis=presumed_axis(tensor, [each.axis for each in inputs]))
        adds_up = op.type in (*_ADD_UP, "UnsortedSegmentSum")
        shape = rows[0].shape if rows and rows[0].shape.rank and is_static(rows[0]) else None
        growth = growth._replace(
            form=Form.TOTAL,
            powers=frozenset(power + adds_up for power in growth.powers),
            sizes=frozenset([shape.as_list()[0], shape.num_elements()] if shape else []),
        )
        if not growth.moves:
            is_count = tensor.dtype.is_floating or (adds_up and tensor.dtype.is_integer)
            return self._count(tensor, growth) if is_count else _blocked(growth, op)
        if not (adds_up or op.type == "Mean") or (
            self._depth and self.selects_rows and not adds_up
        ):
            return _blocked(growth, op)
        self._note(self.sums if adds_up else self.means, tensor)
        return growth

    def _beside_rows(self, tensor: tf.Tensor, growth: Growth) -> Growth:
        """What an input counts as, in an op that gives rows."""
        if growth.form is Form.SHAPE or (growth.form is Form.TOTAL and not can_vary(tensor)):
            # A size, such as the longest sequence's, unless it is compared with the rows.
            return Growth(obstacle=growth.obstacle if tensor.dtype.is_bool else None)
        if growth.form is not Form.TOTAL:
            return growth
        is_own = growth.moves or tensor.shape.num_elements() != 1
        if growth.normalises or (is_own and tensor.op in self._before_variances):
            self.has_statistics = True
            self._statistics.append(key(tensor))
            return Growth(moves=growth.moves)
        return _blocked(growth, tensor.op) if growth.moves else growth

    def _reduces(self, tensor: tf.Tensor, rows: Sequence[tf.Tensor], axis: int | None) -> bool:
        op = tensor.op
        if tensor.shape.rank == 0 or _reduces_axis(op, axis):
            return not _is_list(tensor)
        if all(map(is_static, rows)):
            leading = rows[0].shape.as_list()[:1] if rows else []
            return not self._fixed_rows.isdisjoint(leading) and _reduces_axis(op, 0)
        may_reduce = (
            op.type in _ADD_UP or rule_for(op).batching is reduction or _SEGMENTS.match(op.type)
        )
        has_rows = (
            _SEGMENTS.match(op.type)
            and tensor.shape.rank
            and tensor.shape.as_list()[0] in self._fixed_rows
        )
        return bool(may_reduce and is_static(tensor) and not has_rows)

    def _count(self, tensor: tf.Tensor, growth: Growth) -> Growth:
        """Notes a count. One inside a call or a branch cannot be fetched, and so is an obstacle."""
        self._note(self.counts, tensor)
        is_hidden = self._depth and (growth.reads_values or self.selects_rows)
        return _blocked(growth, tensor.op) if is_hidden else growth

    def _note(self, tensors: list[tf.Tensor], tensor: tf.Tensor) -> None:
        if not self._depth:
            tensors.append(tensor)


def _reduces_axis(op: tf.Operation, axis: int | None) -> bool:
    way = from_input(op, 0, axis) if rule_for(op).batching is reduction else None
    return way is not None and way.axis is None


def _mixes(op: tf.Operation, axis: int | None) -> bool:
    """Whether it mixes rows of floats. Integers may be a ragged tensor's splits."""
    way = from_input(op, 0, axis)
    return bool(way and way.effect is Effect.MIXES and op.inputs[0].dtype.is_floating)


def _pairs(tensor: tf.Tensor, rows: Sequence[tf.Tensor]) -> bool:
    """Whether each row of one input meets each row of another, as in a contrastive loss."""
    meets = rule_for(tensor.op).is_elementwise or tensor.op.type in ("Einsum", "MatMul")
    return meets and [len(free_axes(each)) for each in (tensor, *rows)] == [2, 1, 1]


def _after_loop(loop: Loop, inputs: Sequence[Growth], tensor: tf.Tensor) -> Growth:
    """A loop's steps may be the rows, so a single number that it gives is an obstacle."""
    numbers = [each for t, each in zip(loop.inputs, inputs) if can_vary(t)]
    growth = _merged(Form.ROWS, numbers)._replace(powers=frozenset([0]), reads_values=True)
    if _is_number(tensor):
        return _blocked(growth._replace(form=Form.TOTAL), loop.op)
    return growth


def _combined(op: tf.Operation, form: Form, inputs: Sequence[Growth]) -> Growth:
    numbers = [each for tensor, each in zip(op.inputs, inputs) if can_vary(tensor)] or inputs
    every = _merged(form, inputs)
    growth = _merged(form, numbers)._replace(
        reads_values=every.reads_values, obstacle=every.obstacle
    )
    totals = _moving_totals(inputs)
    is_linear = op.type in _LINEAR
    if op.type in (*_MULTIPLY, *_DIVIDE):
        sign = -1 if op.type in _DIVIDE else 1
        powers = frozenset(a + sign * b for a in inputs[0].powers for b in inputs[1].powers)
        growth = growth._replace(powers=powers, has_prior=any(each.has_prior for each in inputs))
        is_linear = totals == [0] or (totals == [1] and sign == 1)
    if form is Form.TOTAL and totals and not is_linear:
        return _blocked(growth, op)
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
        form is Form.TOTAL and any(each.normalises for each in parts),
    )


def _blocked(growth: Growth, op: tf.Operation) -> Growth:
    return growth._replace(obstacle=growth.obstacle or op)


def _moving_totals(inputs: Sequence[Growth]) -> list[int]:
    return [i for i, each in enumerate(inputs) if each.form is Form.TOTAL and each.moves]


def _is_deviation(op: tf.Operation) -> bool:
    """Whether it is the root of a variance plus a small number, as batch norm has it."""
    is_root = op.type in ("Rsqrt", "Sqrt") and op.inputs[0].op.type in ("Add", "AddV2")
    return is_root and bool(op.outputs[0].shape.rank) and is_static(op.outputs[0])


def _divides_by(op: tf.Operation, sizes: Container[int]) -> bool:
    if not sizes or op.type not in (*_DIVIDE, *_MULTIPLY):
        return False
    values = map(constant, op.inputs)
    factors = [float(np.ravel(each)[0]) for each in values if np.size(each) == 1 and each]
    divisors = factors if op.type in _DIVIDE else [1 / each for each in factors if each != 1]
    return any(np.isclose(each, round(each)) and round(each) in sizes for each in divisors)


def _is_number(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0 and tensor.dtype.is_floating and not _is_list(tensor)


def _is_list(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.variant, tf.resource) or is_flow(tensor)
