"""Linearise once: a matrix at a point, as what ignores the vector and what depends on it."""

from __future__ import annotations

import copy
from typing import Any, Callable, Sequence, TypeVar

from hvp_tf import compat
from hvp_tf.autodiff.copiers import replayed
from hvp_tf.autodiff.tuning import Tuning, tuned
from hvp_tf.autodiff.tuning.rewrite import can_rewrite, waits_idly
from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import ancestors, descendants, frontier
from hvp_tf.rules.rule import number

VectorFunction = Callable[[tf.Tensor], tf.Tensor]
Result = TypeVar("Result")


class LinearMap:
    """`function`, traced once: `result` is its value at the placeholder `vector`.

    Its `residuals` are the tensors that do not depend on the vector. A call copies the other ops
    alone, so all calls share one forward and one backward pass.

    With a `fallback`, it is right only in runs where `is_valid` is true. The fallback gives a map
    that is always right, and whose own residuals all follow from its `seeds`.
    """

    def __init__(
        self,
        function: VectorFunction,
        dtype: tf.DType,
        shape: Any,
        *,
        tuning: Tuning = Tuning.NONE,
        is_valid: Any = True,
        fallback: Callable[[], LinearMap] | None = None,
        seeds: Sequence[tf.Tensor] = (),
        route: Any = None,
    ) -> None:
        self.fallback, self.seeds, self.route = fallback, seeds, route
        self.vector = vector = _new_vector(dtype, shape)
        self.result, self.is_valid = function(vector), is_valid
        if tuning and can_rewrite(self.result, vector):
            self.result, assumptions = tuned(self.result, vector, tuning)
            self.is_valid = tf.reduce_all([is_valid, *assumptions]) if assumptions else is_valid
        elif waits_idly(self.result, vector):
            self.vector = _new_vector(dtype, shape)
            self.result = Replay([self.result], [(vector, self.vector)], Copier()).results[0]
        moving = descendants([self.vector.op], ancestors([self.result]))
        self.residuals = frontier([self.result], lambda tensor: tensor.op not in moving)
        self._shared = list(zip(self.residuals, self.residuals))

    def __call__(self, vector: tf.Tensor) -> tf.Tensor:
        return Replay([self.result], [(self.vector, vector), *self._shared], Copier()).results[0]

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
        local._shared = list(zip(self.residuals, replayed(self.residuals, seeds)))
        return local


def _new_vector(dtype: tf.DType, shape: Any) -> tf.Tensor:
    if not tf.get_default_graph().building_function:
        return tf.placeholder(dtype, shape, name="vector")
    # A function runs each op with a side effect, such as an assertion, though nothing needs it.
    zeros = tf.zeros([size or 0 for size in tf.TensorShape(shape).as_list()], dtype)
    return tf.placeholder_with_default(zeros, shape, name="vector")


def damped(multiply: VectorFunction, damping: tf.Tensor) -> VectorFunction:
    return multiply if number(damping) == 0 else lambda v: multiply(v) + damping * v
