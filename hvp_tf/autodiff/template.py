"""A function of one vector, traced once, so that its uses share all that ignores the vector."""

from __future__ import annotations

import copy
from typing import Any, Callable, Sequence

from hvp_tf.autodiff.copiers import replayed
from hvp_tf.autodiff.tuning import Tuning, tuned
from hvp_tf.autodiff.tuning.rewrite import can_rewrite
from hvp_tf.compat import tf
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.walk import frontier

VectorFunction = Callable[[tf.Tensor], tf.Tensor]


class Template:
    """Each call copies only the ops that depend on the argument, and takes no gradients.

    With `Tuning.ASSUMING`, its results are right only in runs where `holds` is true.
    """

    def __init__(
        self,
        function: VectorFunction,
        dtype: tf.DType,
        shape: tf.TensorShape,
        tuning: Tuning = Tuning.NONE,
    ) -> None:
        self._probe = probe = tf.placeholder(dtype, shape, name="never_fed")
        result, self.holds = function(probe), True
        if tuning and can_rewrite(result, probe):
            result, self.holds = tuned(result, probe, tuning)
        else:
            # Gradient functions make ops wait for a vector that they do not read. A copy does not.
            self._probe = tf.placeholder(dtype, shape, name="never_fed")
            result = Replay([result], [(probe, self._probe)], Copier()).results[0]
        self._result = result
        self._fixed = [(tensor, tensor) for tensor in frontier([result], self._probe)]

    def __call__(
        self, vector: tf.Tensor, others: Sequence[tuple[tf.Tensor, Any]] = ()
    ) -> tf.Tensor:
        """`others` replace tensors that would be shared, and so what follows them is copied too."""
        substitutes = [(self._probe, vector), *(others or self._fixed)]
        return Replay([self._result], substitutes, Copier()).results[0]

    def localised(self, seed: tf.Tensor) -> Template:
        """A template whose shared ops, from `seed` on, run only in the branch being built."""
        shared = [tensor for tensor, _ in self._fixed]
        local = copy.copy(self)
        local._fixed = list(zip(shared, replayed(shared, [(seed, tf.identity(seed))])))
        return local
