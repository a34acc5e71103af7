"""Linearise once: a matrix at a point, as what ignores the vector and what depends on it."""

from __future__ import annotations

import copy
from typing import Any, Callable, Sequence, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.compile.loops.closing import Sequences, closed, ops_on_cycles
from hvp_tf.compile.loops.compiling import Compiler
from hvp_tf.compile.loops.cycle import Cycle
from hvp_tf.compile.loops.ties import Ties
from hvp_tf.compile.split import Split
from hvp_tf.compile.tuning import Tuning, tuned
from hvp_tf.compile.tuning.rewrite import can_rewrite, waits_idly
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import distinct, key
from hvp_tf.rules.rule import number

VectorFunction = Callable[[tf.Tensor], tf.Tensor]
Result = TypeVar("Result")


class Trace:
    """`function`, traced once at a placeholder. It may work on loops that `sequences` has opened.

    The `options` are those of the linear maps that are made from it.
    """

    def __init__(
        self,
        function: VectorFunction,
        dtype: tf.DType,
        shape: Any,
        *,
        tuning: Tuning = Tuning.NONE,
        sequences: Sequences | None = None,
        **options: Any,
    ) -> None:
        self.tuning, self._options = tuning, options
        self.sequences, vector = sequences or Sequences([]), _new_vector(dtype, shape)
        result = function(vector)
        self.ties = ties = self.sequences.ties.fed_by(vector, result)
        self._ends = [result, *(tie.source for tie in ties)]
        self._starts = [vector, *(tie.port for tie in ties)]

    def tuned(self) -> LinearMap:
        ends, starts, ties = self._ends, self._starts, self.sequences.ties
        if not (self.tuning and can_rewrite(ends, starts)):
            return LinearMap(self, *self._unbound(), **self._options)
        looped = ops_on_cycles(ends[0], ties) if self.tuning is Tuning.ASSUMING else ()
        ends, assumptions = tuned(ends, starts, self.tuning, ties.heights, looped)
        options = dict(self._options)
        if assumptions:
            options["is_valid"] = tf.reduce_all([options.get("is_valid", True), *assumptions])
        return LinearMap(self, ends, starts, **options)

    def draft(self) -> LinearMap:
        """A map that is quicker to build and slower to run, and serves only at its own `vector`."""
        ends, starts = self._unbound() if self.ties else (self._ends, self._starts)
        return LinearMap(self, ends, starts, compiles=False, **self._options)

    def _unbound(self) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The ends and starts of a form in which no op waits for a start that it does not read."""
        if not waits_idly(self._ends, self._starts):
            return self._ends, self._starts
        starts = [_new_vector(each.dtype, each.shape) for each in self._starts]
        return Replay(self._ends, zip(self._starts, starts), Copier()).results, starts


class LinearMap:
    """The ops from the `starts` of a `trace` to its `ends`: the vector's and then the ties'.

    Its `residuals` are the tensors that do not depend on the vector. A call copies the other ops
    alone, so all calls share one forward and one backward pass. A map that calls other maps can say
    how to build it `compiled`.

    With a `fallback`, it is right only in runs where `is_valid` is true. The fallback gives a map
    that is always right, and whose own residuals all follow from its `seeds`.
    """

    def __init__(
        self,
        trace: Trace,
        ends: Sequence[tf.Tensor],
        starts: Sequence[tf.Tensor],
        *,
        is_valid: Any = True,
        fallback: Callable[[], LinearMap] | None = None,
        seeds: Sequence[tf.Tensor] = (),
        route: Any = None,
        compiled: VectorFunction | None = None,
        compiles: bool = True,
    ) -> None:
        self.fallback, self.seeds, self.route = fallback, seeds, route
        sequences, ties = trace.sequences, trace.ties
        self.vector, self._result, self._ties = starts[0], ends[0], Ties()
        for tie, port, source in zip(ties, starts[1:], ends[1:]):
            self._ties.add(tie._replace(port=port, source=source))

        split = Split(ends, [each.op for each in starts])
        # A v1 loop or branch is copied whole, so nothing inside one is a residual.
        fixed = split.residuals(lambda tensor: not compat.is_in_context(tensor.op))
        fixed = distinct([*fixed, *(t for tie in ties for t in (tie.steps, tie.rows))])
        tests = [is_valid] if isinstance(is_valid, tf.Tensor) else []
        values = sequences.closed([*fixed, *tests])
        self.residuals, self.is_valid = values[: len(fixed)], values[-1] if tests else is_valid
        self._shared = list(zip(fixed, self.residuals))
        self.dtype = self._result.dtype
        self._is_closed = not ties and all(old is new for old, new in self._shared)
        self._compiler, self._compiled = Compiler() if compiles else Cycle.build, compiled

    def __call__(self, vector: tf.Tensor, build_loop: Any = Cycle.build) -> tf.Tensor:
        known = {key(old): new for old, new in [(self.vector, vector), *self._shared]}
        return closed([self._result], self._ties, known, Copier(), build_loop)[0]

    def compiled(self, vector: tf.Tensor) -> tf.Tensor:
        """The same product, faster through loops, for a program that nobody differentiates."""
        if self._compiled:
            return self._compiled(vector)
        is_traced = self._is_closed and vector is self.vector
        return self._result if is_traced else self(vector, self._compiler)

    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        """Builds `consumer`, such as a whole solve, so that each run takes a map that is right."""
        if self.fallback is None:
            return consumer(self)
        other = self.fallback()
        return compat.light_cond(
            self.is_valid, lambda: consumer(self), lambda: consumer(other._in_this_branch())
        )

    def _in_this_branch(self) -> LinearMap:
        """The same map, whose own residuals are computed only if the branch is taken."""
        local, seeds = copy.copy(self), [(seed, tf.identity(seed)) for seed in self.seeds]
        local._shared = list(zip((old for old, _ in self._shared), replayed(self.residuals, seeds)))
        return local


def linear_map(function: VectorFunction, dtype: tf.DType, shape: Any) -> LinearMap:
    return Trace(function, dtype, shape).tuned()


def _new_vector(dtype: tf.DType, shape: Any) -> tf.Tensor:
    if not tf.get_default_graph().building_function:
        return tf.placeholder(dtype, shape, name="vector")
    # A function runs each op with a side effect, such as an assertion, though nothing needs it.
    zeros = tf.zeros([size or 0 for size in tf.TensorShape(shape).as_list()], dtype)
    return tf.placeholder_with_default(zeros, shape, name="vector")


def damped(multiply: VectorFunction, damping: tf.Tensor) -> VectorFunction:
    return multiply if number(damping) == 0 else lambda v: multiply(v) + damping * v
