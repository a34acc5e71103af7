"""The base of the passes: a copy of the ops between probes and results, made on demand."""

from __future__ import annotations

import abc
import collections
from typing import Callable, Generic, Sequence, TypeVar

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.split import Split
from hvp_tf.graph import constructs, effects
from hvp_tf.graph.copier import clone
from hvp_tf.graph.walk import Key, key
from hvp_tf.waiting import safe_point

_Form = TypeVar("_Form")
Tensors = Sequence[tf.Tensor]


def can_rewrite(results: Tensors, probes: Tensors) -> bool:
    """Whether each op on the way is a pure function of its inputs."""
    return not any(
        compat.is_stateful(op)
        or op.type in constructs.SWITCH
        or op.type in constructs.ENTER
        or any(map(effects.is_assertion, [op, *effects.awaited(op)]))
        for op in _waiting(results, probes)
    )


def waits_idly(results: Tensors, probes: Tensors) -> bool:
    """Gradient functions make ops wait for a vector that they do not read. A copy does not."""
    return any(op.control_inputs for op in _waiting(results, probes))


def _waiting(results: Tensors, probes: Tensors, split: Split | None = None) -> list[tf.Operation]:
    """The ops of `results` that cannot run before a probe has, in order."""
    starts = {probe.op for probe in probes}
    split = split or Split(results, starts)
    return [op for op in split.ops if op in split.moving and op not in starts]


class Rewrite(abc.ABC, Generic[_Form]):
    """A tensor *moves* if it is computed from a probe, and otherwise is *fixed*.

    A subclass may hold a moving tensor in a form of its own, and is asked to compute it only when
    some op needs it whole.
    """

    def __init__(self, results: Tensors, probes: Tensors) -> None:
        self._results = results
        self._moving = {probe.op for probe in probes}
        self._values: dict[Key, tf.Tensor] = {}
        self.forms: dict[Key, _Form] = {}
        self.ops: list[tf.Operation] = []
        self.readers: dict[Key, list[tf.Operation]] = collections.defaultdict(list)
        self.split = Split(results, self._moving)
        self.waiting = _waiting(results, probes, self.split)
        for op in self.waiting:
            if any(map(self.moves, op.inputs)):
                self._moving.add(op)
                self.ops.append(op)
                for tensor in op.inputs:
                    self.readers[key(tensor)].append(op)

    @abc.abstractmethod
    def visit(self, op: tf.Operation) -> None:
        """Gives the op's result a form, or a value by `copy` or `replace`."""

    def compute(self, tensor: tf.Tensor, form: _Form) -> tf.Tensor:
        raise NotImplementedError

    def run(self) -> list[tf.Tensor]:
        for op in self.ops:
            safe_point()
            self._beside(op, self.visit, op)
        return list(map(self.value, self._results))

    def release_fixed(self) -> None:
        """Copies the fixed ops that only wait for a probe, so that they can run once."""
        for op in self.waiting:
            if op.outputs and not self.moves(op.outputs[0]):
                self.copy(op)

    def moves(self, tensor: tf.Tensor) -> bool:
        return tensor.op in self._moving

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        if key(tensor) in self.forms and key(tensor) not in self._values:
            form = self.forms[key(tensor)]
            self.replace(tensor, self._beside(tensor.op, self.compute, tensor, form))
        return self._values.get(key(tensor), tensor)

    def replace(self, tensor: tf.Tensor, value: tf.Tensor) -> None:
        value.set_shape(tensor.shape)
        self._values[key(tensor)] = value

    def copy(self, op: tf.Operation) -> None:
        inputs = list(map(self.value, op.inputs))
        if op.control_inputs or any(new is not old for new, old in zip(inputs, op.inputs)):
            for old, new in zip(op.outputs, clone(op, inputs, keep_gradient=True)):
                self.replace(old, new)

    @staticmethod
    def _beside(op: tf.Operation, build: Callable[..., tf.Tensor], *arguments: object) -> tf.Tensor:
        if not op.device or compat.is_colocated(op):
            return build(*arguments)
        with tf.device(op.device):
            return build(*arguments)
