"""The contract for running ops again and again on the same data."""

from __future__ import annotations

import functools
from typing import Any, Callable, Collection, Sequence

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import LinearMap
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import Repeating
from hvp_tf.compile.split import Split
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.stand_ins import detached
from hvp_tf.graph.walk import Key, ancestors, descendants, distinct, key, values_behind
from hvp_tf.runtime.draws import can_pin, changes_in, may_change
from hvp_tf.runtime.relay import relay_loop
from hvp_tf.runtime.store import StoredProgram, Tensors


class Program:
    """`outputs`, built on `point`, as a function of `inputs` and of one batch.

    Whatever runs it must fetch a batch's `draws` once, and feed them to all later runs. To save
    work, it may do the same with the `residuals`, which do not depend on the inputs. Where
    `is_valid` is false for a batch, it must run the `fallback` instead. If it has `doubtful` ops,
    which nothing can pin, two runs must be compared.

    One that is `frozen` uses variables only through its `reads`, so that feeding those fixes them.
    One that `is_stored` has a second form, which reads all that is fixed from TensorFlow's memory.
    That form shares what it can with the program that it is made `beside`.
    """

    def __init__(
        self,
        point: Point,
        outputs: Sequence[tf.Tensor],
        inputs: Sequence[tf.Tensor] = (),
        *,
        frozen: bool = False,
        is_valid: tf.Tensor | None = None,
        fallback: Callable[[], Program] | None = None,
        is_stored: bool = False,
        beside: Program | None = None,
    ) -> None:
        results: list[Any] = [*outputs, is_valid] if fallback else list(outputs)
        results = _with_whole_reads(results, point) if frozen else results
        self.inputs, self.outputs = inputs, results[: len(outputs)]
        self.is_valid, self.fallback = results[-1] if fallback else None, fallback
        self._results = results
        self.ops = ops = ancestors(results)
        is_steady = not any(may_change(op) or compat.function_names(op) for op in ops)
        self.draws, self.doubtful = (
            ([], []) if is_steady else changes_in(results, inputs, point.leaves)
        )
        # A draw that another was computed from must keep its very numbers.
        self.behind_draws = values_behind(tensor.op for tensor in self.draws)
        self._draws_by_fed: dict[frozenset[Key], list[tf.Tensor]] = {frozenset(): self.draws}
        # Each read, with its variable.
        self.reads = {
            op.outputs[0]: op.inputs[0].op if op.inputs else op
            for op in ops
            if op.type in ("ReadVariableOp", "Variable", "VariableV2") and can_pin(op.outputs[0])
        }
        self.residuals: list[tf.Tensor] = []
        self.stored: Lazy[StoredProgram] | None = None
        if inputs:
            point.require_repeatable()
            varying = descendants(filter(_brings_values, ops), ops)
            fixed = Split(self.outputs, [t.op for t in inputs], ops).residuals(_is_worth_keeping)
            self.residuals = [t for t in fixed if t.op in varying and t.op.inputs]
        if is_stored:
            kept = [t for t in fixed if t.op in varying and not compat.is_ref(t)]
            build = functools.partial(_stored_form, self.outputs, fixed, kept, beside)
            self.stored = Lazy(point.layout.graph, "stored", build, late=True)

    def draws_beside(self, batch: Collection[Any]) -> list[tf.Tensor]:
        """Those that are still needed: a feed may replace what an input pipeline gives."""
        if not self.draws:
            return []
        fed = frozenset(key(t) for t in batch if isinstance(t, tf.Tensor) and t.op.inputs)
        if fed not in self._draws_by_fed:  # Each run on each batch asks.
            needed = set(ancestors(self._results, fed))
            self._draws_by_fed[fed] = [
                t for t in self.draws if t.op in needed and key(t) not in fed
            ]
        return self._draws_by_fed[fed]


def build_fallbacks(*programs: Program) -> None:
    """Adds the ops that these programs have put off."""
    for program in programs:
        if program.stored:
            program.stored()
        if program.fallback:
            build_fallbacks(program.fallback())


def products(
    point: Point, matrix: LinearMap, *, frozen: bool = False, single: Program | None = None
) -> Program:
    """From a vector to its product. Given that program as `single`, from several, one a row."""
    vector, other = matrix.vector, matrix.fallback
    if single:
        vector = tf.placeholder(vector.dtype, [None, *vector.shape.as_list()], name="vectors")
    multiply = matrix.compiled
    result = each_row(multiply, vector, matrix.dtype) if single else multiply(vector)

    def build_fallback() -> Program:
        assert other
        its_single = single.fallback() if single and single.fallback else None
        return products(point, other(), frozen=frozen, single=its_single)

    return Program(
        point,
        [result],
        [vector],
        frozen=frozen,
        is_valid=matrix.is_valid,
        fallback=Lazy(vector.graph, "fallback", build_fallback, late=True) if other else None,
        is_stored=True,
        beside=single,
    )


def relayed_products(point: Point, matrix: LinearMap) -> Program:
    """For a `Relay`. It has no residuals to keep, since it is run once."""
    number, other = tf.placeholder(tf.int64, [], name="relay"), matrix.fallback
    first = tf.placeholder(matrix.vector.dtype, matrix.vector.shape, name="vector")
    fallback = other and Lazy(
        first.graph, "fallback", lambda: relayed_products(point, other()), late=True
    )
    ended = relay_loop(matrix.compiled, first, number)
    program = Program(point, [ended], [first, number], is_valid=matrix.is_valid, fallback=fallback)
    program.residuals = []
    return program


def _stored_form(
    outputs: Tensors, fixed: Tensors, kept: Tensors, beside: Program | None
) -> StoredProgram:
    stores = beside.stored().stores if beside and beside.stored else []
    return StoredProgram(outputs, fixed, kept, stores)


def _brings_values(op: tf.Operation) -> bool:
    """Whether a run's feed or the session's state comes in through it."""
    return op.type == "PlaceholderWithDefault" or (op.type != "Const" and not op.inputs)


def _is_worth_keeping(tensor: tf.Tensor) -> bool:
    """TensorFlow forbids feeding a constant once anything, a late build say, has looked at it."""
    return can_pin(tensor) and (not tensor.op.inputs or tf.get_static_value(tensor) is None)


def _with_whole_reads(tensors: list[tf.Tensor], point: Point) -> list[tf.Tensor]:
    """`tensors`, or copies in which no op takes a variable's handle, as a lookup would.

    A point's programs share these copies, since each copy of a branch would make its own draws.
    """
    users = (op for op in ancestors(tensors) if op.type != "ReadVariableOp")
    handles = distinct(t for op in users for t in op.inputs if t.op.type == "VarHandleOp")
    if not handles:
        return tensors
    known = point.frozen_copies
    known.update((key(t), detached(t)) for t in handles if key(t) not in known)
    given = [(op.outputs[index], copy) for (op, index), copy in known.items()]
    replay = Replay(tensors, [*zip(point.leaves, point.leaves), *given], Repeating())
    known.update((k, copy) for k, copy in replay.values.items() if copy is not None)
    return replay.results
