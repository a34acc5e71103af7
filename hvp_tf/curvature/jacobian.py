"""The Jacobian of a tensor."""

from __future__ import annotations

import copy
from typing import Any, Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.backprop import or_zeros
from hvp_tf.autodiff.derivatives import at_unit_scale
from hvp_tf.autodiff.linear_map import Result, VectorFunction, linear_map
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import Binding
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.operator import Operator, takes_functions
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import as_array, as_tensor, check_graph
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.program import Program, products
from hvp_tf.runtime.runner import Runner
from hvp_tf.runtime.team import Team


class Jacobian(Operator):
    """J = ∂outputs/∂θ, for one tensor of any shape. `matvec` gives J·v in that shape."""

    is_symmetric = False

    @takes_functions
    def __init__(self, outputs: tf.Tensor, params: Any) -> None:
        super().__init__(params)
        check_graph(outputs, "outputs", self.params.graph)
        if not outputs.dtype.is_floating:
            raise InputTypeError(f"outputs must be floating-point, but are {outputs.dtype.name}.")
        with self.params.graph.as_default():
            self._outputs = tf.convert_to_tensor(outputs)
        self.rows = self._outputs.shape.num_elements()

    def use(self, consumer: Callable[[VectorFunction], Result]) -> Result:
        return consumer(self._push)

    def add_ops(self) -> None:
        self.cached(Jacobian._programs)

    def rmatvec(self, u: Any) -> tf.Tensor:
        """Jᵀ·u, a flat vector, for `u` in the shape of the outputs."""
        point, outputs = self.cached(Jacobian._point), self._outputs
        with building(self.params.graph, "rmatvec"):
            u = as_tensor(u, "u", outputs.shape, outputs.dtype.base_dtype)
            # A backward pass would broadcast a `u` that is too small.
            shapes = tf.shape(u), tf.shape(point[outputs])
            fits = tf.equal(*(tf.concat([[tf.size(shape)], shape], 0) for shape in shapes))
            words = ["u must have the shape of the outputs. The two are:", *shapes]
            return self._pull(u * checked_one(fits, words, u.dtype))

    def bound(self, feeds: Feeds, session: Any, team: Team) -> LinearOperator:
        """It has a row for each output, row-major, and batch after batch."""
        if not team.is_alone:
            raise InputError("A Jacobian's rows are each process's own. Bind it to those alone.")
        programs = self.cached(Jacobian._programs)
        point = self.cached(Jacobian._point)
        runner = Runner(point, feeds, session, programs, programs, lasting=True)
        return _BoundJacobian(self, runner, *programs)

    def gram(self) -> GaussNewton:
        """Jᵀ·J."""

        def build() -> GaussNewton:
            half_square = tf.reduce_sum(tf.square(self._outputs)) / 2
            return GaussNewton(half_square, self.params, outputs=self._outputs)

        return self._cache.setdefault("gram", Lazy(self.params.graph, "gram", build, late=True))()

    def _point(self) -> Point:
        return Point(self.params, demands=[Demand(Need.JACOBIAN, [self._outputs])])

    def _push(self, v: tf.Tensor) -> tf.Tensor:
        point, unflatten = self.cached(Jacobian._point), self.params.unflatten
        copies = [point[self._outputs]]

        def push(v: tf.Tensor) -> tf.Tensor:
            return or_zeros(push_forward(copies, point.leaves, unflatten(v)), copies)[0]

        pushed = at_unit_scale(point, self._outputs, push)(v)
        return point.vouched_slope(pushed, self._outputs, self.params)

    def _pull(self, u: tf.Tensor) -> tf.Tensor:
        point, outputs = self.cached(Jacobian._point), self._outputs
        return at_unit_scale(point, outputs, lambda u: point.gradient(outputs, self.params, u))(u)

    def _programs(self) -> list[Program]:
        point, outputs = self.cached(Jacobian._point), self._outputs
        forward = linear_map(self._push, self.dtype, self.shape[1:])
        backward = linear_map(self._pull, outputs.dtype.base_dtype, outputs.shape)
        shape = Program(point, [tf.shape(point[outputs])], frozen=True)
        return [*(products(point, each, frozen=True) for each in (forward, backward)), shape]


class _BoundJacobian(LinearOperator):
    def __init__(
        self,
        operator: Jacobian,
        runner: Runner,
        forward: Program,
        backward: Program,
        shape: Program,
    ) -> None:
        self._operator = operator
        self._runner, self._forward, self._backward = runner, forward, backward
        runner.together(freeze=True)
        self._shapes = self._each(shape)
        self._ends = np.cumsum([int(np.prod(shape)) for shape in self._shapes])
        (v,) = forward.inputs
        super().__init__(np.dtype(v.dtype.as_numpy_dtype), (int(self._ends[-1]), int(v.shape[0])))

    @property
    def binding(self) -> Binding:
        setting = self._runner.setting
        summed: Any = copy.copy(setting.feeds)
        summed.reduction = "sum"
        summed.weights = summed.weights and tuple(float(each > 0) for each in summed.weights)
        gram, setting = self._operator.gram(), setting._replace(feeds=summed)
        return Binding(gram, setting, lambda v: self._rmatvec(self._matvec(v)))

    def _each(self, program: Program, *inputs: np.ndarray) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        self._runner.each(program, lambda _: inputs, lambda outputs, _: found.extend(outputs))
        return found

    def _matvec(self, x: np.ndarray) -> np.ndarray:
        v = as_array(np.ravel(x), "The vector", self.shape[1:], self._forward.inputs[0].dtype)
        return np.concatenate([np.ravel(y) for y in self._each(self._forward, v)])

    def _rmatvec(self, x: np.ndarray) -> np.ndarray:
        u = as_array(np.ravel(x), "The vector", self.shape[:1], self._backward.inputs[0].dtype)
        pieces, total = np.split(u, self._ends), np.zeros(self.shape[1])
        self._runner.each(
            self._backward,
            lambda index: [pieces[index].reshape(self._shapes[index])],
            lambda outputs, _: np.add(total, outputs[0], out=total),
        )
        return total.astype(self.dtype)
